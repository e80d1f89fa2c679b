"""Turns a text into its own ids, whatever kind of tokenizer the user has.

`Tokenizer` is written once, on top of an `Adapter`. `kinds` picks the adapter. All but one ask
the tokenizer what it adds, which of its tokens are special, and what text it loses. A bare
`function` cannot be asked, so that one is tested with the user's own texts.

These words are used throughout:
    own ids: The ids of a text, without padding or the tokens that are added around every text.
    frame: Those added tokens, a prefix such as a BOS and a suffix such as an EOS.
    marker: A special token that is spelled out in a text, such as `<|im_end|>`.
    lost text: Text that the ids do not hold, such as an unknown word or the case of a letter.
"""

from keras_perplexity.corpus.text.tokenizers.kinds import carried_by
from keras_perplexity.corpus.text.tokenizers.tokenizer import Tokenizer

__all__ = ["Tokenizer", "carried_by"]
