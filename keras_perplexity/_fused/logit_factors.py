"""The record behind the public `LazyLogits`, which is all that the layers below it need.

On JAX and TensorFlow, the arrays that it holds never change. On torch, an optimizer writes into
the very kernel, of which a copy would take too much memory. So the record can notice that.
"""

import dataclasses
import math
from typing import Any

import numpy as np

from keras_perplexity._backends import Array, autodiff, backend


@dataclasses.dataclass(eq=False)
class LogitFactors:
    """Stands for `hidden @ kernel + bias`. `LazyLogits` describes the fields.

    The attributes are no fields, so they stay behind when the record is copied, or passes through
    a JAX transformation.

    Attributes:
        last_pass: What `_core/shared_pass.py` last computed from it for a loss.
    """

    hidden: Any
    kernel: Any
    bias: Any = None
    soft_cap: float | None = None
    transposed: bool = False

    last_pass = None  # type: Any
    _kernel_checksum = None  # type: Array | None
    _bias_checksum = None  # type: Array | None

    @property
    def shape(self) -> tuple[int | None, ...]:
        """The shape of the logits."""
        vocab_axis = 0 if self.transposed else 1
        return (*_shape_of(self.hidden)[:-1], _shape_of(self.kernel)[vocab_axis])

    def _watch_weights(self) -> None:
        """Note the weights as they are now."""
        self._kernel_checksum = autodiff.checksum(self.kernel)
        self._bias_checksum = autodiff.checksum(self.bias)

    def copy_weights(self) -> None:
        """Hold a copy of each weight that an optimizer may be about to overwrite."""
        self.kernel = autodiff.copy_if_trained(self.kernel)
        self.bias = autodiff.copy_if_trained(self.bias)

    def has_changed(self) -> Array:
        """Whether the kernel or the bias has been overwritten: False, or a scalar tensor."""
        kernel_differs = _differs(self.kernel, self._kernel_checksum)
        return kernel_differs | _differs(self.bias, self._bias_checksum)

    def require_unchanged(self) -> None:
        """Raise if the weights have been overwritten. This ends a graph of `torch.compile`."""
        if self.has_changed():
            raise changed_weights_error()

    def if_unchanged(self, result: Array) -> Array:
        """Return what was just computed from the weights, unless they have been overwritten.

        In that case an eager call raises, and a traced one gives NaN.
        """
        if backend.is_concrete(result):
            self.require_unchanged()
            return result
        has_changed = self.has_changed()
        if not backend.is_tensor(has_changed):
            return result
        return backend.xp.where(has_changed, math.nan, result)

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}


def changed_weights_error() -> ValueError:
    return ValueError(
        "The kernel or the bias of this `LazyLogits` has changed since it was made, as in an "
        "optimizer's step, so its logits can no longer be computed. Only the losses of the tokens "
        "that the loss has scored are kept, without a gradient. Use it before the step, or make "
        "a new one."
    )


def _differs(weight: Any, checksum: Array | None) -> Array:
    if checksum is None:
        return False
    return backend.xp.any(autodiff.checksum(weight) != checksum)


def _shape_of(x: Any) -> tuple[int | None, ...]:
    return tuple(x.shape) if hasattr(x, "shape") else np.shape(x)
