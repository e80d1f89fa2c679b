"""`LazyLogits`: logits that are described by their factors, and need not be built.

It is only a record, which every layer of the package may import. `_fused` computes with it.
"""

import dataclasses
import math
import numbers
from typing import Any

from keras_perplexity._backends import compiler


@dataclasses.dataclass(frozen=True, eq=False)
class LazyLogits:
    """Stands for `hidden @ kernel + bias` as the `y_pred` of a metric, the loss or a function.

    Large logits are worked through in tiles, where masked rows cost no matmul. Small ones are
    simply built. Gradients reach all three arrays. It is logits whatever `from_logits` says.

    Args:
        hidden: Of the labels' shape, plus the hidden size. Its Keras mask applies.
        kernel: `(hidden_size, vocab_size)`, as in `Dense`.
        bias: `(vocab_size,)`.
        soft_cap: If given, each logit `x` becomes `soft_cap * tanh(x / soft_cap)`.
        transposed: Whether `kernel` is `(vocab_size, hidden_size)`, as in `Embedding`.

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
        is_positive = isinstance(cap, numbers.Real) and 0 < float(cap) < math.inf
        if cap is not None and not is_positive:
            raise ValueError(f"`soft_cap` must be a positive number. Received: soft_cap={cap!r}")


compiler.register_dataclass(
    LazyLogits, array_fields=["hidden", "kernel", "bias"], static_fields=["soft_cap", "transposed"]
)
