"""Turns a document, and any prompt, into the ids that are fed and the ones that are scored."""

import hashlib
from typing import Any, NamedTuple

import numpy as np

from keras_perplexity._core.labels import to_ids
from keras_perplexity.corpus.report.protocol import Protocol
from keras_perplexity.corpus.text.documents import Ids
from keras_perplexity.corpus.text.tokenizers import Tokenizer

# Any JSON reader holds an integer of 48 bits exactly.
_HASH_BYTES = 6


class Tokenized(NamedTuple):
    ids: np.ndarray
    """With the BOS, if there is one."""
    scored: np.ndarray
    """Whether each id counts. The first is always True, although nothing predicts it."""
    facts: dict[str, int]
    """What a report keeps: hashes that identify the document, and the size of its text."""


class _Joined(NamedTuple):
    """A prompt and a document as one sequence, before a BOS is added."""

    ids: np.ndarray
    scored: np.ndarray
    prompt_length: int
    has_bos: bool
    facts: dict[str, int]


def to_sequence(
    prompt: Any, document: str | Ids, tokenizer: Tokenizer | None, protocol: Protocol
) -> Tokenized:
    """Return the sequence of a document. The prompt is None, or of the document's kind."""
    bos_id = protocol.bos_token_id
    if isinstance(document, Ids):
        joined = _join_ids(prompt, document, bos_id)
    elif tokenizer is None:
        raise ValueError("Text needs `tokenizer`, a callable from a string to its ids.")
    else:
        joined = _join_text(prompt, document, tokenizer, bos_id)

    ids = _checked_copy(joined.ids, protocol.vocabulary_size)
    scored = joined.scored
    if bos_id is None:
        if prompt is not None and len(ids) and joined.prompt_length == 0:
            raise ValueError(
                "No token of the prompt comes before the completion's first, so that cannot be "
                "scored. Pass `bos_token_id`."
            )
    elif not joined.has_bos:
        ids = _prepend(bos_id, ids)
        scored = _prepend(True, scored)
    # No window scores the first id. It is always marked alike, so that it cannot change the hash.
    scored[:1] = True

    ids_hash = _hash_ids(ids, scored, has_bos=bos_id is not None)
    return Tokenized(ids, scored, joined.facts | {"ids_hash": ids_hash})


def _join_ids(prompt: Ids | None, document: Ids, bos_id: int | None) -> _Joined:
    ids = document.values
    prompt_length = 0
    if prompt is not None:
        ids = np.concatenate([prompt.values, ids])
        prompt_length = len(prompt.values)

    scored = _scored_after(prompt_length, len(ids))
    if document.labelled is not None:
        scored[prompt_length:] = document.labelled
    # Ids have no text that could tell otherwise, so a first id that equals the BOS is the BOS.
    has_bos = len(ids) > 0 and ids[0] == bos_id
    return _Joined(ids, scored, prompt_length, has_bos, facts={})


def _join_text(
    prompt: str | None, document: str, tokenizer: Tokenizer, bos_id: int | None
) -> _Joined:
    identifying_text = document
    if prompt is not None:
        # The length tells apart two pairs that split the same text at different places.
        identifying_text = f"{len(prompt)}:{prompt}{document}"
    text_hash = _hash(identifying_text.encode())

    tokenized = tokenizer.tokenize(prompt or "", document, bos_id)
    scored = _scored_after(tokenized.prompt_length, len(tokenized.ids))
    facts = {"text_hash": text_hash, **tokenized.size._asdict()}
    return _Joined(tokenized.ids, scored, tokenized.prompt_length, tokenized.has_bos, facts)


def _scored_after(prompt_length: int, length: int) -> np.ndarray:
    scored = np.ones(length, "bool")
    scored[:prompt_length] = False
    return scored


def _prepend(first: int | bool, values: np.ndarray) -> np.ndarray:
    longer = np.empty(len(values) + 1, values.dtype)
    longer[0] = first
    longer[1:] = values
    return longer


def _checked_copy(given: np.ndarray, vocabulary_size: int) -> np.ndarray:
    """Return a private copy: windows wait for their batch, and a reader may reuse its buffer."""
    ids = np.array(to_ids(given))
    is_wrong = (ids < 0) | (ids >= vocabulary_size)
    if np.count_nonzero(is_wrong):
        position = is_wrong.argmax()
        raise ValueError(
            f"{given[position]} at position {position} is not an id in the model's vocabulary "
            f"of {vocabulary_size}. Use the model's own tokenizer, and leave out padding. If "
            "the model returns hidden states of that width, pass its output layer as `head`."
        )
    return ids


def _hash_ids(ids: np.ndarray, scored: np.ndarray, *, has_bos: bool) -> int:
    """Hash the ids after the BOS, and which are scored. Saved reports rely on this exact form."""
    # An unscored id is inverted. That makes it negative, and so unlike any scored one.
    marked = ids
    if np.count_nonzero(scored) < len(scored):
        marked = np.where(scored, ids, ~ids)
    if has_bos:
        marked = marked[1:]
    return _hash(marked.astype("<i4").tobytes())


def _hash(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=_HASH_BYTES).digest())
