"""The loss of `LazyLogits` and its gradients, against float64.

Small logits are built and then scored like any others. Large ones are worked through in
blocks of rows, which compute their own gradients.
"""

import functools
import unittest
from typing import NamedTuple

import keras
import numpy as np
import pytest
from fused.common import exact_logits, head_inputs, taking_route
from fused.exact import Outputs, exact_outputs
from support import oracle
from support.helpers import (
    BACKEND,
    COMPILED,
    FLOAT32_RTOL,
    array,
    assert_close,
    framework,
    grad,
    only,
    relative_error,
    run,
    tensor,
    trains,
)

from keras_perplexity import LazyLogits, TokenCrossentropy
from keras_perplexity._fused.adapters import block_ops

MASK_ID = -100

# A float32 gradient inherits the error of `exp` on large logits. A bfloat16 one has 8 bits.
GRADIENT_RTOL = {"float32": 1e-4, "bfloat16": 5e-3}
# An entry of a gradient is a sum whose terms cancel, so its error follows the largest entry.
ATOL_PER_LARGEST_ENTRY = 2e-6
# For the same reason, gradients of the hidden states have an absolute bound. Their entries are
# of order 1 for a summed loss, and some ten times smaller for a mean over the default batch.
SUMMED_LOSS_ATOL = 1e-5
MEAN_LOSS_ATOL = 1e-6


def run_by_name(mode, step, parameters, data):
    """Call `step(parameters, data)` in that mode, with tensors for the arrays of both dicts."""
    arrays = data | parameters

    # `run` passes tensors by position, so they get their names back here.
    def positional_step(*tensors):
        by_name = dict(zip(arrays, tensors, strict=True))
        parameter_tensors = {name: by_name[name] for name in parameters}
        data_tensors = {name: by_name[name] for name in data}
        return step(parameter_tensors, data_tensors)

    return run(mode, positional_step, *arrays.values())


def differentiate_on_jax(mode, loss_of, parameters, data):
    def step(parameter_tensors, data_tensors):
        return framework.value_and_grad(loss_of)(parameter_tensors, **data_tensors)

    loss, gradients = run_by_name(mode, step, parameters, data)
    return Outputs(loss, gradients)


def differentiate_on_tensorflow(mode, loss_of, parameters, data):
    def step(watched, data_tensors):
        # A model's weights have known shapes, even where the size of a batch is unknown.
        for name in parameters:
            if name != "hidden":
                watched[name] = framework.ensure_shape(watched[name], parameters[name].shape)
        with framework.GradientTape() as tape:
            tape.watch(watched)
            loss = loss_of(watched, **data_tensors)
        return loss, tape.gradient(loss, watched)

    loss, gradients = run_by_name(mode, step, parameters, data)
    return Outputs(loss, gradients)


def differentiate_on_torch(mode, loss_of, parameters, data):
    leaves = {name: tensor(values).requires_grad_() for name, values in parameters.items()}

    def forward(*tensors):
        data_tensors = dict(zip(data, tensors, strict=True))
        return loss_of(leaves, **data_tensors)

    loss = run(mode, forward, *data.values())
    gradients = framework.autograd.grad(loss, list(leaves.values()))
    return Outputs(loss, dict(zip(leaves, gradients, strict=True)))


def differentiate(mode, loss_of, parameters, **data):
    """Return `loss_of(parameters, **data)` and its gradient by each parameter.

    `parameters` maps the names of the arguments of `LazyLogits` to NumPy arrays.
    """
    if BACKEND == "jax":
        return differentiate_on_jax(mode, loss_of, parameters, data)
    if BACKEND == "tensorflow":
        return differentiate_on_tensorflow(mode, loss_of, parameters, data)
    if BACKEND == "torch":
        return differentiate_on_torch(mode, loss_of, parameters, data)
    return Outputs(loss_of(parameters, **data), gradients=None)


def assert_gradients_match(actual, expected, dtype):
    for name, expected_gradient in expected.gradients.items():
        gradient = actual.gradients[name]
        atol = ATOL_PER_LARGEST_ENTRY * abs(expected_gradient).max()
        assert keras.backend.standardize_dtype(gradient.dtype) == dtype
        assert_close(gradient, expected_gradient, rtol=GRADIENT_RTOL[dtype], atol=atol)


