"""The source of losses behind `LazyLogits`: its shapes, and its gradient's wiring."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

from keras_perplexity._backends import Array, backend
from keras_perplexity._backends.arrays import as_array, cast, dtype_name, is_float
from keras_perplexity._core.sources import Computed, Scores, Source
from keras_perplexity._fused.tiles import Head
from keras_perplexity._keras import internals as _keras
from keras_perplexity._kernels import routes as _routes
from keras_perplexity.lazy_logits import LazyLogits

xp = backend.xp


@dataclasses.dataclass(eq=False)
class Projection(Source):
    """Its arrays are the hidden states, the kernel and any bias."""

    soft_cap: float | None
    transposed: bool
    top: bool
    """Whether to find too if each label has the largest logit."""

    in_numpy = False

    @classmethod
    def read(cls, given: LazyLogits, top: bool = False) -> "Projection":
        mask = _keras.mask_of(given.hidden)
        parts = {"hidden": given.hidden, "kernel": given.kernel, "bias": given.bias}
        arrays = []
        for name, part in parts.items():
            if part is not None or name != "bias":
                x = as_array(part, name)
                arrays.append(cast(x, "float32") if isinstance(part, list | tuple) else x)
        hidden, kernel, *bias = shapes = [tuple(x.shape) for x in arrays]
        expected = "(vocabulary, width)" if given.transposed else "(width, vocabulary)"
        width, classes = kernel[:: -1 if given.transposed else 1] if len(kernel) == 2 else (0, 0)
        if not (hidden and width and classes and hidden[-1] in (width, None)) or any(
            shape != (classes,) for shape in bias
        ):
            raise ValueError(
                f"`LazyLogits` with transposed={given.transposed} needs `hidden` of shape (..., "
                f"width), `kernel` of {expected} and `bias` of (vocabulary,). Received: {shapes}."
            )
        if not all(map(is_float, arrays)):
            raise ValueError(f"`LazyLogits` needs floats. Received: {[x.dtype for x in arrays]}.")
        if hidden[-1] is None:
            arrays[0] = xp.reshape(arrays[0], (*backend.shape(arrays[0])[:-1], width))
        cap = given.soft_cap and float(given.soft_cap)
        return cls(tuple(arrays), mask, cap, bool(given.transposed), top)

    def sizes(self, shape_of: Callable[[Array], tuple[Any, ...]]) -> tuple[Any, ...]:
        hidden, kernel = self.arrays[:2]
        return (*shape_of(hidden)[:-1], kernel.shape[0 if self.transposed else 1])

    def plan(self, dtype: str, traced: bool) -> tuple[Any, bool]:
        facts, shape = _routes.facts_of(self.arrays[0], True, dtype, traced), self.shape
        values = None if facts.values is None else math.prod(shape)
        facts = facts._replace(values=values, width=shape[-1], dtype=dtype_name(self.arrays[1]))
        return _routes.choose(facts._replace(lazy=True)), False

    def losses(self, route: Any, labels: Array, scored: Array, dtype: str) -> Computed:
        head, top = Head(self.soft_cap, self.transposed, dtype), self.top
        if route.kernel is None:
            return self._through_logits(head, labels, scored)
        forward = functools.partial(_routes.function(route.kernel), head, top)
        backward = functools.partial(_backward, route, head, top)
        results = backend.with_gradients(forward, backward, (labels, scored), self.arrays)
        return Computed(results[0], scored & False, results[3] if top else None)

    def _through_logits(self, head: Head, labels: Array, scored: Array) -> Computed:
        hidden, *weights = self.arrays
        logits = build(head, xp.where(scored[..., None], hidden, 0), *weights)
        source = Scores((logits,), None, built_here=True)
        route, _ = source.plan(head.dtype, traced=not backend.is_concrete(logits))
        computed = source.losses(route, labels, scored, head.dtype)
        if not self.top:
            return computed
        is_top = backend.cast(xp.argmax(logits, -1), "int32") == labels
        return computed._replace(top=backend.cast(scored & is_top, head.dtype))


def build(head: Head, hidden: Array, kernel: Array, bias: Array = None) -> Array:
    """The logits themselves, in `head.dtype`."""
    shape = backend.shape(hidden)
    rows = xp.reshape(cast(hidden, head.dtype), (math.prod(shape[:-1]), shape[-1]))
    logits = backend.matmul(rows, cast(kernel, head.dtype), False, head.transposed, head.dtype)
    if bias is not None:
        logits = logits + cast(bias, head.dtype)[None]
    if head.soft_cap is not None:
        logits = head.soft_cap * xp.tanh(logits / head.soft_cap)
    return xp.reshape(logits, (*shape[:-1], logits.shape[-1]))


def _backward(
    route: _routes.Route,
    head: Head,
    top: bool,
    needed: tuple[bool, ...],
    upstream: Array,
    results: list[Array],
    labels: Array,
    scored: Array,
    *arrays: Array,
) -> list[Array | None]:
    upstream = xp.where(scored, upstream, 0)
    gradients = [None] * len(arrays)
    if needed[0]:
        if len(results) == 3 + top:  # They were not foreseen, or an earlier call used them up.
            results = _routes.function(route.kernel)(head, top, True, labels, scored, *arrays)
        slopes = results[-1]
        slopes *= upstream[..., None]  # In place where the framework can: it grows with the batch.
        gradients[0] = cast(slopes, dtype_name(arrays[0]))
    if any(needed[1:]):
        factors = xp.stack([upstream, xp.expm1(-results[0]), *results[1:3]], -1)
        gradients[1:] = _routes.function(route.gradient)(head, labels, scored, factors, *arrays)
    return gradients
