"""The adapter for a Keras model: it asks the model's inputs and layers."""

import functools
from typing import Any

import keras
import numpy as np

from keras_perplexity._backends import Array, backend
from keras_perplexity._backends.arrays import SIXTEEN_BIT_FLOATS
from keras_perplexity._keras import graph, internals
from keras_perplexity.corpus.models.adapters.base import (
    ModelAdapter,
    SplitModel,
    encoder_decoder_error,
)
from keras_perplexity.corpus.models.adapters.keras_calls import calls_of
from keras_perplexity.corpus.models.heads import Head, LazyHead
from keras_perplexity.corpus.models.runtimes import runtime
from keras_perplexity.corpus.models.runtimes.base import ChangedVariables, CompiledCall


class KerasAdapter(ModelAdapter):
    def __init__(self, model: keras.Model, name: str) -> None:
        super().__init__(model, name)
        layers = internals.all_layers(model)
        for layer in layers:
            if getattr(layer, "stateful", False):
                raise ValueError(
                    f"`{name}` has the stateful layer `{layer.name}`, which would carry each "
                    "document into the next. Copy its weights to a model with `stateful=False`."
                )
        self._calls = calls_of(model)
        self._changed_variables: ChangedVariables = {}
        self._input_structure = graph.graph_inputs(model)
        self._inputs = _by_name(self._input_structure)
        self._read_fixed_shape()
        self.default_context_length = self.fixed_length
        self.computes_in_16_bits = any(x.compute_dtype in SIXTEEN_BIT_FLOATS for x in layers)

        # These layers and attributes are KerasHub's, but any Keras model may hold them.
        self.positions = _shortest(layers, "PositionEmbedding", "sequence_length")
        self.max_padded_length = _shortest(
            layers, "Phi3SuScaledRotaryEmbedding", "pretraining_sequence_length"
        )
        token_embedding = getattr(getattr(model, "backbone", model), "token_embedding", None)
        self.input_vocab_size = getattr(token_embedding, "input_dim", None)

    def call(self, ids: np.ndarray, padding_mask: np.ndarray, **options: Any) -> Any:
        return self._run(self._calls.whole, ids, padding_mask)

    def split(self, ids: np.ndarray) -> SplitModel | None:
        """The proof is the model's graph, which lists every operation after the hidden states."""
        parts = self._calls.parts
        if parts is None or len(self.model.outputs) > 1:
            return None
        if any(map(graph.has_call_hooks, [self.model, *parts.split.layers])):
            return None
        body = functools.partial(self._run, parts.body)
        if parts.split.rounds_to_16_bits:
            # A `LazyHead` would skip that rounding, so the model's own layers make the logits.
            return SplitModel(body, Head(functools.partial(parts.head, self._changed_variables)))
        hidden = body(ids, np.ones(ids.shape, "bool"))
        return SplitModel(body, LazyHead(parts.split.factors(hidden)))

    def _read_fixed_shape(self) -> None:
        if not self._inputs:
            return
        names_of_ids = [name for name in _NAMES_OF_IDS if name in self._inputs]
        ids = self._inputs[next(iter(names_of_ids or self._inputs))]
        # A `Sequential` without an `Input` notes the shape of its first batch, with a float dtype.
        # That cannot be told from a float `Input`, so the model is asked for another shape.
        may_be_noted = isinstance(self.model, keras.Sequential) and "int" not in ids.dtype
        if may_be_noted and self._takes_longer_input(ids):
            return
        self.fixed_rows = ids.shape[0]
        if len(ids.shape) > 1:
            self.fixed_length = ids.shape[1]

    def _takes_longer_input(self, ids: keras.KerasTensor) -> bool:
        if len(ids.shape) < 2 or ids.shape[1] is None:
            return True
        longer_shape = (1, ids.shape[1] + 1)
        try:
            self.call(np.zeros(longer_shape, "int32"), np.ones(longer_shape, "bool"))
        except Exception:
            return False
        return True

    def _run(self, call: CompiledCall, ids: np.ndarray, padding_mask: np.ndarray) -> Any:
        """Pad the ids to any shape that the model demands, and cut its output back."""
        rows, length = ids.shape
        missing_rows = (self.fixed_rows or rows) - rows
        missing_length = (self.fixed_length or length) - length
        if missing_rows == 0 and missing_length == 0:
            return call(self._changed_variables, self._make_inputs(ids, padding_mask))
        padding = [(0, missing_rows), (0, missing_length)]
        padding_mask = np.pad(padding_mask, padding)
        padding_mask[:, 0] = True  # Some models give NaN for a row that is all masked.
        inputs = self._make_inputs(np.pad(ids, padding), padding_mask)
        output = call(self._changed_variables, inputs)
        return keras.tree.map_structure(lambda x: x[:rows, :length], output)

    def _make_inputs(self, ids: np.ndarray, padding_mask: np.ndarray) -> Any:
        """Return tensors in the structure of the model's inputs."""
        tensors: dict[str, Array] = {}
        if len(self._inputs) <= 1:  # The only input takes the ids, whatever its name.
            tensor = runtime.to_model_input(ids, self.model)
            if not isinstance(self._input_structure, dict):
                return tensor
            return dict.fromkeys(self._inputs, tensor)
        for name, spec in self._inputs.items():
            values = self._fill_input(name, spec, ids, padding_mask)
            tensors[name] = backend.to_tensor(values.astype(spec.dtype))
        if isinstance(self._input_structure, dict):
            return tensors
        return keras.tree.pack_sequence_as(self._input_structure, list(tensors.values()))

    def _fill_input(
        self, name: str, spec: keras.KerasTensor, ids: np.ndarray, padding_mask: np.ndarray
    ) -> np.ndarray:
        """Return the values of one input, by the names of KerasHub and transformers."""
        if name in _NAMES_OF_IDS:
            return ids
        if name in ("padding_mask", "attention_mask"):
            return padding_mask
        if name == "position_ids":
            rows, length = ids.shape
            return np.tile(np.arange(length), (rows, 1))
        if name in ("segment_ids", "vision_mask", "audio_mask"):
            return np.zeros_like(ids)
        # Gemma 3n fails on zero clips of audio. It gets a silent one, to which no token refers.
        if name == "input_features":
            return np.zeros((len(ids), 1, _SILENT_FRAMES, spec.shape[-1]))
        if name == "input_features_mask":
            return np.zeros((len(ids), 1, _SILENT_FRAMES))
        if name in _OTHER_MEDIA:
            return np.zeros((len(ids), 0, *self._media_item_shape(name, spec)))
        if name.startswith(("encoder_", "decoder_")):
            raise encoder_decoder_error(self.name)
        raise ValueError(
            f"Cannot fill the input {name!r} of `{self.name}`. Pass a function of the ids that "
            "does: `lambda ids: model({...})`."
        )

    def _media_item_shape(self, name: str, spec: keras.KerasTensor) -> tuple[int, ...]:
        """Return the shape of one image or clip, of which each row gets none."""
        _, _, *item_shape = spec.shape
        if name == "pixel_values" and item_shape[-1] is None:  # These are Gemma 4's patches.
            backbone = getattr(self.model, "backbone", self.model)
            item_shape[-1] = _COLOUR_CHANNELS * backbone.vision_encoder.patch_size**2
        return tuple(size or 1 for size in item_shape)


_NAMES_OF_IDS = ("token_ids", "input_ids")
# What KerasHub's multimodal models take besides text, with an axis that counts the items of a row.
_OTHER_MEDIA = {
    *("images", "pixel_values", "pixel_position_ids", "image_grid_thw", "vision_indices"),
    *("audio_mel", "audio_mel_mask", "audio_indices"),
}
_COLOUR_CHANNELS = 3
_SILENT_FRAMES = 16


def _by_name(input_structure: Any) -> dict[str, keras.KerasTensor]:
    if isinstance(input_structure, dict):
        return input_structure
    return {x.name: x for x in keras.tree.flatten(input_structure) if x is not None}


def _shortest(layers: list[keras.Layer], class_name: str, attribute: str) -> int | None:
    """Return the least value of a length, among the layers of a class that is not imported."""
    lengths = [getattr(x, attribute) for x in layers if type(x).__name__ == class_name]
    return min(lengths, default=None)
