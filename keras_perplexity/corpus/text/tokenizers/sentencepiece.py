"""The adapter for a `SentencePieceProcessor`.

It has no markers, because SentencePiece never makes a special token of text.
"""

from typing import Any

from keras_perplexity.corpus.text.tokenizers import lost_text
from keras_perplexity.corpus.text.tokenizers.adapter import (
    SPACE_MARK,
    Adapter,
    Encoded,
    as_ids,
    piece_bytes,
)

# SentencePiece gives this id for a special token that the model does not have.
_ABSENT = -1


class SentencePieceAdapter(Adapter):
    def __init__(self, processor: Any) -> None:
        super().__init__()
        self._processor = processor
        self._lost_characters = lost_text.LostCharacters(self._is_lost)
        self.unknown_id = processor.unk_id()
        if processor.bos_id() != _ABSENT:
            self.bos_id = processor.bos_id()
        if processor.eos_id() != _ABSENT:
            self.eos_id = processor.eos_id()
        # The option `add_bos` cannot be read back, but it is all that an empty text can give.
        self.prefix = processor.encode("", out_type=int, add_eos=False)

    def encode(self, text: str) -> Encoded:
        ids = self._processor.encode(text, out_type=int, add_bos=False, add_eos=False)
        return Encoded(text, as_ids(ids))

    def lost_bytes(self, encoded: Encoded, plain_text: str) -> int:
        return self._unknown_bytes(encoded) + self._lost_characters.bytes_in(plain_text)

    def token_bytes(self) -> dict[int, int] | None:
        processor = self._processor
        has_byte_fallback = False
        lengths = {}
        for token_id in range(processor.get_piece_size()):
            if processor.is_control(token_id) or processor.is_unknown(token_id):
                lengths[token_id] = 0
            elif processor.is_byte(token_id):
                lengths[token_id] = 1
                has_byte_fallback = True
            else:
                lengths[token_id] = piece_bytes(processor.id_to_piece(token_id))

        has_space = processor.piece_to_id(SPACE_MARK) != self.unknown_id
        if has_byte_fallback and not has_space:
            # A space would fall back to the three bytes of its mark.
            return None
        return lengths

    def token_bytes_in(self, vocabulary: dict[str, int]) -> dict[int, int] | None:
        """Measure the tokens of a wrapper, which may renumber the pieces and add others."""
        piece_lengths = self.token_bytes()
        if piece_lengths is None:
            return None
        length_by_piece = {}
        for piece_id, length in piece_lengths.items():
            length_by_piece[self._processor.id_to_piece(piece_id)] = length
        lengths = {}
        for token, token_id in vocabulary.items():
            lengths[token_id] = length_by_piece.get(token, piece_bytes(token))
        return lengths

    def _unknown_bytes(self, encoded: Encoded) -> int:
        if self.unknown_id not in encoded.ids:
            return 0
        # As a piece, an unknown token is the text that it stands for.
        pieces = self._processor.encode(
            encoded.text, out_type=str, add_bos=False, add_eos=False, emit_unk_piece=False
        )
        total = 0
        for piece, token_id in zip(pieces, self._processor.piece_to_id(pieces), strict=True):
            if token_id == self.unknown_id:
                total += lost_text.bytes_without_spaces(piece)
        return total

    def _is_lost(self, character: str) -> bool:
        # Releases of SentencePiece before 0.2 do not show their normalizer.
        if not hasattr(self._processor, "normalize"):
            return False
        return lost_text.is_normalized_away(character, self._processor.normalize)
