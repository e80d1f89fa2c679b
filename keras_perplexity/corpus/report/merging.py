"""Joins the shards of a corpus, for `Report.merge`, and refuses shards that do not fit."""

import dataclasses
from typing import Any

import numpy as np

from keras_perplexity.corpus.report.columns import (
    Columns,
    Contents,
    document_count,
    has_kept_tokens,
    has_reference,
    has_text,
    sum_by_document,
    table_of,
)


def merge(shards: list[Contents]) -> Contents:
    """Return the contents of one report with the documents of all shards, in order."""
    first = shards[0]
    for shard in shards[1:]:
        _check_same_settings(first, shard)
    _refuse_repeats(shards)

    columns = {}
    for name in first.columns:
        # A selection of documents has no sums by position, and then the whole has none either.
        if all(name in shard.columns for shard in shards):
            columns[name] = _merge_column(name, shards)
    return Contents(first.protocol, columns)


def _merge_column(name: str, shards: list[Contents]) -> np.ndarray:
    if name == "window_document":
        return _renumber_documents(shards)
    parts = [shard.columns[name] for shard in shards]
    if table_of(name) == "position":
        return np.sum(parts, axis=0)
    return np.concatenate(parts)


def _renumber_documents(shards: list[Contents]) -> np.ndarray:
    """Return each window's document, counted from the start of the first shard."""
    parts = []
    documents_before = 0
    for shard in shards:
        parts.append(shard.columns["window_document"] + documents_before)
        documents_before += document_count(shard.columns)
    return np.concatenate(parts)


def _check_same_settings(first: Contents, other: Contents) -> None:
    other_settings = _settings(other)
    differences = []
    for name, value in _settings(first).items():
        if value != other_settings[name]:
            differences.append(f"{name} is {value} and {other_settings[name]}")
    if differences:
        raise ValueError(f"Cannot merge reports whose protocols differ: {', '.join(differences)}.")


def _settings(shard: Contents) -> dict[str, Any]:
    """Return all that shards must agree on, under the names that users know."""
    settings = dataclasses.asdict(shard.protocol)
    settings["input"] = "text" if has_text(shard.columns) else "ids"
    settings["keep_tokens"] = has_kept_tokens(shard.columns)
    settings["reference"] = has_reference(shard.columns)
    return settings


def _refuse_repeats(shards: list[Contents]) -> None:
    """Refuse a shard that adds no document, or that holds all of an earlier shard.

    Its repeats would only narrow the interval. Shards may share some documents, because real
    corpora have duplicates.
    """
    earlier_shards: list[set[int]] = []
    earlier_documents: set[int] = set()
    for index, shard in enumerate(shards):
        documents = _scored_documents(shard.columns)
        if not documents:
            continue
        adds_nothing = documents <= earlier_documents
        covers_an_earlier_shard = any(earlier <= documents for earlier in earlier_shards)
        if adds_nothing or covers_an_earlier_shard:
            raise ValueError(
                f"Report {index} repeats a shard that is there already: all the documents of one "
                "are among the others. Merge each shard once. For two models, use `compare`."
            )
        earlier_shards.append(documents)
        earlier_documents |= documents


def _scored_documents(columns: Columns) -> set[int]:
    """Return the hashes of the documents that have a scored token."""
    is_scored = sum_by_document(columns, "tokens") > 0
    hashes = columns["document_ids_hash"][is_scored]
    return set(hashes.tolist())
