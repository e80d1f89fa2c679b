"""Finds the padding and the tokens that a bare function adds to a text's own.

The function is tried on parts of a text of the user's. An id counts as added only if all of them
have it. The empty text alone would prove nothing: `"".split(",")` has one word, which a
vocabulary turns into its unknown token.
"""

import collections
import itertools
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from keras_perplexity.corpus.text.tokenizers.adapter import shared_end, shared_start

Attempt = Callable[[str], np.ndarray | None]
"""Returns the ids of a text, or None if the function fails on it, as on half a word."""

# Only so many characters of a text are tried, which bounds the number of calls.
SAMPLE_LENGTH = 256
# A text of one word does not show at which of these a function splits.
_COMMON_SEPARATORS = "\n\t,;|"


class Padding(NamedTuple):
    """Padding that comes without a mask."""

    token_id: int
    on_left: bool

    def padded_end_last(self, ids: np.ndarray) -> np.ndarray:
        """Reverse ids that are padded on the left. Doing so twice restores them."""
        if self.on_left:
            return ids[::-1]
        return ids

    def length_in(self, ids: np.ndarray) -> int:
        padded_end_first = ids if self.on_left else ids[::-1]
        return leading_count(padded_end_first, self.token_id)

    def remove(self, ids: np.ndarray) -> np.ndarray:
        padding_length = self.length_in(ids)
        if self.on_left:
            return ids[padding_length:]
        return ids[: len(ids) - padding_length]


class Frame(NamedTuple):
    """The ids before and after each text, such as a BOS and an EOS."""

    prefix: np.ndarray
    suffix: np.ndarray

    def remove(self, ids: np.ndarray) -> np.ndarray:
        if len(self.prefix):
            ids = ids[shared_start(ids, self.prefix) :]
        if len(self.suffix):
            ids = ids[: len(ids) - shared_end(ids, self.suffix)]
        return ids


NO_FRAME = Frame(prefix=np.zeros(0, "int32"), suffix=np.zeros(0, "int32"))


class Additions(NamedTuple):
    padding: Padding | None
    frame: Frame | None
    """None if the sample did not show it."""


def leading_count(ids: np.ndarray, token_id: int) -> int:
    """Return how many times `ids` begins with `token_id`."""
    others = np.flatnonzero(ids != token_id)
    if others.size == 0:
        return len(ids)
    return int(others[0])


def separators_in(text: str) -> list[str]:
    """Return what may join two copies of a text, with the text's own punctuation early."""
    punctuation = re.findall(r"[\W_]", text[:SAMPLE_LENGTH])
    return list(dict.fromkeys(["", " ", *punctuation, *_COMMON_SEPARATORS]))


def find(attempt: Attempt, sample: str) -> Additions | None:
    """Return what a function adds, or None if the sample gives no token to tell that by."""
    texts = itertools.chain(beginnings(sample), _repeats(sample))
    results = (attempt(text) for text in texts)
    nonempty_results = (ids for ids in results if ids is not None and len(ids))
    shortest = next(nonempty_results, None)
    if shortest is None:
        return None

    candidates = _padding_candidates(attempt, shortest)
    paddings = _confirm_padding(candidates, shortest, nonempty_results)
    if len(paddings) > 1:
        # Every text gave nothing but padding, which may be on either side.
        return None
    padding = paddings[0] if paddings else None

    def attempt_unpadded(text: str) -> np.ndarray | None:
        ids = attempt(text)
        # A BOS may have the padding's id, so a result of nothing else is kept as it is.
        if ids is None or padding is None or padding.length_in(ids) == len(ids):
            return ids
        return padding.remove(ids)

    frame = _frame_by_variety(attempt_unpadded, sample)
    if frame is None:
        frame = _frame_by_repetition(attempt_unpadded, sample)
    return Additions(padding, frame)


