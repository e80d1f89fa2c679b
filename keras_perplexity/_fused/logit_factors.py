"""The record behind the public `LazyLogits`, which is all that the layers below it need."""

import dataclasses
from typing import Any

import numpy as np


@dataclasses.dataclass(eq=False)
class LogitFactors:
    """Stands for `hidden @ kernel + bias`. `LazyLogits` describes the fields.

    The two attributes below have no annotations, so they are not fields of the dataclass. They stay
    behind when the record is copied, or passes through a JAX transformation.

    Attributes:
        last_pass: What `_core/shared_pass.py` last computed from it for a loss.
        fingerprints: What `overwriting.py` noted of its weights.
    """

    hidden: Any
    kernel: Any
    bias: Any = None
    soft_cap: float | None = None
    transposed: bool = False

    last_pass = None  # type: Any
    fingerprints = None  # type: Any

    @property
    def shape(self) -> tuple[int | None, ...]:
        """The shape of the logits: that of the tokens, and then the vocabulary's size.

        >>> logits.shape
        (1, 3)
        """
        vocab_axis = 0 if self.transposed else 1
        return (*_shape_of(self.hidden)[:-1], _shape_of(self.kernel)[vocab_axis])

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}


def _shape_of(x: Any) -> tuple[int | None, ...]:
    return tuple(x.shape) if hasattr(x, "shape") else np.shape(x)
