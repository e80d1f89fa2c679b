"""Finds the padding and the tokens that a bare function adds to a text's own.

The function is tried on parts of a text of the user's. An id counts as added only if all of them
have it. The empty text alone would prove nothing: `"".split(",")` has one word, which a
vocabulary turns into its unknown token.
"""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from keras_perplexity.corpus.text.tokenizers.adapter import shared_end, shared_start

Attempt = Callable[[str], np.ndarray | None]
"""Returns the ids of a text, or None if the function fails on it, as on half a word."""

# Only so many characters of a text are tried, which bounds the number of calls.
SAMPLE_LENGTH = 256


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
        return leading_count(self.padded_end_last(ids)[::-1], self.token_id)

    def remove(self, ids: np.ndarray) -> np.ndarray:
        kept_count = len(ids) - self.length_in(ids)
        return self.padded_end_last(self.padded_end_last(ids)[:kept_count])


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


def leading_count(ids: np.ndarray, token_id: int) -> int:
    """Return how many times `ids` begins with `token_id`."""
    others = np.flatnonzero(ids != token_id)
    if others.size == 0:
        return len(ids)
    return int(others[0])


def separators_in(text: str) -> list[str]:
    """Return what may join two copies of a text: nothing, a space, or its own punctuation."""
    punctuation = re.findall(r"[\W_]", text[:SAMPLE_LENGTH])
    return list(dict.fromkeys(["", " ", *punctuation]))


def find_padding(attempt: Attempt, sample: str) -> Padding | None:
    """Padding is a run of one id that shrinks as the text grows, while the length stays."""
    results = (attempt(text) for text in _growing_texts(sample))
    nonempty_results = (ids for ids in results if ids is not None and len(ids))
    shortest = next(nonempty_results, None)
    if shortest is None:
        return None
    ends = [Padding(shortest[-1].item(), on_left=False), Padding(shortest[0].item(), on_left=True)]
    candidates = [padding for padding in ends if padding.length_in(shortest) > 1]
    if not candidates:
        return None

    for ids in nonempty_results:
        if len(ids) != len(shortest):
            return None
        shrunk = [end for end in candidates if end.length_in(ids) < end.length_in(shortest)]
        if shrunk:
            # If the shortest text gave only padding, that has shrunk at both ends.
            return max(shrunk, key=lambda padding: padding.length_in(ids))
    return None


def find_frame(attempt: Attempt, sample: str, padding: Padding | None) -> Frame | None:
    """Return the ids around each text, or None if the sample has too little variety to tell."""
    results: list[np.ndarray] = []

    def add_result(text: str) -> None:
        ids = attempt(text)
        if ids is None:
            return
        # A BOS may have the padding's id, so a result of nothing else is kept as it is.
        if padding is not None and padding.length_in(ids) < len(ids):
            ids = padding.remove(ids)
        results.append(ids)

    # The text grows until it gives an id that the shortest text does not.
    for end in range(len(sample) + 1):
        add_result(sample[:end])
        if not results:
            continue
        frame = _common_frame(results)
        if len(frame.prefix) == 0 and len(frame.suffix) == 0:
            return NO_FRAME
        if not np.isin(results[-1], results[0]).all():
            break
    else:
        return None

    # One of these texts begins with that new token, so only an added id can come before it.
    for start in range(1, end):
        add_result(sample[start:end])
    add_result(sample)
    frame = _common_frame(results)
    ends_overlap = len(frame.prefix) + len(frame.suffix) > min(map(len, results))
    if ends_overlap:
        return NO_FRAME
    return frame


def _common_frame(results: list[np.ndarray]) -> Frame:
    first = results[0]
    prefix_length = min(shared_start(first, ids) for ids in results)
    suffix_length = min(shared_end(first, ids) for ids in results)
    return Frame(prefix=first[:prefix_length], suffix=first[len(first) - suffix_length :])


def _growing_texts(sample: str) -> Iterator[str]:
    for end in range(1, len(sample) + 1):
        yield sample[:end]
    for separator in separators_in(sample):
        yield sample + separator + sample
