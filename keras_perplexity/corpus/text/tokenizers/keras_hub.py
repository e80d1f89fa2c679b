"""The adapters for KerasHub's tokenizers, one for each base class that a model's own extends."""

import abc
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


def adapter_for(tokenizer: Any) -> Adapter | None:
    """Return None unless the tokenizer is of a class whose attributes tell all that it adds."""
    adapter_classes: dict[str, type[_HubAdapter]] = {
        "BytePairTokenizer": _BytePairAdapter,
        "ByteTokenizer": _ByteAdapter,
        "SentencePieceTokenizer": _SentencePieceAdapter,
        "UnicodeCodepointTokenizer": _CodePointAdapter,
        "WordPieceTokenizer": _WordPieceAdapter,
    }
    for class_name, adapter_class in adapter_classes.items():
        if is_a(tokenizer, "keras_hub", class_name):
            return adapter_class(tokenizer)
    return None


class _HubAdapter(Adapter):
    """What all of them share: named special tokens, and a `sequence_length` that pads and cuts."""

    def __init__(self, tokenizer: Any) -> None:
        super().__init__()
        self._tokenizer = tokenizer
        self._suffix_length = 0
        self.bos_id = getattr(tokenizer, "start_token_id", None)
        self.eos_id = getattr(tokenizer, "end_token_id", None)
        self._add_markers(tokenizer.special_tokens)

    def encode(self, text: str) -> Encoded:
        ids = self._tokenize_whole(text)
        sequence_length = self._tokenizer.sequence_length
        if sequence_length and len(ids) > sequence_length:
            raise truncation_error(sequence_length)
        end = len(ids) - self._suffix_length
        return Encoded(text, ids[len(self.prefix) : end])

    def _add_markers(self, special_tokens: list[str] | None) -> None:
        if not special_tokens:
            return
        for token in set(special_tokens).intersection(self._tokenizer.get_vocabulary()):
            self.markers[self._tokenizer.token_to_id(token)] = token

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


class _BytePairAdapter(_HubAdapter):
    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer)
        self._add_markers(getattr(tokenizer, "unsplittable_tokens", None))

    def token_bytes(self) -> dict[int, int] | None:
        vocabulary = self._tokenizer.vocabulary
        marks_word_ends = any(token.endswith("</w>") for token in vocabulary)
        if marks_word_ends:
            return None
        # A byte-level token has one letter for each byte.
        lengths = {token_id: len(token) for token, token_id in vocabulary.items()}
        return lengths | dict.fromkeys(self.markers, 0)


class _SentencePieceAdapter(_HubAdapter):
    def __init__(self, tokenizer: Any) -> None:
        import sentencepiece  # KerasHub depends on it, but this package does not.

        super().__init__(tokenizer)
        processor = sentencepiece.SentencePieceProcessor(model_proto=tokenizer.proto)
        self._sentencepiece = SentencePieceAdapter(processor)
        self.bos_id = getattr(tokenizer, "start_token_id", self._sentencepiece.bos_id)
        self.eos_id = getattr(tokenizer, "end_token_id", self._sentencepiece.eos_id)
        # A model's tokenizer may renumber the pieces, as XLM-RoBERTa's does.
        unknown_piece = processor.id_to_piece(processor.unk_id())
        self.unknown_id = tokenizer.token_to_id(unknown_piece)
        if tokenizer.add_bos:
            self.prefix = [processor.bos_id()]
        if tokenizer.add_eos:
            self._suffix_length = 1

    def lost_bytes(self, encoded: Encoded, plain_text: str) -> int:
        if self.unknown_id in encoded.ids:
            # SentencePiece finds unknown tokens only by its own ids.
            encoded = self._sentencepiece.encode(encoded.text)
        return self._sentencepiece.lost_bytes(encoded, plain_text)

    def token_bytes(self) -> dict[int, int] | None:
        tokens = self._tokenizer.get_vocabulary()
        vocabulary = {token: token_id for token_id, token in enumerate(tokens)}
        lengths = self._sentencepiece.token_bytes_in(vocabulary)
        if lengths is None:
            return None
        return lengths | dict.fromkeys(self.markers, 0)


class _WordPieceAdapter(_HubAdapter):
    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer)
        self.unknown_id = tokenizer.token_to_id(tokenizer.oov_token)
        # The attribute `special_tokens` leaves out those that the user gave to the constructor.
        self._add_markers(tokenizer.get_config().get("special_tokens"))

    def encode(self, text: str) -> Encoded:
        encoded = super().encode(text)
        if not self._tokenizer.split:
            is_one_unknown_word = encoded.ids.tolist() == [self.unknown_id]
            if is_one_unknown_word and len(text.split()) > 1:
                raise ValueError(
                    "With `split=False`, `WordPieceTokenizer` takes a whole text for one unknown "
                    "word. Use `split=True`, or pass a function that splits the text first."
                )
        return encoded

    def lost_bytes(self, encoded: Encoded, plain_text: str) -> int:
        pieces = []
        for token_id in encoded.ids.tolist():
            if token_id != self.unknown_id and token_id not in self.markers:
                piece = self._tokenizer.id_to_token(token_id)
                pieces.append(piece.removeprefix(self._tokenizer.suffix_indicator))
        return lost_text.missing_bytes(plain_text, spelled="".join(pieces))


class _CharacterAdapter(_HubAdapter):
    """A tokenizer that takes one character at a time, so each can be tried alone.

    By default it folds case, and it may give one id to all characters past its vocabulary.
    """

    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer)
        self._lost_characters = lost_text.LostCharacters(self._is_lost)

    def lost_bytes(self, encoded: Encoded, plain_text: str) -> int:
        return self._lost_characters.bytes_in(plain_text)

    @abc.abstractmethod
    def _spell(self, ids: list[int]) -> str:
        """Return the text that the ids stand for."""

    def _is_lost(self, character: str) -> bool:
        return lost_text.is_normalized_away(character, self._round_trip)

    def _round_trip(self, text: str) -> str:
        return self._spell(self._tokenize_whole(text).tolist())


class _ByteAdapter(_CharacterAdapter):
    def token_bytes(self) -> dict[int, int] | None:
        changes_text = self._tokenizer.lowercase or self._tokenizer.normalization_form
        if changes_text:
            return None
        return dict.fromkeys(range(self._tokenizer.vocabulary_size()), 1)

    def _spell(self, ids: list[int]) -> str:
        return bytes(ids).decode()


class _CodePointAdapter(_CharacterAdapter):
    def _spell(self, ids: list[int]) -> str:
        return "".join(map(chr, ids))
