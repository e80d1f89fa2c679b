"""The softmax step on torch and NumPy, through the metric's kernels: Triton's, Numba's or a loop.

It turns a block's logits into its losses, and then overwrites them with their gradient. The buffer
may be wider than the vocabulary. The kernels get all of it, with -inf in the spare columns.
"""

import math

from keras_perplexity._backends import Array, backend
from keras_perplexity._fused.contract import Head, SoftmaxInputs, SoftmaxResults
from keras_perplexity._kernels.contract import GradientFactors, Rows
from keras_perplexity._kernels.cross_entropy import cross_entropy, factors_of_weighted_sum
from keras_perplexity._kernels.routes import kernel_for_block, overwrite_with_gradient

xp = backend.xp

# The soft cap's derivative needs memory of its own, so it gets a part of the rows at a time.
_PARTS_FOR_SOFT_CAP = 8


def softmax(head: Head, block: SoftmaxInputs, buffer: Array) -> SoftmaxResults:
    """`block.products` must be the first rows and columns of `buffer`."""
    logits = block.products
    num_rows, vocab_size = logits.shape
    # These steps stay in the buffer's dtype. In 16 bits they round as a model's own layer does.
    if block.bias is not None:
        logits += block.bias
    if head.soft_cap is not None:
        logits /= head.soft_cap
        xp.tanh(logits, out=logits)
        logits *= head.soft_cap
    is_top1 = None
    if head.with_top1:
        is_top1 = backend.cast(xp.argmax(logits, -1) == block.labels, head.dtype)

    padded_logits = buffer[:num_rows]
    padded_logits[:, vocab_size:] = -math.inf
    all_rows = xp.ones_like(block.labels, dtype=xp.bool)
    rows = Rows(padded_logits, block.labels, scored=all_rows, from_logits=True, dtype=head.dtype)
    results = cross_entropy(kernel_for_block(rows), rows)
    losses = backend.cast(results.losses, head.dtype)
    if block.sum_weights is None:
        return SoftmaxResults(losses, is_top1, products_grad=None)

    factors = factors_of_weighted_sum(results, block.sum_weights)
    if head.soft_cap is None:
        overwrite_with_gradient(rows, factors)
    else:
        _overwrite_with_capped_gradient(rows, factors, head.soft_cap)
    # `logits` is a view of the buffer, which now holds the gradient.
    return SoftmaxResults(losses, is_top1, products_grad=logits)


def _overwrite_with_capped_gradient(rows: Rows, factors: GradientFactors, soft_cap: float) -> None:
    """The spare columns become NaN here, and nothing reads them."""
    num_rows = len(rows.labels)
    part_size = math.ceil(num_rows / _PARTS_FOR_SOFT_CAP)
    for start in range(0, num_rows, part_size):
        part = slice(start, start + part_size)
        logits = rows.scores[part]
        # This is `1 - tanh**2`, in steps that make only one new array.
        cap_derivative = logits / soft_cap
        cap_derivative *= cap_derivative
        cap_derivative *= -1
        cap_derivative += 1

        part_rows = rows._replace(scores=logits, labels=rows.labels[part], scored=rows.scored[part])
        overwrite_with_gradient(part_rows, GradientFactors(*(x[part] for x in factors)))
        logits *= cap_derivative
