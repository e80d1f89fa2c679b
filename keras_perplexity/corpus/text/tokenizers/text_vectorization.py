"""The adapter for Keras's `TextVectorization` layer."""

import functools
from typing import Any

import keras
import numpy as np

from keras_perplexity.corpus.text.documents import read_ids
from keras_perplexity.corpus.text.tokenizers import lost_text
from keras_perplexity.corpus.text.tokenizers.adapter import Adapter, Encoded, truncation_error

# The layer's vocabulary always begins with the padding, 0, and then this.
_UNKNOWN_ID = 1


class TextVectorizationAdapter(Adapter):
    def __init__(self, layer: Any) -> None:
        super().__init__()
        self._layer = layer
        self._config = layer.get_config()
        if self._config["output_mode"] != "int":
            raise ValueError(
                '`TextVectorization` gives ids only with `output_mode="int"`. Received: '
                f"output_mode={self._config['output_mode']!r}"
            )
        self.unknown_id = _UNKNOWN_ID
        self._words = [str(word) for word in layer.get_vocabulary()]
        self._words[_UNKNOWN_ID] = ""

    def encode(self, text: str) -> Encoded:
        ids = _tokenize(self._layer, text)
        length = self._config["output_sequence_length"]
        if length is None:
            return Encoded(text, ids)
        ids = np.trim_zeros(ids, trim="b")
        if len(ids) == length and len(_tokenize(self._layer_without_length, text)) > length:
            raise truncation_error(length)
        return Encoded(text, ids)

    def lost_bytes(self, encoded: Encoded, plain_text: str) -> int:
        spelled = "".join([self._words[token_id] for token_id in encoded.ids.tolist()])
        if callable(self._config["split"]):
            # The function may split at any punctuation, which then takes the place of spaces.
            plain_text = "".join(filter(str.isalnum, plain_text))
        return lost_text.missing_bytes(plain_text, spelled)

    @functools.cached_property
    def _layer_without_length(self) -> Any:
        """A layer that cuts a text into as many tokens, and keeps them all."""
        return keras.layers.TextVectorization(
            standardize=self._config["standardize"],
            split=self._config["split"],
            ngrams=self._config["ngrams"],
            vocabulary=self._layer.get_vocabulary(),
        )


def _tokenize(layer: Any, text: str) -> np.ndarray:
    # The layer cannot pad a lone string that has no tokens, but it can pad a batch of one.
    return read_ids(layer([text])).values.astype("int32")
