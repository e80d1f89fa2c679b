"""Reads one row of a corpus, as users hold it, into its documents: text, or ids.

`corpora` finds the rows. A row is one document, unless it is packed.
"""

import itertools
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from keras_perplexity._backends.arrays import unbox
from keras_perplexity.corpus.text import fields, files, packing
from keras_perplexity.corpus.text.fields import Fields

CHAT_RECIPE = """the recipe "How do I score the assistant's turns of chats?" in docs/recipes.md"""

# A message names its speaker under one of these, in transformers and in ShareGPT.
_SPEAKER_FIELDS = ("role", "from")


class Ids(NamedTuple):
    """A document that was given as token ids."""

    values: np.ndarray
    """Without padding, and not yet checked against a vocabulary."""
    labelled: np.ndarray | None = None
    """For each id, whether the row's labels and masks let it be scored. None means all."""


Document = str | Ids


def read(row: Any, *, bytes_are_text: bool) -> list[Document]:
    """Return the documents of a row. Bytes that are not text are ids."""
    row = unbox(row)
    if isinstance(row, Mapping) and "text" in row and fields.name_of_ids(row) is None:
        _refuse_fields_about_tokens(row)
        row = unbox(row["text"])

    if isinstance(row, str):
        return [str(row)]  # NumPy has a subclass of its own.
    if isinstance(row, bytes) and bytes_are_text:
        return [row.decode()]
    if isinstance(row, os.PathLike):
        return [files.read_path(row)]
    if hasattr(row, "read"):
        return [files.read_whole(row)]

    _refuse_what_is_not_ids(row)
    if _is_keras_example(row) and len(row) == 3:
        inputs, _, sample_weight = row
        fields.refuse_sample_weights(inputs, sample_weight)
    return list(_read_packed_ids(row))


def read_ids(given: Any) -> Ids:
    """Read the ids of one document, as a tokenizer gives them. A mask removes padding."""
    ids, *further_parts = _read_packed_ids(given)
    leaves_out_tokens = ids.labelled is not None and not ids.labelled.all()
    if further_parts or leaves_out_tokens:
        raise ValueError(
            "The tokenizer packs several documents, or marks tokens that are not to be scored. "
            "Pass what it returns as the documents, in place of the text."
        )
    return ids


def is_encoding(given: Any) -> bool:
    """Whether this is what the library `tokenizers` returns."""
    return hasattr(given, "ids") and hasattr(given, "attention_mask")


def refuse_chat(given: Any) -> None:
    """Refuse a chat message, a list of them, or a row with such a list among its fields."""
    candidates = [given]
    if isinstance(given, Mapping):
        candidates.extend(given.values())
    if any(_is_message(value) or _is_message(_first_entry(value)) for value in candidates):
        raise ValueError(
            "Expected text or ids, but received chat messages. Only the model's chat template "
            f"can turn them into tokens: see {CHAT_RECIPE}."
        )


def _read_packed_ids(given: Any) -> list[Ids]:
    if _is_keras_example(given):
        given = given[0]
    if is_encoding(given):
        given = {"input_ids": given.ids, "attention_mask": given.attention_mask}
    if isinstance(given, Mapping):
        return _read_fields(given)
    return [Ids(fields.read_flat(given, "ids"))]


def _read_fields(row: Fields) -> list[Ids]:
    name = fields.name_of_ids(row)
    if name is None:
        refuse_chat(row)
        raise ValueError(
            "Expected 'text' or 'input_ids'. Pick the right field, as in `(row['content'] for "
            f"row in rows)`. Received: a mapping with keys {list(row)}."
        )
    padded_ids = fields.read_flat(row[name], "ids")
    is_real = fields.real_tokens(row, len(padded_ids))
    labelled = fields.labelled_tokens(row, padded_ids, is_real)
    if labelled is not None:
        labelled = labelled[is_real]
    whole = Ids(padded_ids[is_real], labelled)

    boundaries = packing.find_boundaries(row, is_real, labelled)
    if not boundaries:
        return [whole]
    edges = [0, *boundaries, len(whole.values)]
    return [_part(whole, start, end) for start, end in itertools.pairwise(edges)]


def _part(whole: Ids, start: int, end: int) -> Ids:
    if whole.labelled is None:
        return Ids(whole.values[start:end])
    return Ids(whole.values[start:end], whole.labelled[start:end])


def _refuse_fields_about_tokens(row: Fields) -> None:
    names = fields.present(row, fields.ABOUT_TOKENS)
    if names:
        raise ValueError(
            f"It has `{names[0]}`, which speaks of tokens, but text in place of 'input_ids'. "
            "Pass the ids too. To score only the end of a text, pass its start as `prompts`."
        )


def _refuse_what_is_not_ids(row: Any) -> None:
    """Name the cause for what users often pass by mistake."""
    is_pandas_na = type(row).__name__ == "NAType"
    if row is None or isinstance(row, float) or is_pandas_na:
        raise ValueError(f"It is a missing value, {row}. Drop those, as with `column.dropna()`.")

    first_entry = _first_entry(row)
    if first_entry is None or isinstance(first_entry, int):
        return
    if isinstance(unbox(first_entry), str | bytes):
        raise ValueError(
            f"Expected one string, but received {len(row)} values. {fields.HOW_TO_UNBATCH}"
        )
    refuse_chat(row)


def _first_entry(given: Any) -> Any:
    """Return the first entry of a list, or None. pandas may hold a list as an array of objects."""
    is_list = isinstance(given, list | tuple)
    holds_objects = isinstance(given, np.ndarray) and given.dtype == object and given.ndim == 1
    if (is_list or holds_objects) and len(given) > 0:
        return given[0]
    return None


def _is_message(given: Any) -> bool:
    if not isinstance(given, Mapping) or fields.name_of_ids(given) is not None:
        return False
    return any(name in given for name in _SPEAKER_FIELDS)


def _is_keras_example(given: Any) -> bool:
    """Whether this is `(x, y, sample_weight)` or its start, as a KerasHub preprocessor gives."""
    return isinstance(given, tuple) and len(given) > 0 and isinstance(given[0], Mapping)
