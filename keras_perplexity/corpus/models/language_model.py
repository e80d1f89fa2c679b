"""Establishes what a model is, checks it, and runs it, up to its output layer where it can."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np

from keras_perplexity._backends import Array, compiler
from keras_perplexity._backends.arrays import is_float, namespace
from keras_perplexity._core.inputs import read_scores
from keras_perplexity._fused.routes import SMALL_VOCAB_SIZE
from keras_perplexity.corpus import windows
from keras_perplexity.corpus.models import checks, heads
from keras_perplexity.corpus.models import transformers_models as transformers
from keras_perplexity.corpus.models.keras_models import ENCODER_DECODER, KerasModel
from keras_perplexity.corpus.models.runtimes import runtime
from keras_perplexity.fused_head import FusedHead
from keras_perplexity.lazy_logits import LazyLogits

Model = Callable[..., Any]
Call = Callable[[np.ndarray, np.ndarray], Any]


def unwrap(model: Model) -> Model:
    return model.model if isinstance(model, FusedHead) else model


class LanguageModel:
    """A model that has passed its checks.

    Attributes:
        fixed_rows, fixed_length: The shape of input that it demands, if any.
        positions: The longest input that it says it can take, if it says.
        head: What turns rows of `run`'s output into predictions, if they are not yet.
    """

    def __init__(
        self,
        model: Model,
        head: Model | None,
        name: str,
        from_logits: bool,
        context_length: int,
        batch_size: int | None,
    ) -> None:
        if not callable(model := unwrap(model)):
            raise ValueError(f"`{name}` must be a model or a function. Received: {model!r}")
        self.name, self._model, self._from_logits = name, model, from_logits
        self.head: Model | LazyLogits | None = head
        self.fixed_rows = self.fixed_length = self.positions = None  # type: Any
        self._keras, self._options, declared = None, {}, None
        self._call: Call = self._call_directly
        self._is_transformers = transformers.is_transformers(model)
        if isinstance(model, keras.Model):
            self._keras = described = KerasModel(model, name)
            self.fixed_rows, self.fixed_length = described.shape
            self.positions, declared = described.positions, described.input_vocabulary
            self._call = described.call("whole")
        elif self._is_transformers:
            if getattr(model.config, "is_encoder_decoder", False):  # type: ignore[attr-defined]
                raise ValueError(ENCODER_DECODER.format(name))
            self.positions, self._options = (
                transformers.positions(model),
                transformers.options(model),
            )
        if context_length > (self.fixed_length or context_length):
            raise ValueError(
                f"`context_length` is {context_length}, but the {name}'s input has length "
                f"{self.fixed_length}."
            )
        self._length = min(checks.LENGTH, context_length, self.positions or context_length)
        rows = batch_size or max(1, windows.BATCH_TOKENS // (self.fixed_length or self._length))
        self._probe(min(checks.ROWS, self.fixed_rows or rows), declared)

    def run(self, ids: np.ndarray, real: np.ndarray) -> Array:
        """Return predictions, or hidden states if there is a `head`."""
        try:
            return self._read(self._padded(self._call, ids, real), ids.shape)
        except Exception as error:
            if self._fails_on_length(ids.shape[1], error):
                raise ValueError(
                    f"`{self.name}` runs on {self._length} tokens, but not on {ids.shape[1]}. If "
                    f"that is past its positions, lower `context_length`. It raised: {error!r}"
                ) from error
            raise

    def predictions(self, rows: Array, lazy: bool = False) -> Array | LazyLogits:
        """Apply the head, if there is one, to rows of what `run` returned."""
        if not isinstance(self.head, LazyLogits):
            return rows if self.head is None else self._apply_head(self.head, rows)
        logits = dataclasses.replace(self.head, hidden=rows)
        return logits if lazy else heads.build(logits)

    # Calling.

    def _call_directly(self, ids: np.ndarray, real: np.ndarray) -> Any:
        return self._model(runtime.to_model_input(ids, self._model), **self._options)

    def _padded(self, call: Call, ids: np.ndarray, real: np.ndarray) -> Any:
        shape = self.fixed_rows or len(ids), self.fixed_length or ids.shape[1]
        if shape == ids.shape:
            return call(ids, real)
        padding = [(0, want - have) for want, have in zip(shape, ids.shape, strict=True)]
        real = np.pad(real, padding)
        real[:, 0] = True
        output = call(np.pad(ids, padding), real)
        return keras.tree.map_structure(lambda x: x[: len(ids), : ids.shape[1]], output)

    def _read(self, output: Any, shape: tuple[int, ...]) -> Array:
        field = "logits" if self.head is None else "last_hidden_state"
        given = set(output) & {"logits", "last_hidden_state"} if isinstance(output, Mapping) else ()
        if given and field not in given:
            raise ValueError(_FORGOTTEN_HEAD if self.head is None else _NEEDLESS_HEAD)
        return _read_output(
            output, field, self.name, shape, self._from_logits and field == "logits"
        )

    def _apply_head(self, head: Model, rows: Array) -> Array:
        return _read_output(head(rows), "logits", "head", (rows.shape[0],), self._from_logits)

    def _fails_on_length(self, length: int, error: Exception) -> bool:
        if length <= self._length or "memory" in repr(error).lower():
            return False
        worked = []
        for n in (self._length, length):
            with contextlib.suppress(Exception):
                self._padded(self._call, np.zeros((1, n), "int32"), np.ones((1, n), "bool"))
                worked.append(n)
        return worked == [self._length]

    # Checking.

    def _probe(self, rows: int, declared: int | None) -> None:
        """Check the model, and split it where that is exact."""
        may_split = self.head is None and self._from_logits
        split = self._keras.split if self._keras and may_split else None
        split = split if split and split.vocabulary_size > SMALL_VOCAB_SIZE else None
        call = self._keras.call("both") if self._keras and split else self._call

        def predict(ids: np.ndarray) -> tuple[Array, Array]:
            """Return predictions, and the hidden states if they are known."""
            output = self._padded(call, ids, ids >= 0)
            output, hidden = output if split else (output, None)
            output = self._read(output, ids.shape)
            if self.head is None:
                return output, hidden
            hidden = namespace(output).reshape(output, (ids.size, -1))
            output = self.predictions(hidden)
            return namespace(output).reshape(output, (*ids.shape, -1)), hidden

        # Ids must be checked before the model sees them: on a GPU a bad one ends the process.
        known = declared or getattr(getattr(self._model, "config", None), "vocab_size", None)
        least = (rows, self._length) if compiler.compiles_each_shape else (1, min(2, self._length))
        known = known or predict(np.zeros(least, "int32"))[0].shape[-1]
        ids = checks.probe_ids(self._length, known)
        first = ids[:rows]
        output, hidden = predict(first)
        self.vocabulary_size = int(output.shape[-1])
        if self._keras and self._keras.is_backbone and self.head is None:
            raise ValueError(_FORGOTTEN_HEAD)
        checks.check(self.name, lambda x: predict(x)[0], ids, output, self._from_logits)

        if self.head is not None and self._from_logits:
            heads.check_given(self._model, self.predictions, hidden)
        elif self._keras and split:
            if heads.agrees(output, logits := split.logits(hidden)):
                self.head, self._call = logits, self._keras.call("hidden")
        elif may_split and self._is_transformers and self.vocabulary_size > SMALL_VOCAB_SIZE:
            with contextlib.suppress(Exception):  # The whole model is always right.
                if found := heads.split_transformers(
                    self._model, lambda: self.run(first, first >= 0)
                ):
                    self.head, stop_early = found
                    self._call = lambda *args: stop_early(lambda: self._call_directly(*args))


_FORGOTTEN_HEAD = (
    "The model returns hidden states, not predictions. Pass the whole language model, or its "
    "output layer as `head`."
)
_NEEDLESS_HEAD = "The model returns logits, so it needs no `head`."


def _read_output(
    output: Any, field: str, name: str, shape: tuple[int, ...], from_logits: bool
) -> Array:
    if isinstance(output, list) and len(output) == 1 and len(np.shape(output[0])) > len(shape):
        (output,) = output
    parts = isinstance(output, list) and any(
        len(getattr(x, "shape", ())) > len(shape) for x in output
    )
    if parts or isinstance(output, Mapping | tuple):
        if not isinstance(output, Mapping) or field not in output:
            raise ValueError(
                f"`{name}` must return one tensor, or a mapping with {field!r}. Received: a "
                f"{type(output).__name__}. Pick the right part: `lambda ids: model(ids)[0]`."
            )
        output = output[field]
    output = read_scores(output, f"the output of {name}", from_logits=from_logits)
    if tuple(output.shape[:-1]) != shape or not is_float(output):
        raise ValueError(
            f"`{name}` must return a vector of floats for each position: shape {shape} and "
            f"one more axis. Received: shape {tuple(output.shape)} and dtype {output.dtype}."
        )
    return output
