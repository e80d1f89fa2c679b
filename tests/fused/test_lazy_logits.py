"""`LazyLogits`: values and gradients against float64, through tiles and through built logits."""

import keras
import numpy as np
import pytest
from support import oracle
from support.helpers import (
    BACKEND,
    array,
    assert_close,
    every_mode,
    framework,
    grad,
    only,
    run,
    tensor,
    trains,
    update,
)

from keras_perplexity import (
    BitsPerByte,
    LazyLogits,
    Perplexity,
    TokenCrossentropy,
    perplexity,
    token_nll,
)
from keras_perplexity._kernels import routes as _routes


def problem(shape=(3, 5), vocabulary=2100, width=6, seed=0):
    rng = np.random.default_rng(seed)
    shapes = (*shape, width), (width, vocabulary), (vocabulary,)
    arrays = [rng.standard_normal(s, dtype="float32") for s in shapes]
    return rng.integers(vocabulary, size=shape, dtype="int32"), *arrays


def logits_of(hidden, kernel, bias=0, cap=None):
    with np.errstate(invalid="ignore"):
        x = hidden.astype("float64") @ kernel.astype("float64") + np.asarray(bias, "float64")
    return x if cap is None else cap * np.tanh(x / cap)


def taking(route, mode):
    return _routes.using("tiles_operator" if (route, mode) == ("tiles", "compile") else route)


def value_and_gradients(mode, function, arrays, *rest):
    """Of `function(*arrays, *rest)`, with respect to `arrays`."""
    count = len(arrays)
    if BACKEND == "torch":
        leaves = [tensor(x).requires_grad_() for x in arrays]
        value = run(mode, lambda *rest: function(*leaves, *rest), *rest)
        return value, framework.autograd.grad(value, leaves)
    if BACKEND == "jax":
        return run(mode, framework.value_and_grad(function, range(count)), *arrays, *rest)
    if BACKEND == "numpy":
        return function(*arrays, *rest), None

    def step(*tensors):
        weights = [
            framework.ensure_shape(x, a.shape)
            for x, a in zip(tensors[1:count], arrays[1:], strict=True)
        ]
        with framework.GradientTape() as tape:
            tape.watch([tensors[0], *weights])
            value = function(tensors[0], *weights, *tensors[count:])
        return value, tape.gradient(value, [tensors[0], *weights])

    return run(mode, step, *arrays, *rest)


CASES = {
    # Route, tokens, vocabulary, soft cap, transposed, bias, dtype.
    "built": ("built_logits", (3, 5), 11, 3.0, True, True, "float32"),
    "blocks and a rest": ("tiles", (3, 500), 4099, None, False, True, "float32"),
    "capped and tied": ("tiles", (2, 9), 2100, 4.0, True, False, "bfloat16"),
}


@every_mode
@pytest.mark.parametrize("case", CASES)
def test_values_and_gradients(mode, case, routes):
    route, shape, vocabulary, cap, transposed, has_bias, dtype = CASES[case]
    labels, hidden, kernel, bias = problem(shape, vocabulary)
    weights = np.float32(labels % 7) / 3
    labels[0, :2], labels[1, :2], weights[1, :2] = -100, [0, vocabulary - 1], 1
    hidden[0, 2] *= 1 if cap else 100  # A loss of hundreds.
    weights[0, 2], scored = 1, (weights != 0) & (labels >= 0) | (hidden[..., 0] == hidden[0, 2, 0])
    hidden[~scored] = np.nan
    hidden, kernel, bias = (x.astype(dtype) for x in (hidden, kernel, bias * has_bias))
    arrays = [hidden, kernel.T.copy() if transposed else kernel, bias][: 2 + has_bias]
    loss = TokenCrossentropy(-100, "sum")

    def function(*args):
        *parts, labels, weights = args
        return loss(labels, LazyLogits(*parts, soft_cap=cap, transposed=transposed), weights)

    with taking(route, mode):
        value, gradients = value_and_gradients(mode, function, arrays, labels, weights)
    assert routes()[0].startswith(route)
    clean = np.where(scored[..., None], hidden.astype("float64"), 0)
    logits = logits_of(clean, kernel, bias, cap)
    assert_close(value, (weights * oracle.nll(labels, logits, scored=scored)).sum())
    if gradients is None:
        return
    of_logits = oracle.gradient(labels, logits, weights * scored)
    of_logits *= 1 if cap is None else 1 - (logits / cap) ** 2
    of_kernel = np.einsum("bli,blv->iv", clean, of_logits)
    expected = [of_logits @ kernel.astype("float64").T, of_kernel.T if transposed else of_kernel]
    rtol = 1e-4 if dtype == "float32" else 5e-3
    for result, exact in zip(gradients, [*expected, of_logits.sum((0, 1))], strict=False):
        assert keras.backend.standardize_dtype(result.dtype) == dtype
        assert_close(result, exact, rtol, atol=2e-6 * abs(exact).max())
    assert (array(gradients[0])[~scored] == 0).all()


