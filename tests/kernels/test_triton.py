"""The Triton kernels: on a GPU if there is one, and in Triton's interpreter if not.

The package chooses these kernels only on a GPU, so the tests that run anywhere call them directly.
"""

import importlib
import math

import numpy as np
import pytest
from fused.common import head_inputs, taking_route
from fused.exact import exact_outputs
from support import oracle
from support.helpers import array, assert_close, batch, framework, only, run, softmax, tensor

from keras_perplexity import LazyLogits, Perplexity, TokenCrossentropy, token_nll
from keras_perplexity._backends import backend
from keras_perplexity._kernels.contract import GradientFactors, Rows

pytestmark = [
    only("torch"),
    pytest.mark.needs("triton"),
    # Triton's interpreter computes in NumPy, which warns of overflow.
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]

MIB = 2**20

# A loss near zero is the logarithm of a float32 total near 1, so its error is absolute.
LOSS_ATOL = 1e-6
# A gradient is rounded to the dtype of the logits. In float32, the error of `exp` dominates.
GRADIENT_RTOL = {"float32": 1e-5, "float16": 1e-3, "bfloat16": 4e-3}
# The smallest entries of a gradient underflow in float16, whose smallest value is 6e-8.
GRADIENT_ATOL = 1e-7
# A row that overflows is shifted by a logit hundreds away, which costs `exp` some digits.
OVERFLOWED_GRADIENT_RTOL = 2e-5
# The gradient of a weight is a float32 sum of terms near 1, which cancel.
SUMMED_GRADIENT_ATOL = 1e-5


def losses_of(sums, rows=...):
    """Return the losses of the given rows of logits. Masked rows hold no meaningful value."""
    label_logit = array(sums.label_score)[rows]
    shift = array(sums.shift)[rows]
    total = array(sums.total)[rows]
    return shift - label_logit + np.log(total)


def kernel_module():
    """Import the kernels late, so that this file can be collected without Triton."""
    return importlib.import_module("keras_perplexity._kernels.triton")


def kernel_row_sums(scores, labels, scored, *, from_logits, dtype="float32"):
    return kernel_module().row_sums(
        Rows(scores, tensor(labels), tensor(scored), from_logits, dtype)
    )


def kernel_gradient(logits, labels, scored, sums):
    """Return the gradient of the summed losses, which is the softmax minus 1 at the label."""
    label_term = -framework.ones_like(sums.total)
    factors = GradientFactors(scale=1 / sums.total, shift=sums.shift, label_term=label_term)
    rows = Rows(logits, tensor(labels), tensor(scored), from_logits=True, dtype="float32")
    return kernel_module().gradient(rows, factors)


@pytest.fixture
def broken_triton(monkeypatch, both_installs):
    """Make every launch fail. The package gives Triton up, which `both_installs` later undoes."""
    monkeypatch.setattr(kernel_module(), "_launch", None)


def contiguous(logits):
    return logits


def without_the_last_position(logits):
    return logits[:, :-1]


def every_other_logit(logits):
    return logits[..., 1::2]


def vocabulary_first_in_memory(logits):
    return logits.transpose(0, 2).contiguous().transpose(0, 2)


def four_axes(logits):
    repeated = logits.expand(2, *logits.shape)
    return repeated[:, :, 1:]


@pytest.mark.parametrize(
    "view",
    [
        contiguous,
        without_the_last_position,
        every_other_logit,
        vocabulary_first_in_memory,
        four_axes,
    ],
)
@pytest.mark.parametrize(
    ("vocab_size", "dtype"), [(7, "float32"), (45, "float16"), (4203, "float32")]
)
def test_any_view_gives_the_oracles_losses_and_gradient_and_is_unchanged(view, vocab_size, dtype):
    _, whole_logits = batch(shape=(2, 3), vocabulary=vocab_size)
    logits = view(tensor(whole_logits.astype(dtype)))
    original_logits = array(logits)
    labels, _ = batch(shape=logits.shape[:-1], vocabulary=logits.shape[-1])
    labels = labels.astype("int32")
    scored = np.ones(labels.shape, "bool")
    scored.flat[1] = False

    sums = kernel_row_sums(logits, labels, scored, from_logits=True)
    gradient = kernel_gradient(logits, labels, scored, sums)

    expected_losses = oracle.nll(labels, original_logits)
    expected_gradient = oracle.gradient(labels, original_logits, weights=scored)
    assert_close(losses_of(sums, scored), expected_losses[scored], atol=LOSS_ATOL)
    assert_close(gradient, expected_gradient, rtol=GRADIENT_RTOL[dtype], atol=GRADIENT_ATOL)
    assert (array(logits) == original_logits).all()


