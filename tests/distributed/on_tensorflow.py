"""Checks TensorFlow's `MirroredStrategy`, with two virtual devices.

`test_distribution.py` runs this in a fresh process, since TensorFlow fixes its devices as it
starts.
"""

# The devices must be set up before any other import can start TensorFlow's runtime.
# ruff: noqa: E402
import tensorflow as tf

REPLICA_COUNT = 2
physical_cpu = tf.config.list_physical_devices("CPU")[0]
virtual_cpus = [tf.config.LogicalDeviceConfiguration()] * REPLICA_COUNT
tf.config.set_logical_device_configuration(physical_cpu, virtual_cpus)

import numpy as np
from common import (
    ALL_SEQUENCES,
    ARRAY_DATA,
    BATCH_SIZE,
    FIRST_BATCH,
    IS_REAL,
    LABELS,
    LOGITS,
    PAD_ID,
    SAMPLE_WEIGHTS,
    SECOND_BATCH,
    build_table_model,
    check_evaluate_and_fit,
    exact_perplexity,
    masked_perplexity,
)
from support import oracle
from support.helpers import assert_close

from keras_perplexity import TokenCrossentropy

SHARD_SIZE = BATCH_SIZE // REPLICA_COUNT
strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])


def update_on_replicas(metric, sequences, *, compiled):
    """Split a batch among the replicas, and let each update `metric` with its shard."""

    def make_shard(context):
        start = sequences.start + SHARD_SIZE * context.replica_id_in_sync_group
        own = slice(start, start + SHARD_SIZE)
        return tf.constant(LABELS[own]), tf.constant(LOGITS[own]), tf.constant(SAMPLE_WEIGHTS[own])

    def step(shards):
        strategy.run(metric.update_state, args=shards)

    if compiled:
        step = tf.function(step)
    step(strategy.experimental_distribute_values_from_function(make_shard))


def sum_over_replicas(step):
    @tf.function
    def run_on_replicas():
        return strategy.run(step)

    return strategy.reduce("SUM", run_on_replicas(), axis=None)


def exact_mean_loss(sequences):
    perplexity = oracle.perplexity(LABELS[sequences], LOGITS[sequences], IS_REAL[sequences])
    return np.log(perplexity)


def check_evaluate_and_fit_give_the_results_of_one_device():
    with strategy.scope():
        check_evaluate_and_fit(build_table_model(), ARRAY_DATA)


def check_mirrored_metrics_update_merge_and_reset(metric, other, *, compiled):
    update_on_replicas(metric, FIRST_BATCH, compiled=compiled)
    update_on_replicas(other, SECOND_BATCH, compiled=compiled)
    assert_close(metric.result(), exact_perplexity(FIRST_BATCH))

    with strategy.scope():
        metric.merge_state([other])
    assert_close(metric.result(), exact_perplexity(ALL_SEQUENCES))

    # Merging works outside the scope too. Every batch then counts twice, which changes no mean.
    update_on_replicas(metric, FIRST_BATCH, compiled=compiled)
    metric.merge_state([other])
    assert_close(metric.result(), exact_perplexity(ALL_SEQUENCES))

    metric.reset_state()
    other.reset_state()
    assert float(metric.result()) == 0


def check_each_replica_takes_its_own_mean_in_a_graph_loop():
    """Replicas cannot exchange counts inside a loop, so the loss acts as Keras's does."""
    loss = TokenCrossentropy(mask_token_id=PAD_ID)
    labels = tf.constant(LABELS)
    logits = tf.constant(LOGITS)

    def sum_two_microbatches():
        total = 0.0
        for sequence in tf.range(6, 8):
            total += loss(labels[sequence], logits[sequence])
        return total

    total_loss = sum_over_replicas(sum_two_microbatches)

    assert_close(total_loss, exact_mean_loss(6) + exact_mean_loss(7))


def check_each_replica_takes_its_own_mean_under_xla():
    """Replicas cannot exchange counts inside an XLA program, so the loss acts as Keras's does."""
    loss = TokenCrossentropy(mask_token_id=PAD_ID)
    labels = tf.constant(LABELS)
    logits = tf.constant(LOGITS)

    @tf.function(jit_compile=True)
    def compiled_loss():
        return loss(labels, logits)

    def step():
        return compiled_loss()

    total_loss = sum_over_replicas(step)

    assert_close(total_loss, exact_mean_loss(ALL_SEQUENCES))


def main():
    check_evaluate_and_fit_give_the_results_of_one_device()

    # The second check reuses the metrics, so it also proves that the reset left nothing behind.
    with strategy.scope():
        metric = masked_perplexity()
        other = masked_perplexity()
    check_mirrored_metrics_update_merge_and_reset(metric, other, compiled=False)
    check_mirrored_metrics_update_merge_and_reset(metric, other, compiled=True)

    check_each_replica_takes_its_own_mean_in_a_graph_loop()
    check_each_replica_takes_its_own_mean_under_xla()
    print("passed")


if __name__ == "__main__":
    main()
