"""The section `corpus`: the time and memory of `evaluate_corpus`.

It shows how the bookkeeping scales, what a large vocabulary costs, and, on torch, how a real model
fares against plain loops over windows and over the answers to questions.
"""

import copy
import functools
import math
from collections.abc import Callable, Iterator
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import keras
import numpy as np
from backend import BACKEND, Array, default_torch_device, framework
from memory import extra_memory
from records import WorkRow
from timing import time_call

from keras_perplexity import evaluate_corpus

LONG_DOCUMENT_LENGTH = 100_000

PRETRAINED_MODEL = "distilbert/distilgpt2"
PRETRAINED_TOKEN_COUNT = 8192
WINDOW_LENGTH = 1024
STRIDE = 512
# transformers leaves this label out of its loss.
IGNORED_LABEL = -100
# torch's float32 cross-entropy drops small terms. With AVX2 that moves a perplexity by 2e-5.
LOOP_RTOL = 1e-4

QUESTION_COUNT = 30
ANSWERS_PER_QUESTION = 4
PROMPT_LENGTH = 181
LONGEST_ANSWER = 8

evaluate = functools.partial(evaluate_corpus, from_logits=True, verbose=0)
rng = np.random.default_rng(0)


class Window(NamedTuple):
    """The ids that the plain loop feeds to the model in one call."""

    ids: Array
    unscored: int  # This many ids at the start are only context.


def rows() -> Iterator[WorkRow]:
    yield from measure_scaling()
    yield measure_large_vocabulary()
    if BACKEND == "torch":
        yield from measure_pretrained_model()


def measure_work(work: str, function: Callable[[], object]) -> WorkRow:
    function()  # The first call pays for compilation.
    milliseconds = time_call(function)
    extra_mib = extra_memory(function)
    return WorkRow(work=work, ms={"ours": milliseconds}, mib=extra_mib)


def measure_scaling() -> Iterator[WorkRow]:
    """Use a model that costs almost nothing, so that the bookkeeping shows."""
    vocab_size = 64
    logit_table = keras.layers.Embedding(vocab_size, vocab_size)
    model = keras.Sequential([keras.Input((None,), dtype="int32"), logit_table])

    def random_documents(count: int, shortest: int, longest: int) -> Iterator[np.ndarray]:
        for _ in range(count):
            length = rng.integers(shortest, longest + 1)
            yield rng.integers(vocab_size, size=length)

    def score(*, count: int, shortest: int, longest: int) -> None:
        evaluate(model, random_documents(count, shortest, longest), context_length=1024)

    for count in (10, 100):
        millions = count * LONG_DOCUMENT_LENGTH // 1_000_000
        work = f"{millions} million tokens, documents of {LONG_DOCUMENT_LENGTH:,}"
        score_long_documents = functools.partial(
            score, count=count, shortest=LONG_DOCUMENT_LENGTH, longest=LONG_DOCUMENT_LENGTH
        )
        yield measure_work(work, score_long_documents)

    for count in (10_000, 100_000):
        score_short_documents = functools.partial(score, count=count, shortest=2, longest=60)
        yield measure_work(f"{count:,} documents of 2 to 60 tokens", score_short_documents)


def measure_large_vocabulary() -> WorkRow:
    """Score one window whose logits would take 8 GiB if they were built whole."""
    vocab_size = 262_144
    hidden_size = 64
    positions = 8192
    body = keras.layers.Embedding(vocab_size, hidden_size)
    head = keras.layers.Dense(vocab_size)
    ids = rng.integers(vocab_size, size=positions + 1)

    def score() -> float:
        return evaluate(body, ids, head=head, context_length=positions).nll

    return measure_work(f"`head`, {positions:,} positions of {vocab_size:,} classes", score)


