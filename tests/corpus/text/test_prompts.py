"""A prompt is fed to the model, but only its completion is scored."""

import pytest
from support.completions import assert_completions_match_offsets
from support.corpora import BOS_ID, TEXT, bigram, bpe, causal, digits, evaluate
from support.helpers import only

pytestmark = only("numpy")

LONG_PROMPT = [1, 2, 3] * 20
COMPLETION = [4, 5]


def test_a_completion_has_the_losses_that_it_has_at_the_end_of_the_whole_text():
    whole = evaluate(LONG_PROMPT + COMPLETION, stride=2, keep_tokens=True)
    expected_losses = whole.documents[0].token_nll[-len(COMPLETION) :]

    report = evaluate([COMPLETION, []], prompts=LONG_PROMPT, stride=2, keep_tokens=True)

    assert report.documents[0].token_nll == pytest.approx(expected_losses)
    assert report.tokens == len(COMPLETION)


def count_windows_fed(prompt):
    batch_sizes = []

    def recording_model(ids):
        batch_sizes.append(len(ids))
        return causal(ids)

    evaluate([COMPLETION, []], recording_model, prompts=prompt, stride=2, keep_tokens=True)
    return sum(batch_sizes)


def test_a_window_that_holds_only_the_prompt_is_not_fed():
    # Both counts include the calls that check the model, however many those are.
    assert count_windows_fed(LONG_PROMPT * 3) == count_windows_fed(LONG_PROMPT)


def test_each_token_that_holds_part_of_a_completion_is_scored():
    assert_completions_match_offsets(bpe(), bigram(), count=1000)


def test_a_function_without_offsets_scores_the_same_tokens_of_a_completion():
    tokenizer = bpe()
    cuts = range(40, 2000, 5)
    prompts = [TEXT[cut - 40 : cut] for cut in cuts]
    completions = [TEXT[cut : cut + 20] for cut in cuts]
    options = {"prompts": prompts, "context_length": 64, "bos_token_id": BOS_ID}

    def function(text):
        return tokenizer.encode(text).ids

    report = evaluate(completions, bigram(), tokenizer=function, **options)

    assert report == evaluate(completions, bigram(), tokenizer=tokenizer, **options)


def test_a_space_at_the_end_of_the_prompt_joins_the_first_token_of_the_completion():
    report = evaluate(["the", "a"], bigram(), tokenizer=bpe(), prompts="Answer: ")

    assert report.tokens == 2
    assert report.words == 2
    # The prompt gives the first token a context, so figures per byte need no BOS.
    assert report.bits_per_byte > 0


@pytest.mark.parametrize(
    ("prompts", "message"),
    [
        pytest.param(["1"], "one for each document", id="too few in a list"),
        pytest.param(iter(["1"] * 3), "one for each document", id="too many in an iterator"),
        pytest.param(["1", ""], "Document 1: .*bos_token_id", id="an empty prompt and no BOS"),
        pytest.param([[1], [2]], "all text or all ids", id="ids before text"),
    ],
)
def test_prompts_that_do_not_fit_the_documents_are_refused(prompts, message):
    with pytest.raises(ValueError, match=message):
        evaluate(["2", "3"], prompts=prompts, tokenizer=digits)
