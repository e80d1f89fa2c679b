"""The arrays that a report is made of, and the questions that are asked of them.

A column's name is a table and a quantity, such as `window_nll`. There are four tables:

- `document` has a row for each document, with its hashes and the size of its text.
- `window` has a row for each window, in the order of the documents, with its sums.
- `position` has a row for each position in the window, with sums over all windows.
- `token` has a row for each scored token, if tokens were kept.
"""

from typing import NamedTuple

import numpy as np

from keras_perplexity.corpus.report.protocol import Protocol

Columns = dict[str, np.ndarray]


class Contents(NamedTuple):
    """All that a report holds. Every figure is derived from it."""

    protocol: Protocol
    columns: Columns


def table_of(name: str) -> str:
    """Return the table that a column belongs to: `"window"` for `"window_nll"`."""
    table, _, _ = name.partition("_")
    return table


def dtype_of(name: str) -> str:
    """Return a column's dtype. Nats are floats, and counts, ids and hashes are integers."""
    if name.endswith(("nll", "divergence")):
        return "float64"
    return "int64"


def upgraded(columns: Columns) -> Columns:
    """Add the columns that a report of an earlier release lacks.

    Formats 1 and 2 did not measure lost text. They count as having lost none, and so keep their
    figures.
    """
    if has_text(columns) and "document_lost_bytes" not in columns:
        return columns | {"document_lost_bytes": np.zeros_like(columns["document_bytes"])}
    return columns


def document_count(columns: Columns) -> int:
    return len(columns["document_ids_hash"])


def window_count(columns: Columns) -> int:
    return len(columns["window_nll"])


def has_text(columns: Columns) -> bool:
    """Whether the documents were given as text rather than as ids."""
    return "document_bytes" in columns


def has_kept_tokens(columns: Columns) -> bool:
    return "token_id" in columns


def has_reference(columns: Columns) -> bool:
    return "window_divergence" in columns


def sum_by_document(columns: Columns, quantity: str) -> np.ndarray:
    """Add up a quantity, such as `"nll"` or `"tokens"`, over the windows of each document."""
    by_window = columns[f"window_{quantity}"]
    by_document = np.bincount(
        columns["window_document"], weights=by_window, minlength=document_count(columns)
    )
    return by_document.astype(by_window.dtype)
