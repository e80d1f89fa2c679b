"""The kernel on JAX: one fused pass on accelerators, a loop over blocks on a CPU."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from keras_perplexity._backends import Array
from keras_perplexity._kernels import formula, portable
from keras_perplexity._kernels.compiling import worth_compiling

_BLOCK_SIZE = 2**19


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
    def at_once() -> Array:
        target = _target(scores, labels).astype(dtype)
        return formula.one_pass(lambda: scores.astype(dtype), target, wanted, from_logits, lax.cond)

    # A loop over rows would gather sharded logits onto each device.
    may_be_sharded = jax.default_backend() == "cpu" and jax.device_count() > 1
    if may_be_sharded or scores.size <= max(_BLOCK_SIZE, scores.shape[-1]):
        return at_once()
    in_blocks = functools.partial(_in_blocks, scores, labels, from_logits, dtype)
    return lax.platform_dependent(cpu=in_blocks, default=at_once)


def _target(scores: Array, labels: Array) -> Array:
    return jnp.take_along_axis(scores, labels[..., None], -1, mode="promise_in_bounds")[..., 0]


def _in_blocks(scores: Array, labels: Array, from_logits: bool, dtype: str) -> Array:
    """Reduce all rows, wanted or not, so that XLA can share the loop of a loss and a metric."""
    flat, count = scores.reshape(-1, scores.shape[-1]), labels.size
    step = min(count, max(1, _BLOCK_SIZE // flat.shape[1]))

    def body(i: Array, rows: Array) -> Array:
        start = i * step  # XLA moves the last block back until it fits.

        def read() -> Array:
            return _slice(flat, start, step).astype(dtype)

        target = _target(read(), lax.dynamic_slice_in_dim(labels.ravel(), start, step))
        part = formula.one_pass(read, target, True, from_logits, lax.cond, _cpu_sum)
        return lax.dynamic_update_slice_in_dim(rows, part, start, axis=1)

    rows = jnp.zeros_like(scores, dtype, shape=(3, count))  # "Like", for `shard_map`.
    rows = lax.fori_loop(0, -(-count // step), body, rows)
    return rows.reshape(3, *labels.shape)


def _cpu_sum(terms: Array) -> Array:
    # The `where` changes no value. It keeps XLA from handing `exp` to its reduction
    # library, which takes twice as long as XLA's own code.
    return jnp.where(terms == 0, 0, terms).sum(-1)


def _slice(flat: Array, start: Array, size: int) -> Array:
    if flat.dtype != jnp.bfloat16:
        return lax.dynamic_slice_in_dim(flat, start, size)
    # XLA would widen the whole array to slice it, so slice its bits. The barrier keeps
    # the bit cast, which would copy the array too, inside the loop.
    flat, start = lax.optimization_barrier((flat, start))
    bits = lax.dynamic_slice_in_dim(lax.bitcast_convert_type(flat, jnp.uint16), start, size)
    return lax.bitcast_convert_type(bits.astype(jnp.uint32) << 16, jnp.float32)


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
