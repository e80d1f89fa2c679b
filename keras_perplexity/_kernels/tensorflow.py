"""The kernel on TensorFlow: one fused pass on accelerators, a loop over blocks on a CPU."""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from keras_perplexity._backends import Array, backend
from keras_perplexity._backends.tensorflow import is_on_cpu
from keras_perplexity._kernels import formula, portable
from keras_perplexity._kernels.compiling import worth_compiling

_CPU_BLOCK, _ACCELERATOR_BLOCK = 2**20, 2**22


def reduce_rows(
    scores: Array, labels: Array, wanted: Array, from_logits: bool, dtype: str
) -> Array:
    on_cpu = is_on_cpu(scores)
    if tf.executing_eagerly():
        fused = worth_compiling(scores, on_cpu)
    else:  # With unknown sizes, XLA would compile for each shape of a stream.
        fused = scores.shape.is_fully_defined() or not on_cpu

    def forward(scores: Array) -> Array:
        if on_cpu and tf.executing_eagerly() and (not fused or portable.uses_numba(scores, dtype)):
            arrays = np.asarray(scores), np.asarray(labels), np.asarray(wanted)
            return portable.reduce_rows(*arrays, from_logits, dtype)
        if fused and on_cpu:
            return _fused_in_blocks(scores, labels, from_logits, dtype, _CPU_BLOCK)
        if fused:
            return _fused_at_once(scores, labels, wanted, from_logits, dtype)
        size = _CPU_BLOCK if on_cpu else _ACCELERATOR_BLOCK
        return _in_blocks(scores, labels, from_logits, dtype, size)

    @tf.custom_gradient
    def differentiable(scores: Array) -> tuple[Array, Callable[[Array], Array]]:
        rows = tf.convert_to_tensor(forward(scores))
        shift, gradient = tf.stop_gradient(rows[1]), _fused_gradient if fused else _gradient
        return rows, lambda upstream: gradient(scores, labels, wanted, shift, upstream, from_logits)

    return forward(scores) if isinstance(labels, np.ndarray) else differentiable(scores)


def _at_once(scores: Array, labels: Array, wanted: Array, from_logits: bool, dtype: str) -> Array:
    target = tf.cast(tf.gather(scores, labels, batch_dims=labels.shape.rank), dtype)
    return formula.one_pass(lambda: tf.cast(scores, dtype), target, wanted, from_logits, tf.cond)


def _in_blocks(scores: Array, labels: Array, from_logits: bool, dtype: str, size: int) -> Array:
    *shape, width = backend.shape(scores)
    flat, labels = tf.reshape(scores, [-1, width]), tf.reshape(labels, [-1])
    (count,) = backend.shape(labels)
    step = tf.minimum(count, tf.maximum(1, size // width))
    blocks = tf.maximum(1, -(-count // tf.maximum(step, 1)))

    def body(i: Array, out: tf.TensorArray) -> tuple[Array, tf.TensorArray]:
        start = tf.minimum(i * step, count - step)  # The last block overlaps.

        def read() -> Array:
            return tf.cast(tf.slice(flat, [start, 0], [step, width]), dtype)

        target = tf.gather(read(), tf.slice(labels, [start], [step]), batch_dims=1)
        part = formula.one_pass(read, target, True, from_logits, tf.cond)
        return i + 1, out.write(i, tf.transpose(part))

    _, out = tf.while_loop(
        lambda i, _: i < blocks,
        body,
        (0, tf.TensorArray(dtype, size=blocks)),
        parallel_iterations=4,
        maximum_iterations=blocks,
    )
    parts = out.stack()
    joined = tf.concat([tf.reshape(parts[:-1], [-1, 3]), parts[-1, blocks * step - count :]], 0)
    return tf.reshape(tf.transpose(joined), [3, *shape])


def _gradient(
    scores: Array, labels: Array, wanted: Array, shift: Array, upstream: Array, from_logits: bool
) -> Array:
    is_label = tf.range(backend.shape(scores)[-1]) == labels[..., None]
    upstream = tf.convert_to_tensor(upstream)
    gradient = formula.gradient(scores, is_label, wanted, shift, upstream, from_logits)
    return tf.cast(gradient, scores.dtype)


_fused_at_once = tf.function(_at_once, jit_compile=True, autograph=False)
_fused_in_blocks = tf.function(_in_blocks, jit_compile=True, autograph=False)
_fused_gradient = tf.function(_gradient, jit_compile=True, autograph=False)
