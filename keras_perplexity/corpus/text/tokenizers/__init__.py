"""Turns a text into its own ids, whatever kind of tokenizer the user has.

`Tokenizer` is written once, on top of an `Adapter`. `kinds` picks the adapter. All but one ask
the tokenizer what it adds, which of its tokens are special, and what text it loses. A bare
`function` cannot be asked, so that one is tested with the user's own texts.
"""

from keras_perplexity.corpus.text.tokenizers.kinds import carried_by
from keras_perplexity.corpus.text.tokenizers.tokenizer import Tokenizer

__all__ = ["Tokenizer", "carried_by"]
