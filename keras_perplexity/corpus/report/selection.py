"""Takes some documents out of a report's columns, for `report[indices]`."""

from typing import Any

import numpy as np

from keras_perplexity.corpus.report.columns import (
    Columns,
    document_count,
    has_kept_tokens,
    table_of,
    window_count,
)

_NOT_CHOSEN = -1


def select(columns: Columns, indices: Any) -> Columns:
    """Return the columns of the documents at `indices`, in that order."""
    count = document_count(columns)
    chosen = _read_indices(indices, count)

    new_index = np.full(count, _NOT_CHOSEN)
    new_index[chosen] = np.arange(len(chosen))
    window_documents = new_index[columns["window_document"]]
    window_rows = _chosen_rows(window_documents)

    rows_by_table: dict[str, np.ndarray | slice] = {"document": chosen, "window": window_rows}
    if has_kept_tokens(columns):
        token_documents = np.repeat(window_documents, columns["window_tokens"])
        rows_by_table["token"] = _chosen_rows(token_documents)
    # Sums by position cannot be taken apart, so they stay only if every window does.
    if len(window_rows) == window_count(columns):
        rows_by_table["position"] = slice(None)

    renumbered = columns | {"window_document": window_documents}
    selected = {}
    for name, values in renumbered.items():
        table = table_of(name)
        if table in rows_by_table:
            selected[name] = values[rows_by_table[table]]
    return selected


def _read_indices(indices: Any, count: int) -> np.ndarray:
    """Turn a slice, positions or a boolean mask into distinct positions from 0 to `count - 1`."""
    if not isinstance(indices, slice):
        indices = np.atleast_1d(np.asarray(indices))
        if indices.size == 0:
            # NumPy reads an empty list as floats, and would refuse it for that instead.
            indices = slice(0)
    chosen = np.arange(count)[indices]
    has_repeats = len(np.unique(chosen)) < len(chosen)
    if chosen.ndim != 1 or chosen.size == 0 or has_repeats:
        raise ValueError("Choose at least one document, and none of them twice.")
    return chosen


def _chosen_rows(row_documents: np.ndarray) -> np.ndarray:
    """Given each row's new document index, return the rows to keep, in their new order."""
    # A stable sort keeps the order of the rows within a document.
    order = np.argsort(row_documents, kind="stable")
    is_chosen = row_documents[order] != _NOT_CHOSEN
    return order[is_chosen]
