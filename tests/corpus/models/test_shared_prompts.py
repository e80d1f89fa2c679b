"""A prompt that several documents share is run once, and each completion keeps its own loss."""

import math

import numpy as np
import pytest
from support.checks import CHECK_LENGTH
from support.corpora import causal, evaluate
from support.helpers import only
from support.tiny_transformers import (
    FLOAT32_ATOL,
    VOCAB_SIZE,
    losses_alone,
    record_inputs,
    tiny,
)

PROMPT_LENGTH = 60
ANSWER_LENGTHS = (1, 2, 5, 3)


def multiple_choice(prompt_lengths):
    """Return the prompts and the answers, with each prompt repeated for each of its answers."""
    rng = np.random.default_rng(0)
    prompts = []
    answers = []
    for prompt_length in prompt_lengths:
        prompt = rng.integers(VOCAB_SIZE, size=prompt_length)
        for answer_length in ANSWER_LENGTHS:
            prompts.append(prompt)
            answers.append(rng.integers(VOCAB_SIZE, size=answer_length))
    return prompts, answers


def count_tokens_and_check_losses(model, prompts, answers, **options):
    """Return how many tokens the model was fed, besides those of the checks."""
    model.eval()
    shapes = record_inputs(model)
    report = evaluate(
        answers, model, prompts=prompts, keep_tokens=True, context_length=128, **options
    )
    checks_shape = (min(4, options.get("batch_size") or 4), CHECK_LENGTH)
    tokens_fed = sum(math.prod(shape) for shape in shapes if shape != checks_shape)

    for prompt, answer, document in zip(prompts, answers, report.documents, strict=True):
        expected = losses_alone(model, np.concatenate([prompt, answer]))[-len(answer) :]
        np.testing.assert_allclose(document.token_nll, expected, atol=FLOAT32_ATOL)
    return tokens_fed


def tiny_with_long_context(model_type, **settings):
    return tiny(model_type, max_position_embeddings=128, **settings)


@only("torch")
@pytest.mark.needs("transformers")
class TestTransformers:
    @pytest.mark.parametrize("batch_size", [None, 1, 3])
    @pytest.mark.parametrize(
        ("model_type", "settings"),
        [
            pytest.param("gpt2", {}, id="learned positions"),
            pytest.param("mistral", {"sliding_window": 8}, id="sliding window"),
        ],
    )
    def test_each_prompt_is_run_once(self, model_type, settings, batch_size):
        model = tiny_with_long_context(model_type, **settings)
        prompt_lengths = [PROMPT_LENGTH, PROMPT_LENGTH, PROMPT_LENGTH - 7, PROMPT_LENGTH]
        prompts, answers = multiple_choice(prompt_lengths)

        tokens_fed = count_tokens_and_check_losses(model, prompts, answers, batch_size=batch_size)

        padded_answers = len(answers) * max(ANSWER_LENGTHS)
        window_that_confirms_the_cache = PROMPT_LENGTH + max(ANSWER_LENGTHS)
        assert tokens_fed <= sum(prompt_lengths) + padded_answers + window_that_confirms_the_cache

    def test_a_model_with_recurrent_state_runs_each_window_whole(self):
        prompts, answers = multiple_choice([PROMPT_LENGTH])

        tokens_fed = count_tokens_and_check_losses(
            tiny_with_long_context("mamba"), prompts, answers
        )

        assert tokens_fed >= len(answers) * PROMPT_LENGTH

    def test_a_model_that_does_otherwise_with_a_cache_keeps_its_own_losses(self):
        model = tiny_with_long_context("llama")

        def mark_the_first_position(module, args, output):
            marked = output.clone()
            marked[:, 0] += 1
            return marked

        model.get_input_embeddings().register_forward_hook(mark_the_first_position)
        prompts, answers = multiple_choice([PROMPT_LENGTH, PROMPT_LENGTH])

        tokens_fed = count_tokens_and_check_losses(model, prompts, answers)

        assert tokens_fed >= len(answers) * PROMPT_LENGTH

    def test_a_prompt_is_not_shared_where_the_answer_changes_its_positions(self):
        rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
        model = tiny("llama", max_position_embeddings=PROMPT_LENGTH, rope_parameters=rope)
        prompts, answers = multiple_choice([PROMPT_LENGTH])

        tokens_fed = count_tokens_and_check_losses(model, prompts, answers)

        assert tokens_fed >= len(answers) * PROMPT_LENGTH

    def test_a_prompt_may_hold_the_padding_id_that_roberta_skips(self):
        padding_id = 1
        model = tiny_with_long_context("roberta", is_decoder=True, pad_token_id=padding_id)
        prompts, answers = multiple_choice([PROMPT_LENGTH, PROMPT_LENGTH - 7])
        prompts[-1][5] = padding_id

        tokens_fed = count_tokens_and_check_losses(model, prompts, answers)

        assert tokens_fed >= sum(map(len, prompts))

    def test_a_reference_shares_prompts_too(self):
        model = tiny_with_long_context("gpt2")
        reference = tiny_with_long_context("llama")
        prompts, answers = multiple_choice([PROMPT_LENGTH])
        options = {"prompts": prompts, "context_length": 128}

        both = evaluate(answers, model, reference=reference, **options)

        alone = evaluate(answers, reference, **options)
        assert both.reference.nll == pytest.approx(alone.nll)

    @pytest.mark.parametrize("seed", range(5))
    def test_any_mix_of_shared_and_own_prompts_keeps_the_losses(self, seed):
        """Prompts have a common start, as with few-shot examples, and ends of their own."""
        rng = np.random.default_rng(seed)
        examples = rng.integers(VOCAB_SIZE, size=rng.integers(1, 70))
        prompts = []
        for _ in range(6):
            question = rng.integers(VOCAB_SIZE, size=rng.integers(30))
            prompts += [np.concatenate([examples, question])] * rng.integers(1, 5)
        answers = [rng.integers(VOCAB_SIZE, size=rng.integers(1, 20)) for _ in prompts]

        tokens_fed = count_tokens_and_check_losses(
            tiny_with_long_context("llama"), prompts, answers
        )

        assert tokens_fed > 0


def test_any_model_runs_windows_with_equal_inputs_once():
    """Answers of one token differ only in their target."""
    prompts = [[1, 2, 3, 4, 5, 6, 7]] * 4 + [[7, 6, 5, 4, 3, 2, 1]] * 4
    answers = [[token] for token in range(8)]
    shapes = []

    def model(ids):
        shapes.append(tuple(ids.shape))
        return causal(ids)

    report = evaluate(answers, model, prompts=prompts, context_length=7)

    assert {shape for shape in shapes if shape[1] == 7} == {(2, 7)}
    for prompt, answer, document in zip(prompts, answers, report.documents, strict=True):
        alone = evaluate([answer], prompts=[prompt], context_length=7)
        assert document.nll == pytest.approx(alone.nll)
