"""Establishes what a tokenizer does, and returns the ids of a text and nothing else.

Any callable may be a tokenizer, so this is found from what it makes of a few short texts.
"""

import contextlib
import functools
import itertools
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from keras_perplexity.corpus.text.documents import read_ids


def carried_by(model: Any) -> Any:
    """The preprocessor of a KerasHub model, if it has one."""
    preprocessor = getattr(model, "preprocessor", None)
    return preprocessor if hasattr(preprocessor, "tokenizer") else None


class Tokenizer:
    """Removes padding and added tokens, and refuses to truncate.

    Attributes:
        start: The token that it puts before each text, if any.
    """

    def __init__(self, given: Any, sample: str) -> None:
        self.start: int | None = None
        self._never_truncates = given is str.encode or _is_transformers(given)
        self._encode = self._find_function(given)
        self._padding: tuple[int, int] | None = None  # Its id, and 1 if on the right, or else -1.
        self._prefix = self._suffix = self._word = None  # type: Any
        self._longest = 0, 0  # Of a text that was not truncated, in characters and in ids.
        empty = None
        with contextlib.suppress(Exception):
            empty = self._raw("")
        # The probe comes from the text, as a tokenizer may know only the corpus's characters.
        words = [*re.findall(r"\w", sample[:200])[:4], *sample[:200].split()[:8], "a", "0"]
        for word, space in itertools.product(words, (" ", "")):
            with contextlib.suppress(Exception):
                once, twice = self._raw(word), self._raw(word + space + word)
                if not np.array_equal(once, empty):  # type: ignore[arg-type]
                    self._word, self._space = word, space
                    break
        else:
            return  # If it cannot tokenize at all, the first document will show why.
        self._find_padding(once, twice)
        if empty is None:
            return
        empty, once = self._unpadded(empty), self._unpadded(once)
        if self._padding and not len(empty):  # An added token may have the padding's id.
            pad, side = self._padding
            empty = np.full(_run(once[::side], pad), pad)
        self._find_added(empty, once)

    def __call__(self, text: str) -> np.ndarray:
        if not text:
            return np.zeros(0, "int32")
        ids = self._ids(text)
        known = len(text) <= self._longest[0] and len(ids) < self._longest[1]
        if self._word is None or (self._padding is None and (self._never_truncates or known)):
            return ids
        longer = self._extended(text)
        if len(longer) == len(ids):
            raise ValueError(
                f"The tokenizer truncates: a longer text gives the same {len(ids)} tokens. Turn "
                "that off (`truncation=False`, `no_truncation()`, `sequence_length=None` or "
                "`output_sequence_length=None`). Long documents are cut into windows here."
            )
        self._longest = max(self._longest[0], len(text)), max(self._longest[1], len(longer))
        if self._padding is None:
            return ids
        # The padding id may be a real token too, as GPT-2's "!" is in KerasHub. Where a text
        # ends in it, it stays when more text follows.
        pad, side = self._padding
        real = _run(longer[::side][len(ids) :], pad) - self._pads_in_extension
        return longer[::side][: len(ids) + real][::side] if real > 0 else ids

    def with_prompt(self, prompt: str, completion: str) -> tuple[np.ndarray, int]:
        """Tokenize both together, and count the tokens that hold only the prompt.

        Those are the ones that also begin a text without the completion. The prompt alone
        mostly tells, but the completion may change how the prompt's end is cut.
        """
        ids, alone = self(prompt + completion), self(prompt)
        count = _shared(ids, alone)
        if count < len(alone):
            if prompt[-1:].isspace():  # A run of spaces is cut otherwise before a word.
                with contextlib.suppress(Exception):
                    other = "a" if completion[:1].isdigit() else "0"
                    count = max(count, _shared(ids, self._ids(prompt + other)))
            for end in range(len(prompt) - 1, max(0, len(prompt) - 32), -1):
                with contextlib.suppress(Exception):
                    shorter = self._ids(prompt[:end])
                    count = max(count, _shared(ids, shorter))
                    if len(shorter) < count:
                        break
        if count == len(ids) and completion.strip():
            raise ValueError("The completion adds no token to the prompt. Is a space missing?")
        return ids, count

    def _find_function(self, given: Any) -> Callable[[str], Any]:
        given = carried_by(given) or given
        if hasattr(given, "tokenizer") and hasattr(given, "generate_preprocess"):
            # A KerasHub preprocessor cuts to one length what its tokenizer gives whole.
            if getattr(given, "add_start_token", False):
                self.start = getattr(given.tokenizer, "start_token_id", None)
            given = given.tokenizer
        if _is_transformers(given):  # It would warn of each long text.
            return functools.partial(given, truncation=False, verbose=False)
        if not callable(given) and (isinstance(given, str) or not hasattr(given, "encode")):
            raise ValueError(f"`tokenizer` must turn a string into ids. Received: {given!r}")
        return given if callable(given) else given.encode

    def _find_padding(self, once: np.ndarray, twice: np.ndarray) -> None:
        """Without a mask, padding shows as a run that shrinks while the length stays."""
        if len(once) == len(twice) > 2:
            for side in (1, -1):
                pad = int(once[::-side][0])
                if _run(once[::-side], pad) > max(1, _run(twice[::-side], pad)):
                    self._padding = pad, side
                    return

    def _find_added(self, empty: np.ndarray, word: np.ndarray) -> None:
        """What an empty text gives is added, if it stands around another text too."""
        count = _shared(empty, word)
        if len(word) <= len(empty) or count + _shared(empty[::-1], word[::-1]) < len(empty):
            return
        self._prefix, self._suffix = empty[:count], empty[count:]
        if count > 1:
            raise ValueError(
                f"The tokenizer puts {count} tokens before each text, {self._prefix.tolist()}, and "
                "only one can be the BOS. Turn them off (`add_special_tokens=False`), and pass "
                "any such text as `prompts`."
            )
        self.start = int(empty[0]) if count else self.start

    def _raw(self, text: str) -> np.ndarray:
        return read_ids(self._encode(text)).values

    def _unpadded(self, ids: np.ndarray) -> np.ndarray:
        if self._padding is None:
            return ids
        pad, side = self._padding
        return ids[::-side][_run(ids[::-side], pad) :][::-side]

    def _ids(self, text: str) -> np.ndarray:
        ids = self._unpadded(self._raw(text))
        if self._prefix is None:
            return ids
        ids = ids[_shared(ids, self._prefix) :]
        return ids[: len(ids) - _shared(ids[::-1], self._suffix[::-1])]

    def _extended(self, text: str) -> np.ndarray:
        """The ids of the text with more words on the side of any padding."""
        side = self._padding[1] if self._padding else 1
        return self._ids(self._space.join([text, *[self._word] * 8][::side]))

    @functools.cached_property
    def _pads_in_extension(self) -> int:
        """The space before the further words may itself be the padding id."""
        assert self._padding is not None
        pad, side = self._padding
        return _run(self._extended(self._word)[::side][len(self._ids(self._word)) :], pad)


def _is_transformers(tokenizer: Any) -> bool:
    if not (callable(tokenizer) and hasattr(tokenizer, "model_max_length")):
        return False
    return type(tokenizer).__call__.__module__.startswith("transformers.")


def _shared(a: np.ndarray, b: np.ndarray) -> int:
    """The length of the common beginning."""
    length = min(len(a), len(b))
    return length and _run(a[:length] == b[:length], True)


def _run(ids: np.ndarray, value: int) -> int:
    """How many times `ids` begins with `value`."""
    others = np.flatnonzero(ids != value)
    return int(others[0]) if others.size else len(ids)
