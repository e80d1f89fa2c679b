"""`Adapter`: the questions that are put to a tokenizer of any kind."""

import abc
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

# SentencePiece writes this character in place of a space.
SPACE_MARK = "▁"


class Encoded(NamedTuple):
    """A text and its own ids, without padding or the tokens that are added around every text."""

    text: str
    ids: np.ndarray
    encoding: Any = None
    """The `Encoding` of the library `tokenizers`, which knows where each token stands."""


class Adapter(abc.ABC):
    """The defaults are those of a tokenizer that adds nothing and tells nothing.

    Attributes:
        prefix: The ids that the tokenizer puts before each text.
        knows_prefix: Whether that is certain. If not, the ids of a text may begin with a BOS.
        preprocessor_start_id: The token that a KerasHub preprocessor around it puts first.
        bos_id, eos_id: The tokens that it names as its BOS and EOS, whether it adds them or not.
        unknown_id: The token for text that is not in its vocabulary.
        markers: For the id of each special token, how a text spells it, as `"<|im_end|>"`.
    """

    def __init__(self) -> None:
        self.prefix: list[int] = []
        self.knows_prefix = True
        self.preprocessor_start_id: int | None = None
        self.bos_id: int | None = None
        self.eos_id: int | None = None
        self.unknown_id: int | None = None
        self.markers: dict[int, str] = {}

    @abc.abstractmethod
    def encode(self, text: str) -> Encoded:
        """Tokenize a text, or raise if the tokenizer cuts it short."""

    def try_ids(self, part: str) -> np.ndarray:
        """Return the ids of part of a text, or none if the tokenizer fails, as on half a word."""
        try:
            return self.encode(part).ids
        except Exception:
            return as_ids([])

    def count_tokens_before(self, encoded: Encoded, position: int) -> int | None:
        """Return how many tokens end at or before a position in the text, if that is known."""
        return None

    def lost_bytes(self, encoded: Encoded, plain_text: str) -> int:
        """Return how many bytes of a text the tokenizer can tell that its ids do not hold.

        Args:
            encoded: The text and its ids.
            plain_text: The same text without its markers.
        """
        return 0

    def token_bytes(self) -> dict[int, int] | None:
        """Return each token's length in bytes, or None if those do not add up to a text's."""
        return None


class Utf8Adapter(Adapter):
    """`str.encode`, for which each byte is a token."""

    def encode(self, text: str) -> Encoded:
        return Encoded(text, np.frombuffer(text.encode(), "uint8"))


def truncation_error(token_count: int) -> ValueError:
    return ValueError(
        f"The tokenizer truncates: it stops at {token_count} tokens. Turn that off "
        "(`truncation=False`, `no_truncation()`, `sequence_length=None` or "
        "`output_sequence_length=None`). Long documents are cut into windows here."
    )


def piece_bytes(piece: str) -> int:
    """Return the length in bytes of the text that a SentencePiece token stands for."""
    return len(piece.replace(SPACE_MARK, " ").encode())


def is_a(given: Any, package: str, class_name: str) -> bool:
    """`isinstance`, without importing a library that the user may not have."""
    for cls in type(given).__mro__:
        top_module, _, _ = cls.__module__.partition(".")
        if top_module == package and cls.__name__ == class_name:
            return True
    return False


def shared_start(first: np.ndarray, second: np.ndarray) -> int:
    """Return the length of the beginning that two sequences have in common."""
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    if differences.size == 0:
        return length
    return int(differences[0])


def shared_end(first: np.ndarray, second: np.ndarray) -> int:
    """Return the length of the end that two sequences have in common."""
    return shared_start(first[::-1], second[::-1])


def as_ids(ids: Sequence[int]) -> np.ndarray:
    return np.array(ids, "int32")
