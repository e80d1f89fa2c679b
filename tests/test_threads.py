"""The kernels' threads, among a user's own threads and processes."""

import os
from concurrent.futures import ThreadPoolExecutor

import oracle
import pytest
from helpers import assert_close, batch, only, python, tensor

from keras_perplexity import token_nll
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


@only("numpy")
def test_an_error_in_a_task_reaches_the_caller(monkeypatch):
    monkeypatch.setattr(backend, "threads", lambda: 4)
    with pytest.raises(ZeroDivisionError):
        share(lambda tasks: [1 / task for task in tasks], [1] * 50 + [0])


@only("numpy")
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_after_a_fork_and_at_exit():
    assert python("-c", SCRIPT).split() == ["50000"] * 3
