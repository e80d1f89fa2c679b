"""The kernel on JAX: one fused pass on accelerators, and integer sums on a CPU."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from keras_perplexity._backends import Array
from keras_perplexity._kernels import fixed_point, formula, portable
from keras_perplexity._kernels.compiling import worth_compiling

_SMALL = 2**19  # A copy of this many values costs little.


def reduce_rows(
    scores: Array, labels: Array, wanted: Array, from_logits: bool, dtype: str
) -> Array:
    if not isinstance(labels, np.ndarray):
        return _differentiable(scores, labels, wanted, from_logits, dtype)
    if portable.uses_numba(scores, dtype) or not worth_compiling(scores, on_cpu=True):
        return portable.reduce_rows(np.asarray(scores), labels, wanted, from_logits, dtype)
    with jax.ensure_compile_time_eval():  # The inputs may be constants of a user's trace.
        return _reduce(scores, labels, wanted, from_logits, dtype)


@functools.partial(jax.jit, static_argnums=(3, 4))
def _reduce(scores: Array, labels: Array, wanted: Array, from_logits: bool, dtype: str) -> Array:
    target = jnp.take_along_axis(scores, labels[..., None], -1, mode="promise_in_bounds")
    target = target[..., 0].astype(dtype)

    def in_floats() -> Array:
        return formula.one_pass(lambda: scores.astype(dtype), target, wanted, from_logits, lax.cond)

    def in_integers() -> Array:
        return fixed_point.reduce_rows(scores.astype(dtype), target, from_logits)

    # Slices of a row would move sharded logits between devices.
    may_be_sharded = jax.default_backend() == "cpu" and jax.device_count() > 1
    width = scores.shape[-1]
    if may_be_sharded or scores.size <= max(_SMALL, width) or width > fixed_point.MAX_WIDTH:
        return in_floats()
    return lax.platform_dependent(cpu=in_integers, default=in_floats)


@functools.partial(jax.custom_jvp, nondiff_argnums=(3, 4))
def _differentiable(
    scores: Array, labels: Array, wanted: Array, from_logits: bool, dtype: str
) -> Array:
    return _reduce(scores, labels, wanted, from_logits, dtype)


@_differentiable.defjvp
def _(
    from_logits: bool, dtype: str, primals: tuple[Array, ...], tangents: tuple[Array, ...]
) -> tuple[Array, Array]:
    scores, labels, wanted = primals
    rows = _differentiable(scores, labels, wanted, from_logits, dtype)
    is_label = jnp.arange(scores.shape[-1]) == labels[..., None]

    def backward(upstream: Array) -> Array:
        return formula.gradient(scores, is_label, wanted, rows[1], upstream, from_logits)

    (tangent,) = jax.linear_transpose(backward, rows)(tangents[0].astype(rows.dtype))
    return rows, tangent