def exact_hidden_gradient(inputs, token_weight):
    """Return the gradient by the hidden states, for a head with no bias and no masked label."""
    logits = exact_logits(inputs.hidden, inputs.kernel)
    logits_grad = oracle.gradient(inputs.labels, logits, weights=token_weight)
    return logits_grad @ inputs.kernel.T


class HeadCase(NamedTuple):
    """A kind of head, the size of its batch, and the route on which it is tested."""

    route: str
    token_shape: tuple[int, int]
    vocab_size: int
    hidden_size: int = 6
    soft_cap: float | None = None
    transposed: bool = False
    has_bias: bool = True
    dtype: str = "float32"
    is_summed: bool = True
    """Whether the loss adds up the tokens itself, and so knows their weights in advance."""


HEAD_CASES = {
    "built logits": HeadCase(
        route="built_logits", token_shape=(3, 5), vocab_size=11, soft_cap=3.0, transposed=True
    ),
    "whole and partial blocks": HeadCase(route="blocks", token_shape=(3, 50), vocab_size=4099),
    "losses used one by one": HeadCase(
        route="blocks", token_shape=(3, 50), vocab_size=99, soft_cap=4.0, is_summed=False
    ),
    "more hidden units than rows": HeadCase(
        route="blocks", token_shape=(2, 4), vocab_size=99, hidden_size=19, soft_cap=9.0
    ),
    "capped and tied in bfloat16": HeadCase(
        route="blocks",
        token_shape=(2, 9),
        vocab_size=2100,
        soft_cap=4.0,
        transposed=True,
        has_bias=False,
        dtype="bfloat16",
    ),
}


class WeightedBatch(NamedTuple):
    parameters: dict[str, np.ndarray]
    labels: np.ndarray
    sample_weight: np.ndarray
    scored: np.ndarray


def awkward_batch(case):
    """Return a batch with masked labels, uneven weights, and NaN in each row that is not scored."""
    inputs = head_inputs(case.token_shape, case.vocab_size, case.hidden_size)
    labels = inputs.labels
    # The labels are random, so this draws weights from 0, 1/3, ..., 2. About one in seven is 0.
    sample_weight = (labels % 7).astype("float32") / 3
    labels[0, :2] = MASK_ID
    # The first and the last token of the vocabulary are both scored.
    labels[1, :2] = [0, case.vocab_size - 1]
    sample_weight[1, :2] = 1
    # One scored token has a loss of hundreds, where no soft cap rules that out.
    sample_weight[0, 2] = 1
    if case.soft_cap is None:
        inputs.hidden[0, 2] *= 100
    scored = (sample_weight != 0) & (labels != MASK_ID)
    inputs.hidden[~scored] = np.nan

    parameters = {"hidden": inputs.hidden, "kernel": inputs.kernel}
    if case.transposed:
        parameters["kernel"] = inputs.kernel.T.copy()
    if case.has_bias:
        parameters["bias"] = inputs.bias
    parameters = {name: values.astype(case.dtype) for name, values in parameters.items()}
    return WeightedBatch(parameters, labels, sample_weight, scored)


class HeadRun(NamedTuple):
    case: HeadCase
    batch: WeightedBatch
    first_route: str
    actual: Outputs
    expected: Outputs


@pytest.fixture(scope="module", params=["eager", *COMPILED])
def mode(request):
    return request.param


def case_parameter(name):
    """A GPU rounds 16-bit logits, so there benchmarks/gpu.py checks those, with wider bounds."""
    is_float32 = HEAD_CASES[name].dtype == "float32"
    return pytest.param(name, marks=[] if is_float32 else [pytest.mark.cpu])


@pytest.fixture(scope="module", params=[case_parameter(name) for name in HEAD_CASES])
def head_run(request, mode):
    """Differentiate the loss of an awkward batch, once for each kind of head and each mode."""
    case = HEAD_CASES[request.param]
    batch = awkward_batch(case)
    head_options = {"soft_cap": case.soft_cap, "transposed": case.transposed}
    loss = TokenCrossentropy(mask_token_id=MASK_ID, reduction="sum" if case.is_summed else None)

    def loss_of(parameters, labels, sample_weight):
        return keras.ops.sum(loss(labels, LazyLogits(**parameters, **head_options), sample_weight))

    # The fixture `routes` lasts for only one test, so this one captures the log itself.
    capturing_routes = unittest.TestCase().assertLogs("keras_perplexity", level="DEBUG")
    with capturing_routes as log, taking_route(case.route, mode):
        actual = differentiate(
            mode, loss_of, batch.parameters, labels=batch.labels, sample_weight=batch.sample_weight
        )
    first_route = log.records[0].args[0]

    token_weights = np.where(batch.scored, batch.sample_weight, 0)
    expected = exact_outputs(batch.parameters, batch.labels, token_weights, **head_options)
    return HeadRun(
        case=case, batch=batch, first_route=first_route, actual=actual, expected=expected
    )


