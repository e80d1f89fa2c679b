"""Reads documents as users hold them."""

import hashlib
import itertools
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any, NamedTuple

import numpy as np

from keras_perplexity._arrays import as_array, dtype_name, is_float, to_numpy, unbox
from keras_perplexity._inputs import to_ids
from keras_perplexity.corpus.windows import Protocol

Tokenizer = Callable[[str], Any]


class Document(NamedTuple):
    sequence: np.ndarray
    """Its ids, after the BOS if there is one."""
    facts: dict[str, int]
    """What a report keeps: hashes that identify it, and the size of its text."""


def as_corpus(documents: Any) -> tuple[Iterable[Any], int | None]:
    """Return the documents, of which a lone string or flat sequence is one, and their count."""
    if isinstance(documents, str | bytes):
        return [documents], 1
    if isinstance(documents, Mapping) or not isinstance(documents, Iterable):
        raise ValueError(
            "`documents` must be a string, a sequence of ids, or an iterable of either. "
            f"Received: {type(documents).__name__}."
        )
    count = len(documents) if isinstance(documents, list | tuple | np.ndarray) else None
    iterator = iter(documents)
    first = list(itertools.islice(iterator, 1))
    every = itertools.chain(first, iterator)
    if first and isinstance(unbox(first[0]), numbers.Number):
        return [documents if isinstance(documents, Sized) else list(every)], 1
    return every, count


def read(
    documents: Iterable[Any], tokenizer: Tokenizer | None, protocol: Protocol
) -> Iterator[Document]:
    keys = None
    for index, given in enumerate(documents):
        try:
            document = _read_one(unbox(given), tokenizer, protocol)
            keys = keys or document.facts.keys()
            if keys != document.facts.keys():
                raise ValueError("A corpus must be all text or all ids, but this one has both.")
        except ValueError as error:
            raise ValueError(f"Document {index}: {error}") from error
        except Exception as error:
            error.add_note(f"While reading document {index}.")
            raise
        yield document


def _read_one(given: Any, tokenizer: Tokenizer | None, protocol: Protocol) -> Document:
    facts = {}
    if isinstance(given, bytes) and tokenizer is not None:
        given = given.decode()
    if isinstance(given, str):
        if tokenizer is None:
            raise ValueError("Text needs `tokenizer`, a callable from a string to its ids.")
        encoded = given.encode()
        facts["text_hash"], facts["bytes"] = _hash(encoded), len(encoded)
        facts["words"], facts["characters"] = len(given.split()), len(given)
        given = tokenizer(str(given))
    ids = _read_ids(given, protocol.vocabulary_size)
    bos = protocol.bos_token_id
    if bos is not None and (not len(ids) or ids[0] != bos):
        ids = np.concatenate([np.array([bos], "int32"), ids])
    facts["ids_hash"] = _hash(ids[int(bos is not None) :].astype("<i4").tobytes())
    return Document(ids, facts)


def _read_ids(given: Any, vocabulary_size: int) -> np.ndarray:
    if isinstance(given, Mapping) and "input_ids" in given:
        given = given["input_ids"]
    if isinstance(given, bytes):
        given = np.frombuffer(given, "uint8")
    array = to_numpy(as_array(given, "document"))
    if array.ndim == 2 and len(array) == 1:
        array = array[0]
    if array.ndim != 1 or not (is_float(array) or "int" in dtype_name(array)):
        raise ValueError(
            f"Expected a flat sequence of ids. Received: shape {array.shape} and dtype "
            f"{array.dtype}."
        )
    ids = to_ids(array)
    if (wrong := np.flatnonzero((ids < 0) | (ids >= vocabulary_size))).size:
        raise ValueError(
            f"{array[wrong[0]]} at position {wrong[0]} is not an id in the model's vocabulary "
            f"of {vocabulary_size}. Use the model's own tokenizer, and leave out padding."
        )
    return ids


def _hash(data: bytes) -> int:
    """48 bits, which any JSON reader holds exactly."""
    return int.from_bytes(hashlib.blake2b(data, digest_size=6).digest())
