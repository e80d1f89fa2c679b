"""Has XLA compile the pass on TensorFlow, which would otherwise copy its sums for each block.

XLA compiles anew for each shape. So where the number of tokens may vary from call to call, the
tokens are laid out in one axis and padded, and a stream of batches meets only a few shapes.
"""

import math

import tensorflow as tf

from keras_perplexity._backends import Array, backend, compiler
from keras_perplexity._fused import block_pass
from keras_perplexity._fused.contract import Head, Operands, PassOutputs, Targets, Wanted

_ROW_MULTIPLE = 1024


def run_pass(head: Head, wanted: Wanted, operands: Operands, targets: Targets) -> PassOutputs:
    compiled_pass = compiler.with_xla(block_pass.run_pass)
    has_fixed_shape = targets.labels.shape.is_fully_defined() and not tf.executing_eagerly()
    if has_fixed_shape:
        return compiled_pass(head, wanted, operands, targets)

    token_shape = backend.shape(targets.labels)
    num_rows = math.prod(token_shape)
    num_multiples = (num_rows + _ROW_MULTIPLE - 1) // _ROW_MULTIPLE
    # XLA cannot gather from an empty array, so an empty batch is padded too.
    missing_rows = tf.maximum(num_multiples, 1) * _ROW_MULTIPLE - num_rows

    def pad(x: Array | None) -> Array | None:
        """The rows that are added hold zeros, so they are not scored."""
        if x is None:
            return None
        row_shape = tuple(x.shape)[len(token_shape) :]
        rows = tf.reshape(x, (num_rows, *row_shape))
        return tf.pad(rows, [(0, missing_rows), *[(0, 0) for _ in row_shape]])

    def unpad(rows: Array | None) -> Array | None:
        if rows is None:
            return None
        return tf.reshape(rows[:num_rows], (*token_shape, *rows.shape[1:]))

    padded_operands = operands._replace(hidden=pad(operands.hidden))
    outputs = compiled_pass(head, wanted, padded_operands, Targets(*map(pad, targets)))
    grads = outputs.grads._replace(hidden=unpad(outputs.grads.hidden))
    return PassOutputs(unpad(outputs.losses), unpad(outputs.is_top1), grads)
