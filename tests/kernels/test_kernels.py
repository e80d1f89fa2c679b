"""Inputs large or extreme enough to reach every path of the kernels."""

import math
import re
import tracemalloc

import numpy as np
import pytest
from support import oracle
from support.helpers import (
    BACKEND,
    COMPILED,
    array,
    assert_close,
    batch,
    every_mode,
    framework,
    grad,
    only,
    run,
    softmax,
    tensor,
)

from keras_perplexity import Perplexity, TokenCrossentropy, token_nll
from keras_perplexity._kernels import blocks

both_installs = pytest.mark.usefixtures("both_installs")


@both_installs
@every_mode
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("case", ["logits", "probabilities", "overflow", "mostly masked"])
def test_many_blocks(mode, dtype, case):
    labels, logits = batch((3, 37), 50_257)
    np.put_along_axis(logits, labels[..., None], np.linspace(0, 30, 37)[:, None], -1)
    if case == "overflow":
        logits[2, 36, labels[2, 36]], logits[0, 1, 7] = -300, 70
    if case == "mostly masked":
        labels[labels % 7 != 0] = -1
        logits[labels < 0] = np.nan
    from_logits = case != "probabilities"
    scores = (logits if from_logits else softmax(logits)).astype(dtype)
    losses = run(mode, lambda y, x: token_nll(y, x, from_logits, -1), labels, scores)
    assert_close(losses, oracle.nll(labels, scores, from_logits, labels >= 0), atol=5e-6)


@both_installs
@pytest.mark.parametrize("mode", ["eager", *COMPILED, *["inductor"] * (BACKEND == "torch")])
def test_extreme_rows(mode):
    inf, nan = math.inf, math.nan
    cases = [
        ([0, 59, 0], 59),
        ([0, 87, 0], 87),
        ([-1e4, 1e4, 0], 2e4),
        ([-1e30, 1e30, 0], 2e30),
        ([3e38, 3e38, -3e38], math.log(2)),
        ([0, -inf, -inf], 0),
        ([-inf, 0, 1], inf),
        ([-inf, -inf, -inf], nan),
        ([0, inf, 0], nan),
        ([inf, 0, 0], nan),
        ([0, nan, 200], nan),
    ]
    rows, expected = zip(*cases, strict=True)
    logits = np.pad(rows, [(0, 0), (0, 50_000)], constant_values=-inf)
    labels = np.zeros(len(cases), "int32")
    losses = run(mode, lambda y, x: token_nll(y, x, True), labels, np.float32(logits))
    assert_close(losses, expected)


@both_installs
@pytest.mark.parametrize("form", [np.array, tensor])
@pytest.mark.parametrize("index", [np.s_[:, :-1], np.s_[::2, 1:, ::3], np.s_[:, :, :-5]])
def test_strided_views_are_read_and_left_unchanged(form, index):
    _, logits = batch((4, 30), 40_000)
    labels, _ = batch(logits[index].shape[:-1], 100)
    held = form(logits)
    expected = oracle.nll(labels, logits[index])
    assert_close(token_nll(labels, held[index], True), expected)
    assert (array(held) == logits).all()


@pytest.mark.parametrize("scored", [3, 30])
def test_probabilities_with_the_classes_first_in_memory(scored):
    p = np.full((50_257, 30), 4e-8, "float32")
    p[0] = 0.998
    labels = np.where(np.arange(30) < scored, 0, -1)
    expected = oracle.nll(labels, p.T, False, labels == 0)
    assert_close(token_nll(labels, p.T, mask_token_id=-1), expected, atol=1e-6)


@both_installs
def test_one_row_longer_than_a_block():
    labels, logits = batch((1,), 2**22 + 1)
    assert_close(token_nll(labels, tensor(logits), True), oracle.nll(labels, logits))


@pytest.mark.parametrize("seed", range(20))
def test_blocks_cover_each_row_once(seed):
    rng = np.random.default_rng(seed)
    shape, size = tuple(rng.integers(1, 7, size=rng.integers(2, 6))), rng.integers(1, 60)
    visits = np.zeros(shape, "int32")
    for index in blocks.cut(shape, size):
        assert visits[index].size <= max(size, shape[-1])
        visits[index] += 1
    assert (visits == 1).all()


@both_installs
def test_numpy_input_is_not_copied():
    logits = np.broadcast_to(np.zeros(2**16, "float16"), (8, 129, 2**16))[:, :-1]
    tracemalloc.start()
    result = Perplexity(True)(np.zeros((8, 128), "int32"), logits)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_close(result, 2**16)
    assert peak < 32 * 2**20


