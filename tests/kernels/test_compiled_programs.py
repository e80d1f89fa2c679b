"""What the compilers make of the kernels: how much they store, and how often they read a row.

Tests are never timed, so these guard speed and memory by inspecting the compiled program.
"""

import re

import pytest
from support import oracle
from support.helpers import BACKEND, assert_close, batch, framework, grad, only, run, tensor

from keras_perplexity import Perplexity, TokenCrossentropy, token_nll
from keras_perplexity._kernels.routing import using

MIB = 2**20

# A bfloat16 matmul rounds its operands and its result to 8 bits.
BFLOAT16_MATMUL_RTOL = 2e-2

in_evaluation_and_training = pytest.mark.parametrize(
    "training", [pytest.param(False, id="evaluation"), pytest.param(True, id="training")]
)


def compile_with_jax(function, *arguments):
    return framework.jit(function).lower(*arguments).compile()


@only("jax")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize(
    "from_logits", [pytest.param(True, id="logits"), pytest.param(False, id="probabilities")]
)
def test_an_update_needs_no_full_size_temporary_on_jax(dtype, from_logits):
    metric = Perplexity(from_logits=from_logits)
    state = metric.stateless_reset_state()
    labels = framework.ShapeDtypeStruct((8, 1024), "int32")
    scores = framework.ShapeDtypeStruct((8, 1024, 50_257), dtype)

    program = compile_with_jax(metric.stateless_update_state, state, labels, scores)

    assert program.memory_analysis().temp_size_in_bytes < 64 * MIB


@pytest.mark.cpu
@only("jax")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("vocab_size", [32_000, 50_257])
def test_a_bias_costs_no_copy_of_the_logits_on_jax(dtype, vocab_size):
    loss = TokenCrossentropy()
    metric = Perplexity(from_logits=True)
    labels = framework.ShapeDtypeStruct((8, 256), "int32")
    matmul_output = framework.ShapeDtypeStruct((8, 256, vocab_size), dtype)
    bias = framework.ShapeDtypeStruct((vocab_size,), dtype)

    def step(labels, matmul_output, bias):
        logits = matmul_output + bias
        empty_state = metric.stateless_reset_state()
        state = metric.stateless_update_state(empty_state, labels, logits)
        return loss(labels, logits), state

    program = compile_with_jax(step, labels, matmul_output, bias)

    assert program.memory_analysis().temp_size_in_bytes < 2 * MIB


def count_passes_on_jax(step):
    """On a CPU, each pass over the logits is one reduction of several int32 arrays."""
    labels, logits = batch(shape=(64,), vocabulary=50_257)
    hlo = compile_with_jax(step, labels, logits).as_text()
    reductions = re.findall(r"= \(s32.*\) reduce\(", hlo)
    return len(reductions)


@pytest.mark.cpu
@only("jax")
@in_evaluation_and_training
def test_loss_and_metric_share_one_pass_on_jax(training):
    loss = TokenCrossentropy(mask_token_id=0)
    metric = Perplexity(from_logits=True, mask_token_id=0)
    state = metric.stateless_reset_state()

    def loss_step(labels, logits):
        if training:
            return framework.value_and_grad(loss, argnums=1)(labels, logits)
        return loss(labels, logits)

    def loss_and_metric_step(labels, logits):
        outputs = loss_step(labels, logits)
        return outputs, metric.stateless_update_state(state, labels, logits)

    passes_with_metric = count_passes_on_jax(loss_and_metric_step)
    passes_without_metric = count_passes_on_jax(loss_step)

    assert passes_without_metric > 0
    assert passes_with_metric == passes_without_metric


def count_exponentials_on_tensorflow(step):
    labels, logits = batch(shape=(64,), vocabulary=50_257)
    compiled = framework.function(step, jit_compile=True)
    get_program = compiled.experimental_get_compiler_ir(tensor(logits), tensor(labels))
    hlo = get_program(stage="optimized_hlo")
    return hlo.count("exponential(")