def measure_pretrained_model() -> Iterator[WorkRow]:
    """Score Python's own documentation, as one long document and as many short ones."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(PRETRAINED_MODEL).to(default_torch_device())
    tokenizer = AutoTokenizer.from_pretrained(PRETRAINED_MODEL)
    text = "\n".join(topics[topic] for topic in sorted(topics))
    all_ids = tokenizer(text, verbose=False)["input_ids"]
    ids = framework.tensor(all_ids[:PRETRAINED_TOKEN_COUNT])

    work = f"{PRETRAINED_TOKEN_COUNT:,} tokens, stride {STRIDE}"
    yield measure_against_loop(work, model, documents=ids, windows=sliding_windows(ids))

    count = 200
    shortest = 4
    for longest in (59, 29):
        lengths = rng.integers(shortest, longest + 1, size=count)
        ends = np.cumsum(lengths).tolist()
        # The last piece is what is left over after the last document.
        documents = ids.tensor_split(ends)[:-1]
        windows = [Window(ids=document, unscored=1) for document in documents]
        work = f"{count} documents of {shortest} to {longest} tokens"
        yield measure_against_loop(work, model, documents=documents, windows=windows)

    yield measure_multiple_choice(model, np.array(all_ids))


def sliding_windows(ids: Array) -> list[Window]:
    """Cut `ids` into overlapping windows that score each token but the first exactly once."""
    overlap = WINDOW_LENGTH - STRIDE
    windows = []
    for start in range(0, len(ids) - overlap, STRIDE):
        unscored = 1 if start == 0 else overlap
        windows.append(Window(ids=ids[start : start + WINDOW_LENGTH], unscored=unscored))
    return windows


def measure_against_loop(
    work: str, model: Any, *, documents: Any, windows: list[Window]
) -> WorkRow:
    """Time `evaluate_corpus` on the documents, and the plain loop on their windows."""

    def ours() -> float:
        # The loop predicts nothing from a window's last token, so its context is one token shorter.
        report = evaluate(model, documents, context_length=WINDOW_LENGTH - 1, stride=STRIDE)
        return report.perplexity

    loop = functools.partial(plain_loop, model, windows, device=default_torch_device())

    # These calls warm both up, and prove that both do the same work.
    perplexities = [ours(), loop()]
    assert max(perplexities) / min(perplexities) < 1 + LOOP_RTOL, perplexities

    times = {"ours": time_call(ours), "loop": time_call(loop)}
    return WorkRow(work=f"distilgpt2, {work}", ms=times)


def plain_loop(model: Any, windows: list[Window], *, device: Any) -> float:
    """Use transformers' own loss, one window at a time, as its guide to perplexity does."""
    total_nll = 0.0
    total_tokens = 0
    with framework.no_grad():
        for window in windows:
            labels = window.ids.to(device, copy=True).unsqueeze(0)
            labels[:, : window.unscored] = IGNORED_LABEL
            inputs = window.ids.to(device).unsqueeze(0)
            mean_nll = float(model(inputs, labels=labels).loss)
            scored_tokens = len(window.ids) - window.unscored
            total_nll += scored_tokens * mean_nll
            total_tokens += scored_tokens
    return math.exp(total_nll / total_tokens)


class Question(NamedTuple):
    prompt: np.ndarray
    answers: list[np.ndarray]


def measure_multiple_choice(model: Any, ids: np.ndarray) -> WorkRow:
    """Time `evaluate_corpus` with prompts, and a loop that keeps each prompt's cache."""

    def excerpt(length: int) -> np.ndarray:
        start = rng.integers(len(ids) - length)
        return ids[start : start + length]

    questions = []
    for _ in range(QUESTION_COUNT):
        answer_lengths = rng.integers(1, LONGEST_ANSWER + 1, size=ANSWERS_PER_QUESTION)
        questions.append(Question(excerpt(PROMPT_LENGTH), list(map(excerpt, answer_lengths))))
    prompts = [question.prompt for question in questions for _ in question.answers]
    answers = [answer for question in questions for answer in question.answers]

    def ours() -> float:
        return evaluate(model, answers, prompts=prompts, context_length=WINDOW_LENGTH).nll

    loop = functools.partial(caching_loop, model, questions, device=default_torch_device())

    # These calls warm both up, and prove that both do the same work.
    assert math.isclose(ours(), loop(), rel_tol=LOOP_RTOL)

    times = {"ours": time_call(ours), "loop": time_call(loop)}
    work = (
        f"{QUESTION_COUNT} prompts of {PROMPT_LENGTH} tokens, {ANSWERS_PER_QUESTION} answers each"
    )
    return WorkRow(work=f"distilgpt2, {work}", ms=times)


def caching_loop(model: Any, questions: list[Question], *, device: Any) -> float:
    """Run each prompt once, and each answer on a copy of its cache. Return the total loss."""
    total_nll = 0.0
    with framework.no_grad():
        for question in questions:
            prompt = framework.tensor(question.prompt, device=device)
            cache = model(prompt[None, :-1], use_cache=True, logits_to_keep=1).past_key_values
            for answer in question.answers:
                targets = framework.tensor(answer, device=device)
                inputs = framework.cat([prompt[-1:], targets[:-1]])
                logits = model(inputs[None], cache=copy.deepcopy(cache)).logits[0]
                nll = framework.nn.functional.cross_entropy(logits, targets, reduction="sum")
                total_nll += float(nll)
    return total_nll
