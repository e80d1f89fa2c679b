"""The kinds of prediction from which a loss for each token can be had.

    Scores       logits or probabilities, which go to `_kernels`
    Projection   the hidden states and the output layer of a `LazyLogits`, which go to `_fused`
    Losses       losses that are already computed

`tokens` treats them all alike: it asks a source for a plan, and then for its losses.
"""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

from keras_perplexity._backends import Array, autodiff, backend, compiler
from keras_perplexity._backends.arrays import cast, convert_like, dtype_name, namespace, to_numpy
from keras_perplexity._backends.base import Size
from keras_perplexity._core.probabilities import are_probabilities
from keras_perplexity._fused import routes as fused_routes
from keras_perplexity._fused.contract import Head, HeadLosses, Operands, Targets
from keras_perplexity._fused.operands import make_head
from keras_perplexity._kernels import routing
from keras_perplexity._kernels.contract import Rows
from keras_perplexity._kernels.cross_entropy import cross_entropy
from keras_perplexity._kernels.routes import KERNELS
from keras_perplexity._kernels.routing import Facts, Route


class Plan(NamedTuple):
    """How a batch is scored. It is made before any compilation, and is part of the cache's key."""

    dtype: str
    """The dtype of the arithmetic."""
    tokens_in_numpy: bool
    """Whether the steps for each token, around the kernel, are quicker in NumPy."""
    route: Route[Any] | None = None
    """The route that computes the losses, if they need computing."""


class SourceLosses(NamedTuple):
    """The arrays have the shape of the labels, and are the same kind of array."""

    losses: Array
    """0 where nothing is scored. As a tensor, it can be differentiated."""
    wrong_kind: Array
    """Where logits were given for probabilities, or the reverse."""


class Source(abc.ABC):
    """Predictions for some tokens.

    Attributes:
        from_logits: Whether they stand for logits, and not for probabilities.
        needs_tensors: Whether `token_losses` takes only tensors as labels.
    """

    from_logits = True
    needs_tensors = False

    @property
    @abc.abstractmethod
    def main_array(self) -> Array:
        """The array whose device and dtype are those of the predictions."""

    def arrays(self) -> list[Array]:
        return [self.main_array]

    @abc.abstractmethod
    def map(self, function: Callable[[Array], Array]) -> Source:
        """Return the source with `function` applied to each of its arrays."""

    @property
    def dtype(self) -> str:
        return dtype_name(self.main_array)

    @property
    def shape(self) -> tuple[int | None, ...]:
        """The tokens' axes, then the vocabulary. A size that is unknown at trace time is None."""
        return self._scores_shape(tuple(self.main_array.shape))

    @property
    def runtime_shape(self) -> tuple[Size, ...]:
        """As `shape`, but with a tensor for each unknown size."""
        return self._scores_shape(backend.shape(self.main_array))

    @abc.abstractmethod
    def _scores_shape(self, main_shape: tuple[Size, ...]) -> tuple[Size, ...]:
        """Return the shape of the predictions, given that of `main_array`."""

    @abc.abstractmethod
    def plan(self, dtype: str, *, traced: bool) -> Plan:
        """Decide how to compute the losses in `dtype`."""

    @abc.abstractmethod
    def token_losses(self, plan: Plan, labels: Array, scored: Array) -> SourceLosses:
        """Return the loss of each scored token. Every label is a valid int32 id."""


@dataclasses.dataclass(eq=False)
class Scores(Source):
    """Logits or probabilities."""

    scores: Array
    from_logits: bool

    @property
    def main_array(self) -> Array:
        return self.scores

    def map(self, function: Callable[[Array], Array]) -> Scores:
        return Scores(function(self.scores), self.from_logits)

    def _scores_shape(self, main_shape: tuple[Size, ...]) -> tuple[Size, ...]:
        return main_shape

    def plan(self, dtype: str, *, traced: bool) -> Plan:
        facts = routing.facts_of(
            self.scores, from_logits=self.from_logits, compute_dtype=dtype, traced=traced
        )
        return Plan(dtype, tokens_in_numpy(facts), routing.choose(KERNELS, facts))

    def token_losses(self, plan: Plan, labels: Array, scored: Array) -> SourceLosses:
        assert plan.route is not None
        scores = self.scores
        if not backend.is_tensor(labels):
            # No gradient is wanted. If the kernel reads NumPy arrays, so may the check below.
            scores = to_numpy(scores) if plan.route.in_numpy else autodiff.stop_gradient(scores)
        rows = Rows(scores, labels, scored, self.from_logits, plan.dtype)
        results = cross_entropy(plan.route, rows)
        if not self.from_logits:
            has_negative_value = results.total < 0  # Kernels give such a row a total of -inf.
            return SourceLosses(results.losses, wrong_kind=has_negative_value)
        is_softmax_output = are_probabilities(autodiff.stop_gradient(scores), scored)
        return SourceLosses(results.losses, wrong_kind=scored & is_softmax_output)