@every_mode
def test_metrics_and_functions_with_every_kind_of_mask(mode):
    labels, hidden, kernel, bias = problem()
    bias[(labels[0, 0] + 1) % 2100], labels[2] = -np.inf, -1
    weights, logits = np.float32([2, 1, 3]), logits_of(hidden, kernel, bias)
    exact = oracle.perplexity(labels, logits, weights[:, None] * (labels >= 0))
    parts = tensor(kernel), tensor(bias)

    class Lazy(Perplexity):
        def update_state(self, y_true, y_pred, sample_weight=None):
            super().update_state(y_true, LazyLogits(y_pred, *parts), sample_weight)

    with taking("tiles", mode):
        metric = update(mode, Lazy(mask_token_id=-1), labels, hidden, weights)
        assert_close(metric.result(), exact, rtol=5e-6)
        nothing = update(mode, Lazy(), labels, hidden, 0 * weights)
        assert array(nothing.result()) == 0
        if mode in ("eager", "unknown sizes"):
            assert array(update(mode, Lazy(), labels[:0], hidden[:0]).result()) == 0
    if mode == "eager":
        lazy = LazyLogits(hidden.tolist(), keras.Variable(kernel), bias)
        assert_close(
            token_nll(labels, lazy, mask_token_id=-1), oracle.nll(labels, logits, True, labels >= 0)
        )
        assert_close(perplexity(labels, lazy, weights, mask_token_id=-1), exact, rtol=5e-6)
        assert_close(BitsPerByte([2] * 2100, False, -1)(labels, lazy, weights), np.log2(exact) / 2)


@trains
@pytest.mark.parametrize("count", [1, 128, 129, 767, 768, 1025, 1792, 1900])
def test_any_number_of_scored_rows_anywhere(count):
    """Around the sizes of the blocks. The first row fills them up, and holds NaN."""
    labels, hidden, kernel, _ = problem((1901,), vocabulary=9, seed=count)
    labels[[0, *np.random.default_rng(count).permutation(1900)[count:] + 1]] = -1
    logits, loss = logits_of(hidden, kernel), TokenCrossentropy(-1, "sum")
    of_logits = oracle.gradient(labels, logits, labels >= 0)
    expected = oracle.nll(labels, logits, scored=labels >= 0).sum()
    exact = of_logits @ kernel.T, hidden.T @ of_logits
    hidden[labels < 0] = np.nan
    with _routes.using("tiles"):
        value, gradients = value_and_gradients(
            "eager", lambda h, k, y: loss(y, LazyLogits(h, k)), [hidden, kernel], labels
        )
    assert_close(value, expected)
    for result, gradient in zip(gradients, exact, strict=True):
        assert_close(result, gradient, 1e-4, atol=2e-6 * abs(gradient).max())


@trains
def test_one_hidden_state_without_other_axes():
    label, hidden, kernel, _ = problem(())
    with _routes.using("tiles"):
        result = grad(lambda x: TokenCrossentropy()(label, LazyLogits(x, kernel)))(tensor(hidden))
    expected = oracle.gradient(label[None], logits_of(hidden, kernel)[None], 1)[0] @ kernel.T
    assert_close(result, expected, atol=1e-5)


@trains
def test_nothing_scored_has_a_gradient_of_zero():
    labels, *arrays = problem()
    loss = TokenCrossentropy(0)
    with _routes.using("tiles"):
        value, gradients = value_and_gradients(
            "eager", lambda *args: loss(args[-1], LazyLogits(*args[:-1])), arrays, 0 * labels
        )
    assert [abs(array(x)).max() for x in (value, *gradients)] == [0] * 4


def test_extreme_logits():
    """The kernel holds the logits of three rows, which one-hot states pick."""
    labels, kernel = np.array([0, 1, 2099]), problem(width=3)[2]
    kernel[0] += 1e6
    kernel[1, 1], kernel[2, 2099] = -1e9, 40
    with _routes.using("tiles"):
        losses = token_nll(labels, LazyLogits(np.eye(3, dtype="float32"), kernel))
    assert_close(losses, oracle.nll(labels, kernel), atol=1e-7)


@trains
def test_a_confident_prediction_keeps_its_digits():
    labels, hidden, kernel, bias = problem()
    labels[:], bias[7] = 7, 40
    loss = TokenCrossentropy(reduction="sum")
    with _routes.using("tiles"):
        value, (*_, of_bias) = value_and_gradients(
            "eager", lambda *args: loss(labels, LazyLogits(*args)), [hidden, kernel, bias]
        )
    logits = logits_of(hidden, kernel, bias)
    others = np.delete(np.exp(logits - logits[..., 7:8]), 7, -1).sum()
    assert others < 1e-6
    assert_close([array(value), -array(of_bias)[7]], [others, others], rtol=1e-4)


