"""The Triton kernels: on a GPU if there is one, and in Triton's interpreter if not."""

import importlib
import math
import sys

import numpy as np
import pytest
from support import oracle
from support.helpers import array, assert_close, batch, framework, only, run, softmax, tensor

from keras_perplexity import Perplexity, TokenCrossentropy, token_nll

# Triton is released for Linux alone. Its interpreter computes in NumPy, which warns.
pytestmark = [
    only("torch") if sys.platform == "linux" else only(),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]


@pytest.fixture
def kernels():
    return importlib.import_module("keras_perplexity._kernels.triton")


VIEWS = {
    "contiguous": lambda x: x,
    "shifted": lambda x: x[:, :-1],
    "every other class": lambda x: x[..., 1::2],
    "transposed": lambda x: x.transpose(0, 2).contiguous().transpose(0, 2),
    "four axes": lambda x: x.expand(2, *x.shape)[:, :, 1:],
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize(("width", "dtype"), [(7, "float32"), (45, "float16"), (4203, "float32")])
def test_losses_and_gradients(kernels, view, width, dtype):
    scores = VIEWS[view](tensor(batch((2, 3), width)[1].astype(dtype)))
    before = array(scores)
    labels = batch(scores.shape[:-1], scores.shape[-1])[0].astype("int32")
    scored = np.arange(labels.size).reshape(labels.shape) != 1
    rows = kernels.row_sums(scores, tensor(labels), tensor(scored), True, "float32")
    target, shift, total = array(rows)[:, scored]
    assert_close(shift - target + np.log(total), oracle.nll(labels, before)[scored], atol=1e-6)
    factors = -framework.ones_like(rows[0]), rows[1], 1 / rows[2]
    result = kernels.gradient(scores, tensor(labels), tensor(scored), factors, True)
    tolerance = 1e-5 if dtype == "float32" else 1e-3
    assert_close(result, oracle.gradient(labels, before, scored), tolerance, atol=1e-7)
    assert (array(scores) == before).all()


def test_overflow_and_infinities(kernels):
    logits = np.zeros((5, 50), "float32")
    logits[:, 0], logits[3:, 49] = [-70, -1e4, -math.inf, 0, 0], [-math.inf, math.nan]
    labels = np.zeros(5, "int32")
    tensors = map(tensor, (logits, labels, labels == 0))
    target, shift, total = array(kernels.row_sums(*tensors, True, "float32"))
    assert_close(shift - target + np.log(total), oracle.nll(labels, logits))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_probabilities(kernels, dtype):
    p = 3 * softmax(batch((3,), 50)[1]).astype(dtype)
    p[1, 0], p[2, 20] = -1e-9, -1e-9
    rows = array(kernels.row_sums(tensor(p), tensor([5] * 3), tensor([True] * 3), False, dtype))
    assert_close(rows[2], [3, -math.inf, -math.inf])
    assert_close(rows[0], p[:, 5])


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["eager", "inductor"])
def test_more_than_two_billion_logits_without_a_copy(mode, routes):
    torch = framework
    logits = torch.randn((5, 2049, 262_147), dtype=torch.bfloat16, device="cuda")
    labels = torch.randint(262_147, (5, 2048), device="cuda")
    function = token_nll if mode == "eager" else torch.compile(token_nll, fullgraph=True)
    function(labels, logits[:, :-1], True)
    torch.cuda.reset_peak_memory_stats()
    losses = function(labels, logits[:, :-1], True)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 2**20
    assert routes()[-1] == "triton"
    last_labels, last = array(labels[-1, -4:]), array(logits[-1, -5:-1])
    assert_close(losses[-1, -4:], oracle.nll(last_labels, last))
    TokenCrossentropy(reduction="sum")(labels, logits.requires_grad_()[:, :-1]).backward()
    assert_close(logits.grad[-1, -5:-1], oracle.gradient(last_labels, last, 1), rtol=4e-3)


@pytest.mark.gpu
@pytest.mark.usefixtures("both_installs")  # It restores what is installed.
def test_the_blocked_path_serves_when_triton_fails(kernels, monkeypatch):
    monkeypatch.setattr(kernels, "_launch", None)
    labels, logits = batch((3, 37), 50_257)
    logits[0, 0, labels[0, 0]] = -200
    with pytest.warns(UserWarning, match="slower path"):
        result = Perplexity(True)(tensor(labels), tensor(logits))
    assert_close(result, oracle.perplexity(labels, logits))
    losses = run("inductor", lambda y, x: token_nll(y, x, True), labels, logits)
    assert_close(losses, oracle.nll(labels, logits))
    held = tensor(logits).requires_grad_()
    TokenCrossentropy(reduction="sum")(labels, held).backward()
    assert_close(held.grad, oracle.gradient(labels, logits, 1), rtol=2e-5, atol=1e-7)
