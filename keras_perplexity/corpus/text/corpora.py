"""Finds the rows of a corpus, in whichever container users hold it. `documents` reads each row.

An item is what iterating over the container gives: a row, or a batch of rows. An interrupted run
can be resumed only at an item, so each row says whether one ends with it.
"""

import enum
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from keras_perplexity._backends.arrays import unbox
from keras_perplexity.corpus.text import documents, fields, files
from keras_perplexity.corpus.text.fields import Fields

MID_ITEM = -1
"""Stands for a count of items where the rest of an item is still to come."""

# One text among others may happen to name a file. It is a mistake only if this many all do.
_FILE_NAMES_CHECKED = 4

_FIELDS_OF_A_ROW = (*fields.IDS, *fields.PADDING_MASKS, "labels", *fields.ABOUT_TOKENS)


class Container(enum.Enum):
    """How a corpus is held."""

    LONE_ROW = enum.auto()
    ITERABLE = enum.auto()
    OPEN_FILE = enum.auto()
    """Its items are its lines."""
    COLUMNS = enum.auto()
    """A mapping with a column for each field, as `tokenizer(texts)` gives. Its items are rows."""


class Row(NamedTuple):
    content: Any
    items_done: int
    """How many items have been read with this row, or `MID_ITEM`."""


class Corpus(NamedTuple):
    container: Container
    rows: Iterator[Row]
    row_count: int | None = None
    """None if it is not known in advance."""


def as_corpus(given: Any, name: str) -> Corpus:
    """Return the rows, of which a lone string, path or flat sequence of ids is one.

    Args:
        name: What to call `given` in an error.
    """
    given = unbox(given)
    if isinstance(given, str | bytes | os.PathLike) or documents.is_encoding(given):
        return _lone_row(given)
    if hasattr(given, "columns") and not hasattr(given, "dtype"):
        raise ValueError(
            f"`{name}` is a {type(given).__name__}, a table. Pick a column, as in `table['text']`."
        )
    if isinstance(given, Mapping):
        return _from_mapping(given, name)
    if _is_keras_example(given):
        return _lone_row(given)
    if not isinstance(given, Iterable) and not hasattr(given, "__getitem__"):
        raise ValueError(
            f"`{name}` must be a string, a path, a sequence of ids, or an iterable of those. "
            f"Received: {type(given).__name__}."
        )
    if hasattr(given, "readline"):
        return Corpus(Container.OPEN_FILE, _rows_of_items(files.read_lines(given)))
    return _from_iterable(given)


def refuse_file_names(rows: Iterator[Row]) -> Iterator[Row]:
    """Return the same rows, unless the first few are all strings that name files."""
    first_rows = []
    names = []
    for row in itertools.islice(rows, _FILE_NAMES_CHECKED):
        first_rows.append(row)
        content = unbox(row.content)
        if not isinstance(content, str | bytes) or not os.path.exists(content):
            return itertools.chain(first_rows, rows)
        names.append(os.fsdecode(content))

    # A plain word, or "/" or ".", may name a folder by chance.
    if any(os.path.isfile(name) or os.sep in name.lstrip(os.sep) for name in names):
        raise ValueError(
            f"The document {names[0]!r} is the name of a file. To score what it holds, pass "
            "a `pathlib.Path`. To score the name itself, pass `{'text': name}`."
        )
    return itertools.chain(first_rows, rows)


def _is_keras_example(given: Any) -> bool:
    """Whether this is `(inputs, labels, weights)`, as a KerasHub preprocessor returns it."""
    if not isinstance(given, tuple) or len(given) < 2:
        return False
    inputs, labels, *_ = given
    return isinstance(inputs, Mapping) and not isinstance(labels, Mapping | str)


def _lone_row(content: Any) -> Corpus:
    rows = [Row(content, items_done=1)]
    return Corpus(Container.LONE_ROW, iter(rows), row_count=1)


def _from_mapping(given: Fields, name: str) -> Corpus:
    name_of_ids = fields.name_of_ids(given)
    if name_of_ids is None:
        documents.refuse_chat(given)
        raise ValueError(
            f"`{name}` is a mapping without 'input_ids'. Pick the column or the split that "
            f"holds the documents. Received: {type(given).__name__} with keys {list(given)}."
        )
    if _is_flat(given[name_of_ids]):
        return _lone_row(given)
    rows = _split_columns(given)
    return Corpus(Container.COLUMNS, _rows_of_items(rows), row_count=len(rows))


def _from_iterable(given: Any) -> Corpus:
    iterator = iter(given)
    try:
        first_item = next(iterator)
    except StopIteration:
        return Corpus(Container.ITERABLE, iter([]), row_count=0)
    items = itertools.chain([first_item], iterator)

    if fields.is_number(first_item):
        if isinstance(given, list | tuple) or hasattr(given, "shape"):
            return _lone_row(given)
        return _lone_row([unbox(token_id) for token_id in items])

    row_count = None
    if isinstance(given, list | tuple | np.ndarray) and not _is_batch(first_item):
        row_count = len(given)
    return Corpus(Container.ITERABLE, _rows_of_items(items), row_count)


def _rows_of_items(items: Iterable[Any]) -> Iterator[Row]:
    for items_done, item in enumerate(items, start=1):
        if not _is_batch(item):
            yield Row(item, items_done)
            continue
        contents = _split_batch(item)
        for content in contents[:-1]:
            yield Row(content, MID_ITEM)
        if contents:
            yield Row(contents[-1], items_done)


def _is_batch(item: Any) -> bool:
    """Whether this is surely several rows: a tensor of strings, or padded ids with their mask."""
    if isinstance(item, str | list):
        return False
    if not isinstance(item, Mapping):
        dtype = getattr(item, "dtype", None)
        return getattr(dtype, "name", None) == "string" and len(item.shape) == 1
    name_of_ids = fields.name_of_ids(item)
    if name_of_ids is None:
        return False
    shape = getattr(item[name_of_ids], "shape", ())
    return len(shape) == 2 and bool(fields.present(item, fields.PADDING_MASKS))


def _split_batch(batch: Any) -> list[Any]:
    if isinstance(batch, Mapping):
        return _split_columns(batch)
    return list(batch)


def _split_columns(batch: Fields) -> list[Fields]:
    """Turn a mapping with a column for each field into a mapping for each row."""
    names = fields.present(batch, _FIELDS_OF_A_ROW)
    columns = {name: list(batch[name]) for name in names}
    row_count = len(columns[names[0]])  # The ids come first.

    rows: list[dict[str, Any]] = [{} for _ in range(row_count)]
    for name, column in columns.items():
        if _is_for_all_rows(name, column, row_count):
            column = [batch[name]] * row_count
        if len(column) != row_count:
            raise ValueError(f"`{name}` has {len(column)} rows, but the ids have {row_count}.")
        for row, value in zip(rows, column, strict=True):
            row[name] = value
    return list(rows)


def _is_for_all_rows(name: str, column: list[Any], row_count: int) -> bool:
    """Models broadcast `position_ids`, and a batch of one row may hold a field of it flat."""
    if name == "position_ids":
        return len(column) == 1 or _is_flat(column)
    return row_count == 1 and name in fields.ABOUT_TOKENS and _is_flat(column)


def _is_flat(values: Any) -> bool:
    """Whether these are numbers, and not rows of numbers."""
    return len(values) == 0 or fields.is_number(next(iter(values)))
