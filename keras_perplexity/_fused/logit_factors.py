"""The record behind the public `LazyLogits`, which is all that the layers below it need."""

import dataclasses
from typing import Any

import numpy as np

from keras_perplexity._backends import autodiff


@dataclasses.dataclass(eq=False)
class LogitFactors:
    """Stands for `hidden @ kernel + bias`. `LazyLogits` describes the fields.

    Attributes:
        last_pass: What `_core/shared_pass.py` last computed from it. As this is no field, it
            stays behind when the record is copied, or passes through a JAX transformation.
    """

    hidden: Any
    kernel: Any
    bias: Any = None
    soft_cap: float | None = None
    transposed: bool = False

    last_pass = None  # type: Any
    _versions = None  # type: list[int | None] | None

    @property
    def shape(self) -> tuple[int | None, ...]:
        """The shape of the logits."""
        vocab_axis = 0 if self.transposed else 1
        return (*_shape_of(self.hidden)[:-1], _shape_of(self.kernel)[vocab_axis])

    def has_changed(self) -> bool:
        """Whether the kernel or the bias was changed in place since the first time this was asked.

        That can happen only on torch, where an optimizer writes into the very tensor.
        """
        versions = [autodiff.version(self.kernel), autodiff.version(self.bias)]
        if all(version is None for version in versions):
            return False
        if self._versions is None:
            self._versions = versions
        return versions != self._versions

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}


def changed_weights_error() -> ValueError:
    return ValueError(
        "The kernel or the bias of this `LazyLogits` has changed since it was made, as in an "
        "optimizer's step, so its logits can no longer be computed. Only the losses of the tokens "
        "that the loss has scored are kept, without a gradient. Use it before the step, or make "
        "a new one."
    )


def _shape_of(x: Any) -> tuple[int | None, ...]:
    return tuple(x.shape) if hasattr(x, "shape") else np.shape(x)
