"""Sources of a loss for each token. Each says its shape, vocabulary, dtype and device."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from keras_perplexity import _routes
from keras_perplexity._arrays import beside, cast, dtype_name, namespace, take, to_numpy
from keras_perplexity._backends import Array, backend

_EPSILON = {"bfloat16": 2**-7, "float16": 2**-10}


class Computed(NamedTuple):
    losses: Array
    """0 where nothing is scored. As a tensor, it can be differentiated."""
    wrong_kind: Array
    """Where logits were given for probabilities, or the reverse."""
    top: Array | None = None
    """1 where the label has the largest score, if the source was asked."""


class Source:
    """Arrays, and the constants that say what they mean. The first array gives the device."""

    from_logits = True
    mask: Array = None
    """The Keras mask, for a source that is passed as `y_pred`."""

    def __init__(self, arrays: tuple[Array, ...], *constants: Any) -> None:
        self.arrays, self.constants = arrays, constants

    def __init_subclass__(cls) -> None:
        backend.register(
            cls, lambda s: (s.arrays, s.constants), lambda c, arrays: cls(tuple(arrays), *c)
        )

    def map(self, function: Callable[[Array], Array]) -> "Source":
        return type(self)(tuple(function(x) for x in self.arrays), *self.constants)

    @property
    def dtype(self) -> Any:
        return self.arrays[0].dtype

    @property
    def shape(self) -> tuple[Any, ...]:
        """That of the predictions: the tokens' axes, then the vocabulary."""
        return self.sizes(lambda x: tuple(x.shape))

    def sizes(self, shape_of: Callable[[Array], tuple[Any, ...]]) -> tuple[Any, ...]:
        raise NotImplementedError

    def plan(self, dtype: str, traced: bool) -> tuple[Any, bool]:
        """Return the route for `losses`, and whether the steps around it may run in NumPy."""
        return None, False

    def losses(self, route: Any, labels: Array, scored: Array, dtype: str) -> Computed:
        """Labels are valid, and the results are the same kind of array as they are."""
        raise NotImplementedError


class Losses(Source):
    """`Losses((losses,), vocabulary)`: already computed, for these same labels."""

    def sizes(self, shape_of: Callable[[Array], tuple[Any, ...]]) -> tuple[Any, ...]:
        return (*shape_of(self.arrays[0]), self.constants[0])

    def plan(self, dtype: str, traced: bool) -> tuple[Any, bool]:
        x = self.arrays[0]
        return None, not traced and (not backend.is_tensor(x) or backend.device(x) == "cpu")

    def losses(self, route: Any, labels: Array, scored: Array, dtype: str) -> Computed:
        xp = namespace(labels)
        losses = cast(beside(self.arrays[0], labels), dtype)
        return Computed(xp.where(scored, losses, 0), scored & False)


class Scores(Source):
    """`Scores((scores,), from_logits, given)`: logits or probabilities, given or built here."""

    @property
    def from_logits(self) -> bool:  # type: ignore[override]
        return self.constants[0]

    def sizes(self, shape_of: Callable[[Array], tuple[Any, ...]]) -> tuple[Any, ...]:
        return shape_of(self.arrays[0])

    def plan(self, dtype: str, traced: bool) -> tuple[Any, bool]:
        facts = _routes.facts_of(self.arrays[0], self.from_logits, dtype, traced)
        return _routes.choose(facts), _routes.tokens_on_host(facts)

    def losses(self, route: Any, labels: Array, scored: Array, dtype: str) -> Computed:
        (scores,), from_logits = self.arrays, self.from_logits
        if not tuple(labels.shape):
            one_row = self.map(lambda x: x[None])
            losses, wrong, _ = one_row.losses(route, labels[None], scored[None], dtype)
            return Computed(losses[0], wrong[0])
        if not backend.is_tensor(labels):
            scores = to_numpy(scores) if route.in_numpy else backend.stop_gradient(scores)
        forward = functools.partial(_forward, route, from_logits, dtype)
        if backend.is_tensor(labels):
            backward = functools.partial(backend.run, _backward, from_logits)
            results = backend.with_gradient(forward, backward, scores, labels, scored)
        else:
            results = forward(scores, labels, scored)
        if not from_logits:
            return Computed(results[0], results[2] < 0)
        suspect = self.constants[1] and _are_probabilities(backend.stop_gradient(scores), scored)
        return Computed(results[0], scored & suspect)


