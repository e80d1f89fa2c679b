"""Turns documents, and any prompts, into the ids that are fed and the ones that are scored."""

import hashlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import numpy as np

from keras_perplexity._core.labels import to_ids
from keras_perplexity.corpus.report.protocol import Protocol
from keras_perplexity.corpus.text import documents
from keras_perplexity.corpus.text.documents import Ids
from keras_perplexity.corpus.text.tokenizers import Tokenizer

T = TypeVar("T")
Pair = tuple[Any, str | Ids]
"""A prompt or None, and a document of the same kind."""

_MISSING = object()


class Tokenized(NamedTuple):
    ids: np.ndarray
    """With the BOS, if there is one."""
    scored: np.ndarray
    facts: dict[str, int]
    """What a report keeps: hashes that identify the document, and the size of its text."""


class Reader:
    """Reads ahead to the first text, from which it learns what the tokenizer does.

    Attributes:
        size: The number of documents, if known.
        start: The token that the tokenizer puts before each text, if any.
    """

    def __init__(self, given: Any, prompts: Any, tokenizer: Any) -> None:
        items, self.size, _ = documents.as_corpus(given, "documents")
        self._decode, self._tokenizer, self.start = tokenizer is not None, None, None
        if prompts is None:
            pairs: Any = zip(itertools.repeat(_MISSING), documents.refuse_file_names(items))
        else:
            pairs = self._with_prompts(documents.as_corpus(prompts, "prompts"), items)
        pairs = (_in_document(i, self._read, *pair) for i, pair in enumerate(pairs))
        first = []
        for prompt, document in pairs:
            first.append((prompt, document))
            if isinstance(document, Ids) or document.strip():
                break
        self._pairs = itertools.chain(first, pairs)
        if first and isinstance(first[-1][1], str) and tokenizer is not None:
            self._tokenizer = Tokenizer(tokenizer, first[-1][1].lstrip())
            self.start = self._tokenizer.start

    def sequences(self, protocol: Protocol) -> Iterator[Tokenized]:
        kinds: set[type] = set()

        def convert(prompt: Any, document: str | Ids) -> Tokenized:
            kinds.update(type(x) for x in (prompt, document) if x is not None)
            if len(kinds) > 1:
                raise ValueError("A corpus must be all text or all ids, but this one has both.")
            return self._sequence(prompt, document, protocol)

        return (_in_document(i, convert, *pair) for i, pair in enumerate(self._pairs))

    def _with_prompts(self, prompts: documents.Corpus, items: Iterator[Any]) -> Iterator[Any]:
        if prompts.lone:
            shared = documents.read(next(prompts.items), self._decode)
            item = shared.values if isinstance(shared, Ids) else shared
            yield from zip(itertools.repeat(item), items)
            return
        unequal = None not in (self.size, prompts.size) and self.size != prompts.size
        for pair in itertools.zip_longest(prompts.items, items, fillvalue=_MISSING):
            if unequal or any(x is _MISSING for x in pair):
                raise ValueError("`prompts` must be one prompt, or one for each document.")
            yield pair

    def _read(self, prompt: Any, document: Any) -> Pair:
        prompt = None if prompt is _MISSING else documents.read(prompt, self._decode)
        return prompt, documents.read(document, self._decode)

    def _sequence(self, prompt: Any, document: str | Ids, protocol: Protocol) -> Tokenized:
        facts, skipped, labelled = {}, 0, None
        if isinstance(document, Ids):
            given, labelled = document
            if prompt is not None:
                given, skipped = np.concatenate([prompt.values, given]), len(prompt.values)
        elif self._tokenizer is None:
            raise ValueError("Text needs `tokenizer`, a callable from a string to its ids.")
        else:
            encoded = document.encode()
            before = b"" if prompt is None else f"{len(prompt)}:{prompt}".encode()
            facts["text_hash"], facts["bytes"] = _hash(before + encoded), len(encoded)
            facts["words"], facts["characters"] = len(document.split()), len(document)
            if prompt is None:
                given = self._tokenizer(document)
            else:
                given, skipped = self._tokenizer.with_prompt(prompt, document)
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


def _in_document(index: int, function: Callable[..., T], *args: Any) -> T:
    try:
        return function(*args)
    except ValueError as error:
        raise ValueError(f"Document {index}: {error}") from error
    except Exception as error:
        error.add_note(f"While reading document {index}.")
        raise


def _hash(data: bytes) -> int:
    """48 bits, which any JSON reader holds exactly."""
    return int.from_bytes(hashlib.blake2b(data, digest_size=6).digest())
