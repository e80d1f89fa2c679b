"""Runs the models on a batch of windows, and returns figures for each scored position.

A lone model that returns predictions is scored in one step. With a head or a reference, only
the scored positions are taken, a block at a time, so that few predictions exist at once.
"""

from typing import NamedTuple

import numpy as np

from keras_perplexity._backends import Array, compiler
from keras_perplexity._backends.arrays import namespace, take, to_numpy
from keras_perplexity._core import errors, inputs, tokens
from keras_perplexity.corpus import divergence
from keras_perplexity.corpus.batching import WindowBatch, round_up
from keras_perplexity.corpus.models.language_model import LanguageModel
from keras_perplexity.corpus.windows import Window
from keras_perplexity.lazy_logits import LazyLogits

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
    rows: np.ndarray
    """For each target, the index of its window in `windows`. An error names its document."""
    windows: list[Window]


class _Block:
    """Some scored positions of a flattened batch, padded to `size` with unscored repeats."""

    def __init__(self, batch: WindowBatch, positions: np.ndarray, size: int) -> None:
        self._positions = positions
        self._padded_positions = np.resize(positions, size)
        _, row_length = batch.scored.shape
        self.targets = _Targets(
            ids=batch.targets.flat[self._padded_positions],
            scored=np.arange(size) < len(positions),
            rows=self._padded_positions // row_length,
            windows=batch.windows,
        )

    def take(self, flat_output: Array) -> Array:
        """Return this block's rows of what `_run_flat` returned."""
        return take(flat_output, self._padded_positions)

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
        self._is_lazy = reference is None and isinstance(model.head, LazyLogits)
        self.vocabulary_size = model.vocabulary_size
        self.models = [model]
        if reference is not None:
            _check_same_vocabulary(model, reference)
            self.models.append(reference)

    def score(self, batch: WindowBatch) -> BatchFigures:
        """Return the figures of a batch, or raise if a model's output would make them wrong."""
        if self._reference is not None:
            return self._score_with_reference(batch, self._reference)
        if self._model.head is not None:
            return self._score_with_head(batch)
        return self._score_directly(batch)

    def _score_directly(self, batch: WindowBatch) -> BatchFigures:
        predictions = self._model.run(batch.inputs, batch.padding_mask)
        row_count, row_length = batch.scored.shape
        rows = np.arange(row_count).repeat(row_length).reshape(row_count, row_length)
        targets = _Targets(batch.targets, batch.scored, rows, batch.windows)
        nll = self._losses(self._model, predictions, targets).astype("float64", order="C")
        _refuse_nan(self._model, nll, batch)
        return BatchFigures(tokens=batch.scored.astype("float64"), nll=nll)

    def _score_with_head(self, batch: WindowBatch) -> BatchFigures:
        hidden_states = _run_flat(self._model, batch)
        nll = np.zeros(batch.scored.shape)
        for block in self._blocks(batch):
            predictions = self._model.predictions(block.take(hidden_states), lazy=self._is_lazy)
            block.put(self._losses(self._model, predictions, block.targets), into=nll)
            # Free the predictions now, or they would live on while the next block's are built.
            del predictions
        _refuse_nan(self._model, nll, batch)
        return BatchFigures(tokens=batch.scored.astype("float64"), nll=nll)

    def _score_with_reference(self, batch: WindowBatch, reference: LanguageModel) -> BatchFigures:
        output = _run_flat(self._model, batch)
        reference_output = _run_flat(reference, batch)
        nll = np.zeros(batch.scored.shape)
        reference_nll = np.zeros(batch.scored.shape)
        kl_divergence = np.zeros(batch.scored.shape)
        agreements = np.zeros(batch.scored.shape)
        for block in self._blocks(batch):
            predictions = self._model.predictions(block.take(output))
            reference_predictions = reference.predictions(block.take(reference_output))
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

    def _blocks(self, batch: WindowBatch) -> list[_Block]:
        """Divide the scored positions of a batch into blocks, each of one of a few sizes."""
        full_size = self._full_block_size()
        few_shapes = compiler.compiles_each_shape
        scored_positions = np.flatnonzero(batch.scored)
        blocks = []
        for start in range(0, len(scored_positions), full_size):
            positions = scored_positions[start : start + full_size]
            if self._is_lazy and few_shapes:
                # Lazy rows cost nothing unless they are scored, so one shape serves every block.
                size = full_size
            else:
                size = min(full_size, round_up(len(positions), few_shapes=few_shapes))
            blocks.append(_Block(batch, positions, size))
        return blocks

    def _full_block_size(self) -> int:
        if self._is_lazy:
            return _LAZY_BLOCK_SIZE
        values_per_position = len(self.models) * self.vocabulary_size
        positions_that_fit = max(1, _BLOCK_VALUES // values_per_position)
        # Round down to a power of two.
        return 1 << (positions_that_fit.bit_length() - 1)

    def _losses(
        self, model: LanguageModel, predictions: Array | LazyLogits, targets: _Targets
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
            row = targets.rows[tuple(error.position)]
            window = targets.windows[row]
            subject = f"The output of `{model.name}`"
            cause = errors.wrong_kind_message(subject, from_logits=self._from_logits)
            raise ValueError(f"Document {window.document}: {cause}") from None
        return to_numpy(losses)


def _run_flat(model: LanguageModel, batch: WindowBatch) -> Array:
    """Return the model's predictions or hidden states, with one row for each position."""
    output = model.run(batch.inputs, batch.padding_mask)
    return namespace(output).reshape(output, (batch.scored.size, -1))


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
