"""Measures the text that a tokenizer drops, or changes so that it cannot be told from other text.

A model is not asked to predict such text, so its figures per byte would be too low. Spaces that
are tidied do not count as lost, and nor does another Unicode form of the same character.
"""

import collections
import unicodedata
from collections.abc import Callable

from keras_perplexity.corpus.text.tokenizers.adapter import SPACE_MARK


class LostCharacters:
    """Counts the bytes of lost characters, and asks the tokenizer about each only once."""

    def __init__(self, is_lost: Callable[[str], bool]) -> None:
        self._is_lost = is_lost
        self._asked: set[str] = set()
        self._lost: set[str] = set()

    def bytes_in(self, text: str) -> int:
        characters = set(text)
        for character in characters - self._asked:
            if _tidy(character) and self._is_lost(character):
                self._lost.add(character)
            self._asked.add(character)

        total = 0
        for character in characters & self._lost:
            total += text.count(character) * len(character.encode())
        return total


def is_normalized_away(character: str, normalize: Callable[[str], str]) -> bool:
    """Whether a normalizer removes a character, or turns it into other text, as "A" into "a"."""
    normalized = _tidy(normalize(character))
    if normalized == _tidy(character):
        return False
    # A normalizer may only spell text anew, as one that gives each byte a letter does. Nothing
    # is lost unless another text has the same result.
    return _tidy(normalize(normalized)) == normalized


def missing_bytes(text: str, spelled: str) -> int:
    """Return the bytes of the characters that `text` has, and its tokens do not spell."""
    missing = collections.Counter(_tidy(text)) - collections.Counter(_tidy(spelled))
    return sum(count * len(character.encode()) for character, count in missing.items())


def bytes_without_spaces(text: str) -> int:
    return len(_without_spaces(text).encode())


def _tidy(text: str) -> str:
    return _without_spaces(unicodedata.normalize("NFKC", text))


def _without_spaces(text: str) -> str:
    return "".join(text.replace(SPACE_MARK, " ").split())
