"""Reads documents and their prompts as users hold them, and hands each to `sequences`."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from keras_perplexity.corpus.report.protocol import Protocol
from keras_perplexity.corpus.text import documents
from keras_perplexity.corpus.text.documents import Ids
from keras_perplexity.corpus.text.sequences import Tokenized, to_sequence
from keras_perplexity.corpus.text.tokenizers import Tokenizer

T = TypeVar("T")
Pair = tuple[Any, str | Ids]
"""A prompt or None, and a document of the same kind."""

_MISSING = object()


class Reader:
    """Reads ahead to the first text, from which it learns what the tokenizer does.

    Attributes:
        size: The number of documents, if known.
        start: The token that the tokenizer puts before each text, if any.
    """

    def __init__(self, given: Any, prompts: Any, tokenizer: Any) -> None:
        items, self.size, _ = documents.as_corpus(given, "documents")
        self._decode, self.tokenizer, self.start = tokenizer is not None, None, None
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
            self.tokenizer = Tokenizer(tokenizer, first[-1][1].lstrip())
            self.start = self.tokenizer.start

    def sequences(self, protocol: Protocol) -> Iterator[Tokenized]:
        kinds: set[type] = set()

        def convert(prompt: Any, document: str | Ids) -> Tokenized:
            kinds.update(type(x) for x in (prompt, document) if x is not None)
            if len(kinds) > 1:
                raise ValueError("A corpus must be all text or all ids, but this one has both.")
            return to_sequence(prompt, document, self.tokenizer, protocol)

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


def _in_document(index: int, function: Callable[..., T], *args: Any) -> T:
    try:
        return function(*args)
    except ValueError as error:
        raise ValueError(f"Document {index}: {error}") from error
    except Exception as error:
        error.add_note(f"While reading document {index}.")
        raise
