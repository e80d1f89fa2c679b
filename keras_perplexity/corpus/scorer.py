"""Runs the models on a batch of windows, and returns figures for each scored position.

A lone model whose predictions line up with the targets is scored in one step. Otherwise only the
scored positions are taken, a block at a time, so that few predictions exist at once.
"""

from typing import NamedTuple

import numpy as np

from keras_perplexity._backends import Array, compiler
from keras_perplexity._backends.arrays import take, to_numpy
from keras_perplexity._core import errors, inputs, tokens
from keras_perplexity._fused.logit_factors import LogitFactors
from keras_perplexity.corpus import divergence
from keras_perplexity.corpus.batching import WindowBatch, round_up
from keras_perplexity.corpus.models.heads import LazyHead
from keras_perplexity.corpus.models.language_model import LanguageModel, ModelOutput
from keras_perplexity.corpus.windows import Window

# The predictions of one block hold at most this many values, for all models together.
_BLOCK_VALUES = 2**25
# Lazy logits are never built, so their blocks need not shrink as the vocabulary grows.
_LAZY_BLOCK_SIZE = 2048


class BatchFigures(NamedTuple):
    """Float64 arrays in the shape of a batch, with 0 where nothing is scored.

    The fields are named as the quantities in a report's columns. The last three are None
    without a reference model.
    """

    tokens: np.ndarray
    """1 at each scored position."""
    nll: np.ndarray
    reference_nll: np.ndarray | None = None
    divergence: np.ndarray | None = None
    """`KL(reference || model)`, in nats."""
    agreements: np.ndarray | None = None
    """1 where both models put the same token first."""

    def by_quantity(self) -> dict[str, np.ndarray]:
        """Return the fields that are not None."""
        return {name: values for name, values in self._asdict().items() if values is not None}


class _Targets(NamedTuple):
    """The targets of a batch, or of one block of it. The three arrays have one shape."""

    ids: np.ndarray
    scored: np.ndarray
    window_indices: np.ndarray
    """For each target, the index of its window in `windows`. An error names its document."""
    windows: list[Window]


class _Block:
    """Some scored positions of a batch, padded to `size` with unscored repeats."""

    def __init__(self, batch: WindowBatch, positions: np.ndarray, size: int) -> None:
        """`positions` are indices into the flattened targets."""
        self._positions = positions
        padded_positions = np.resize(positions, size)
        window_indices, columns = np.unravel_index(padded_positions, batch.targets.shape)
        self._output_rows = batch.row_of_window[window_indices]
        self._output_columns = columns - batch.rows.shared_length
        self.targets = _Targets(
            ids=batch.targets[window_indices, columns],
            scored=np.arange(size) < len(positions),
            window_indices=window_indices,
            windows=batch.windows,
        )

    def take(self, output: ModelOutput) -> Array:
        """Return the model's output at this block's positions, with one row for each."""
        return take(output.values, self._output_rows, self._output_columns)

    def predictions(self, output: ModelOutput) -> Array:
        values = self.take(output)
        return values if output.head is None else output.head.predictions(values)

    def put(self, values: np.ndarray, *, into: np.ndarray) -> None:
        """Write this block's values, without the padding, into an array of the batch's shape."""
        unpadded = values[: len(self._positions)]
        np.put(into, self._positions, unpadded)


