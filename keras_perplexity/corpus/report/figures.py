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
        """The perplexity per token, `exp(nll / tokens)`. Lower is better.

        A model that guesses evenly among `n` tokens has a perplexity of `n`. The result is NaN if
        no token was scored, and infinity past the range of a float.

        Example:
            With `report` from the example of `Report`:

            >>> round(report.perplexity, 2)
            256.0
        """
        return exp(self._nats_per(self.tokens))

    @property
    def bits_per_token(self) -> float:
        """The mean loss of a token in bits, `log2(perplexity)`. It is NaN without tokens.

        Example:
            With `report` from the example of `Report`:

            >>> round(report.bits_per_token, 2)
            8.0
        """
        return self._nats_per(self.tokens) / NATS_PER_BIT

    @property
    def word_perplexity(self) -> float:
        """The perplexity per word, `exp(nll / words)`. It is NaN without words.

        Whitespace separates words, so this figure compares across tokenizers.

        Raises:
            ValueError: If the documents were ids, or had neither a BOS nor a prompt before them.

        Example:
            With `report` from the example of `Report`:

            >>> round(report.word_perplexity / 256**4, 2)  # There are four bytes for each word.
            1.0
        """
        return exp(self._nats_per_text_unit(self.words))

    @property
    def bits_per_word(self) -> float:
        """The total loss in bits, divided by `words`. It is NaN without words.

        Raises:
            ValueError: If the documents were ids, or had neither a BOS nor a prompt before them.

        Example:
            With `report` from the example of `Report`:

            >>> round(report.bits_per_word, 2)
            32.0
        """
        return self._nats_per_text_unit(self.words) / NATS_PER_BIT

    @property
    def bits_per_character(self) -> float:
        """The total loss in bits, divided by the Unicode code points. It is NaN without any.

        Raises:
            ValueError: If the documents were ids, or had neither a BOS nor a prompt before them.
                Also if the tokenizer lost more than 0.5% of the text.

        Example:
            With `report` from the example of `Report`:

            >>> round(report.bits_per_character, 2)
            8.0
        """
        self._require_whole_text()
        return self._nats_per_text_unit(self.characters) / NATS_PER_BIT

    @property
    def bits_per_byte(self) -> float:
        """The total loss in bits, divided by the UTF-8 bytes of the text. It is NaN without any.

        This is the usual figure for comparing models whose tokenizers differ.

        Raises:
            ValueError: If the documents were ids, or had neither a BOS nor a prompt before them.
                Also if the tokenizer lost more than 0.5% of the text.

        Example:
            With `report` from the example of `Report`:

            >>> round(report.bits_per_byte, 2)
            8.0
        """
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
    """The figures of one document, as `Report.documents` holds them.

    It has the same `perplexity`, `bits_per_byte` and so on as a `Report`. Its attributes and its
    perplexity are the columns of `pandas.DataFrame(report.documents)`.

    Attributes:
        nll: The total loss (negative log-likelihood) of the scored tokens, in nats.
        tokens: The number of scored tokens.
        words, characters, bytes: The size of the text, or None if it was given as ids.
        lost_bytes: How many of the bytes the tokenizer is known to have lost.
        complete: Whether first tokens were scored too, which takes a BOS or a prompt.
        token_ids: With `keep_tokens=True`, a read-only array of the scored tokens. Otherwise None.
        token_nll: Likewise, the loss of each of those tokens, in nats.

    Example:
        >>> import numpy as np
        >>> uniform = lambda ids: np.ones((*ids.shape, 256))
        >>> options = dict(context_length=8, tokenizer=str.encode, bos_token_id=0, verbose=0)
        >>> report = evaluate_corpus(uniform, ["one fish", "two fish"], **options)
        >>> document = report.documents[0]
        >>> document.tokens, document.words, round(document.perplexity, 2)
        (8, 2, 256.0)
    """

    # pandas shows only fields. This one is never set, so it reads the inherited property.
    perplexity: float = dataclasses.field(init=False, compare=False)
    token_ids: np.ndarray | None = dataclasses.field(default=None, compare=False, repr=False)
    token_nll: np.ndarray | None = dataclasses.field(default=None, compare=False, repr=False)
