"""Streams the documents of a corpus, each with its prompt, and hands them to `sequences`.

`corpora` finds the rows, and `documents` reads each. An error here names its document.
"""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple, NoReturn

from keras_perplexity.corpus.report.protocol import Protocol
from keras_perplexity.corpus.text import corpora, documents
from keras_perplexity.corpus.text.corpora import MID_ITEM, Container, Corpus, Row
from keras_perplexity.corpus.text.documents import Document, Ids
from keras_perplexity.corpus.text.sequences import Tokenized, to_sequence
from keras_perplexity.corpus.text.tokenizers import Tokenizer

# This many are read ahead, in search of a better sample for the tokenizer.
_MAX_TEXTS_WITHOUT_WORDS = 8

_UNEQUAL_PROMPTS = (
    "`prompts` must be one prompt, or one for each document. Packed rows take only one for all."
)


class _Entry(NamedTuple):
    """A document, with its prompt and its place in the corpus."""

    prompt: Document | None
    document: Document
    row_index: int
    items_done: int


class ReadDocument(NamedTuple):
    sequence: Tokenized
    items_done: int
    """Where a run can be resumed after this document. See `Row`."""


class Reader:
    """Reads ahead to the first text, which the tokenizer gets as a sample.

    Attributes:
        size: The number of documents, if known. It becomes None once a row proves to be packed.
        start: The token that the tokenizer puts before each text, if any.
        tokenizer: None unless the documents are text.
        container: How the user holds the documents.
        has_prompt_for_each: Whether each document has a prompt of its own.
    """

    def __init__(self, given: Any, prompts: Any, tokenizer: Any) -> None:
        corpus = corpora.as_corpus(given, "documents")
        self.size = corpus.row_count
        self.start: int | None = None
        self.tokenizer: Tokenizer | None = None
        self.container = corpus.container
        self.has_prompt_for_each = False
        self._bytes_are_text = tokenizer is not None
        self._shared_prompt: Document | None = None

        self._entries = self._read_entries(self._pair_with_prompts(corpus, prompts))
        sample = self._peek_at_sample()
        if isinstance(sample, str) and tokenizer is not None:
            self.tokenizer = Tokenizer(tokenizer, sample.lstrip())
            self.start = self.tokenizer.start

    def sequences(self, protocol: Protocol) -> Iterator[ReadDocument]:
        """Yield the tokens of each document. This can be done only once."""
        kinds: set[type] = set()
        all_are_masked_out = True
        for index, entry in enumerate(self._entries):
            kinds.add(type(entry.document))
            if entry.prompt is not None:
                kinds.add(type(entry.prompt))
            try:
                if len(kinds) > 1:
                    raise ValueError("A corpus must be all text or all ids, but this one has both.")
                sequence = to_sequence(entry.prompt, entry.document, self.tokenizer, protocol)
            except Exception as error:
                _raise_in_document(error, index, entry.row_index)
            all_are_masked_out = all_are_masked_out and _is_masked_out(entry.document)
            yield ReadDocument(sequence, entry.items_done)

        # One chat may lack a turn of the assistant, or have lost it to truncation, but not all.
        if kinds and all_are_masked_out:
            raise ValueError(
                "Nothing to score: the masks or labels of the rows leave out every token. "
                "`assistant_masks` is all 0 if the chat template has no `{% generation %}` "
                f"marker. For such a template, see {documents.CHAT_RECIPE}."
            )

    def _pair_with_prompts(self, corpus: Corpus, prompts: Any) -> Iterator[tuple[Row | None, Row]]:
        """Return each row with the row of its own prompt, or else with None."""
        if prompts is None:
            return zip(itertools.repeat(None), corpora.refuse_file_names(corpus.rows))
        prompt_corpus = corpora.as_corpus(prompts, "prompts")
        if prompt_corpus.container is Container.LONE_ROW:
            self._shared_prompt = self._read_prompt(next(prompt_corpus.rows))
            return zip(itertools.repeat(None), corpus.rows)
        self.has_prompt_for_each = True
        return _pair_rows(prompt_corpus, corpus)

    def _read_entries(self, pairs: Iterator[tuple[Row | None, Row]]) -> Iterator[_Entry]:
        documents_read = 0
        for row_index, (prompt_row, row) in enumerate(pairs):
            try:
                prompt = self._shared_prompt
                if prompt_row is not None:
                    prompt = self._read_prompt(prompt_row)
                parts = documents.read(row.content, bytes_are_text=self._bytes_are_text)
                # It is unclear whether such prompts are meant for the rows or for their parts.
                if len(parts) > 1 and prompt_row is not None:
                    raise ValueError(_UNEQUAL_PROMPTS)
            except Exception as error:
                _raise_in_document(error, documents_read, row_index)

            documents_read += len(parts)
            if len(parts) > 1:
                self.size = None
                for document in parts[:-1]:
                    yield _Entry(prompt, document, row_index, MID_ITEM)
            yield _Entry(prompt, parts[-1], row_index, row.items_done)

    def _read_prompt(self, row: Row) -> Document:
        parts = documents.read(row.content, bytes_are_text=self._bytes_are_text)
        if len(parts) > 1:
            raise ValueError(
                f"A prompt must be one sequence, but this one is packed from {len(parts)}."
            )
        return parts[0]

    def _peek_at_sample(self) -> Document | None:
        """Return an early document that a tokenizer will make tokens of, and consume nothing.

        Some tokenizers drop punctuation, so a text with a letter or a digit is preferred.
        """
        entries_read = []
        texts_without_words = []
        document = None
        for entry in self._entries:
            entries_read.append(entry)
            document = entry.document
            if isinstance(document, Ids) or any(map(str.isalnum, document)):
                break
            if document.strip():
                texts_without_words.append(document)
            if len(texts_without_words) == _MAX_TEXTS_WITHOUT_WORDS:
                break
        else:
            if texts_without_words:
                document = texts_without_words[0]
        self._entries = itertools.chain(entries_read, self._entries)
        return document


def _pair_rows(prompts: Corpus, corpus: Corpus) -> Iterator[tuple[Row, Row]]:
    counts_are_known = prompts.row_count is not None and corpus.row_count is not None
    if counts_are_known and prompts.row_count != corpus.row_count:
        raise ValueError(_UNEQUAL_PROMPTS)
    for prompt_row, row in itertools.zip_longest(prompts.rows, corpus.rows):
        if prompt_row is None or row is None:
            raise ValueError(_UNEQUAL_PROMPTS)
        yield prompt_row, row


def _is_masked_out(document: Document) -> bool:
    if not isinstance(document, Ids) or document.labelled is None:
        return False
    return not document.labelled.any()


def _raise_in_document(error: Exception, index: int, row_index: int) -> NoReturn:
    """Raise an error again with its place. After a packed row, documents and rows count apart."""
    place = str(index)
    if row_index != index:
        place += f" (in row {row_index})"
    if isinstance(error, ValueError):
        raise ValueError(f"Document {place}: {error}") from error
    error.add_note(f"While reading document {place}.")
    raise error
