"""The adapter for a bare function from a string to ids, which cannot be asked anything.

It is tested with the user's own texts instead. `additions` finds what it adds to each text, and
this module removes that, and notices truncation. Its special tokens and lost text stay unknown.
"""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from keras_perplexity.corpus.text import documents
from keras_perplexity.corpus.text.tokenizers import additions
from keras_perplexity.corpus.text.tokenizers.adapter import (
    Adapter,
    Encoded,
    shared_start,
    truncation_error,
)
from keras_perplexity.corpus.text.tokenizers.additions import NO_FRAME, SAMPLE_LENGTH, Padding

# A text is made longer by so many of its own characters, to see whether it gets more tokens.
_EXTENSION_LENGTH = 64
# A BOS, one unknown token and an EOS are the most that a text without variety can give.
_MAX_IDS_OF_ONE_TOKEN = 3


class _Filler(NamedTuple):
    """Text to put on the padded side of another, so that no real token touches the padding."""

    text: str
    padding_id_count: int
    """How many of its first tokens have the padding's id, as a space may."""


class FunctionAdapter(Adapter):
    def __init__(self, function: Callable[[str], Any], sample_text: str) -> None:
        super().__init__()
        self._function = function
        self._padding: Padding | None = None
        self._filler: _Filler | None = None
        self._frame = NO_FRAME
        # For each result that was returned before the frame was known, a text that gave it.
        self._provisional_texts: dict[tuple[int, ...], str] = {}
        # A text within both of these limits is known not to be truncated, and is not tested.
        self._safe_characters = 0
        self._safe_tokens = 0
        self._learn_from(sample_text)

    def encode(self, text: str) -> Encoded:
        if not self.knows_prefix:
            # The first texts may show nothing, as when each is one unknown word.
            self._learn_from(text)
        if not self.knows_prefix:
            return Encoded(text, self._provisional_ids(text))
        self._check_provisional_ids(text)
        return Encoded(text, self._own_ids(text))

    def _own_ids(self, text: str) -> np.ndarray:
        padded_ids = self._call(text)
        ids = self._remove_additions(padded_ids)
        self._refuse_truncation(text, ids)
        if self._padding is not None:
            ids = self._restore_real_padding_ids(text, ids, self._padding)
        elif shared_start(padded_ids, self._frame.prefix) < len(self._frame.prefix):
            raise ValueError(
                f"The tokenizer puts {self._frame.prefix.tolist()} before some texts, but not "
                "before this one. Make it add no tokens, and pass `bos_token_id`."
            )
        return ids

    def _call(self, text: str) -> np.ndarray:
        # The function may reuse its buffer for the next text.
        return documents.read_ids(self._function(text)).values.copy()

    def _attempt(self, text: str) -> np.ndarray | None:
        try:
            return self._call(text)
        except Exception:
            # It need only work on whole documents. If it fails on one of those, that is raised.
            return None

    def _attempt_own_ids(self, text: str) -> np.ndarray | None:
        ids = self._attempt(text)
        if ids is None:
            return None
        return self._remove_additions(ids)

    def _remove_additions(self, ids: np.ndarray) -> np.ndarray:
        if self._padding is not None:
            ids = self._padding.remove(ids)
        return self._frame.remove(ids)

    # What the function adds.

    def _learn_from(self, text: str) -> None:
        found = additions.find(self._attempt, text[:SAMPLE_LENGTH])
        self.knows_prefix = False
        if found is None:
            return
        self._padding = found.padding or self._padding
        if found.frame is not None:
            self._frame = found.frame
            self.prefix = [int(token_id) for token_id in found.frame.prefix]
            self.knows_prefix = True

    def _provisional_ids(self, text: str) -> np.ndarray:
        """Return the ids of a text that showed no frame, and note them to be checked later."""
        ids = self._remove_additions(self._call(text))
        # No repeat of the text gave more ids, so it has none beyond those of the empty text.
        ids_of_nothing = self._attempt_own_ids("")
        if ids_of_nothing is not None and np.array_equal(ids, ids_of_nothing):
            ids = ids[:0]
        self._refuse_truncation(text, ids)
        self._provisional_texts[tuple(ids.tolist())] = text
        return ids

    def _check_provisional_ids(self, text: str) -> None:
        """Now that the frame is known, raise if an earlier text was given other than its ids."""
        for given_ids, earlier_text in self._provisional_texts.items():
            if self._padding is not None and self._filler is None:
                self._filler = self._find_filler(text, self._padding)
            own_ids = self._own_ids(earlier_text).tolist()
            # A BOS that was left in did no harm, as no second one was added.
            if list(given_ids) not in (own_ids, self.prefix + own_ids):
                raise ValueError(
                    "The tokenizer pads or adds tokens in a way that the earlier documents were "
                    "too short to show. Make it add none, pass the tokenizer itself and not a "
                    "function, or put a longer document first."
                )
        self._provisional_texts.clear()

    # Real tokens that have the padding's id, as "!" has in KerasHub's GPT-2.

    def _restore_real_padding_ids(self, text: str, ids: np.ndarray, padding: Padding) -> np.ndarray:
        """Put back the text's own tokens that were removed with the padding.

        Unlike padding, they stay in place when a filler is added on the padded side of the text.
        """
        if self._filler is None:
            self._filler = self._find_filler(text, padding)
        if self._filler is None:
            return ids
        longer = self._ids_with_filler(text, self._filler.text, padding)
        if longer is None:
            return ids
        following_count = additions.leading_count(longer[len(ids) :], padding.token_id)
        real_count = following_count - self._filler.padding_id_count
        if real_count <= 0:
            return ids
        return padding.padded_end_last(longer[: len(ids) + real_count])

    def _find_filler(self, text: str, padding: Padding) -> _Filler | None:
        """Choose a word of the text, with a separator that makes it a token of its own."""
        sample = text[:SAMPLE_LENGTH]
        words = [*re.findall(r"\w+", sample), *sample.split(), *additions.beginnings(sample * 2)]
        # A space joins the token after it, so it is the first choice only before the filler.
        first_choices = ["", "\n"] if padding.on_left else [" "]
        separators = first_choices + additions.separators_in(sample)
        for word in words:
            word_ids = self._attempt_own_ids(word)
            if word_ids is None or len(word_ids) == 0 or padding.token_id in word_ids:
                continue
            for separator in separators:
                filler = word + separator if padding.on_left else separator + word
                longer = self._ids_with_filler(word, filler, padding)
                if longer is not None and len(longer) > len(word_ids):
                    filler_ids = longer[len(word_ids) :]
                    return _Filler(filler, additions.leading_count(filler_ids, padding.token_id))
        return None

    def _ids_with_filler(self, text: str, filler: str, padding: Padding) -> np.ndarray | None:
        """Return the ids of a text and its filler, reversed if the filler is on the left."""
        longer_text = filler + text if padding.on_left else text + filler
        ids = self._attempt_own_ids(longer_text)
        if ids is None:
            return None
        return padding.padded_end_last(ids)

    # Truncation.

    def _refuse_truncation(self, text: str, ids: np.ndarray) -> None:
        """A function has reached its limit if no way of repeating the text gives more tokens."""
        if len(text) <= self._safe_characters and len(ids) < self._safe_tokens:
            return
        # A single token shows no separator, and its repeat may be one unknown token again.
        single_token_length = 1 if self.knows_prefix else _MAX_IDS_OF_ONE_TOKEN
        if len(ids) <= single_token_length:
            return
        longer_count = self._count_when_longer(text, ids)
        if longer_count is None:
            return
        if longer_count <= len(ids):
            raise truncation_error(len(ids))
        self._safe_characters = max(self._safe_characters, len(text))
        self._safe_tokens = max(self._safe_tokens, longer_count)

    def _count_when_longer(self, text: str, ids: np.ndarray) -> int | None:
        """Return the most tokens that a longer text gave, or None if the function took none."""
        # A short extension is quick, and is proof enough if the first half stays in place.
        for separator in ("", " "):
            longer = self._attempt_own_ids(text + separator + text[:_EXTENSION_LENGTH])
            if longer is None or len(longer) <= len(ids):
                continue
            if shared_start(longer, ids) >= len(ids) // 2:
                return len(longer)

        count = None
        for separator in additions.separators_in(text):
            doubled = self._attempt_own_ids(text + separator + text)
            if doubled is not None:
                count = len(doubled)
                if count > len(ids):
                    break
        return count
