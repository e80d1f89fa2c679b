"""Two processes with gloo. Run with torchrun."""

import keras
import torch.distributed as dist
from common import BATCHES, TABLE, WEIGHTS, X, Y, build, check_evaluate_and_fit, expected
from helpers import assert_close

from keras_perplexity import Perplexity

dist.init_process_group("gloo")
mine = slice(2 * dist.get_rank(), 2 * dist.get_rank() + 2)
batches = [tuple(x[part][mine] for x in (X, Y, WEIGHTS)) for part in BATCHES]
whole = expected(rate=0)[0]["perplexity"]


def global_result(metric):
    """The recipe of docs/distribution.md."""
    copies = [None] * dist.get_world_size()
    dist.all_gather_object(copies, metric)
    copies[0].merge_state(copies[1:])
    return copies[0].result()


class Shard(keras.utils.PyDataset):
    def __len__(self):
        return len(batches)

    def __getitem__(self, i):
        return batches[i]


standalone = Perplexity(True, 0)
for x, y, weights in batches:
    standalone.update_state(y, TABLE[x], weights)
local = float(standalone.result())
assert abs(local / whole - 1) > 1e-3
assert_close(global_result(standalone), whole)
assert float(standalone.result()) == local

model, metric = build()
logs = model.evaluate(Shard(), return_dict=True, verbose=0)
assert_close(global_result(metric), whole)

if tuple(map(int, keras.__version__.split(".")[:2])) >= (3, 16):
    assert_close(logs["perplexity"], whole)
    with keras.distribution.DataParallel(auto_shard_dataset=False).scope():
        check_evaluate_and_fit(build()[0], Shard())
dist.destroy_process_group()
print("passed")
