"""Runs the models on a batch of windows, and returns figures for each scored position."""

from typing import Any

import numpy as np

from keras_perplexity._backends import backend
from keras_perplexity._backends.arrays import namespace, take, to_numpy
from keras_perplexity._core import inputs as _inputs
from keras_perplexity._core import tokens as _tokens
from keras_perplexity._core.errors import NEGATIVE_PROBABILITY, NOT_LOGITS, BadValueError
from keras_perplexity.corpus import divergence, windows
from keras_perplexity.corpus.models.language_model import LanguageModel
from keras_perplexity.lazy_logits import LazyLogits

_BLOCK_VALUES = 2**25  # Of the predictions that a head builds at a time.
_LAZY_ROWS = 2048


class Scorer:
    """Scores one model, or a model and then its reference.

    Attributes:
        names: Those of the figures that `figures` stacks.
    """

    def __init__(self, models: list[LanguageModel], from_logits: bool) -> None:
        self._models, self._from_logits = models, from_logits
        self.vocabulary_size = models[0].vocabulary_size
        self.names = ["tokens", "nll"]
        if len(models) > 1:
            self.names += ["reference_nll", "divergence", "agreements"]
        if models[-1].vocabulary_size != self.vocabulary_size:
            raise ValueError(
                f"`model` has {self.vocabulary_size} classes and `reference` has "
                f"{models[-1].vocabulary_size}, but a divergence needs one vocabulary. Evaluate "
                "each alone, and `compare` the reports."
            )

    def figures(self, batch: windows.WindowBatch) -> np.ndarray:
        """Return float64 arrays in the shape of the batch, with 0 where nothing is scored."""
        result = np.zeros((len(self.names), *batch.scored.shape))
        result[0], first = batch.scored, self._models[0]
        outputs = [model.run(batch.inputs, batch.real) for model in self._models]
        if len(outputs) == 1 and first.head is None:
            rows = np.indices(batch.scored.shape)[0]
            result[1] = self._losses(first, outputs[0], batch.targets, batch.scored, batch, rows)
        else:
            self._in_blocks(batch, outputs, result.reshape(len(result), -1))
        for model, losses in zip(self._models, result[1:], strict=False):
            if (wrong := np.argwhere(np.isnan(losses))).size:
                window = min((batch.windows[row] for row in wrong[:, 0]), key=lambda w: w[:2])
                raise ValueError(
                    f"Document {window.document}: the output of `{model.name}` is NaN, in window "
                    f"{window.number} of {len(window.scored)} tokens. It may have diverged, or "
                    "overflowed in float16, or `context_length` may be past its positions."
                )
        return result

    def _in_blocks(
        self, batch: windows.WindowBatch, outputs: list[Any], result: np.ndarray
    ) -> None:
        """Apply the heads to scored positions only."""
        outputs = [namespace(x).reshape(x, (batch.scored.size, -1)) for x in outputs]
        lazy = len(outputs) == 1 and isinstance(self._models[0].head, LazyLogits)
        most = max(1, _BLOCK_VALUES // len(outputs) // self.vocabulary_size)
        size = _LAZY_ROWS if lazy else 1 << (most.bit_length() - 1)
        positions, coarse = np.flatnonzero(batch.scored), backend.compiles_each_shape
        for start in range(0, len(positions), size):
            real = positions[start : start + size]
            # Positions repeat up to one of a few sizes. Lazy rows cost nothing unless scored.
            padded = size if lazy and coarse else min(size, windows.round_up(len(real), coarse))
            block, scored = np.resize(real, padded), np.arange(padded) < len(real)
            targets, rows = batch.targets.flat[block], block // batch.scored.shape[1]
            pairs = list(zip(self._models, outputs, strict=True))
            scores = [model.predictions(take(x, block), lazy) for model, x in pairs]
            figures = [
                self._losses(model, x, targets, scored, batch, rows)
                for model, x in zip(self._models, scores, strict=True)
            ]
            if len(scores) > 1:
                figures += list(divergence.compare_rows(scores[0], scores[1], self._from_logits))
            result[1:, real] = np.array(figures)[:, : len(real)]
            del scores  # Or they would live on while the next block's are built.

    def _losses(
        self,
        model: LanguageModel,
        scores: Any,
        targets: np.ndarray,
        scored: np.ndarray,
        batch: windows.WindowBatch,
        rows: np.ndarray,
    ) -> np.ndarray:
        """`rows` says to which of the batch's windows each target belongs."""
        # Every token of a corpus counts, also one that a Keras mask would hide.
        given = _inputs.read_batch(targets, scores, scored, self._from_logits)._replace(mask=None)
        if given.source.shape[-1] != self.vocabulary_size:
            raise ValueError(
                f"The output of `{model.name}` had {self.vocabulary_size} classes on its last "
                f"axis, and now has shape {given.source.shape}."
            )
        try:
            losses, _ = _tokens.summarize(_tokens.losses_and_weights, _tokens.Options(), given)
        except BadValueError as error:  # Ids were checked, so it is the predictions.
            document = batch.windows[rows[tuple(error.position)]].document
            cause = NOT_LOGITS if self._from_logits else NEGATIVE_PROBABILITY
            cause = cause.format(f"The output of `{model.name}`")
            raise ValueError(f"Document {document}: {cause}") from None
        return to_numpy(losses)
