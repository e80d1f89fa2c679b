"""Cuts a document into windows that fit the model. `batching` then groups them."""

from typing import NamedTuple

import numpy as np

# Pickles of 0.2.0 and 0.3.0 look for `Protocol` in this module, so it must stay imported.
from keras_perplexity.corpus.report.protocol import Protocol


class Window(NamedTuple):
    """A part of a document that the model is fed in one row."""

    document: int
    """The index of its document in the corpus."""
    number: int
    """Its place among the document's windows."""
    ids: np.ndarray
    """The inputs, and then the last target."""
    scored: np.ndarray
    """For each target, whether this window scores it."""
    length: int
    """The number of inputs, which is also that of targets."""

    @property
    def inputs(self) -> np.ndarray:
        return self.ids[:-1]

    @property
    def targets(self) -> np.ndarray:
        return self.ids[1:]


def cut(document: int, ids: np.ndarray, scored: np.ndarray, protocol: Protocol) -> list[Window]:
    """Return windows that score each `scored` id exactly once.

    The first id is never scored, as nothing predicts it. Windows with nothing to score are
    left out.
    """
    # A window that starts here or later reaches the end of the document.
    last_start = max(0, len(ids) - 1 - protocol.context_length)
    first_new_target = 1
    windows: list[Window] = []
    for start in range(0, last_start + protocol.stride, protocol.stride):
        if protocol.full_last_window:
            start = min(start, last_start)
        first_target = start + 1
        end = first_target + protocol.context_length

        # Targets that an earlier window has covered serve only as context here.
        overlap = first_new_target - first_target
        window_scored = scored[first_target:end].copy()
        if overlap:
            window_scored[:overlap] = False
        first_new_target = end
        if np.count_nonzero(window_scored) == 0:
            continue

        window_ids = ids[start:end]
        if protocol.repeat_bos and start > 0:
            bos = ids[:1]
            window_ids = np.concatenate([bos, window_ids[1:]])
        number = len(windows)
        length = len(window_scored)
        windows.append(Window(document, number, window_ids, window_scored, length))
    return windows