def _forward(
    route: _routes.Route, from_logits: bool, dtype: str, scores: Array, labels: Array, scored: Array
) -> Array:
    """Return the losses, stacked on the shift (or the label's probability) and the total."""
    xp = namespace(labels)
    sums = xp.where(scored, _routes.row_sums(route, scores, labels, scored, from_logits, dtype), 1)
    target, shift, total = cast(sums, "float64") if xp is np else (sums[0], sums[1], sums[2])
    losses = xp.log(total) + (shift - target if from_logits else -xp.log(target))
    results = losses, shift if from_logits else target, total
    return results if xp is np else xp.stack(results)


def _backward(
    from_logits: bool, upstream: Array, results: Array, scores: Array, labels: Array, scored: Array
) -> Array:
    """Only a second derivative has an upstream gradient for more than the losses."""
    xp = backend.xp
    upstream = xp.where(scored, upstream, 0)
    of_loss, total = upstream[0], results[2]
    if from_logits:
        # A tiny weight over a total of 1e26 would vanish. So the total's logarithm moves into
        # the shift, and the factor makes up only for the rounding of that sum.
        log_total = xp.log(total)
        shift = results[1] + log_total
        of_term = (of_loss + upstream[2] * total) * xp.exp((shift - results[1]) - log_total)
        factors = -of_loss, shift, of_term
    else:
        factors = upstream[1] - of_loss / results[1], total, of_loss / total + upstream[2]
    return _routes.gradient(scores, labels, scored, factors, from_logits)


def _are_probabilities(logits: Array, scored: Array) -> Array:
    """Whether the first and the last scored row are distributions, and so not logits.

    With few classes, or only zeros and one other value (one-hot), they could well be both.
    """
    *shape, width = backend.shape(logits)
    if 0 in tuple(logits.shape) or (logits.shape[-1] or 8) < 8:
        return False
    xp = namespace(scored)
    if xp is np:
        first = int(scored.argmax())
        start = to_numpy(logits[(*_unravel(first, shape), slice(8))]).tolist()
        if min(start) < 0 or sum(start) > 1.1:  # Nearly all logits end here.
            return False
        ends = np.array([first, scored.size - 1 - scored.ravel()[::-1].argmax()])
    else:
        flat, count = xp.reshape(scored, (-1,)), math.prod(shape)
        places = backend.arange(count, scored)
        # Unscored rows give 0 either way. A batch without tokens, of unknown size, has no ends.
        first = count - 1 - xp.amax(xp.where(flat, count - 1 - places, 0))
        ends = xp.stack([first, xp.amax(xp.where(flat, places, 0))])[:count]
    rows = cast(beside(take(logits, *_unravel(ends, shape)), scored), "float32")
    # What a softmax may be off by: the rounding of its type, and that of a long float32 sum.
    tolerance = _EPSILON.get(dtype_name(logits), 0) + 1e-6 * math.sqrt(logits.shape[-1] or 2**16)
    sums = xp.sum(xp.where(rows < 0, math.inf, rows), axis=-1)
    graded = xp.any((rows > 0) & (rows < xp.amax(rows, axis=-1, keepdims=True)))
    return (width >= 8) & graded & xp.all(xp.abs(sums - 1) <= tolerance)


def _unravel(place: Any, shape: list[Any]) -> list[Any]:
    return [place // math.prod(shape[i + 1 :]) % n for i, n in enumerate(shape)]
