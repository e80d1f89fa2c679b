"""The kernel for JAX's compiled code on a CPU: a row's maximum, then its sum in integers.

There XLA stores the terms of a float sum in full, and stores the operand of a loop or a
condition too, which would copy the logits after a bias. It fuses a reduction of several
integer arrays with all that comes before, stores nothing, and uses vector instructions.
"""

import functools
import itertools
from collections.abc import Callable

import jax.numpy as jnp
from jax import lax

from keras_perplexity._backends import Array, backend
from keras_perplexity._kernels import formula

_SLICES = 8  # From 16 on, XLA stores what it slices.


def row_sums(scores: Array, labels: Array, scored: Array, from_logits: bool, dtype: str) -> Array:
    target, scores = backend.pick(scores, labels).astype(dtype), scores.astype(dtype)
    largest, width, tiny = _maximum(scores), scores.shape[-1], jnp.finfo(scores.dtype).tiny
    # Integer sums need terms of known size, so probabilities are divided by the largest. XLA
    # multiplies by the reciprocal, which is 0 for the very largest floats. So the divisor is
    # clipped to a quarter of those, and a term may reach 4 instead of 1.
    unit, bound = (1, width) if from_logits else (jnp.clip(largest, tiny, 1 / tiny), 4 * width)
    # If the scores are a product, XLA would fuse that with the subtraction below, and round it
    # otherwise than it did for the maximum. This selection parts the two, and changes no value.
    scores, target = (jnp.where(x > largest, largest, x) for x in (scores, target[..., None]))
    # Slices are first added as floats, so that fewer terms are split into digits.
    cuts = [i * (width // _SLICES) for i in range(_SLICES + 1)]
    first, *others, rest = (
        formula.terms(scores[..., start:end], largest, from_logits)
        for start, end in itertools.pairwise([*cuts, width])
    )
    total = _sum(sum(others, first) / unit, bound) * unit + rest.sum(-1, keepdims=True)
    return jnp.stack([target, largest, total])[..., 0]


def _reduce(*columns: tuple[Array, Callable[[Array, Array], Array], int]) -> list[Array]:
    """Reduce the last axis of each array with its own operation and starting value."""
    arrays, operations, starts = zip(*columns, strict=True)
    results = lax.reduce(
        arrays,
        tuple(x.dtype.type(start) for x, start in zip(arrays, starts, strict=True)),
        lambda a, b: tuple(f(x, y) for f, x, y in zip(operations, a, b, strict=True)),
        [arrays[0].ndim - 1],
    )
    return [x[..., None] for x in results]


def _bits(x: Array) -> Array:
    return lax.bitcast_convert_type(x, f"int{8 * x.dtype.itemsize}")


def _maximum(x: Array) -> Array:
    """As integers, positive floats keep their order and negative ones reverse it."""
    bits = _bits(x)
    limits = jnp.iinfo(bits.dtype)
    high, low = _reduce((bits, lax.max, limits.min), (bits, lax.min, limits.max))
    return lax.bitcast_convert_type(jnp.where(high >= 0, high, low), x.dtype)


def _sum(terms: Array, bound: int) -> Array:
    """Add terms whose sum is at most `bound`, digit by digit, to a float's precision at 1."""
    digit_bits = 30 - bound.bit_length()
    bits_needed = jnp.finfo(terms.dtype).nmant + 1 + terms.shape[-1].bit_length()
    digits, remainder, base = [], terms, 2.0**digit_bits
    for _ in range(0, bits_needed, digit_bits):
        digit = jnp.floor(remainder * base)
        remainder = remainder * base - digit
        digits.append((digit.astype("int32"), lax.add, 0))
    # The bits of infinities and NaNs, joined by `or`, are those of an infinity or a NaN.
    specials = _bits(jnp.where(jnp.isfinite(terms), 0, terms))
    special, *sums = _reduce((specials, lax.bitwise_or, 0), *digits)
    total = functools.reduce(lambda low, x: (low + x.astype(terms.dtype)) / base, sums[::-1], 0)
    return total + lax.bitcast_convert_type(special, terms.dtype)
