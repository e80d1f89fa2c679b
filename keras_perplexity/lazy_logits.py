"""`LazyLogits`: logits that are described by their factors, and need not be built.

This module makes it something that a Keras model can return. `_fused` computes with it.
"""

import functools
import math
import numbers
from typing import Any

import keras
import numpy as np

from keras_perplexity._backends import Array, autodiff, backend, compiler
from keras_perplexity._backends.arrays import cast, dtype_name, entry_point, read_values
from keras_perplexity._core import keras_consumers
from keras_perplexity._fused import output_layers, overwriting
from keras_perplexity._fused.contract import Operands
from keras_perplexity._fused.logit_factors import LogitFactors
from keras_perplexity._fused.operands import build_logits, make_head, read_operands
from keras_perplexity._keras import internals, masks
from keras_perplexity._keras.patches import lazy_consumers, patch_keras, running


class LazyLogits(LogitFactors):
    """Stands for `hidden @ kernel + bias`, with the weights as they are when it is made.

    A model's `call` may return it in place of logits. It is also the `y_pred` that our metrics,
    loss and functions take, whatever `from_logits` says, as do Keras's sparse cross-entropy and
    accuracy. They work through large logits in blocks, where masked rows cost no matmul, and the
    metrics reuse what the loss has computed. Gradients reach all three arrays.

    Args:
        hidden: Of the labels' shape, plus the hidden size. Its Keras mask applies.
        kernel: `(hidden_size, vocab_size)`, as in `Dense`. It may also be the output layer itself,
            which then gives the other three arguments.
        bias: `(vocab_size,)`.
        soft_cap: If given, each logit `x` becomes `soft_cap * tanh(x / soft_cap)`.
        transposed: Whether `kernel` is `(vocab_size, hidden_size)`, as in `Embedding`.

    Raises:
        ValueError: For a `soft_cap` that is not positive, or a layer that is no plain matmul.
            Shapes that do not fit raise it when the logits are used.

    >>> logits = LazyLogits([[1.0, 2.0]], [[3.0, 1.0, -1.0], [0.0, 1.0, 2.0]])
    >>> round(float(perplexity([0], logits)), 4)
    3.0
    """

    _has_gradient = False

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        lazy = super().__new__(cls)
        is_copied_or_unpickled = not args and not kwargs
        if not is_copied_or_unpickled and _patch_and_check_if_building():
            # Keras is tracing a model for its shapes, and can describe only tensors.
            lazy.__init__(*args, **kwargs)  # type: ignore[misc]
            return lazy._placeholder()
        return lazy

    def __init__(
        self,
        hidden: Any,
        kernel: Any,
        bias: Any = None,
        soft_cap: float | None = None,
        transposed: bool = False,
    ) -> None:
        is_positive = isinstance(soft_cap, numbers.Real) and 0 < float(soft_cap) < math.inf
        if soft_cap is not None and not is_positive:
            raise ValueError(
                f"`soft_cap` must be a positive number. Received: soft_cap={soft_cap!r}"
            )
        if isinstance(hidden, keras.KerasTensor):
            raise ValueError(
                "`LazyLogits` needs real hidden states, not those of a functional model that is "
                "being built. Return it from the `call` of a layer, or of a model."
            )
        if isinstance(kernel, keras.Layer):
            if bias is not None or transposed:
                raise ValueError("A layer as `kernel` gives `bias` and `transposed` itself.")
            factors = output_layers.factors_of_given_layer(kernel, hidden, soft_cap)
        else:
            factors = LogitFactors(*_read_variables(hidden, kernel, bias), soft_cap, transposed)
        self.hidden = factors.hidden
        self.kernel = factors.kernel
        self.bias = factors.bias
        self.soft_cap = factors.soft_cap
        self.transposed = factors.transposed
        arrays = [self.hidden, self.kernel, self.bias]
        # torch converts an unknown object through NumPy, which would silently cut the gradient.
        self._has_gradient = backend.name == "torch" and any(map(autodiff.tracks_gradient, arrays))
        overwriting.watch(self)

    @property
    def _keras_mask(self) -> Array | None:
        """Keras reads this attribute, and sets it when a layer passes its input's mask on."""
        return masks.mask_of(self.hidden)

    @_keras_mask.setter
    def _keras_mask(self, mask: Array | None) -> None:
        if mask is not None:
            self.hidden = masks.attach_mask(self.hidden, mask)

    @entry_point
    def build(self) -> Array:
        """Return the logits as a tensor, in the dtype of the hidden states and with their mask.

        Raises:
            ValueError: On torch, if an optimizer has changed the weights since this was made.

        >>> [float(x) for x in logits.build()[0]]
        [3.0, 3.0, 3.0]
        """
        # A loss of built logits keeps no pass, so the metrics will need these weights again.
        overwriting.copy_weights(self)
        mask = masks.mask_of(self.hidden)
        operands = read_operands(self)
        hidden = backend.to_tensor(operands.hidden)
        weight = backend.to_tensor(operands.weight, like=hidden)
        bias = None if operands.bias is None else backend.to_tensor(operands.bias, like=hidden)
        tensors = Operands(hidden, weight, bias)
        head = make_head(
            tensors, self.soft_cap, transposed=bool(self.transposed), dtype=dtype_name(hidden)
        )
        (logits,) = overwriting.checked(self, build_logits(head, tensors))
        return logits if mask is None else masks.attach_mask(logits, mask)

    # Through these three, any other code that expects an array gets the built logits.

    def __jax_array__(self) -> Array:
        return self.build()

    def __tf_tensor__(self, dtype: Any = None, name: str | None = None) -> Array:
        logits = self.build()
        return logits if dtype is None else backend.cast(logits, dtype)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        is_for_a_metric = running.now.metrics_call is not None  # Metrics need no gradient.
        if self._has_gradient and not is_for_a_metric:
            raise ValueError(
                "As a NumPy array, this `LazyLogits` would lose its gradient. Call its `build()` "
                "for a tensor."
            )
        return np.asarray(read_values(self.build()), dtype)

    def _placeholder(self) -> Array:
        """Return a tensor of the logits' shape and dtype, which on torch takes no memory."""
        operands = read_operands(self)
        *token_shape, _ = keras.ops.shape(operands.hidden)
        return keras.ops.broadcast_to(operands.hidden[..., :1], (*token_shape, self.shape[-1]))