@only("tensorflow")
@in_evaluation_and_training
def test_loss_and_metric_share_one_pass_on_tensorflow(training):
    loss = TokenCrossentropy(mask_token_id=0)
    metric = Perplexity(from_logits=True, mask_token_id=0)

    # The logits come first here, because `grad` differentiates by the first argument.
    def loss_of(logits, labels):
        return loss(labels, logits)

    def loss_step(logits, labels):
        if training:
            return grad(loss_of)(logits, labels)
        return loss_of(logits, labels)

    def loss_and_metric_step(logits, labels):
        outputs = loss_step(logits, labels)
        metric.update_state(labels, logits)
        return outputs

    exponentials_with_metric = count_exponentials_on_tensorflow(loss_and_metric_step)
    exponentials_without_metric = count_exponentials_on_tensorflow(loss_step)

    assert exponentials_without_metric > 0
    assert exponentials_with_metric == exponentials_without_metric


class DenseHead:
    """The last layer of a model on torch, with hidden states and labels to run it on."""

    def __init__(self, dtype, requires_grad):
        labels, hidden = batch(shape=(3, 5), vocabulary=7)
        _, weight = batch(shape=(7,), vocabulary=1001)
        _, bias = batch(shape=(), vocabulary=1001)
        self.labels = labels.astype("int32")
        self.expected_loss = oracle.nll(labels, hidden @ weight + bias).mean()
        self.hidden = tensor(hidden.astype(dtype)).requires_grad_(requires_grad)
        self.weight = tensor(weight.astype(dtype)).requires_grad_(requires_grad)
        self.bias = tensor(bias.astype(dtype)).requires_grad_(requires_grad)

    def logits(self):
        return self.hidden @ self.weight + self.bias


def run_and_count_logits_buffers(step):
    """Return the result of `step`, and how many buffers like `DenseHead`'s logits it allocates."""
    from torch._inductor.utils import run_and_get_code

    result, generated_modules = run_and_get_code(step)
    generated_code = "".join(generated_modules)
    # Inductor may or may not join the batch axis and the sequence axis.
    allocations = re.findall(r"empty_strided_cpu\(\((15|3, 5), 1001\)", generated_code)
    return result, len(allocations)


@pytest.mark.cpu
@only("torch")
def test_inductor_stores_only_the_logits_in_evaluation():
    head = DenseHead(dtype="bfloat16", requires_grad=False)
    loss = TokenCrossentropy()
    metric = Perplexity(from_logits=True)

    def forward(labels):
        logits = head.logits()
        return loss(labels, logits), metric(labels, logits)

    def step():
        value, _ = run("inductor", forward, head.labels)
        return value

    value, buffer_count = run_and_count_logits_buffers(step)

    assert_close(value, head.expected_loss, rtol=BFLOAT16_MATMUL_RTOL)
    assert buffer_count == 1


@pytest.mark.cpu
@only("torch")
def test_inductor_stores_only_the_logits_and_their_gradient_in_training():
    head = DenseHead(dtype="float32", requires_grad=True)
    loss = TokenCrossentropy()

    def forward(labels):
        logits = head.logits()
        # Keras's `fit` keeps the logits too, as it updates the metrics after the backward pass.
        return loss(labels, logits), logits

    def step():
        value, _ = run("inductor", forward, head.labels)
        value.backward()
        return value

    value, buffer_count = run_and_count_logits_buffers(step)

    assert_close(value, head.expected_loss)
    assert buffer_count == 2


@pytest.mark.cpu
@pytest.mark.parametrize(
    "route",
    [
        pytest.param("one_pass", marks=only("jax", "tensorflow")),
        pytest.param("xla_loop", marks=only("tensorflow")),
    ],
)
def test_the_second_pass_stays_behind_its_condition(route):
    """XLA turns a condition into a selection if it can, and then reads every row three times."""
    labels, logits = batch(shape=(4, 64), vocabulary=5001)
    arguments = (tensor(labels), tensor(logits))

    def losses(labels, logits):
        return token_nll(labels, logits, from_logits=True)

    def conditions_in(function):
        if BACKEND == "jax":
            hlo = framework.jit(function).lower(*arguments).compile().as_text()
        else:
            compiled = framework.function(function, jit_compile=True)
            hlo = compiled.experimental_get_compiler_ir(*arguments)(stage="optimized_hlo")
        conditions = [line for line in hlo.splitlines() if " conditional(" in line]
        # The check for probabilities has a condition too, whose result is no array of floats.
        return [line for line in conditions if "f32[3," in line]

    with using(first=route):
        assert len(conditions_in(losses)) == 1
