"""What a Keras model says of itself, how to feed it text, and its compiled calls."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from keras_perplexity._backends import Array, backend
from keras_perplexity._fused.split import CannotSplitError, Split
from keras_perplexity._keras import graph, internals
from keras_perplexity.corpus.models.runtimes import runtime
from keras_perplexity.corpus.models.runtimes.base import without_compiling

# What KerasHub's multimodal models take besides text. They accept none of each.
_OTHER_MEDIA = {
    *("images", "pixel_values", "pixel_position_ids", "vision_indices"),
    *("audio_mel", "audio_mel_mask", "audio_indices"),
}

# Compiling takes seconds, which a training callback would pay at each epoch.
_prepared: "weakref.WeakKeyDictionary[keras.Model, _Calls]" = weakref.WeakKeyDictionary()


class _Calls:
    """A model's split and compiled functions. It must not keep the model alive."""

    def __init__(self, model: keras.Model, signature: Any) -> None:
        self.signature, self.variables, reference = signature, model.variables, weakref.ref(model)
        try:
            self.split = split = Split(model)
        except CannotSplitError:
            self.split = split = None  # type: ignore[assignment]
        functions = {"whole": lambda x: reference()(x, training=False)}  # type: ignore[misc]
        if split:
            both = keras.Model(graph.graph_inputs(model), [*model.outputs, *split.body.outputs])
            functions["both"] = functools.partial(both.call, training=False)
            functions["hidden"] = functools.partial(split.hidden, training=False)
        compiles = model.built and model.jit_compile and not model.run_eagerly
        self.functions = {
            name: runtime.compile(f, self.variables) if compiles else without_compiling(f)
            for name, f in functions.items()
        }


class KerasModel:
    def __init__(self, model: keras.Model, name: str) -> None:
        layers = internals.all_layers(model)
        if stateful := [x.name for x in layers if getattr(x, "stateful", False)]:
            raise ValueError(
                f"`{name}` has the stateful layer `{stateful[0]}`, which would carry each "
                "document into the next. Copy its weights to a model with `stateful=False`."
            )
        self._model, self._name, self._spec = model, name, graph.graph_inputs(model)
        self._state: dict[int, Array] = {}
        # Anything that a compiled call has built in: the variables, and the layers' settings.
        simple = bool | int | float | str | None
        settings = [
            [(k, v) for k, v in vars(x).items() if k[0] != "_" and isinstance(v, simple)]
            for x in layers
        ]
        policies = [x.dtype_policy.name for x in layers]
        signature = list(map(id, model.variables)), settings, policies, model.jit_compile
        if model not in _prepared or _prepared[model].signature != signature:
            _prepared[model] = _Calls(model, signature)
        self._calls = _prepared[model]
        self.split = self._calls.split

        self.shape = self._fixed_shape()
        tables = [x.sequence_length for x in layers if type(x).__name__ == "PositionEmbedding"]
        self.positions = min(tables, default=None)
        table = getattr(getattr(model, "backbone", model), "token_embedding", None)
        self.input_vocabulary = getattr(table, "input_dim", None)
        self.is_backbone = any(kind.__name__ == "Backbone" for kind in type(model).__mro__)

    def _fixed_shape(self) -> tuple[int | None, ...]:
        """The batch size and the length that the model demands."""
        inputs = self._named_inputs()
        ids = inputs.get("token_ids", next(iter(inputs.values()), None))
        # A `Sequential` without an `Input` notes the shape of its first batch, as floats, but
        # takes others too.
        noted = (
            isinstance(self._model, keras.Sequential) and ids is not None and "int" not in ids.dtype
        )
        return (None, None) if ids is None or noted else (*ids.shape, None)[:2]

    def _named_inputs(self) -> dict[str, Any]:
        if isinstance(self._spec, dict):
            return self._spec
        return {x.name: x for x in keras.tree.flatten(self._spec) if x is not None}

    def call(self, what: str) -> Callable[[np.ndarray, np.ndarray], Any]:
        """A function of ids and of where they are real, for "whole", "hidden" or "both"."""
        return lambda *args: self._calls.functions[what](self._state, self._inputs(*args))

    def _inputs(self, ids: np.ndarray, real: np.ndarray) -> Any:
        inputs = self._named_inputs()
        if len(inputs) < 2:
            given = runtime.to_model_input(ids, self._model)
            return dict.fromkeys(inputs, given) if isinstance(self._spec, dict) else given
        values = {name: self._input(name, spec, ids, real) for name, spec in inputs.items()}
        tensors = {
            name: backend.to_tensor(x.astype(inputs[name].dtype)) for name, x in values.items()
        }
        if isinstance(self._spec, dict):
            return tensors
        return keras.tree.pack_sequence_as(self._spec, list(tensors.values()))

    def _input(self, name: str, spec: Any, ids: np.ndarray, real: np.ndarray) -> np.ndarray:
        match name:
            case "token_ids" | "input_ids":
                return ids
            case "padding_mask" | "attention_mask":
                return real
            case "position_ids":
                return np.indices(ids.shape)[1]
            case "vision_mask" | "audio_mask" | "segment_ids":
                return np.zeros_like(ids)
            case "pixel_values" if spec.shape[-1] is None:  # Gemma 4's patches.
                backbone = getattr(self._model, "backbone", self._model)
                return np.zeros((len(ids), 0, 1, 3 * backbone.vision_encoder.patch_size**2))
            case _ if name in _OTHER_MEDIA:
                return np.zeros((len(ids), 0, *(n or 1 for n in spec.shape[2:])))
        if name.startswith(("encoder_", "decoder_")):
            raise ValueError(ENCODER_DECODER.format(self._name))
        raise ValueError(
            f"Cannot fill the input {name!r} of `{self._name}`. Pass a function of the ids that "
            "does: `lambda ids: model({...})`."
        )


ENCODER_DECODER = (
    "`{}` has an encoder and a decoder, but a corpus is scored by a causal model. Give its "
    "logits for each pair of source and target to `Perplexity`, as docs/recipes.md shows."
)
