"""`Tokenizer`: a document's ids and the size of its text, from any adapter."""

import re
from typing import Any, NamedTuple

import numpy as np

from keras_perplexity.corpus.text.tokenizers.adapter import Encoded, as_ids
from keras_perplexity.corpus.text.tokenizers.kinds import adapter_for
from keras_perplexity.corpus.text.tokenizers.prompts import count_prompt_tokens

# A name in brackets at the start of a text, such as `<s>` or `[BOS]`.
_LEADING_NAME = re.compile(r"\s*(<[^<>\s]+>|\[[^\[\]\s]+\])")


class TextSize(NamedTuple):
    """The size of a document without its markers, which are tokens but not text."""

    bytes: int
    words: int
    characters: int
    lost_bytes: int
    """How many of the bytes the ids do not hold, as far as the tokenizer can tell."""


_NO_TEXT = TextSize(bytes=0, words=0, characters=0, lost_bytes=0)


class TokenizedText(NamedTuple):
    ids: np.ndarray
    """Those of the prompt and the document, not yet checked against a vocabulary."""
    prompt_length: int
    """How many of the ids hold nothing but the prompt."""
    has_bos: bool
    """Whether the first id is the BOS itself, and not text that happens to have its id."""
    size: TextSize


class Tokenizer:
    """Gives a text's own ids, without padding or added tokens, and refuses to truncate.

    Args:
        given: What the user passed as `tokenizer`.
        sample_text: A text of the user's, on which a bare function is tested.

    Attributes:
        start: The token that it puts before each text, if any.
        document_separator: The token that it names as its BOS, or else as its EOS, if any.
    """

    def __init__(self, given: Any, sample_text: str) -> None:
        adapter = adapter_for(given, sample_text)
        if len(adapter.prefix) > 1:
            raise ValueError(
                f"The tokenizer puts {len(adapter.prefix)} tokens before each text, "
                f"{adapter.prefix}, and only one can be the BOS. Turn them off "
                "(`add_special_tokens=False`), and pass any such text as `prompts`."
            )
        self._adapter = adapter
        self._first_prefix = adapter.prefix
        self.start = adapter.prefix[0] if adapter.prefix else adapter.preprocessor_start_id
        self.document_separator = adapter.bos_id
        if self.document_separator is None:
            self.document_separator = adapter.eos_id

    def tokenize(self, prompt: str, document: str, bos_id: int | None) -> TokenizedText:
        """Tokenize a document after its prompt, which may be empty."""
        text = prompt + document
        if not text:
            return TokenizedText(as_ids([]), prompt_length=0, has_bos=False, size=_NO_TEXT)
        whole = self._adapter.encode(text)
        # Until a function's prefix is known, a BOS that it adds stays among the ids.
        may_hold_added_bos = not self._adapter.knows_prefix
        self._refuse_late_prefix(bos_id)

        prompt_length = count_prompt_tokens(self._adapter, whole, prompt)
        if prompt and prompt_length == len(whole.ids) and document.strip():
            raise ValueError("The completion adds no token to the prompt. Is a space missing?")

        markers = self._markers_in(whole)
        has_bos = False
        if len(whole.ids) and whole.ids[0] == bos_id:
            bos_marker = self._leading_bos_marker(text, bos_id)
            if bos_marker is not None:
                markers.add(bos_marker)
            has_bos = bos_marker is not None or may_hold_added_bos

        parts = _parts_between(markers, text, start=len(prompt))
        size = self._measure(parts, self._encoded_document(whole, document, prompt_length))
        return TokenizedText(whole.ids, prompt_length, has_bos, size)

    def _refuse_late_prefix(self, bos_id: int | None) -> None:
        """A function may show its BOS only on a later text, after the run has chosen its own."""
        prefix = self._adapter.prefix
        if prefix not in (self._first_prefix, [bos_id]):
            raise ValueError(
                f"The tokenizer starts each text with {prefix}, which the first document was too "
                "short to show. Pass that as `bos_token_id`, or make the tokenizer add no tokens."
            )

    def _markers_in(self, encoded: Encoded) -> set[str]:
        """Return how the special tokens among the ids are spelled."""
        markers = self._adapter.markers
        if not markers:
            return set()
        special_ids = markers.keys() & encoded.ids.tolist()
        return {markers[token_id] for token_id in special_ids}

    def _leading_bos_marker(self, text: str, bos_id: int | None) -> str | None:
        """Return the marker of the BOS if the text begins with it, and None if with plain text."""
        if bos_id in self._adapter.markers:
            marker = self._adapter.markers[bos_id]
            return marker if text.lstrip().startswith(marker) else None

        # The tokenizer does not call this id special, or cannot be asked. But the user calls it
        # the BOS, so a name in brackets that gives exactly this id is its marker.
        name = _LEADING_NAME.match(text)
        if name is None or bos_id == self._adapter.unknown_id:
            return None
        marker = name.group(1)
        if self._adapter.try_ids(marker).tolist() != [bos_id]:
            return None
        return marker

    def _encoded_document(self, whole: Encoded, document: str, prompt_length: int) -> Encoded:
        """Leave out the prompt, as what is lost of that does not bear on any figure per byte."""
        if len(document) == len(whole.text):
            return whole
        ids = whole.ids[prompt_length:]
        unknown_id = self._adapter.unknown_id
        if unknown_id is not None and unknown_id in ids:
            # Only an encoding of its own tells which text each unknown token stands for.
            return self._adapter.encode(document)
        # The offsets in this encoding are those of the whole text. Only unknown tokens need them.
        return Encoded(document, ids, whole.encoding)

    def _measure(self, parts: list[str], encoded: Encoded) -> TextSize:
        plain_text = "".join(parts)
        byte_count = len(plain_text.encode())
        # A capital in an unknown word is lost in two ways, so the count may exceed the text.
        lost_bytes = min(byte_count, self._adapter.lost_bytes(encoded, plain_text))
        return TextSize(
            bytes=byte_count,
            words=sum(len(part.split()) for part in parts),
            characters=len(plain_text),
            lost_bytes=lost_bytes,
        )


def _parts_between(markers: set[str], text: str, *, start: int) -> list[str]:
    """Return the text from `start` on, split at the markers and without them."""
    if not markers:
        return [text[start:]]
    # As in the tokenizers, the longest marker wins where one is the beginning of another.
    longest_first = sorted(markers, key=len, reverse=True)
    pattern = "|".join(map(re.escape, longest_first))
    parts = []
    for match in re.finditer(pattern, text):
        if match.end() > start:
            parts.append(text[start : match.start()])
            start = match.end()
    parts.append(text[start:])
    return parts