def test_overflow_and_infinities_give_the_oracles_losses():
    labels = np.zeros(5, "int32")
    scored = np.ones(5, "bool")
    logits = np.zeros((5, 50), "float32")
    # The first three rows overflow when they are shifted by the label's logit.
    logits[:3, 0] = [-70, -1e4, -math.inf]
    logits[3, 49] = -math.inf
    logits[4, 49] = math.nan

    sums = kernel_row_sums(tensor(logits), labels, scored, from_logits=True)

    assert_close(losses_of(sums), oracle.nll(labels, logits))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_probabilities_are_summed_and_a_negative_one_is_reported(dtype):
    label = 5
    labels = [label] * 3
    scored = [True] * 3
    _, logits = batch(shape=(3,), vocabulary=50)
    probabilities = 3 * softmax(logits).astype(dtype)
    # The kernel reads the ends of a row apart from its middle, so each gets a negative value.
    probabilities[1, 0] = -1e-9
    probabilities[2, 20] = -1e-9

    sums = kernel_row_sums(tensor(probabilities), labels, scored, from_logits=False, dtype=dtype)

    assert_close(sums.total, [3, -math.inf, -math.inf])
    assert_close(sums.label_score, probabilities[:, label])


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["eager", "inductor"])
def test_more_than_two_billion_logits_are_scored_without_a_copy(mode, routes):
    """The last rows lie past any offset that an int32 holds, so they are the ones to check."""
    torch = framework
    vocab_size = 262_147
    logits = torch.randn((5, 2049, vocab_size), dtype=torch.bfloat16, device="cuda")
    labels = torch.randint(vocab_size, (5, 2048), device="cuda")
    score = token_nll
    if mode == "inductor":
        score = torch.compile(token_nll, fullgraph=True)
    # The first call compiles, so it is kept out of the measurement.
    score(labels, logits[:, :-1], from_logits=True)
    torch.cuda.reset_peak_memory_stats()

    losses = score(labels, logits[:, :-1], from_logits=True)

    temporary_bytes = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    last_labels = array(labels[-1, -4:])
    last_logits = array(logits[-1, -5:-1])
    assert temporary_bytes < MIB
    assert routes()[-1] == "triton"
    assert_close(losses[-1, -4:], oracle.nll(last_labels, last_logits))

    # The gradient is checked in the same test, because these logits take 5 GiB.
    logits.requires_grad_()
    TokenCrossentropy(reduction="sum")(labels, logits[:, :-1]).backward()

    expected_gradient = oracle.gradient(last_labels, last_logits, weights=1)
    assert_close(logits.grad[-1, -5:-1], expected_gradient, rtol=GRADIENT_RTOL["bfloat16"])


@pytest.mark.gpu
@pytest.mark.usefixtures("broken_triton")
def test_a_failing_triton_warns_once_and_a_slower_path_serves_all_later_calls():
    labels, logits = batch(shape=(3, 37), vocabulary=50_257)
    logits[0, 0, labels[0, 0]] = -200
    trained_logits = tensor(logits).requires_grad_()

    def losses_of(labels, logits):
        return token_nll(labels, logits, from_logits=True)

    with pytest.warns(UserWarning, match="slower path"):
        result = Perplexity(from_logits=True)(tensor(labels), tensor(logits))
    compiled_losses = run("inductor", losses_of, labels, logits)
    TokenCrossentropy(reduction="sum")(labels, trained_logits).backward()

    assert_close(result, oracle.perplexity(labels, logits))
    assert_close(compiled_losses, oracle.nll(labels, logits))
    assert_close(
        trained_logits.grad,
        oracle.gradient(labels, logits, weights=1),
        rtol=OVERFLOWED_GRADIENT_RTOL,
        atol=GRADIENT_ATOL,
    )


@pytest.mark.parametrize("soft_cap", [None, 3.0])
def test_lazy_logits_get_their_gradient_from_these_kernels_in_place(soft_cap, monkeypatch):
    """The vocabulary is odd, so the buffer of a block has spare columns."""
    inputs = head_inputs(token_shape=(5,), vocab_size=37)
    parameters = {"hidden": inputs.hidden, "kernel": inputs.kernel, "bias": inputs.bias}
    leaves = {name: tensor(x).requires_grad_() for name, x in parameters.items()}
    monkeypatch.setattr(backend, "device_type", lambda x: "cuda")

    with taking_route("blocks"):
        logits = LazyLogits(**leaves, soft_cap=soft_cap)
        TokenCrossentropy(reduction="sum")(inputs.labels, logits).backward()

    exact = exact_outputs(parameters, inputs.labels, np.ones(5), soft_cap=soft_cap)
    for name, leaf in leaves.items():
        assert_close(leaf.grad, exact.gradients[name], atol=SUMMED_GRADIENT_ATOL)