def test_each_head_takes_the_route_that_it_is_meant_to_test(head_run):
    assert head_run.first_route.startswith(head_run.case.route)


def test_the_loss_matches_the_oracle(head_run):
    assert_close(head_run.actual.loss, head_run.expected.loss)


@trains
def test_the_gradients_match_the_oracle(head_run):
    assert_gradients_match(head_run.actual, head_run.expected, head_run.case.dtype)


@trains
def test_an_unscored_row_has_a_gradient_of_exactly_zero(head_run):
    hidden_grad = array(head_run.actual.gradients["hidden"])
    is_unscored = ~head_run.batch.scored

    assert (hidden_grad[is_unscored] == 0).all()


def differentiate_through_blocks(loss, parameters, labels):
    def loss_of(parameters, labels):
        return loss(labels, LazyLogits(**parameters))

    with taking_route("blocks"):
        return differentiate("eager", loss_of, parameters, labels=labels)


# A compiled loop takes the scored rows in whole blocks, and the remainder in small ones. These are
# the sizes on a CPU, for a hidden size as small as that of the tests.
WHOLE_BLOCK = 32
SMALL_BLOCK = 8
# A remainder of at least this many rows is filled up to a whole block instead.
NEARLY_WHOLE_BLOCK = WHOLE_BLOCK - SMALL_BLOCK + 1
# The batch ends partway through a block of either size.
ROW_COUNT = 2 * WHOLE_BLOCK - 3
SCORED_COUNTS = {
    "one row": 1,
    "a full small block": SMALL_BLOCK,
    "a small block and one row": SMALL_BLOCK + 1,
    "the most rows for small blocks alone": NEARLY_WHOLE_BLOCK - 1,
    "the fewest rows for a whole block": NEARLY_WHOLE_BLOCK,
    "a whole block and one row": WHOLE_BLOCK + 1,
    "the fewest rows for two whole blocks": WHOLE_BLOCK + NEARLY_WHOLE_BLOCK,
    "every row but the first": ROW_COUNT - 1,
}


@trains
@pytest.mark.parametrize("scored_count", SCORED_COUNTS.values(), ids=SCORED_COUNTS.keys())
def test_any_number_of_rows_may_be_scored_anywhere_in_the_batch(scored_count):
    inputs = head_inputs(token_shape=(ROW_COUNT,), vocab_size=9, seed=scored_count)
    # A compiled loop fills up its last block with the first row, so that row always holds NaN.
    other_rows = np.random.default_rng(scored_count).permutation(np.arange(1, ROW_COUNT))
    scored = np.zeros(ROW_COUNT, "bool")
    scored[other_rows[:scored_count]] = True
    inputs.labels[~scored] = -1
    inputs.hidden[~scored] = np.nan
    parameters = {"hidden": inputs.hidden, "kernel": inputs.kernel}
    loss = TokenCrossentropy(mask_token_id=-1, reduction="sum")

    actual = differentiate_through_blocks(loss, parameters, inputs.labels)

    expected = exact_outputs(parameters, inputs.labels, token_weights=scored.astype("float64"))
    assert_close(actual.loss, expected.loss)
    assert_gradients_match(actual, expected, dtype="float32")


@trains
def test_a_batch_with_nothing_scored_has_a_loss_and_gradients_of_zero():
    inputs = head_inputs()
    parameters = {"hidden": inputs.hidden, "kernel": inputs.kernel, "bias": inputs.bias}
    padding = np.zeros_like(inputs.labels)
    loss = TokenCrossentropy(mask_token_id=0)

    actual = differentiate_through_blocks(loss, parameters, padding)

    assert array(actual.loss) == 0
    for name in parameters:
        assert (array(actual.gradients[name]) == 0).all()