def _read_variables(hidden: Any, kernel: Any, bias: Any) -> Operands:
    """Take the values of variables now, as a matmul in the running layer would.

    Later they may have been updated, and on JAX they are at hand only during the model's call.
    Under mixed precision Keras casts them to the layer's dtype, and the hidden states follow.
    """
    weight = backend.read_variable(kernel)
    is_autocast = isinstance(kernel, keras.Variable) and dtype_name(weight) != kernel.dtype
    if is_autocast and dtype_name(hidden) != dtype_name(weight):
        mask = masks.mask_of(hidden)
        hidden = cast(hidden, dtype_name(weight))
        if mask is not None:
            hidden = masks.attach_mask(hidden, mask)
    return Operands(backend.read_variable(hidden), weight, backend.read_variable(bias))


@compiler.call_while_tracing
def _patch_and_check_if_building() -> bool:
    """Patch Keras if that is not done yet, and return whether it is building a model."""
    _patch_once()
    return internals.is_building()


@functools.cache
def _patch_once() -> None:
    patch_keras()
    lazy_consumers.install(
        LazyLogits, keras_consumers.sparse_crossentropy, keras_consumers.accuracy_inputs
    )


compiler.register_dataclass(
    LazyLogits, array_fields=["hidden", "kernel", "bias"], static_fields=["soft_cap", "transposed"]
)
