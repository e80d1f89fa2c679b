"""The adapter for KerasHub's tokenizers."""

import unicodedata
from typing import Any

import numpy as np

from keras_perplexity.corpus.text.documents import read_ids
from keras_perplexity.corpus.text.tokenizers import lost_text
from keras_perplexity.corpus.text.tokenizers.adapter import (
    Adapter,
    Encoded,
    is_a,
    truncation_error,
)
from keras_perplexity.corpus.text.tokenizers.sentencepiece import SentencePieceAdapter

# These classes add nothing that their attributes do not tell of. Each model's own extends one.
BASE_CLASSES = (
    "BytePairTokenizer",
    "ByteTokenizer",
    "SentencePieceTokenizer",
    "UnicodeCodepointTokenizer",
    "WordPieceTokenizer",
)


class KerasHubAdapter(Adapter):
    def __init__(self, tokenizer: Any) -> None:
        super().__init__()
        self._tokenizer = tokenizer
        self._lost_characters = lost_text.LostCharacters(self._is_lost)
        self._sentencepiece: SentencePieceAdapter | None = None
        self._suffix_length = 0
        if is_a(tokenizer, "keras_hub", "SentencePieceTokenizer"):
            self._read_sentencepiece()
        if is_a(tokenizer, "keras_hub", "WordPieceTokenizer"):
            self.unknown_id = tokenizer.token_to_id(tokenizer.oov_token)

        self.bos_id = getattr(tokenizer, "start_token_id", self.bos_id)
        self.eos_id = getattr(tokenizer, "end_token_id", self.eos_id)
        special_tokens = set(tokenizer.special_tokens or ())
        special_tokens.update(getattr(tokenizer, "unsplittable_tokens", None) or ())
        if special_tokens:
            for token in special_tokens.intersection(tokenizer.get_vocabulary()):
                self.markers[tokenizer.token_to_id(token)] = token

    def encode(self, text: str) -> Encoded:
        ids = self._tokenize_whole(text)
        sequence_length = self._tokenizer.sequence_length
        if sequence_length and len(ids) > sequence_length:
            raise truncation_error(sequence_length)
        end = len(ids) - self._suffix_length
        return Encoded(text, ids[len(self.prefix) : end])

    def lost_bytes(self, encoded: Encoded, plain_text: str) -> int:
        if self._sentencepiece is not None:
            return self._sentencepiece.lost_bytes(encoded, plain_text)
        if self.unknown_id is not None and self.unknown_id in encoded.ids:
            return lost_text.missing_bytes(plain_text, self._spell_word_pieces(encoded.ids))
        return self._lost_characters.bytes_in(plain_text)

    def token_bytes(self) -> dict[int, int] | None:
        lengths = None
        if self._sentencepiece is not None:
            lengths = self._sentencepiece.token_bytes()
        elif is_a(self._tokenizer, "keras_hub", "BytePairTokenizer"):
            vocabulary = self._tokenizer.vocabulary
            marks_words = any(token.endswith("</w>") for token in vocabulary)
            if not marks_words:
                # A byte-level token has one letter for each byte.
                lengths = {token_id: len(token) for token, token_id in vocabulary.items()}
        if lengths is None:
            return None
        return lengths | dict.fromkeys(self.markers, 0)

    def _read_sentencepiece(self) -> None:
        import sentencepiece  # KerasHub depends on it, but this package does not.

        processor = sentencepiece.SentencePieceProcessor(model_proto=self._tokenizer.proto)
        self._sentencepiece = SentencePieceAdapter(processor)
        self.bos_id = self._sentencepiece.bos_id
        self.eos_id = self._sentencepiece.eos_id
        self.unknown_id = self._sentencepiece.unknown_id
        if self._tokenizer.add_bos:
            self.prefix = [processor.bos_id()]
        if self._tokenizer.add_eos:
            self._suffix_length = 1

    def _tokenize_whole(self, text: str) -> np.ndarray:
        """Padding has no mask, and may have the id of real text, so it is turned off meanwhile."""
        tokenizer = self._tokenizer
        sequence_length = tokenizer.sequence_length
        if sequence_length is None:
            return read_ids(tokenizer(text)).values
        try:
            tokenizer.sequence_length = None
            return read_ids(tokenizer(text)).values
        finally:
            tokenizer.sequence_length = sequence_length

    def _spell_word_pieces(self, ids: np.ndarray) -> str:
        pieces = []
        for token_id in ids.tolist():
            if token_id != self.unknown_id and token_id not in self.markers:
                piece = self._tokenizer.id_to_token(token_id)
                pieces.append(piece.removeprefix(self._tokenizer.suffix_indicator))
        return "".join(pieces)

    def _is_lost(self, character: str) -> bool:
        if getattr(self._tokenizer, "lowercase", False) and character != character.lower():
            return True
        if getattr(self._tokenizer, "strip_accents", False):
            parts = unicodedata.normalize("NFD", character)
            return any(unicodedata.category(part) == "Mn" for part in parts)
        return False