class Scorer:
    """Scores a model, and compares it with a reference model if there is one.

    Attributes:
        models: The model, and then any reference.
        vocabulary_size: That of both.
    """

    def __init__(
        self, model: LanguageModel, reference: LanguageModel | None, *, from_logits: bool
    ) -> None:
        self._model = model
        self._reference = reference
        self._from_logits = from_logits
        self.vocabulary_size = model.vocabulary_size
        self.models = [model]
        if reference is not None:
            _check_same_vocabulary(model, reference)
            self.models.append(reference)

    def score(self, batch: WindowBatch) -> BatchFigures:
        """Return the figures of a batch, or raise if a model's output would make them wrong."""
        output = self._model.run(batch.rows)
        if self._reference is not None:
            return self._score_with_reference(batch, output, self._reference)
        if output.head is None and batch.targets_match_output:
            nll = self._score_at_once(batch, output.values)
        else:
            nll = self._score_in_blocks(batch, output)
        _refuse_nan(self._model, nll, batch)
        return BatchFigures(tokens=batch.scored.astype("float64"), nll=nll)

    def _score_at_once(self, batch: WindowBatch, predictions: Array) -> np.ndarray:
        num_rows, _ = batch.scored.shape
        row_indices = np.broadcast_to(np.arange(num_rows)[:, None], batch.scored.shape)
        targets = _Targets(batch.targets, batch.scored, row_indices, batch.windows)
        return self._losses(self._model, predictions, targets).astype("float64", order="C")

    def _score_in_blocks(self, batch: WindowBatch, output: ModelOutput) -> np.ndarray:
        nll = np.zeros(batch.scored.shape)
        head = output.head
        for block in self._blocks(batch, is_lazy=isinstance(head, LazyHead)):
            if isinstance(head, LazyHead):
                predictions = head.lazy_logits(block.take(output))
            else:
                predictions = block.predictions(output)
            block.put(self._losses(self._model, predictions, block.targets), into=nll)
            # Free the predictions now, or they would live on while the next block's are built.
            del predictions
        return nll

    def _score_with_reference(
        self, batch: WindowBatch, output: ModelOutput, reference: LanguageModel
    ) -> BatchFigures:
        reference_output = reference.run(batch.rows)
        nll = np.zeros(batch.scored.shape)
        reference_nll = np.zeros(batch.scored.shape)
        kl_divergence = np.zeros(batch.scored.shape)
        agreements = np.zeros(batch.scored.shape)
        for block in self._blocks(batch, is_lazy=False):
            predictions = block.predictions(output)
            reference_predictions = block.predictions(reference_output)
            losses = self._losses(self._model, predictions, block.targets)
            reference_losses = self._losses(reference, reference_predictions, block.targets)
            compared = divergence.compare_rows(
                predictions, reference_predictions, from_logits=self._from_logits
            )
            block.put(losses, into=nll)
            block.put(reference_losses, into=reference_nll)
            block.put(compared.divergence, into=kl_divergence)
            block.put(compared.same_top_token, into=agreements)
            # Free the predictions now, or they would live on while the next block's are built.
            del predictions, reference_predictions
        _refuse_nan(self._model, nll, batch)
        _refuse_nan(reference, reference_nll, batch)
        return BatchFigures(
            tokens=batch.scored.astype("float64"),
            nll=nll,
            reference_nll=reference_nll,
            divergence=kl_divergence,
            agreements=agreements,
        )

    def _blocks(self, batch: WindowBatch, *, is_lazy: bool) -> list[_Block]:
        """Divide the scored positions of a batch into blocks, each of one of a few sizes."""
        full_size = _LAZY_BLOCK_SIZE if is_lazy else self._built_block_size()
        few_shapes = compiler.compiles_each_shape
        scored_positions = np.flatnonzero(batch.scored)
        blocks = []
        for start in range(0, len(scored_positions), full_size):
            positions = scored_positions[start : start + full_size]
            if is_lazy and few_shapes:
                # `LazyLogits` skips rows of weight 0, so padding every block to one shape is free.
                size = full_size
            else:
                size = min(full_size, round_up(len(positions), few_shapes=few_shapes))
            blocks.append(_Block(batch, positions, size))
        return blocks

    def _built_block_size(self) -> int:
        values_per_position = len(self.models) * self.vocabulary_size
        positions_that_fit = max(1, _BLOCK_VALUES // values_per_position)
        # Round down to a power of two.
        return 1 << (positions_that_fit.bit_length() - 1)

    def _losses(
        self, model: LanguageModel, predictions: Array | LogitFactors, targets: _Targets
    ) -> np.ndarray:
        """Return each target's loss in nats, by the same code as the metric, in `_core`."""
        given = inputs.read_batch(
            targets.ids, predictions, sample_weight=targets.scored, from_logits=self._from_logits
        )
        # Every token of a corpus counts, also one that a Keras mask would hide.
        given = given._replace(mask=None)
        _check_output_shape(model, given.source.shape)
        try:
            losses, _ = tokens.score_batch(given, tokens.Options(), tokens.losses_and_weights)
        except errors.BadValueError as error:
            # The ids were checked when they were read, so the fault is in the predictions.
            window_index = targets.window_indices[tuple(error.position)]
            window = targets.windows[window_index]
            subject = f"The output of `{model.name}`"
            cause = errors.wrong_kind_message(subject, from_logits=self._from_logits)
            raise ValueError(f"Document {window.document}: {cause}") from None
        return to_numpy(losses)


def _check_same_vocabulary(model: LanguageModel, reference: LanguageModel) -> None:
    if model.vocabulary_size != reference.vocabulary_size:
        raise ValueError(
            f"`model` has {model.vocabulary_size} classes and `reference` has "
            f"{reference.vocabulary_size}, but a divergence needs one vocabulary. Evaluate "
            "each alone, and `compare` the reports."
        )


def _check_output_shape(model: LanguageModel, shape: tuple[int | None, ...]) -> None:
    if shape[-1] != model.vocabulary_size:
        raise ValueError(
            f"The output of `{model.name}` had {model.vocabulary_size} classes on its last "
            f"axis, and now has shape {shape}."
        )


def _refuse_nan(model: LanguageModel, nll: np.ndarray, batch: WindowBatch) -> None:
    """Raise if a loss is NaN, and name the first window that has one."""
    rows_with_nan = np.flatnonzero(np.isnan(nll).any(axis=1))
    if rows_with_nan.size == 0:
        return
    # The rows of a batch are in the order of the corpus.
    window = batch.windows[rows_with_nan[0]]
    raise ValueError(
        f"Document {window.document}: the output of `{model.name}` is NaN, in window "
        f"{window.number}, which has {window.length} tokens. It may have diverged, or "
        "overflowed in float16, or `context_length` may be past its positions."
    )
