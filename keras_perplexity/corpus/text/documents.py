"""Establishes what each document is, as users hold them: text, or ids."""

import itertools
import numbers
import os
import pathlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from keras_perplexity._backends.arrays import as_array, dtype_name, is_float, to_numpy, unbox

_ID_KEYS, _MASK_KEYS = ("input_ids", "token_ids"), ("attention_mask", "padding_mask")
_UNLABELLED = -100
_UNBATCH = (
    "If it is a batch, pass its rows without padding: `dataset.unbatch()`, "
    "`DataLoader(..., batch_size=None)` or `itertools.chain.from_iterable(batches)`."
)


class Ids(NamedTuple):
    values: np.ndarray
    """Without padding, and not yet checked against a vocabulary."""
    labelled: np.ndarray | None = None


class Corpus(NamedTuple):
    items: Iterator[Any]
    size: int | None
    lone: bool = False
    """Whether one document was given, and not a collection."""


def as_corpus(given: Any, name: str) -> Corpus:
    """Return the documents, of which a lone string, path or flat sequence of ids is one."""
    given = unbox(given)
    if isinstance(given, str | bytes | os.PathLike) or _is_encoding(given):
        return Corpus(iter([given]), 1, True)
    if hasattr(given, "columns") and not hasattr(given, "dtype"):
        raise ValueError(
            f"`{name}` is a {type(given).__name__}, a table. Pick a column, as in `table['text']`."
        )
    if isinstance(given, Mapping):
        if not (key := _first_key(given, _ID_KEYS)):
            raise ValueError(
                f"`{name}` is a mapping without 'input_ids'. Pick the column or the split that "
                f"holds the documents. Received: {type(given).__name__} with keys {list(given)}."
            )
        if not len(given[key]) or _is_id(given[key][0]):
            return Corpus(iter([given]), 1, True)
        rows = _rows(given)
        return Corpus(iter(rows), len(rows))
    if not isinstance(given, Iterable) and not hasattr(given, "__getitem__"):
        raise ValueError(
            f"`{name}` must be a string, a path, a sequence of ids, or an iterable of those. "
            f"Received: {type(given).__name__}."
        )
    iterator = iter(given)
    first = list(itertools.islice(iterator, 1))
    every = itertools.chain(first, iterator)
    if first and _is_id(first[0]):
        is_array = isinstance(given, list | tuple) or hasattr(given, "shape")
        return Corpus(iter([given if is_array else list(map(unbox, every))]), 1, True)
    sized = isinstance(given, list | tuple | np.ndarray) and not any(map(_is_batch, first))
    items = (row for x in every for row in (_rows(x) if _is_batch(x) else [x]))
    return Corpus(items, len(given) if sized else None)


def refuse_file_names(items: Iterator[Any]) -> Iterator[Any]:
    """One text among others may happen to name a file, so this needs all of the first few to."""
    first = []
    for item in itertools.islice(items, 4):
        first.append(item)
        if not isinstance(name := unbox(item), str | bytes) or not os.path.exists(name):
            break
    else:
        names = [os.fsdecode(unbox(item)) for item in first]
        if any(os.path.isfile(name) or os.sep in name.lstrip(os.sep) for name in names):
            raise ValueError(
                f"The document {names[0]!r} is the name of a file. To score what it holds, pass "
                "a `pathlib.Path`. To score the name itself, pass `{'text': name}`."
            )
    return itertools.chain(first, items)


def read(item: Any, decode: bool) -> str | Ids:
    """Return a document's text or ids. Bytes are text if `decode`, and otherwise ids."""
    item = unbox(item)
    if isinstance(item, Mapping) and "text" in item and not _first_key(item, _ID_KEYS):
        item = unbox(item["text"])
    if isinstance(item, os.PathLike):
        if os.path.isdir(item):
            raise ValueError(f"{item} is a folder. Pass its files: `sorted(path.glob('*.txt'))`.")
        return pathlib.Path(item).read_text(encoding="utf-8-sig")
    if hasattr(item, "read"):
        content = item.read()
        return (content if isinstance(content, str) else content.decode()).removeprefix("\ufeff")
    if isinstance(item, bytes) and decode:
        return item.decode()
    if isinstance(item, str):
        return str(item)
    if item is None or isinstance(item, float) or type(item).__name__ == "NAType":
        raise ValueError(f"It is a missing value, {item}. Drop those, as with `column.dropna()`.")
    if isinstance(item, list | tuple) and any(isinstance(unbox(x), str | bytes) for x in item[:1]):
        raise ValueError(f"Expected one string, but received {len(item)} values. {_UNBATCH}")
    return read_ids(item)


