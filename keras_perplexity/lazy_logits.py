"""`LazyLogits`: predictions that are never built."""

import dataclasses
import math
import numbers
from typing import Any

from keras_perplexity._backends import backend


@dataclasses.dataclass(frozen=True, eq=False)
class LazyLogits:
    """Stands for `hidden @ kernel + bias` as the `y_pred` of a metric, the loss or a function.

    The logits are worked through in tiles, and masked rows cost no product. Gradients reach
    all three arrays. It is logits whatever `from_logits` says.

    Args:
        hidden: Of the labels' shape, plus the width. Its Keras mask applies.
        kernel: `(width, vocabulary)`, as in `Dense`.
        bias: `(vocabulary,)`.
        soft_cap: If given, each logit `x` becomes `soft_cap * tanh(x / soft_cap)`.
        transposed: Whether `kernel` is `(vocabulary, width)`, as in `Embedding`.

    >>> from keras_perplexity import perplexity
    >>> logits = LazyLogits([[1.0, 2.0]], [[3.0, 1.0, -1.0], [0.0, 1.0, 2.0]])
    >>> round(float(perplexity([0], logits)), 4)
    3.0
    """

    hidden: Any
    kernel: Any
    bias: Any = None
    soft_cap: float | None = None
    transposed: bool = False

    def __post_init__(self) -> None:
        cap = self.soft_cap
        if cap is not None and not (isinstance(cap, numbers.Real) and 0 < float(cap) < math.inf):
            raise ValueError(f"`soft_cap` must be a positive number. Received: soft_cap={cap!r}")


backend.register(
    LazyLogits,
    lambda x: ((x.hidden, x.kernel, x.bias), (x.soft_cap, x.transposed)),
    lambda constants, arrays: LazyLogits(*arrays, *constants),
)
