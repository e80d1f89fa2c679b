"""The kernels' threads, among a user's own threads and processes."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import oracle
from support.helpers import array, assert_close, batch, only, python, tensor

from keras_perplexity import Perplexity, token_nll
from keras_perplexity._backends import backend
from keras_perplexity._kernels.threads import share

SCRIPT = """
import atexit, os, signal, numpy as np, keras_perplexity as kp
def show():
    labels, logits = np.zeros(256, "int32"), np.zeros((256, 50_000), "float32")
    print(round(float(kp.perplexity(labels, logits, from_logits=True))), flush=True)
show()
if child := os.fork():
    os.waitpid(child, 0)
    atexit.register(show)
else:
    signal.alarm(30)
    show()
"""


@pytest.mark.usefixtures("both_installs")
def test_calls_from_several_threads_do_not_mix(monkeypatch):
    monkeypatch.setattr(backend, "threads", lambda: 5)
    batches = [batch((90,), 50_257, seed) for seed in range(4)]
    with ThreadPoolExecutor(4) as pool:
        results = [pool.submit(token_nll, y, tensor(x), True) for y, x in batches]
    for result, (labels, logits) in zip(results, batches, strict=True):
        assert_close(result.result(), oracle.nll(labels, logits))


def test_no_update_is_lost_between_threads():
    metric, rounds, other = Perplexity(True), 50, Perplexity(True)
    other.update_state([0], [[0.0, 0.0]])
    batches = [batch((40,), 3000, seed) for seed in range(4)]

    def work(data):
        for _ in range(rounds):
            metric.update_state(data[0], tensor(data[1]))
            metric.merge_state([other])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, batches))
    nats = sum(oracle.nll(*data).sum() for data in batches) + 4 * np.log(2)
    assert array(metric.variables[0]).sum(0)[1] == 4 * rounds * 41
    assert_close(metric.result(), np.exp(nats / (4 * 41)))


@only("numpy")
def test_an_error_in_a_pool_thread_reaches_the_caller(monkeypatch):
    monkeypatch.setattr(backend, "threads", lambda: 4)
    caller = threading.current_thread()
    with pytest.raises(ZeroDivisionError):
        share(lambda _: 1 / (threading.current_thread() is caller), [1] * 50)


@only("numpy")
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_after_a_fork_and_at_exit():
    assert python("-c", SCRIPT).split() == ["50000"] * 3