def _padding_candidates(attempt: Attempt, shortest: np.ndarray) -> list[Padding]:
    """Return the ends at which the ids of the shortest text have a run of one id."""
    right = Padding(shortest[-1].item(), on_left=False)
    left = Padding(shortest[0].item(), on_left=True)
    candidates = [padding for padding in (right, left) if padding.length_in(shortest) > 1]
    if not candidates:
        return []
    # An empty text is padded to the same length, unless it is padded to a multiple and stays empty.
    ids_of_nothing = attempt("")
    if ids_of_nothing is not None and len(ids_of_nothing) not in (0, len(shortest)):
        return []
    return candidates


def _confirm_padding(
    candidates: list[Padding], shortest: np.ndarray, longer_results: Iterator[np.ndarray]
) -> list[Padding]:
    """Padding is a run that shrinks as the text grows, while the length stays."""
    if not candidates:
        return []
    for ids in longer_results:
        if len(ids) != len(shortest):
            return []
        shrunk = [end for end in candidates if end.length_in(ids) < end.length_in(shortest)]
        if shrunk:
            # If the shortest text gave only padding, that has shrunk at both ends.
            return [max(shrunk, key=lambda padding: padding.length_in(ids))]
    # No run grew when the text was repeated, so none is text. Two ids may be a BOS and an EOS.
    return [padding for padding in candidates if padding.length_in(shortest) > 2]


def _frame_by_variety(attempt: Attempt, sample: str) -> Frame | None:
    """Return the ends that parts of the sample share, or None if all give the same tokens."""
    results: list[np.ndarray] = []
    frame = None
    new_token_end = None
    # The text grows until it gives an id that the shortest text does not.
    for end in range(len(sample) + 1):
        ids = attempt(sample[:end])
        if ids is None:
            continue
        results.append(ids)
        frame = _narrow(frame, ids)
        if len(frame.prefix) == 0 and len(frame.suffix) == 0:
            return NO_FRAME
        if not np.isin(ids, results[0]).all():
            new_token_end = end
            break
    if frame is None or new_token_end is None:
        return None

    # One of these texts begins with that new token, so only an added id can come before it.
    endings = [sample[start:new_token_end] for start in range(1, new_token_end)]
    for text in [*endings, sample]:
        ids = attempt(text)
        if ids is not None:
            results.append(ids)
            frame = _narrow(frame, ids)
    ends_overlap = len(frame.prefix) + len(frame.suffix) > min(map(len, results))
    if ends_overlap:
        return NO_FRAME
    return frame


def _frame_by_repetition(attempt: Attempt, sample: str) -> Frame | None:
    """A text's own ids become more when it is repeated, and added ones do not."""
    once = attempt(sample)
    if once is None:
        return None
    for text in _repeats(sample):
        twice = attempt(text)
        if twice is None or len(twice) <= len(once):
            continue
        repeated_ids = collections.Counter(twice.tolist()) - collections.Counter(once.tolist())
        own_positions = np.flatnonzero(np.isin(twice, list(repeated_ids)))
        own_start = own_positions[0]
        own_end = own_positions[-1] + 1
        around_own = Frame(prefix=twice[:own_start], suffix=twice[own_end:])
        return _narrow(around_own, once)
    return None


def _narrow(frame: Frame | None, ids: np.ndarray) -> Frame:
    """Return the part of a frame that `ids` has too. With no frame yet, any id may be in it."""
    if frame is None:
        return Frame(prefix=ids, suffix=ids)
    prefix_length = shared_start(frame.prefix, ids)
    suffix_length = shared_end(frame.suffix, ids)
    return Frame(prefix=ids[:prefix_length], suffix=ids[len(ids) - suffix_length :])


def beginnings(sample: str) -> Iterator[str]:
    for end in range(1, len(sample) + 1):
        yield sample[:end]


def _repeats(sample: str) -> Iterator[str]:
    for separator in separators_in(sample):
        yield sample + separator + sample
