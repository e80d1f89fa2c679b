"""Two processes with gloo. Run with torchrun."""

import gc
import pathlib

import keras
import torch.distributed as dist
from common import BATCHES, TABLE, WEIGHTS, X, Y, build, check_evaluate_and_fit, expected
from support.helpers import assert_close

from keras_perplexity import Perplexity


def global_result(metric):
    """The recipe of docs/distribution.md."""
    copies = [None] * dist.get_world_size()
    dist.all_gather_object(copies, metric)
    copies[0].merge_state(copies[1:])
    return copies[0].result()


class Share(keras.utils.PyDataset):
    def __len__(self):
        return len(BATCHES)

    def __getitem__(self, i):
        mine = slice(2 * dist.get_rank(), 2 * dist.get_rank() + 2)
        return tuple(x[BATCHES[i]][mine] for x in (X, Y, WEIGHTS))


def main():
    whole = expected(rate=0)[0]["perplexity"]
    standalone = Perplexity(True, 0)
    for x, y, weights in map(Share().__getitem__, range(len(BATCHES))):
        standalone.update_state(y, TABLE[x], weights)
    local = float(standalone.result())
    assert abs(local / whole - 1) > 1e-3
    assert_close(global_result(standalone), whole)
    assert float(standalone.result()) == local

    model, metric = build()
    logs = model.evaluate(Share(), return_dict=True, verbose=0)
    assert_close(global_result(metric), whole)

    if tuple(map(int, keras.__version__.split(".")[:2])) >= (3, 16):
        assert_close(logs["perplexity"], whole)
        with keras.distribution.DataParallel(auto_shard_dataset=False).scope():
            check_evaluate_and_fit(build()[0], Share())


dist.init_process_group("gloo")
main()
# gloo's threads live as long as anything refers to the group, and Keras's models do. A thread
# that frees its last tensor while Python shuts down is killed in C++ code, which aborts.
keras.backend.clear_session()
gc.collect()
dist.destroy_process_group()
threads = [path.read_text() for path in pathlib.Path("/proc/self/task").glob("*/comm")]
assert not [name for name in threads if "gloo" in name], threads
print("passed")