@only("jax")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("from_logits", [True, False])
def test_compiled_update_needs_no_full_size_temporary(dtype, from_logits):
    metric, spec = Perplexity(from_logits), framework.ShapeDtypeStruct
    step = framework.jit(metric.stateless_update_state).lower(
        metric.stateless_reset_state(), spec((8, 1024), "int32"), spec((8, 1024, 50_257), dtype)
    )
    assert step.compile().memory_analysis().temp_size_in_bytes < 64 * 2**20


@pytest.mark.cpu
@only("jax")
@pytest.mark.parametrize("training", [False, True])
def test_loss_and_metric_share_one_pass_on_jax(training):
    loss, metric = TokenCrossentropy(0), Perplexity(True, 0)
    function = framework.value_and_grad(loss, 1) if training else loss

    def passes(step):
        program = framework.jit(step).lower(*batch((64,), 50_257)).compile().as_text()
        return len(re.findall(r"= \(s32.*\) reduce\(", program))

    state = metric.stateless_reset_state()
    both = passes(lambda y, x: (function(y, x), metric.stateless_update_state(state, y, x)))
    assert both == passes(lambda y, x: function(y, x)) > 0


@only("tensorflow")
@pytest.mark.parametrize("training", [False, True])
def test_loss_and_metric_share_one_pass_on_tensorflow(training):
    loss, metric = TokenCrossentropy(0), Perplexity(True, 0)
    function = grad(lambda x, y: loss(y, x)) if training else lambda x, y: loss(y, x)

    def exponentials(step):
        compiled = framework.function(step, jit_compile=True)
        arguments = map(tensor, batch((64,), 50_257)[::-1])
        return compiled.experimental_get_compiler_ir(*arguments)("optimized_hlo").count(
            "exponential("
        )

    both = exponentials(lambda x, y: (function(x, y), metric.update_state(y, x)))
    assert both == exponentials(function) > 0


@only("jax")
def test_inside_shard_map():
    labels, logits = batch((8, 16), 8192)
    mesh = framework.sharding.Mesh(framework.devices()[:1], ["rows"])
    rows = framework.sharding.PartitionSpec("rows")
    function = framework.shard_map(
        lambda y, x: token_nll(y, x, True), mesh=mesh, in_specs=rows, out_specs=rows
    )
    assert_close(run("jit", function, labels, logits), oracle.nll(labels, logits))


@only("torch")
@both_installs
def test_inductor_is_accurate_on_long_rows():
    labels, logits = batch((8,), 131_072)
    logits[np.arange(8), labels] = [-200, 0, 10, 14, 16, 18, 20, 24]
    losses = run("inductor", lambda y, x: token_nll(y, x, True), labels, logits)
    assert_close(losses, oracle.nll(labels, logits), atol=2e-6)


@pytest.mark.cpu
@only("jax")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("width", [32_000, 50_257])
def test_a_bias_costs_no_copy_of_the_logits_on_jax(dtype, width):
    loss, metric = TokenCrossentropy(), Perplexity(True)

    def step(labels, product, bias):
        logits = product + bias
        state = metric.stateless_update_state(metric.stateless_reset_state(), labels, logits)
        return loss(labels, logits), state

    arguments = ((8, 256), "int32"), ((8, 256, width), dtype), ((width,), dtype)
    program = framework.jit(step).lower(*(framework.ShapeDtypeStruct(*x) for x in arguments))
    assert program.compile().memory_analysis().temp_size_in_bytes < 2**21


@pytest.mark.cpu
@only("torch")
@pytest.mark.parametrize(
    ("dtype", "training", "buffers"), [("bfloat16", False, 1), ("float32", True, 2)]
)
def test_inductor_stores_only_the_logits_and_their_gradient(dtype, training, buffers):
    from torch._inductor.utils import run_and_get_code

    loss, metric = TokenCrossentropy(), Perplexity(True)
    labels, hidden = batch((3, 5), 7)
    kernel, bias = batch((7,), 1001)[1], batch((), 1001)[1]
    weights = [tensor(x.astype(dtype)).requires_grad_(training) for x in (hidden, kernel, bias)]

    def forward(labels):
        logits = weights[0] @ weights[1] + weights[2]
        if training:  # As in Keras's `fit`, where the metrics come after the backward pass.
            return loss(labels, logits), logits
        return loss(labels, logits), metric(labels, logits)

    def step():
        value, _ = run("inductor", forward, np.int32(labels))
        if training:
            value.backward()
        return value

    value, code = run_and_get_code(step)
    expected = oracle.nll(labels, hidden @ kernel + bias).mean()
    assert_close(value, expected, rtol=2e-6 if training else 2e-2)
    assert len(re.findall(r"empty_strided_cpu\(\((15|3, 5), 1001\)", "".join(code))) == buffers
