"""Turns documents, and any prompts, into the ids that are fed and the ones that are scored."""

import hashlib
from typing import Any, NamedTuple

import numpy as np

from keras_perplexity._core.labels import to_ids
from keras_perplexity.corpus.report.protocol import Protocol
from keras_perplexity.corpus.text.documents import Ids
from keras_perplexity.corpus.text.tokenizers import Tokenizer


class Tokenized(NamedTuple):
    ids: np.ndarray
    """With the BOS, if there is one."""
    scored: np.ndarray
    facts: dict[str, int]
    """What a report keeps: hashes that identify the document, and the size of its text."""


def to_sequence(
    prompt: Any, document: str | Ids, tokenizer: Tokenizer | None, protocol: Protocol
) -> Tokenized:
    facts, skipped, labelled = {}, 0, None
    if isinstance(document, Ids):
        given, labelled = document
        if prompt is not None:
            given, skipped = np.concatenate([prompt.values, given]), len(prompt.values)
    elif tokenizer is None:
        raise ValueError("Text needs `tokenizer`, a callable from a string to its ids.")
    else:
        encoded = document.encode()
        before = b"" if prompt is None else f"{len(prompt)}:{prompt}".encode()
        facts["text_hash"], facts["bytes"] = _hash(before + encoded), len(encoded)
        facts["words"], facts["characters"] = len(document.split()), len(document)
        if prompt is None:
            given = tokenizer(document)
        else:
            given, skipped = tokenizer.with_prompt(prompt, document)
    ids, bos = _checked(given, protocol.vocabulary_size), protocol.bos_token_id
    if bos is not None and (not len(ids) or ids[0] != bos):
        ids, skipped = np.concatenate([np.array([bos], "int32"), ids]), skipped + 1
    if prompt is not None and bos is None and len(ids) and not skipped:
        raise ValueError(
            "No token of the prompt comes before the completion's first, so that cannot be "
            "scored. Pass `bos_token_id`."
        )
    marked, scored = ids, np.ones(len(ids), "bool")
    if labelled is not None or prompt is not None:
        if labelled is not None:
            scored[len(ids) - len(labelled) :] = labelled
        scored[:skipped], scored[:1] = False, True  # The first has no window to score it.
        marked = np.where(scored, ids, ~ids)
    facts["ids_hash"] = _hash(marked[int(bos is not None) :].astype("<i4").tobytes())
    return Tokenized(ids, scored, facts)


def _checked(given: np.ndarray, vocabulary_size: int) -> np.ndarray:
    """Return a private copy: windows wait for their batch, and a reader may reuse its buffer."""
    ids = np.array(to_ids(given))
    if (wrong := np.flatnonzero(ids.view("uint32") >= vocabulary_size)).size:
        raise ValueError(
            f"{given[wrong[0]]} at position {wrong[0]} is not an id in the model's vocabulary "
            f"of {vocabulary_size}. Use the model's own tokenizer, and leave out padding. If "
            "the model returns hidden states of that width, pass its output layer as `head`."
        )
    return ids


def _hash(data: bytes) -> int:
    """48 bits, which any JSON reader holds exactly."""
    return int.from_bytes(hashlib.blake2b(data, digest_size=6).digest())
