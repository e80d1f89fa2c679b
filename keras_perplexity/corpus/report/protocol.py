"""`Protocol`: the settings of an evaluation, which its report keeps.

Figures of different protocols measure different things, so such reports cannot be merged.
"""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Protocol:
    """The choices that a figure depends on, besides the model and the documents.

    Saved reports and pickles name these fields. A field that older ones lack needs a default.

    Attributes:
        context_length: The most tokens that the model is fed at once.
        stride: The distance from the start of one window to the start of the next.
        bos_token_id: The token before each document, if there is one.
        repeat_bos: Whether later windows have the BOS in place of their first token.
        vocabulary_size: The number of tokens that the model predicts over.
        full_last_window: Whether a document's last window is extended backward to full length.
        prompted: Whether the documents follow prompts, which are fed but not scored.

    Example:
        >>> import numpy as np
        >>> uniform = lambda ids: np.ones((*ids.shape, 256))
        >>> options = dict(context_length=8, tokenizer=str.encode, bos_token_id=0, verbose=0)
        >>> report = evaluate_corpus(uniform, ["one fish", "two fish"], **options)
        >>> report.protocol.stride, report.protocol.vocabulary_size
        (8, 256)
    """

    context_length: int
    stride: int
    bos_token_id: int | None
    repeat_bos: bool
    vocabulary_size: int
    full_last_window: bool = False
    prompted: bool = False
