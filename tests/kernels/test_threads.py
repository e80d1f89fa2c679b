"""Eager kernels share a pool of threads, which must work among a user's threads and processes."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import oracle
from support.helpers import array, assert_close, batch, only, python, tensor

from keras_perplexity import Perplexity, token_nll
from keras_perplexity._backends import backend
from keras_perplexity._kernels.threads import run_on_threads

USER_THREADS = 4


def set_kernel_threads(monkeypatch, count):
    """Let the kernels use `count` threads, however few cores this machine has."""
    monkeypatch.setattr(backend, "num_threads", lambda: count)


def counted_tokens(metric):
    """Read the number of scored tokens from the state, which keeps each sum in two parts."""
    state = array(metric.variables[0])
    _total_loss, total_weight, *_fault_counts = state.sum(axis=0)
    return total_weight


def batch_for_each_thread(token_count, vocab_size):
    seeds = range(USER_THREADS)
    return [batch(shape=(token_count,), vocabulary=vocab_size, seed=seed) for seed in seeds]


@pytest.mark.usefixtures("both_installs")
def test_calls_from_several_threads_do_not_mix(monkeypatch):
    set_kernel_threads(monkeypatch, count=5)
    batches = batch_for_each_thread(token_count=90, vocab_size=50_257)

    calls = []
    with ThreadPoolExecutor(USER_THREADS) as pool:
        for labels, logits in batches:
            calls.append(pool.submit(token_nll, labels, tensor(logits), from_logits=True))

    for call, (labels, logits) in zip(calls, batches, strict=True):
        assert_close(call.result(), oracle.nll(labels, logits))


def test_no_update_or_merge_is_lost_between_threads():
    rounds = 50
    tokens_per_batch = 40
    batches = batch_for_each_thread(token_count=tokens_per_batch, vocab_size=3000)
    metric = Perplexity(from_logits=True)
    one_coin_toss = Perplexity(from_logits=True)
    one_coin_toss.update_state([0], [[0.0, 0.0]])

    def update_and_merge(labels, logits):
        for _ in range(rounds):
            metric.update_state(labels, tensor(logits))
            metric.merge_state([one_coin_toss])

    with ThreadPoolExecutor(USER_THREADS) as pool:
        calls = [pool.submit(update_and_merge, labels, logits) for labels, logits in batches]
    for call in calls:
        call.result()

    # In one round, each thread adds its batch and the coin toss.
    batch_losses = [oracle.nll(labels, logits).sum() for labels, logits in batches]
    loss_per_round = sum(batch_losses) + USER_THREADS * np.log(2)
    tokens_per_round = USER_THREADS * (tokens_per_batch + 1)
    assert counted_tokens(metric) == rounds * tokens_per_round
    assert_close(metric.result(), np.exp(loss_per_round / tokens_per_round))


@only("numpy")
def test_an_error_in_a_pool_thread_reaches_the_caller(monkeypatch):
    set_kernel_threads(monkeypatch, count=4)
    caller = threading.current_thread()
    tasks = list(range(50))

    def fail_in_a_pool_thread(_tasks):
        if threading.current_thread() is not caller:
            raise ZeroDivisionError("This thread fails on purpose.")

    with pytest.raises(ZeroDivisionError):
        run_on_threads(fail_in_a_pool_thread, tasks)


SCORE_AROUND_A_FORK = """
import atexit
import os
import signal

import numpy as np

from keras_perplexity import perplexity


def score(moment):
    labels = np.zeros(256, "int32")
    logits = np.zeros((256, 50_000), "float32")
    result = perplexity(labels, logits, from_logits=True)
    print(f"{moment}: {round(float(result))}", flush=True)


score("before the fork")
child_id = os.fork()
if child_id == 0:
    # A child that waited for its parent's threads would hang. The alarm then ends it.
    signal.alarm(30)
    score("in the child")
else:
    os.waitpid(child_id, 0)
    atexit.register(score, "at exit")
"""


@only("numpy")
@pytest.mark.skipif(not hasattr(os, "fork"), reason="This platform cannot fork.")
def test_scoring_works_after_a_fork_and_at_exit():
    output = python("-c", SCORE_AROUND_A_FORK)

    assert output.splitlines() == [
        "before the fork: 50000",
        "in the child: 50000",
        "at exit: 50000",
    ]
