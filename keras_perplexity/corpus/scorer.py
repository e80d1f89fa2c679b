"""Runs a model on a batch of windows, and returns the loss at each scored position."""

from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np

from keras_perplexity import _inputs, _tokens
from keras_perplexity._arrays import as_array, is_float, namespace, take, to_numpy
from keras_perplexity._backends import Array, backend
from keras_perplexity._faults import BadValueError
from keras_perplexity.corpus import windows

Model = Callable[..., Any]

_HEAD_BLOCK_VALUES = 2**25


class Scorer:
    def __init__(
        self, model: Model, head: Model | None, from_logits: bool, context_length: int
    ) -> None:
        self._model, self._head, self._from_logits = model, head, from_logits
        self._call, spec = model, None
        if isinstance(model, keras.Model):
            compiles = model.built and model.jit_compile and not model.run_eagerly

            def eager(inputs: Any) -> Any:
                return model(inputs, training=False)

            self._call = backend.predictor(model, eager) if compiles else eager
            spec = getattr(model, "input", None)
        self._takes_mask = isinstance(spec, Mapping) and set(spec) == {"token_ids", "padding_mask"}
        self.fixed_length = None if spec is None else keras.tree.flatten(spec)[0].shape[1]
        if context_length > (self.fixed_length or context_length):
            raise ValueError(
                f"`context_length` is {context_length}, but the model's input has length "
                f"{self.fixed_length}."
            )
        # Ids must be checked before the model sees them: on a GPU a bad one ends the process.
        ids = np.zeros((1, self.fixed_length or min(2, context_length)), "int32")
        output = self._predict(ids, ids == 0)
        self.vocabulary_size = (output if head is None else self._apply_head(output[0])).shape[-1]

    def losses(self, batch: windows.Batch) -> np.ndarray:
        """Return float64 nats in the shape of the batch, with 0 where nothing is scored."""
        output = self._predict(batch.inputs, batch.real)
        if self._head is None:
            return self._score(batch.targets, output, batch.scored)
        losses = np.zeros(batch.scored.shape)
        hidden = namespace(output).reshape(output, (-1, output.shape[-1]))
        positions = np.flatnonzero(batch.scored)
        size = 1 << max(0, (_HEAD_BLOCK_VALUES // self.vocabulary_size).bit_length() - 1)
        for start in range(0, len(positions), size):
            block = positions[start : start + size]
            # Positions repeat up to one of a few sizes.
            padded = min(size, windows.round_up(len(block), backend.compiles_each_shape))
            block = np.resize(block, padded)
            try:
                rows = take(hidden, block)
                losses.flat[block] = self._score(batch.targets.flat[block], self._apply_head(rows))
            except BadValueError as error:
                error.position = np.argwhere(batch.scored)[start + error.position[0]].tolist()
                raise
        return losses

    def _score(self, targets: np.ndarray, scores: Array, scored: Any = None) -> np.ndarray:
        if scores.shape[-1] != self.vocabulary_size:
            raise ValueError(
                f"The model's output had {self.vocabulary_size} classes on its last axis, and "
                f"now has shape {tuple(scores.shape)}."
            )
        # Every token of a corpus counts, also one that a Keras mask would hide.
        batch = _inputs.read_batch(targets, scores, scored, self._from_logits)._replace(mask=None)
        options = _tokens.Options()
        losses, _ = _tokens.summarize(_tokens.losses_and_weights, options, batch)
        return to_numpy(losses).astype("float64")

    def _predict(self, ids: np.ndarray, real: np.ndarray) -> Array:
        inputs = backend.model_input(ids, self._model)
        if self._takes_mask:
            inputs = {"token_ids": inputs, "padding_mask": backend.to_tensor(real.astype("int32"))}
        field = "logits" if self._head is None else "last_hidden_state"
        return _read_output(self._call(inputs), field, "model", ids.shape)

    def _apply_head(self, rows: Array) -> Array:
        assert self._head is not None
        return _read_output(self._head(rows), "logits", "head", (rows.shape[0],))


def _read_output(output: Any, field: str, name: str, shape: tuple[int, ...]) -> Array:
    if isinstance(output, Mapping | tuple):
        if not isinstance(output, Mapping) or field not in output:
            raise ValueError(
                f"`{name}` must return one tensor, or a mapping with {field!r}. Received: a "
                f"{type(output).__name__}. Pick the right part with a lambda."
            )
        output = output[field]
    output = as_array(output, f"the output of {name}")
    if tuple(output.shape[:-1]) != shape or not is_float(output):
        raise ValueError(
            f"`{name}` must return a vector of floats for each position: shape {shape} and "
            f"one more axis. Received: shape {tuple(output.shape)} and dtype {output.dtype}."
        )
    return output
