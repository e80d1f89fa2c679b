"""Checks two torch processes that talk through gloo.

`test_distribution.py` starts this with torchrun, so every check runs on both ranks at once.
"""

import os
import sys

import keras
import numpy as np
import torch
import torch.distributed as dist
from common import (
    ALL_SEQUENCES,
    BATCH_SIZE,
    BATCHES,
    IDS,
    LABELS,
    LOGITS,
    SAMPLE_WEIGHTS,
    always_in_blocks,
    build_table_model,
    check_evaluate_and_fit,
    exact_perplexity,
    masked_perplexity,
)
from fused.common import head_inputs
from fused.exact import exact_outputs
from support.helpers import assert_close
from torch.distributed.fsdp import fully_shard

from keras_perplexity import LazyLogits, TokenCrossentropy

GLOBAL_PERPLEXITY = exact_perplexity(ALL_SEQUENCES)
# A rank's own figure must be this far from the global one, or a missing merge could go unnoticed.
MIN_RELATIVE_DIFFERENCE = 1e-3
# The entries of a mean loss's gradient are float32 sums of terms near 0.1, which cancel.
GRADIENT_ATOL = 1e-6

KERAS_VERSION = tuple(int(part) for part in keras.__version__.split(".")[:2])
KERAS_DISTRIBUTES_ON_TORCH = KERAS_VERSION >= (3, 16)


def global_result(metric):
    """Merge the metrics of all ranks, by the recipe of docs/distribution.md."""
    copies = [None] * dist.get_world_size()
    dist.all_gather_object(copies, metric)
    copies[0].merge_state(copies[1:])
    return copies[0].result()


def own_shard(sequences):
    """Return the part of a batch that belongs to this rank."""
    shard_size = BATCH_SIZE // dist.get_world_size()
    start = sequences.start + dist.get_rank() * shard_size
    return slice(start, start + shard_size)


class OwnShards(keras.utils.PyDataset):
    """This rank's shard of each batch."""

    def __len__(self):
        return len(BATCHES)

    def __getitem__(self, index):
        shard = own_shard(BATCHES[index])
        return IDS[shard], LABELS[shard], SAMPLE_WEIGHTS[shard]


def check_a_standalone_metric_stays_local_and_merges_to_the_global_figure():
    metric = masked_perplexity()
    for sequences in BATCHES:
        shard = own_shard(sequences)
        metric.update_state(LABELS[shard], LOGITS[shard], SAMPLE_WEIGHTS[shard])
    local_perplexity = float(metric.result())

    merged_perplexity = global_result(metric)

    assert abs(local_perplexity / GLOBAL_PERPLEXITY - 1) > MIN_RELATIVE_DIFFERENCE
    assert_close(merged_perplexity, GLOBAL_PERPLEXITY)
    assert float(metric.result()) == local_perplexity


def check_the_metric_of_a_model_gives_the_global_figure_after_evaluate():
    metric = masked_perplexity()
    model = build_table_model(perplexity=metric)

    logs = model.evaluate(OwnShards(), return_dict=True, verbose=0)

    assert_close(global_result(metric), GLOBAL_PERPLEXITY)
    if KERAS_DISTRIBUTES_ON_TORCH:
        assert_close(logs["perplexity"], GLOBAL_PERPLEXITY)


def check_data_parallel_gives_the_results_of_one_device():
    distribution = keras.distribution.DataParallel(auto_shard_dataset=False)

    with distribution.scope():
        check_evaluate_and_fit(build_table_model(), data={"x": OwnShards()})


def check_the_gradient_of_a_sharded_head(*, ranks_have_other_data):
    """FSDP gives each rank other data, and tensor parallelism the same."""
    inputs = head_inputs(token_shape=(dist.get_world_size(), 5), vocab_size=64)
    head = torch.nn.Linear(*inputs.kernel.shape)
    head.weight.data = torch.tensor(inputs.kernel.T.copy())
    head.bias.data = torch.tensor(inputs.bias)
    fully_shard(head)
    sequences = dist.get_rank() if ranks_have_other_data else slice(None)
    logits = LazyLogits(inputs.hidden[sequences], head.weight, head.bias, transposed=True)

    with always_in_blocks():
        TokenCrossentropy()(inputs.labels[sequences], logits).backward()

    parameters = {"hidden": inputs.hidden, "kernel": inputs.kernel, "bias": inputs.bias}
    mean_weights = np.full(inputs.labels.shape, 1 / inputs.labels.size)
    exact = exact_outputs(parameters, inputs.labels, mean_weights).gradients
    assert_close(head.weight.grad.full_tensor(), exact["kernel"].T, atol=GRADIENT_ATOL)
    assert_close(head.bias.grad.full_tensor(), exact["bias"], atol=GRADIENT_ATOL)


def exit_at_once():
    """Skip Python's shutdown, in which a thread of gloo's that frees a tensor aborts the process.

    Those threads live as long as anything refers to the group, and torch's own caches do.
    """
    dist.barrier()
    sys.stdout.flush()
    os._exit(0)


def main():
    dist.init_process_group("gloo")
    check_a_standalone_metric_stays_local_and_merges_to_the_global_figure()
    check_the_metric_of_a_model_gives_the_global_figure_after_evaluate()
    if KERAS_DISTRIBUTES_ON_TORCH:
        check_data_parallel_gives_the_results_of_one_device()
    check_the_gradient_of_a_sharded_head(ranks_have_other_data=True)
    check_the_gradient_of_a_sharded_head(ranks_have_other_data=False)
    print("passed")
    exit_at_once()


if __name__ == "__main__":
    main()