# On a GPU, eager torch launches about fifty operations for the steps for each token. Up to these
# sizes it is quicker to copy the tokens' arrays to the host. Beyond them, the kernel runs long
# enough to hide the launches.
_MAX_SCORES_FOR_NUMPY = 2**25
_MAX_TOKENS_FOR_NUMPY = 2**14


def tokens_in_numpy(facts: Facts) -> bool:
    """Decide `Plan.tokens_in_numpy` for logits or probabilities."""
    if facts.traced:
        return False
    if facts.device == "cpu":
        return True
    max_scores = min(_MAX_SCORES_FOR_NUMPY, _MAX_TOKENS_FOR_NUMPY * facts.vocab_size)
    return facts.framework == "torch" and facts.has_at_most(max_scores)


@dataclasses.dataclass(eq=False)
class Projection(Source):
    """Logits that are not built. The fields are those of `Operands` and `Head`."""

    operands: Operands
    soft_cap: float | None
    transposed: bool
    with_top1: bool

    needs_tensors = True

    @property
    def main_array(self) -> Array:
        return self.operands.hidden

    def arrays(self) -> list[Array]:
        return [x for x in self.operands if x is not None]

    def map(self, function: Callable[[Array], Array]) -> Projection:
        operands = Operands(*[None if x is None else function(x) for x in self.operands])
        return Projection(operands, self.soft_cap, self.transposed, self.with_top1)

    def head(self, dtype: str) -> Head:
        return make_head(
            self.operands,
            self.soft_cap,
            transposed=self.transposed,
            dtype=dtype,
            with_top1=self.with_top1,
        )

    def _scores_shape(self, main_shape: tuple[Size, ...]) -> tuple[Size, ...]:
        vocab_size = self.operands.weight.shape[0 if self.transposed else 1]
        return (*main_shape[:-1], vocab_size)

    def plan(self, dtype: str, *, traced: bool) -> Plan:
        route = fused_routes.choose(self.head(dtype), self.operands, traced=traced)
        return Plan(dtype, tokens_in_numpy=False, route=route)

    def token_losses(self, plan: Plan, labels: Array, scored: Array) -> SourceLosses:
        results = self.head_losses(plan, Targets(labels, scored))
        return SourceLosses(results.losses, wrong_kind=namespace(scored).zeros_like(scored))

    def head_losses(self, plan: Plan, targets: Targets) -> HeadLosses:
        assert plan.route is not None
        return plan.route.function(self.head(plan.dtype), self.operands, targets)


@dataclasses.dataclass(eq=False)
class Losses(Source):
    """Losses that are already computed, for the very labels that they will be given with."""

    losses: Array
    vocab_size: int

    @property
    def main_array(self) -> Array:
        return self.losses

    def map(self, function: Callable[[Array], Array]) -> Losses:
        return Losses(function(self.losses), self.vocab_size)

    def _scores_shape(self, main_shape: tuple[Size, ...]) -> tuple[Size, ...]:
        return (*main_shape, self.vocab_size)

    def plan(self, dtype: str, *, traced: bool) -> Plan:
        is_on_host = not backend.is_tensor(self.losses) or backend.device_type(self.losses) == "cpu"
        return Plan(dtype, tokens_in_numpy=is_on_host and not traced)

    def token_losses(self, plan: Plan, labels: Array, scored: Array) -> SourceLosses:
        xp = namespace(labels)
        losses = cast(convert_like(self.losses, labels), plan.dtype)
        return SourceLosses(xp.where(scored, losses, 0), wrong_kind=xp.zeros_like(scored))


compiler.register_dataclass(Scores, array_fields=["scores"], static_fields=["from_logits"])
compiler.register_dataclass(Losses, array_fields=["losses"], static_fields=["vocab_size"])
compiler.register_dataclass(
    Projection, array_fields=["operands"], static_fields=["soft_cap", "transposed", "with_top1"]
)
