"""Every figure as a function of total nats and a count.

A `Report` and each of its documents get their figures from here. Stored pickles name both
classes and their fields.
"""

import dataclasses
import math

import numpy as np

NATS_PER_BIT = math.log(2)

# A tokenizer may lose this share of the bytes, which moves a figure per byte by about as much.
# Rare symbols in English stay below it, and its capital letters do not.
_TRACE = 0.005


def exp(x: float) -> float:
    """`math.exp`, but infinite past the float range."""
    with np.errstate(over="ignore"):
        return float(np.exp(x))


@dataclasses.dataclass(frozen=True)
class Figures:
    """The figures of a document or a corpus. One with nothing to divide by is NaN.

    Attributes:
        nll: Total negative log-likelihood, in nats.
        tokens: Scored tokens.
        words: Runs of characters between whitespace; None if the input was not text.
        characters: Unicode code points, likewise.
        bytes: UTF-8 bytes, likewise.
        complete: Whether first tokens were scored too.
        lost_bytes: How many of the bytes the tokenizer is known to have lost.
    """

    nll: float
    tokens: int
    words: int | None
    characters: int | None
    bytes: int | None
    complete: bool
    # Pickles of 0.2.0 and 0.3.0 lack this field, and read its default.
    lost_bytes: int = dataclasses.field(default=0, kw_only=True)

    @property
    def perplexity(self) -> float:
        return exp(self._nats_per(self.tokens))

    @property
    def bits_per_token(self) -> float:
        return self._nats_per(self.tokens) / NATS_PER_BIT

    @property
    def word_perplexity(self) -> float:
        return exp(self._nats_per_text_unit(self.words))

    @property
    def bits_per_word(self) -> float:
        return self._nats_per_text_unit(self.words) / NATS_PER_BIT

    @property
    def bits_per_character(self) -> float:
        self._require_whole_text()
        return self._nats_per_text_unit(self.characters) / NATS_PER_BIT

    @property
    def bits_per_byte(self) -> float:
        self._require_whole_text()
        return self._nats_per_text_unit(self.bytes) / NATS_PER_BIT

    def _require_whole_text(self) -> None:
        loss = describe_lost_text(self)
        if loss is not None:
            raise ValueError(
                f"There are no figures per byte or character, because {loss}. The model did not "
                "have to predict those bytes, so the figures would be too low. Perplexity per "
                "token and per word remain."
            )

    def _nats_per(self, count: int) -> float:
        if count == 0:
            return math.nan
        return self.nll / count

    def _nats_per_text_unit(self, count: int | None) -> float:
        """Return nats per word, character or byte, or raise if that would be a wrong figure."""
        if count is None:
            raise ValueError(
                "Figures per word, character and byte need the text. Pass `evaluate_corpus` "
                "strings and a `tokenizer`, not ids."
            )
        if not self.complete:
            raise ValueError(
                "Figures per word, character and byte need every token scored, but without a "
                "BOS each document's first token is not. Pass `bos_token_id`. For a model "
                "without a BOS, pass its EOS: `bos_token_id=tokenizer.eos_token_id`."
            )
        return self._nats_per(count)


def describe_lost_text(figures: Figures) -> str | None:
    """Say how much of the text the tokenizer lost, or return None if it is at most a trace."""
    if not figures.bytes or figures.lost_bytes <= _TRACE * figures.bytes:
        return None
    share = figures.lost_bytes / figures.bytes
    return f"the tokenizer lost {share:.1%} of the text (unknown tokens, lower-casing or the like)"


@dataclasses.dataclass(frozen=True)
class DocumentFigures(Figures):
    """The figures of one document.

    Its fields are the columns of `pandas.DataFrame(report.documents)`.

    Attributes:
        token_ids: With `keep_tokens`, the scored tokens, in order.
        token_nll: Their losses, in nats.
    """

    # pandas shows only fields. This one is never set, so it reads the inherited property.
    perplexity: float = dataclasses.field(init=False, compare=False)
    token_ids: np.ndarray | None = dataclasses.field(default=None, compare=False, repr=False)
    token_nll: np.ndarray | None = dataclasses.field(default=None, compare=False, repr=False)
