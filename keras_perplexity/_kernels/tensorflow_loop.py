"""`formula.one_pass` over blocks of rows, as a loop in a TensorFlow graph."""

import tensorflow as tf

from keras_perplexity._backends import Array, backend
from keras_perplexity._kernels import formula

_BLOCK = 2**20  # Values. TensorFlow stores every step's result, so a block must fit the cache.


def row_sums(scores: Array, labels: Array, scored: Array, from_logits: bool, dtype: str) -> Array:
    *shape, width = backend.shape(scores)
    flat, labels = tf.reshape(scores, [-1, width]), tf.reshape(labels, [-1])
    (count,) = backend.shape(labels)
    step = tf.minimum(count, tf.maximum(1, _BLOCK // width))
    blocks = tf.maximum(1, -(-count // tf.maximum(step, 1)))

    def body(i: Array, out: tf.TensorArray) -> tuple[Array, tf.TensorArray]:
        start = tf.minimum(i * step, count - step)  # The last block overlaps.

        def read() -> Array:
            return tf.cast(tf.slice(flat, [start, 0], [step, width]), dtype)

        target = backend.pick(read(), tf.slice(labels, [start], [step]))
        part = formula.shift_by_target(read, target, True, from_logits)
        return i + 1, out.write(i, tf.transpose(part))

    start = 0, tf.TensorArray(dtype, size=blocks)
    _, out = tf.while_loop(
        lambda i, _: i < blocks, body, start, parallel_iterations=4, maximum_iterations=blocks
    )
    parts = out.stack()
    joined = tf.concat([tf.reshape(parts[:-1], [-1, 3]), parts[-1, blocks * step - count :]], 0)
    return tf.reshape(tf.transpose(joined), [3, *shape])
