"""A property of prompts that holds for any tokenizer, be it trained on the spot or downloaded."""

import numpy as np

from support.corpora import BOS_ID, SCRIPTS, TEXT, evaluate

# Both lengths are in characters.
PROMPT_LENGTH = 40
COMPLETION_LENGTH = 20


def assert_completions_match_offsets(tokenizer, model, count):
    """Assert that the scored tokens are those that hold part of the completion.

    A text is cut into a prompt and a completion at `count` random places, many of which lie
    inside a token. The tokenizer's own character offsets are the oracle.
    """
    text = TEXT + " ".join(SCRIPTS * 9)
    rng = np.random.default_rng(0)
    cuts = rng.integers(PROMPT_LENGTH, len(text) - COMPLETION_LENGTH, size=count)
    prompts = [text[cut - PROMPT_LENGTH : cut] for cut in cuts]
    completions = [text[cut : cut + COMPLETION_LENGTH] for cut in cuts]

    report = evaluate(
        completions,
        model,
        prompts=prompts,
        tokenizer=tokenizer,
        keep_tokens=True,
        context_length=128,
        bos_token_id=BOS_ID,
    )

    for prompt, completion, document in zip(prompts, completions, report.documents, strict=True):
        expected_ids = _ids_that_end_after_the_prompt(tokenizer, prompt, completion)
        assert document.token_ids.tolist() == expected_ids, (prompt, completion)
        assert document.bytes == len(completion.encode()), (prompt, completion)


def _ids_that_end_after_the_prompt(tokenizer, prompt, completion):
    encoding = tokenizer.encode(prompt + completion)
    ids = []
    for token_id, (_start, end) in zip(encoding.ids, encoding.offsets, strict=True):
        if end > len(prompt):
            ids.append(token_id)
    return ids
