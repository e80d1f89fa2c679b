"""Lets a graph that torch compiles call an eager kernel, as one opaque step."""

import torch

from keras_perplexity._backends import Array, compiler
from keras_perplexity._backends.arrays import stack, unstack
from keras_perplexity._kernels.contract import Kernel, Rows, RowSums


def as_operator(eager_kernel: Kernel) -> Kernel:
    """Register `eager_kernel` with torch, and return a kernel that `torch.compile` can trace."""

    # Without the tag, the compiler gives each call a copy of logits that it has computed.
    @torch.library.custom_op(
        "keras_perplexity::row_sums", mutates_args=(), tags=[torch.Tag.flexible_layout]
    )
    def operator(
        scores: torch.Tensor,
        labels: torch.Tensor,
        scored: torch.Tensor,
        from_logits: bool,
        dtype: str,
    ) -> torch.Tensor:
        rows = Rows(scores, labels, scored, from_logits, dtype)
        return stack(compiler.run_entry_point(eager_kernel, rows))

    @operator.register_fake
    def _(scores: Array, labels: Array, scored: Array, from_logits: bool, dtype: str) -> Array:
        stacked_shape = (len(RowSums._fields), *labels.shape)
        return scores.new_empty(stacked_shape, dtype=getattr(torch, dtype))

    def kernel(rows: Rows) -> RowSums:
        return RowSums(*unstack(operator(*rows)))

    return kernel
