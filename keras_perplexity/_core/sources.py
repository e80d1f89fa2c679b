"""Sources of a loss for each token. Each says its shape, vocabulary, dtype and device."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from keras_perplexity._backends import Array, backend
from keras_perplexity._backends.arrays import beside, cast, namespace, to_numpy
from keras_perplexity._core.probabilities import are_probabilities
from keras_perplexity._kernels import routes as _routes


class Computed(NamedTuple):
    losses: Array
    """0 where nothing is scored. As a tensor, it can be differentiated."""
    wrong_kind: Array
    """Where logits were given for probabilities, or the reverse."""
    top: Array | None = None
    """1 where the label has the largest score, if the source was asked."""


@dataclasses.dataclass(eq=False)
class Source:
    """Arrays, of which the first gives the device. Subclasses add the constants that they need."""

    arrays: tuple[Array, ...]
    mask: Array
    """The Keras mask. `read_batch` moves it to the batch, so a compiler need not keep it."""

    from_logits = True
    in_numpy = True
    """Whether `losses` can work with labels that are no tensor."""

    def __init_subclass__(cls) -> None:
        backend.register(
            cls,
            lambda source: (source.arrays, tuple(vars(source).values())[2:]),
            lambda constants, arrays: cls(tuple(arrays), None, *constants),
        )

    def holding(self, *arrays: Array) -> "Source":
        return type(self)(**{**vars(self), "arrays": arrays})

    @property
    def dtype(self) -> Any:
        return self.arrays[0].dtype

    @property
    def shape(self) -> tuple[Any, ...]:
        """That of the predictions: the tokens' axes, then the vocabulary."""
        return self.sizes(lambda x: tuple(x.shape))

    def sizes(self, shape_of: Callable[[Array], tuple[Any, ...]]) -> tuple[Any, ...]:
        return shape_of(self.arrays[0])

    def plan(self, dtype: str, traced: bool) -> tuple[Any, bool]:
        """Return the route for `losses`, and whether the steps around it may run in NumPy."""
        raise NotImplementedError

    def losses(self, route: Any, labels: Array, scored: Array, dtype: str) -> Computed:
        """Labels are valid, and the results are the same kind of array as they are."""
        raise NotImplementedError


@dataclasses.dataclass(eq=False)
class Losses(Source):
    """Losses that are already computed, for these same labels."""

    vocabulary: int

    def sizes(self, shape_of: Callable[[Array], tuple[Any, ...]]) -> tuple[Any, ...]:
        return (*shape_of(self.arrays[0]), self.vocabulary)

    def plan(self, dtype: str, traced: bool) -> tuple[Any, bool]:
        x = self.arrays[0]
        return None, not traced and (not backend.is_tensor(x) or backend.device(x) == "cpu")

    def losses(self, route: Any, labels: Array, scored: Array, dtype: str) -> Computed:
        losses = cast(beside(self.arrays[0], labels), dtype)
        return Computed(namespace(labels).where(scored, losses, 0), scored & False)


@dataclasses.dataclass(eq=False)
class Scores(Source):
    """Logits or probabilities."""

    from_logits: bool = True
    built_here: bool = False
    """If so, they are sure to be logits."""

    def plan(self, dtype: str, traced: bool) -> tuple[Any, bool]:
        facts = _routes.facts_of(self.arrays[0], self.from_logits, dtype, traced)
        return _routes.choose(facts), _routes.tokens_on_host(facts)

    def losses(self, route: Any, labels: Array, scored: Array, dtype: str) -> Computed:
        (scores,), from_logits = self.arrays, self.from_logits
        if not tuple(labels.shape):
            one_row = self.holding(scores[None]).losses(route, labels[None], scored[None], dtype)
            return Computed(one_row.losses[0], one_row.wrong_kind[0])
        forward = functools.partial(_forward, route, from_logits, dtype)
        if backend.is_tensor(labels):
            backward = functools.partial(backend.run, _backward, from_logits)
            results = backend.with_gradient(forward, backward, scores, labels, scored)
        else:
            scores = to_numpy(scores) if route.in_numpy else backend.stop_gradient(scores)
            results = forward(scores, labels, scored)
        if not from_logits:
            return Computed(results[0], results[2] < 0)
        suspect = not self.built_here and are_probabilities(backend.stop_gradient(scores), scored)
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