@only("torch")
def test_a_retained_graph_gives_its_gradient_again():
    labels, hidden, kernel, _ = problem()
    leaf = tensor(hidden).requires_grad_()
    with _routes.using("tiles"):
        value = TokenCrossentropy()(labels, LazyLogits(leaf, kernel))
    results = [framework.autograd.grad(n * value, leaf, retain_graph=True)[0] for n in (1, 2, 3)]
    expected = oracle.gradient(labels, logits_of(hidden, kernel), 1 / labels.size) @ kernel.T
    for n, result in enumerate(results, 1):
        assert_close(result, n * expected, atol=1e-6)


def test_the_keras_mask_of_the_hidden_states_applies():
    labels, _, kernel, _ = problem()
    hidden = keras.layers.Embedding(3, 6, mask_zero=True)(labels % 3)
    expected = oracle.perplexity(labels, logits_of(array(hidden), kernel), labels % 3 != 0)
    assert_close(Perplexity()(labels, LazyLogits(hidden, kernel)), expected)


@pytest.mark.parametrize(
    ("message", "change"),
    [
        (r"\(width, vocabulary\).*\(2100, 6\)", lambda y, h, k, b: (y, h, k.T, b)),
        (r"`bias` of \(vocabulary,\)", lambda y, h, k, b: (y, h, k, b[1:])),
        ("needs floats", lambda y, h, k, b: (y, h, k.astype("int8"), b)),
        ("soft_cap", lambda y, h, k, b: (y, h, k, b, 0)),
        ("shift both", lambda y, h, k, b: (y[:, 1:], h, k, b)),
        (r"Received: 2100 at position \(0, 0\)", lambda y, h, k, b: (0 * y + 2100, h, k, b)),
    ],
)
def test_bad_input(message, change):
    labels, *parts = change(*problem())
    with pytest.raises(ValueError, match=message):
        Perplexity()(labels, LazyLogits(*parts))


@only("torch", "tensorflow")
def test_a_second_derivative_is_refused():
    labels, hidden, kernel, _ = problem()
    first = grad(lambda x: TokenCrossentropy()(labels, LazyLogits(x, kernel)))
    with _routes.using("tiles"), pytest.raises(NotImplementedError, match="second derivatives"):
        grad(lambda x: keras.ops.sum(first(x)))(tensor(hidden))


@only("tensorflow")
def test_a_function_that_was_traced_before_the_tape():
    labels, hidden, kernel, _ = problem()
    loss = TokenCrossentropy(reduction="sum")
    with _routes.using("tiles"):
        function = framework.function(lambda x: loss(labels, LazyLogits(x, kernel)))
        function(tensor(hidden))
    expected = oracle.gradient(labels, logits_of(hidden, kernel), 1) @ kernel.T
    assert_close(grad(function)(tensor(hidden)), expected, atol=1e-5)


@only("tensorflow")
def test_the_number_of_scored_rows_is_no_constant_of_the_compiled_program():
    from keras_perplexity._fused import tiles

    labels, hidden, kernel, _ = map(tensor, problem((1024,)))
    head = tiles.Head(None, False, "float32")
    arguments = head, tiles._CPU, True, True, labels >= 0, labels, hidden, kernel
    program = framework.function(tiles._forward, jit_compile=True, autograph=False)
    text = program.experimental_get_compiler_ir(*arguments)("hlo")
    assert "entry_computation_layout={(pred[1024]{0}, s32[1024]{0}, " in text


@only("jax")
@pytest.mark.parametrize("training", [False, True])
def test_memory_of_a_compiled_step(training):
    """The hidden states alone take 512 MiB."""
    spec, loss = framework.ShapeDtypeStruct, TokenCrossentropy()
    lazy = LazyLogits(spec((32, 4096, 1024), "float32"), spec((1024, 262_144), "float32"))
    step = framework.jit(framework.grad(loss, 1) if training else loss)
    memory = step.lower(spec((32, 4096), "int32"), lazy).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 32 * 2**20


@only("torch")
@pytest.mark.parametrize(("frozen", "products"), [(True, 2), (False, 4)])
def test_masked_rows_cost_no_product(frozen, products):
    from torch.utils.flop_counter import FlopCounterMode

    labels, hidden, kernel, _ = problem((100,), 50_000)
    labels[10:] = -1
    lazy = LazyLogits(tensor(hidden).requires_grad_(), tensor(kernel).requires_grad_(not frozen))
    with FlopCounterMode(display=False) as counter:
        TokenCrossentropy(-1)(labels, lazy).backward()
    assert counter.get_total_flops() == products * 2 * 10 * 6 * 50_000