def read_ids(given: Any) -> Ids:
    """Read ids as a tokenizer or a data set gives them. A mask removes positions."""
    if isinstance(given, tuple) and given and isinstance(given[0], Mapping):
        given = given[0]  # A KerasHub preprocessor's inputs, beside its labels and weights.
    if _is_encoding(given):
        given = {"input_ids": given.ids, "attention_mask": given.attention_mask}
    if not isinstance(given, Mapping):
        return Ids(_flat(given, "ids"))
    if not (key := _first_key(given, _ID_KEYS)):
        raise ValueError(
            "Expected 'text' or 'input_ids'. Pick the right field, as in `(row['content'] for "
            f"row in rows)`. Received: a mapping with keys {list(given)}."
        )
    ids, labels = _flat(given[key], "ids"), given.get("labels")
    mask_key, kept = _first_key(given, _MASK_KEYS), np.ones(len(ids), "bool")
    if mask_key:
        kept = _beside_ids(given[mask_key], mask_key, ids) != 0
    if labels is None or isinstance(unbox(labels), numbers.Number | str):  # That of a classifier.
        return Ids(ids[kept])
    labels = _beside_ids(labels, "labels", ids)
    if (kept & (labels != _UNLABELLED) & (labels != ids)).any():
        raise ValueError(f"Each of `labels` must be the id at its own position, or {_UNLABELLED}.")
    return Ids(ids[kept], (labels != _UNLABELLED)[kept])


def _flat(given: Any, name: str) -> np.ndarray:
    if isinstance(given, bytes):
        return np.frombuffer(given, "uint8")
    array = to_numpy(as_array(given.to_list() if hasattr(given, "to_list") else given, name))
    if array.ndim == 2 and len(array) == 1:
        array = array[0]
    is_mask = array.dtype == bool and name in _MASK_KEYS
    if array.ndim != 1 or not (is_float(array) or "int" in dtype_name(array) or is_mask):
        raise ValueError(
            f"Expected a flat sequence of {name}. Received: shape {array.shape} and dtype "
            f"{array.dtype}. {_UNBATCH if array.ndim > 1 else ''}"
        )
    return array


def _beside_ids(given: Any, name: str, ids: np.ndarray) -> np.ndarray:
    array = _flat(given, name)
    if len(array) != len(ids):
        raise ValueError(f"`{name}` has {len(array)} entries, but there are {len(ids)} ids.")
    return array


def _first_key(mapping: Mapping[str, Any], keys: tuple[str, ...]) -> str | None:
    return next((key for key in keys if key in mapping), None)


def _is_encoding(x: Any) -> bool:
    """Whether `x` is what the library `tokenizers` returns."""
    return hasattr(x, "ids") and hasattr(x, "attention_mask")


def _is_id(x: Any) -> bool:
    x = unbox(x)
    return isinstance(x, numbers.Number) and x == x  # NaN is a missing text.


def _is_batch(x: Any) -> bool:
    """Whether `x` is surely several documents: a tensor of strings, or rows with a mask."""
    if isinstance(x, Mapping):
        key = _first_key(x, _ID_KEYS)
        return bool(key and _first_key(x, _MASK_KEYS) and len(getattr(x[key], "shape", ())) == 2)
    return getattr(getattr(x, "dtype", None), "name", "") == "string" and len(x.shape) == 1


def _rows(batch: Any) -> list[Any]:
    if not isinstance(batch, Mapping):
        return list(batch)
    keys = [key for key in (*_ID_KEYS, *_MASK_KEYS, "labels") if key in batch]
    return [dict(zip(keys, row, strict=True)) for row in zip(*map(batch.get, keys), strict=True)]
