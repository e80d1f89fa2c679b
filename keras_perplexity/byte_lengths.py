"""`token_bytes`: the table that `BitsPerByte` needs, from a tokenizer's vocabulary.

It asks the same adapters as `evaluate_corpus` does.
"""

from typing import Any

import numpy as np

from keras_perplexity._core.arguments import integer
from keras_perplexity.corpus.text.tokenizers.kinds import library_adapter_for


def token_bytes(tokenizer: Any, vocabulary_size: int | None = None) -> np.ndarray:
    """Return how many bytes of UTF-8 text each token stands for. Special tokens get 0.

    This is the table that `BitsPerByte` needs. Decoding each token alone would not give it,
    because a token may hold only part of a character.

    Args:
        tokenizer: A byte-level BPE or SentencePiece tokenizer, of transformers, `tokenizers`,
            `sentencepiece` or KerasHub, or KerasHub's `ByteTokenizer` with `lowercase=False`.
        vocabulary_size: The model's number of classes, if that differs from the tokenizer's.
            Classes that the tokenizer lacks get 0.

    Returns:
        An int32 NumPy array with one entry for each token id.

    Raises:
        ValueError: If the tokenizer is of another kind, whose tokens do not add up to the bytes
            of the text, or if `vocabulary_size` would leave out a token that is not special.

    Example:
        >>> from tokenizers import ByteLevelBPETokenizer
        >>> tokenizer = ByteLevelBPETokenizer()
        >>> tokenizer.train_from_iterator(["one fish, two fish"], show_progress=False)
        >>> lengths = token_bytes(tokenizer)
        >>> lengths[tokenizer.encode("a fish").ids].tolist()  # The tokens are "a" and " fish".
        [1, 5]
    """
    # A preprocessor holds its tokenizer under this name.
    tokenizer = getattr(tokenizer, "tokenizer", tokenizer)
    adapter = library_adapter_for(tokenizer)
    lengths = None if adapter is None else adapter.token_bytes()
    if not lengths:
        raise ValueError(
            f"Cannot measure the tokens of this {type(tokenizer).__name__}: only byte-level BPE, "
            "SentencePiece with a piece for a space, and a `ByteTokenizer` that neither lowercases "
            "nor normalizes have tokens whose bytes add up to those of the text. "
            "`evaluate_corpus` measures the text itself."
        )

    size = max(lengths) + 1
    if vocabulary_size is not None:
        # Special tokens past the model's classes can be left out.
        last_text_id = max(token_id for token_id, length in lengths.items() if length)
        size = integer(vocabulary_size, "vocabulary_size", low=last_text_id + 1)
    return np.array([lengths.get(token_id, 0) for token_id in range(size)], "int32")
