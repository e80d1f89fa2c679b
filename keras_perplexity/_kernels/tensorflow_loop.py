"""The kernel for TensorFlow's graphs on a CPU: `formula.one_pass` in a loop over blocks of rows.

TensorFlow stores the result of every operation, so the whole formula at once would write copies
of the logits. The results for one block stay in the cache. It also serves small eager calls on an
accelerator, as it needs no compilation.
"""

import tensorflow as tf

from keras_perplexity._backends import Array, backend
from keras_perplexity._kernels import formula
from keras_perplexity._kernels.contract import Rows, RowSums

_BLOCK_SIZE = 2**20  # This is a number of scores.
_PARALLEL_BLOCKS = 4
_NUM_SUMS = len(RowSums._fields)


def row_sums(rows: Rows) -> RowSums:
    *token_shape, vocab_size = backend.shape(rows.scores)
    scores = tf.reshape(rows.scores, [-1, vocab_size])
    labels = tf.reshape(rows.labels, [-1])
    (num_rows,) = backend.shape(labels)
    # A batch without rows runs one empty block.
    block_rows = tf.minimum(num_rows, tf.maximum(1, _BLOCK_SIZE // vocab_size))
    num_blocks = tf.maximum(1, (num_rows + block_rows - 1) // tf.maximum(block_rows, 1))

    def sum_block(index: Array, blocks: tf.TensorArray) -> tuple[Array, tf.TensorArray]:
        # XLA needs blocks of one size, so the last one starts early and overlaps the one before.
        start = tf.minimum(index * block_rows, num_rows - block_rows)

        def read_scores() -> Array:
            return tf.cast(tf.slice(scores, [start, 0], [block_rows, vocab_size]), rows.dtype)

        block_labels = tf.slice(labels, [start], [block_rows])
        label_score = backend.take_along_last_axis(read_scores(), block_labels)
        # Every row counts as scored here. At worst, a masked one causes a needless second pass.
        stacked = formula.shift_by_label(
            read_scores, label_score, scored=True, from_logits=rows.from_logits
        )
        return index + 1, blocks.write(index, tf.transpose(stacked))

    _, blocks = tf.while_loop(
        cond=lambda index, _: index < num_blocks,
        body=sum_block,
        loop_vars=(0, tf.TensorArray(rows.dtype, size=num_blocks)),
        parallel_iterations=_PARALLEL_BLOCKS,
        maximum_iterations=num_blocks,
    )
    by_block = blocks.stack()  # Its shape is `(num_blocks, block_rows, _NUM_SUMS)`.
    overlap = num_blocks * block_rows - num_rows
    before_last = tf.reshape(by_block[:-1], [-1, _NUM_SUMS])
    by_row = tf.concat([before_last, by_block[-1, overlap:]], axis=0)
    stacked = tf.reshape(tf.transpose(by_row), [_NUM_SUMS, *token_shape])
    return RowSums(*tf.unstack(stacked, _NUM_SUMS))