@trains
@pytest.mark.parametrize("weight", [1e-30, 1e30])
def test_the_gradients_are_right_for_sample_weights_of_any_size(weight):
    inputs = head_inputs()
    parameters = {"hidden": inputs.hidden, "kernel": inputs.kernel}
    token_weights = np.full(inputs.labels.shape, weight, "float32")
    loss = functools.partial(TokenCrossentropy(reduction="sum"), sample_weight=token_weights)

    actual = differentiate_through_blocks(loss, parameters, inputs.labels)

    expected = exact_outputs(parameters, inputs.labels, token_weights)
    assert_gradients_match(actual, expected, dtype="float32")


@only("jax", "tensorflow")
@pytest.mark.parametrize(("dtype", "max_error"), [("float16", 2e-3), ("bfloat16", 2e-2)])
def test_an_accelerators_16_bit_matmuls_keep_the_small_terms(dtype, max_error, monkeypatch):
    """A mean's gradient by a logit is near 2e-7 here, of which float16 would keep two bits."""
    monkeypatch.setattr(block_ops, "has_16_bit_matmul", lambda x, dtype: True)
    num_tokens = 500
    inputs = head_inputs(token_shape=(num_tokens,), vocab_size=10_000)
    inputs.labels[:] = 0
    # As under mixed precision, the kernel is float32.
    parameters = {"hidden": inputs.hidden.astype(dtype), "kernel": inputs.kernel / 10}

    actual = differentiate_through_blocks(TokenCrossentropy(), parameters, inputs.labels)

    token_weights = np.full(num_tokens, 1 / num_tokens)
    expected = exact_outputs(parameters, inputs.labels, token_weights)
    of_other_classes = array(actual.gradients["kernel"])[:, 1:]
    exact = expected.gradients["kernel"][:, 1:]
    error = relative_error(of_other_classes, exact)
    assert FLOAT32_RTOL < error < max_error


def loss_of_hidden_states(inputs, loss):
    """Return the loss as a function of the hidden states alone."""

    def loss_of(hidden):
        return loss(inputs.labels, LazyLogits(hidden, inputs.kernel))

    return loss_of


@trains
def test_one_hidden_state_needs_no_batch_axis():
    inputs = head_inputs(token_shape=())
    loss_of = loss_of_hidden_states(inputs, TokenCrossentropy())

    with taking_route("blocks"):
        hidden_grad = grad(loss_of)(tensor(inputs.hidden))

    expected = exact_hidden_gradient(inputs, token_weight=1)
    assert_close(hidden_grad, expected, atol=SUMMED_LOSS_ATOL)


@only("torch")
def test_a_retained_graph_gives_its_gradient_again():
    inputs = head_inputs()
    hidden = tensor(inputs.hidden).requires_grad_()
    with taking_route("blocks"):
        loss = TokenCrossentropy()(inputs.labels, LazyLogits(hidden, inputs.kernel))

    gradient_by_scale = {}
    for scale in (1, 2, 3):
        (hidden_grad,) = framework.autograd.grad(scale * loss, hidden, retain_graph=True)
        gradient_by_scale[scale] = hidden_grad

    expected = exact_hidden_gradient(inputs, token_weight=1 / inputs.labels.size)
    for scale, hidden_grad in gradient_by_scale.items():
        assert_close(hidden_grad, scale * expected, atol=MEAN_LOSS_ATOL)


@only("tensorflow")
def test_a_function_that_was_traced_before_the_tape_has_a_gradient():
    inputs = head_inputs()
    loss_of = loss_of_hidden_states(inputs, TokenCrossentropy(reduction="sum"))
    traced_loss_of = framework.function(loss_of)
    with taking_route("blocks"):
        traced_loss_of(tensor(inputs.hidden))

    hidden_grad = grad(traced_loss_of)(tensor(inputs.hidden))

    expected = exact_hidden_gradient(inputs, token_weight=1)
    assert_close(hidden_grad, expected, atol=SUMMED_LOSS_ATOL)


@only("torch", "tensorflow")
def test_a_second_derivative_is_refused():
    inputs = head_inputs()
    loss_of = loss_of_hidden_states(inputs, TokenCrossentropy())

    def summed_gradient(hidden):
        return keras.ops.sum(grad(loss_of)(hidden))

    with taking_route("blocks"), pytest.raises(NotImplementedError, match="second derivatives"):
        grad(summed_gradient)(tensor(inputs.hidden))
