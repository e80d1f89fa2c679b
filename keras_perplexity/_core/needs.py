"""Which rows a pass over a `LazyLogits` must compute, so that it serves a loss and its metrics."""

from typing import Any, NamedTuple

import keras

from keras_perplexity._backends.arrays import as_array
from keras_perplexity._core.tokens import Options
from keras_perplexity._fused.logit_factors import LogitFactors
from keras_perplexity._keras import internals
from keras_perplexity._keras.patches.wrapping import Ours


class Needs(NamedTuple):
    """A row is computed unless it is masked in one of these ways, or by the Keras mask."""

    masked_ids: tuple[int, ...]
    skips_zero_weights: bool
    min_dtype: str
    top1: bool = False
    """Whether an accuracy needs to know if each label has the largest logit."""

    def joined_with(self, other: Needs) -> Needs:
        """Return the needs of both: a row may be skipped only if both would skip it."""
        needs_float64 = "float64" in (self.min_dtype, other.min_dtype)
        return Needs(
            masked_ids=tuple(i for i in self.masked_ids if i in other.masked_ids),
            skips_zero_weights=self.skips_zero_weights and other.skips_zero_weights,
            min_dtype="float64" if needs_float64 else "float32",
            top1=self.top1 or other.top1,
        )


def needs_of_options(options: Options) -> Needs:
    return Needs(options.masked_ids, skips_zero_weights=True, min_dtype=options.min_dtype)


def needs_of_accuracy(*, is_weighted: bool) -> Needs:
    """Keras's accuracy counts masked ids too, and under `metrics=` tokens of weight 0."""
    return Needs(masked_ids=(), skips_zero_weights=is_weighted, min_dtype="float32", top1=True)


def token_weights_or_none(sample_weight: Any, lazy: LogitFactors) -> Any:
    """Return the weights by which Keras's own loss and accuracy may skip rows, or else None.

    Weights of fewer axes than the tokens skip none. We would align them with the first axes, but
    Keras may align them with the last.
    """
    if sample_weight is None:
        return None
    num_token_axes = len(lazy.shape) - 1
    has_all_axes = len(as_array(sample_weight, "sample_weight").shape) >= num_token_axes
    return sample_weight if has_all_axes else None


def with_needs_of_metrics(
    needs: Needs, model: keras.Model, lazy: LogitFactors, sample_weight: Any
) -> Needs:
    """Add what the model's compiled metrics will need. Any other metric gets built logits."""
    compiled = internals.compiled_with(model)
    has_token_weights = token_weights_or_none(sample_weight, lazy) is not None
    for metric in compiled.metrics:
        needs = _with_needs_of(needs, metric, is_weighted=False)
    for metric in compiled.weighted_metrics:
        needs = _with_needs_of(needs, metric, is_weighted=has_token_weights)
    return needs


def _with_needs_of(needs: Needs, metric: Any, *, is_weighted: bool) -> Needs:
    if internals.is_sparse_accuracy(metric):
        return needs.joined_with(needs_of_accuracy(is_weighted=is_weighted))
    if isinstance(metric, Ours):  # Ours skip tokens of weight 0 under `metrics=` too.
        return needs.joined_with(needs_of_options(metric._options()))
    return needs


def has_metric_of_logits(model: keras.Model) -> bool:
    """Whether the model is compiled with a metric that no pass can serve."""
    compiled = internals.compiled_with(model)
    for metric in compiled.metrics + compiled.weighted_metrics:
        if not isinstance(metric, Ours) and not internals.is_sparse_accuracy(metric):
            return True
    return False
