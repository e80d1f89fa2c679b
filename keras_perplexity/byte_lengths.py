"""`token_bytes`: the table that `BitsPerByte` needs, from a tokenizer's vocabulary."""

import json
import re
from typing import Any

import numpy as np

from keras_perplexity._core.arguments import integer

_BYTE_PIECE = re.compile(r"<0x[0-9A-F]{2}>")


def token_bytes(tokenizer: Any, vocabulary_size: int | None = None) -> np.ndarray:
    """Return how many bytes of UTF-8 text each token stands for. Special tokens get 0.

    Decoding each token alone would not tell, as a token may hold part of a character.

    Args:
        tokenizer: A byte-level BPE or SentencePiece tokenizer, of transformers, `tokenizers`,
            `sentencepiece` or KerasHub.
        vocabulary_size: The model's number of classes, if that is more than the tokenizer's.
    """
    tokenizer = getattr(tokenizer, "tokenizer", tokenizer)  # A KerasHub preprocessor.
    core = getattr(tokenizer, "backend_tokenizer", getattr(tokenizer, "sp_model", tokenizer))
    if hasattr(core, "to_str"):
        lengths = _of_tokenizers(core)
    elif hasattr(core, "id_to_piece") or getattr(core, "proto", None):
        lengths = _of_sentencepiece(core)
    elif hasattr(core, "merges") and hasattr(core, "unsplittable_tokens"):  # KerasHub's BPE.
        special, vocabulary = set(core.unsplittable_tokens or ()), core.vocabulary
        spells_word_ends = any(token.endswith("</w>") for token in vocabulary)
        lengths = {i: len(token) * (token not in special) for token, i in vocabulary.items()}
        lengths = {} if spells_word_ends else lengths
    else:
        lengths = {}
    if not lengths:
        raise ValueError(
            f"Cannot measure the tokens of this {type(tokenizer).__name__}: only byte-level BPE "
            "and SentencePiece keep every byte of a text, spaces included. `evaluate_corpus` "
            "gives bits per byte for any tokenizer."
        )
    for name in ("all_special_ids", "special_token_ids"):
        lengths |= {i: 0 for i in getattr(tokenizer, name, ()) if i is not None}
    size = max(lengths) + 1
    if vocabulary_size is not None:  # Special tokens past the model's classes can be left out.
        needed = max(i for i, length in lengths.items() if length) + 1
        size = integer(vocabulary_size, "vocabulary_size", needed)
    return np.array([lengths.get(i, 0) for i in range(size)], "int32")


def _of_tokenizers(tokenizer: Any) -> dict[int, int]:
    spec = json.loads(tokenizer.to_str())
    model, decoder = spec["model"], json.dumps(spec["decoder"], ensure_ascii=False)
    vocabulary = tokenizer.get_vocab(with_added_tokens=False)
    if model.get("end_of_word_suffix") or model.get("continuing_subword_prefix"):
        return {}
    if '"ByteLevel"' in decoder + json.dumps(spec["pre_tokenizer"]):  # A character for each byte.
        lengths = {i: len(token) for token, i in vocabulary.items()}
    elif "▁" in decoder + json.dumps(spec["pre_tokenizer"], ensure_ascii=False):
        has_bytes = model.get("byte_fallback") or "ByteFallback" in decoder
        lengths = {
            i: 1 if has_bytes and _BYTE_PIECE.fullmatch(token) else _piece_length(token)
            for token, i in vocabulary.items()
        }
    else:
        return {}
    for added in spec["added_tokens"]:
        lengths[added["id"]] = 0 if added["special"] else _piece_length(added["content"])
    unknown = vocabulary.get(model.get("unk_token"), model.get("unk_id"))
    return lengths if unknown is None else lengths | {unknown: 0}


def _of_sentencepiece(processor: Any) -> dict[int, int]:
    if not hasattr(processor, "id_to_piece"):
        import sentencepiece  # KerasHub depends on it.

        processor = sentencepiece.SentencePieceProcessor(model_proto=processor.proto)

    def length(i: int) -> int:
        if processor.is_control(i) or processor.is_unknown(i):
            return 0
        return 1 if processor.is_byte(i) else _piece_length(processor.id_to_piece(i))

    return {i: length(i) for i in range(processor.get_piece_size())}


def _piece_length(piece: str) -> int:
    return len(piece.replace("▁", " ").encode())
