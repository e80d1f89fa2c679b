"""MirroredStrategy on two virtual devices."""

import tensorflow as tf

cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)


def main():
    import numpy as np
    from common import TABLE, WEIGHTS, X, Y, build, check_evaluate_and_fit
    from support import oracle
    from support.helpers import assert_close

    from keras_perplexity import Perplexity, TokenCrossentropy

    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    with strategy.scope():
        model, _ = build()
        metric, other = Perplexity(True, 0), Perplexity(True, 0)
        check_evaluate_and_fit(model)

    def update(metric, start, compiled):
        def shard(context):
            rows = slice(start + 2 * context.replica_id_in_sync_group, None)
            return tuple(tf.constant(x[rows][:2]) for x in (Y, TABLE[X], WEIGHTS))

        def step(arguments):
            strategy.run(metric.update_state, arguments)

        shards = strategy.experimental_distribute_values_from_function(shard)
        (tf.function(step) if compiled else step)(shards)

    def exact(rows):
        return oracle.perplexity(Y[rows], TABLE[X][rows], (WEIGHTS * (Y != 0))[rows])

    for compiled in (False, True):
        update(metric, 0, compiled)
        update(other, 4, compiled)
        assert_close(metric.result(), exact(slice(0, 4)))
        with strategy.scope():
            metric.merge_state([other])
        assert_close(metric.result(), exact(slice(0, 8)))
        update(metric, 0, compiled)
        metric.merge_state([other])
        assert_close(metric.result(), exact(slice(0, 8)))
        metric.reset_state()
        other.reset_state()
        assert float(metric.result()) == 0

    # Where replicas cannot meet, each has its own mean, as with Keras's loss.
    loss, labels, logits = TokenCrossentropy(0), tf.constant(Y), tf.constant(TABLE[X])

    def microbatches():
        total = 0.0
        for i in tf.range(2):
            total += loss(labels[6 + i], logits[6 + i])
        return total

    under_xla = tf.function(lambda: loss(labels, logits), jit_compile=True)
    means = [np.log(oracle.perplexity(Y[i], TABLE[X[i]], Y[i] != 0)) for i in (6, 7, ...)]
    for step, mean in [(microbatches, means[0] + means[1]), (lambda: under_xla(), means[2])]:
        shares = tf.function(lambda step=step: strategy.run(step))()
        assert_close(strategy.reduce("SUM", shares, None), mean)


main()
print("passed")
