"""Finds neighbouring windows that begin alike, such as the answers to one question.

If a model can keep the state of a prefix, it needs to run that only once for all of them. Only
positions before the first scored one can be shared, as a prefix gives no output.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from keras_perplexity.corpus.windows import Window

# Sharing takes a call of its own, which costs about as much as this many tokens.
_MIN_SAVED_TOKENS = 64
# No window of a group is scored until the group ends, so its size is limited.
_MAX_GROUP_SIZE = 256


class Group(NamedTuple):
    windows: list[Window]
    shared_length: int
    """How many first inputs all the windows have in common. It is 0 if none are shared."""


def groups_of_one(windows: Iterable[Window]) -> Iterator[Group]:
    for window in windows:
        yield Group([window], shared_length=0)


def groups_by_prefix(windows: Iterable[Window], max_length: int) -> Iterator[Group]:
    """Yield each window in one group, in order. Windows longer than `max_length` share nothing."""
    members: list[Window] = []
    shared_length = 0
    try:
        for window in windows:
            shareable = _unscored_length(window) if window.length <= max_length else 0
            if members:
                common = _common_length(members[0], window, limit=min(shared_length, shareable))
                # Joining saves this window the common part, and costs each member the rest.
                cost = len(members) * (shared_length - common)
                if common > cost and len(members) < _MAX_GROUP_SIZE:
                    members.append(window)
                    shared_length = common
                    continue
                yield from _close(members, shared_length)
            members = [window]
            shared_length = shareable
    except Exception:
        # A document cannot be read. Those before it are still scored, for the partial report.
        yield from _close(members, shared_length)
        raise
    yield from _close(members, shared_length)


def _close(members: list[Window], shared_length: int) -> Iterator[Group]:
    """Windows with equal inputs are run once anyway, so only distinct ones save anything."""
    distinct_inputs = {window.inputs.tobytes() for window in members}
    saved_tokens = (len(distinct_inputs) - 1) * shared_length
    if saved_tokens >= _MIN_SAVED_TOKENS:
        yield Group(members, shared_length)
    else:
        yield from groups_of_one(members)


def _unscored_length(window: Window) -> int:
    """Return how many positions come before the first scored one."""
    return int(window.scored.argmax())


def _common_length(first: Window, second: Window, limit: int) -> int:
    differences = np.flatnonzero(first.ids[:limit] != second.ids[:limit])
    return int(differences[0]) if differences.size else limit
