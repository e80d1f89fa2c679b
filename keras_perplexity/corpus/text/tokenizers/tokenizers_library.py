"""The adapter for Hugging Face's library `tokenizers`, on which most of transformers' run."""

import bisect
import json
import re
from typing import Any

import numpy as np

from keras_perplexity.corpus.text.tokenizers import lost_text
from keras_perplexity.corpus.text.tokenizers.adapter import (
    SPACE_MARK,
    Adapter,
    Encoded,
    as_ids,
    piece_bytes,
    truncation_error,
)

# This id is in no vocabulary. It stands for the text, when we ask what is put around a text.
PLACEHOLDER_ID = 2**31 - 1

_BYTE_PIECE = re.compile(r"<0x[0-9A-F]{2}>")
_UNKNOWN_ID_FIELD = re.compile(rb'"unk_id":\s*(\d+)')


class TokenizersAdapter(Adapter):
    """Such a tokenizer names a BOS or an EOS only by putting it around each text."""

    def __init__(self, tokenizer: Any) -> None:
        super().__init__()
        self._tokenizer = tokenizer
        self._lost_characters = lost_text.LostCharacters(self._is_lost)
        self.unknown_id = self._find_unknown_id()
        for token_id, token in tokenizer.get_added_tokens_decoder().items():
            if token.special:
                self.markers[token_id] = token.content

        template = self._template()
        text_position = template.index(PLACEHOLDER_ID)
        self.prefix = template[:text_position]
        suffix = template[text_position + 1 :]
        if self.prefix:
            self.bos_id = self.prefix[0]
        if suffix:
            self.eos_id = suffix[-1]

    def encode(self, text: str) -> Encoded:
        encoding = self._tokenizer.encode(text, add_special_tokens=False)
        if self._tokenizer.truncation is not None and encoding.overflowing:
            raise truncation_error(self._tokenizer.truncation["max_length"])
        padding = self._tokenizer.padding
        if padding is not None:
            token_count = sum(encoding.attention_mask)
            encoding.truncate(token_count, direction=padding["direction"])
        return Encoded(text, as_ids(encoding.ids), encoding)

    def count_tokens_before(self, encoded: Encoded, position: int) -> int | None:
        token_ends = [end for _, end in encoded.encoding.offsets]
        return bisect.bisect_right(token_ends, position)

    def lost_bytes(self, encoded: Encoded, plain_text: str) -> int:
        return self._unknown_bytes(encoded) + self._lost_characters.bytes_in(plain_text)

    def token_bytes(self) -> dict[int, int] | None:
        description = json.loads(self._tokenizer.to_str())
        lengths = self._vocabulary_bytes(description)
        if lengths is None:
            return None
        is_byte_level = _is_byte_level(description)
        for token in description["added_tokens"]:
            if is_byte_level:
                # Here "▁" is a character like any other, and does not stand for a space.
                lengths[token["id"]] = len(token["content"].encode())
            else:
                lengths[token["id"]] = piece_bytes(token["content"])
        for token_id in self.markers:
            lengths[token_id] = 0
        if self.unknown_id is not None:
            lengths[self.unknown_id] = 0
        return lengths

    def _template(self) -> list[int]:
        """Return the ids that the post-processor makes of a text of one placeholder."""
        post_processor = self._tokenizer.post_processor
        if post_processor is None:
            return [PLACEHOLDER_ID]
        # Padding an empty encoding is the only way to make one with an id of our choice.
        encoding = self._tokenizer.encode("", add_special_tokens=False)
        encoding.truncate(0)
        encoding.pad(1, pad_id=PLACEHOLDER_ID)
        return post_processor.process(encoding).ids

    def _find_unknown_id(self) -> int | None:
        model = self._tokenizer.model
        if hasattr(model, "unk_token"):
            if model.unk_token is None:
                return None
            return self._tokenizer.token_to_id(model.unk_token)
        # A Unigram model tells it only in its JSON, all of which would be slow to parse.
        field = _UNKNOWN_ID_FIELD.search(model.__getstate__())
        if field is None:
            return None
        return int(field.group(1))

    def _unknown_bytes(self, encoded: Encoded) -> int:
        if self.unknown_id is None:
            return 0
        total = 0
        for index in np.flatnonzero(encoded.ids == self.unknown_id).tolist():
            start, end = encoded.encoding.token_to_chars(index)
            unknown_text = encoded.text[start:end]
            is_marker = unknown_text.strip() == self.markers.get(self.unknown_id)
            if not is_marker:
                total += lost_text.bytes_without_spaces(unknown_text)
        return total

    def _is_lost(self, character: str) -> bool:
        normalizer = self._tokenizer.normalizer
        if normalizer is None:
            return self._is_skipped(character)
        if lost_text.is_normalized_away(character, normalizer.normalize_str):
            return True
        return self._is_skipped(normalizer.normalize_str(character))

    def _is_skipped(self, text: str) -> bool:
        """BPE without an unknown token silently skips the letters that it does not know."""
        model = self._tokenizer.model
        if self.unknown_id is not None or type(model).__name__ != "BPE":
            return False
        words = [text]
        if self._tokenizer.pre_tokenizer is not None:
            words = [word for word, _ in self._tokenizer.pre_tokenizer.pre_tokenize_str(text)]
        for word in words:
            spelled = "".join(token.value for token in model.tokenize(word))
            if len(spelled) < len(word):
                return True
        return False

    def _vocabulary_bytes(self, description: dict[str, Any]) -> dict[int, int] | None:
        model = description["model"]
        marks_words = model.get("end_of_word_suffix") or model.get("continuing_subword_prefix")
        if marks_words:
            return None
        vocabulary = self._tokenizer.get_vocab(with_added_tokens=False)
        if _is_byte_level(description):
            # A byte-level token has one letter for each byte.
            return {token_id: len(token) for token, token_id in vocabulary.items()}
        steps_as_text = _steps_as_text(description)
        if SPACE_MARK not in steps_as_text:
            return None

        has_byte_fallback = model.get("byte_fallback") or "ByteFallback" in steps_as_text
        if has_byte_fallback and SPACE_MARK not in vocabulary:
            # A space would fall back to the three bytes of its mark.
            return None
        lengths = {}
        for token, token_id in vocabulary.items():
            if has_byte_fallback and _BYTE_PIECE.fullmatch(token):
                lengths[token_id] = 1
            else:
                lengths[token_id] = piece_bytes(token)
        return lengths


def _is_byte_level(description: dict[str, Any]) -> bool:
    return '"ByteLevel"' in _steps_as_text(description)


def _steps_as_text(description: dict[str, Any]) -> str:
    """Return the pre-tokenizer and the decoder as JSON, in which nested steps can be searched."""
    steps = [description["pre_tokenizer"], description["decoder"]]
    return json.dumps(steps, ensure_ascii=False)
