"""How many rows a block has.

Each block reads the whole weight twice, and rewrites its whole gradient. So more rows are faster,
until that traffic is small beside the matmuls, and fewer rows take less memory.
"""

import math
from typing import NamedTuple

from keras_perplexity._fused.contract import Head, Operands

_MIB = 2**20
_BYTES_PER_VALUE = {"bfloat16": 2, "float16": 2, "float32": 4, "float64": 8}


class _Limits(NamedTuple):
    logits_bytes: int
    rows: int
    row_multiple: int
    """A matmul computes this many rows at a time, so a block holds a multiple of it."""


# These leave room for the smaller arrays, within 512 MiB on a CPU and 1 GiB on an accelerator. On a
# CPU, XLA holds two arrays of a block's size.
_CPU = _Limits(logits_bytes=224 * _MIB, rows=1024, row_multiple=32)
_ACCELERATOR = _Limits(logits_bytes=896 * _MIB, rows=4096, row_multiple=128)

# The weight has as many values as the logits of `hidden_size` rows. At four times as many rows,
# reading it adds only a quarter to reading the logits. A CPU gains no more from a larger block.
_CPU_ROWS_PER_HIDDEN_UNIT = 4


def rows_per_block(head: Head, operands: Operands, num_rows: int | None) -> int:
    """Share out `num_rows` evenly, among as few blocks as the limits allow."""
    limits = _CPU if head.on_cpu else _ACCELERATOR
    vocab_size = operands.weight.shape[head.vocab_axis]
    hidden_size = operands.hidden.shape[-1]

    row_bytes = vocab_size * _BYTES_PER_VALUE[head.matmul_dtype]
    max_rows = min(limits.rows, limits.logits_bytes // row_bytes)
    if head.on_cpu:
        max_rows = min(max_rows, max(limits.row_multiple, _CPU_ROWS_PER_HIDDEN_UNIT * hidden_size))
    if max_rows < limits.row_multiple:  # The vocabulary has millions of classes.
        return max(1, max_rows)
    max_rows -= max_rows % limits.row_multiple
    if num_rows is None:
        return max_rows
    if num_rows <= max_rows:
        return max(1, num_rows)

    num_blocks = math.ceil(num_rows / max_rows)
    even_share = num_rows / num_blocks
    return math.ceil(even_share / limits.row_multiple) * limits.row_multiple
