"""How far the package's losses may lie from the model's own, in nats, and why.

The largest error finds a fault in a few tokens, such as those next to padding. The median error
finds a small fault in all of them, such as a lost scale, where the largest must be loose.
"""

from typing import NamedTuple

import numpy as np


class Tolerance(NamedTuple):
    """The bounds on the absolute errors of a corpus's tokens."""

    largest: float
    median: float
    outlier_share: float = 0.0
    """The share of the tokens that may exceed `largest`."""


# A batch adds in another order than a lone window, and the package's log-sum-exp is float32.
# Together they move a loss by about 1e-6, or by 1e-5 in a model whose logits are large.
FLOAT32 = Tolerance(largest=1e-4, median=1e-5)

# Padding, batching or a cache changes the order of addition. That tips some activations to the
# neighbouring bfloat16, and later layers and positions inherit it. The largest error may be three
# steps of a logit between 4 and 8, and the median one step of a logit between 2 and 4.
# A tip can also send a token to another expert, which changes its loss by any amount. At the end
# of a prompt that hits all four completions, or 12% of the tokens. Float32 allows no outlier.
BFLOAT16 = Tolerance(largest=3 / 32, median=1 / 64, outlier_share=0.15)

# A window that is fed alone and unpadded goes through the model's own arithmetic. Only the output
# layer may see other rows, and tip a rare logit, so most tokens are as exact as in float32. A
# matmul that skips the model's rounding of its logits moves the median by about 1e-3.
BFLOAT16_UNBATCHED = Tolerance(largest=BFLOAT16.largest, median=FLOAT32.median)


def excess_error(losses, expected, tolerance):
    """Say how the losses miss those expected, or return None if rounding explains it."""
    if not np.isfinite(losses).all():
        return "some losses are not finite"
    errors = np.abs(losses - expected)
    largest = errors.max()
    median = np.median(errors)
    outlier_share = np.mean(errors > tolerance.largest)
    if outlier_share <= tolerance.outlier_share and median <= tolerance.median:
        return None
    return f"losses are off by up to {largest:.2g} nats, with a median of {median:.2g}"
