"""The JAX adapter."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import keras

from keras_perplexity._backends.portable import Array, Backend, probe_mask


class _AttachMask(keras.layers.Layer):
    """Keras has no setter for masks, but attaches a layer's mask to its output."""

    def call(self, inputs: tuple[Array, Array]) -> Array:
        return inputs[0]

    def compute_mask(self, inputs: tuple[Array, Array], previous_mask: Any) -> Array:
        return inputs[1]


@jax.custom_jvp
def _attach_to_primal(x: Array, mask: Array) -> Array:
    return x


@_attach_to_primal.defjvp
def _(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    _AttachMask(name="attach_mask", autocast=False)(primals)
    return primals[0], tangents[0]


@functools.lru_cache(maxsize=32)
def _jit(
    function: Callable[..., Any], static: tuple[Any, ...], home: Any, shapes: Any
) -> Callable[..., Any]:
    """A function for each set of shapes, so that dropping it frees the compiled program."""
    return jax.jit(functools.partial(function, *static), out_shardings=(None, None, home))


_copy = jax.jit(lambda x: x)


class JaxBackend(Backend):
    xp = jnp
    compiles_each_shape = True

    def is_tensor(self, x: object) -> bool:
        return isinstance(x, jax.Array)

    def is_concrete(self, x: Array) -> bool:
        if isinstance(x, jax.core.Tracer):
            return False
        return not self.is_tensor(x) or x.is_fully_addressable or x.is_fully_replicated

    def prefers_numpy(self, scores: Array) -> bool:
        return not self.is_tensor(scores) or [d.platform for d in scores.devices()] == ["cpu"]

    def fused(self, function: Callable[..., Any], static: tuple[Any, ...], *tensors: Any) -> Any:
        leaves, home = jax.tree.leaves(tensors), None
        if not any(isinstance(x, jax.core.Tracer) for x in leaves):
            device, *others = set().union(*(x.devices() for x in leaves))
            if device.platform == "gpu" and not others:  # Saves a slow transfer of the flag.
                home = jax.sharding.SingleDeviceSharding(device, memory_kind="pinned_host")
        return _jit(function, static, home, tuple(x.shape for x in leaves))(*tensors)

    def stop_gradient(self, x: Array) -> Array:
        return jax.lax.stop_gradient(x) if isinstance(x, jax.core.Tracer) else x

    def to_tensor(self, x: Array, like: Array = None) -> Array:
        if self.is_tensor(x):
            return x
        # For states and results a compiled copy is quicker, and their shapes are few.
        return _copy(x) if x.size <= 10 and x.ndim <= 2 else jax.device_put(x)

    def keras_mask(self, x: Any) -> Array | None:
        if isinstance(x, jax.core.Tracer):
            return probe_mask(x)
        return super().keras_mask(x)

    def carry_mask(self, x: Array) -> None:
        # In training the loss gets the tracer of `jax.grad`, which has the mask, and the
        # metrics get its primal value, which has none. A JVP rule is handed that value.
        if isinstance(x, jax.core.Tracer) and (mask := self.keras_mask(x)) is not None:
            _attach_to_primal(x, mask)

    def check_assignable(self, old: Array, new: Array) -> None:
        if isinstance(old, jax.core.Tracer) or not isinstance(new, jax.core.Tracer):
            return
        with keras.StatelessScope(initialize_variables=False) as scope:
            stateless = scope.original_scope is not None
        if not stateless and not keras.config.is_nnx_enabled():
            raise ValueError(
                "`update_state` cannot change a metric inside `jax.jit` or another JAX "
                "transformation. Pass the state in and out instead: "
                "`state = metric.stateless_update_state(state, y_true, y_pred)`."
            )

    def predictor(self, model: keras.Model, eager: Callable[[Any], Any]) -> Callable[[Any], Any]:
        call = jax.jit(lambda *args: model.stateless_call(*args, training=False)[0])
        groups = model.trainable_variables, model.non_trainable_variables
        return functools.partial(call, *([v.value for v in group] for group in groups))


backend = JaxBackend()
