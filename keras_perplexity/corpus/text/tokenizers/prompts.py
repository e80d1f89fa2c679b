"""Finds where a prompt ends among the ids of the prompt and its completion together.

The two are tokenized together, because a token may hold part of each. That one is scored.
"""

from keras_perplexity.corpus.text.tokenizers.adapter import (
    Adapter,
    Encoded,
    shared_end,
    shared_start,
)

# A completion can change the tokens of only the last word or so of its prompt.
_MAX_CHANGED_CHARACTERS = 32


def count_prompt_tokens(adapter: Adapter, whole: Encoded, prompt: str) -> int:
    """Return how many of the first tokens hold nothing but the prompt."""
    if not prompt:
        return 0
    prompt_ids = adapter.encode(prompt).ids
    count = shared_start(whole.ids, prompt_ids)
    if count == len(prompt_ids):
        return count

    # The completion has changed how the end of the prompt is cut.
    count_by_offsets = adapter.count_tokens_before(whole, len(prompt))
    if count_by_offsets is not None:
        return max(count, count_by_offsets)
    return max(count, _count_without_offsets(adapter, whole, prompt))


def _count_without_offsets(adapter: Adapter, whole: Encoded, prompt: str) -> int:
    # If the ids end in those of the completion alone, no token holds part of both.
    completion_ids = adapter.try_ids(whole.text[len(prompt) :])
    if len(completion_ids) and shared_end(whole.ids, completion_ids) == len(completion_ids):
        count = len(whole.ids) - len(completion_ids)
    else:
        count = 0

    # A token that also begins a shorter prompt holds nothing of the completion.
    shortest_end = max(0, len(prompt) - _MAX_CHANGED_CHARACTERS)
    for end in range(len(prompt) - 1, shortest_end, -1):
        shorter_ids = adapter.try_ids(prompt[:end])
        count = max(count, shared_start(whole.ids, shorter_ids))
        # A prompt with fewer tokens than are counted cannot add any, and nor can a shorter one.
        if 0 < len(shorter_ids) < count:
            break
    return count
