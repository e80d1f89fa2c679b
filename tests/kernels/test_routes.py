"""The tables of routes: each route gives the oracle's result, and facts alone decide the choice."""

import numpy as np
import pytest
from support import oracle
from support.helpers import BACKEND, assert_close, batch, gradient, only, run, softmax, trains

from keras_perplexity import TokenCrossentropy, token_nll
from keras_perplexity._core.sources import tokens_in_numpy
from keras_perplexity._fused.routes import ROUTES as FUSED_ROUTES
from keras_perplexity._kernels import routing
from keras_perplexity._kernels.routes import KERNELS

# The mode in which each route can be forced. Triton needs a GPU, and has test_triton.py.
MODE_OF_ROUTE = {
    "numba": "eager",
    "numpy_blocks": "eager",
    "torch_blocks": "eager",
    "torch_operator": "compile",
    "two_passes": "compile",
    "fixed_point": "jit",
    "one_pass": "jit" if BACKEND == "jax" else "graph",
    "xla_loop": "graph",
    "graph_loop": "unknown sizes",
}
every_route = pytest.mark.parametrize("name", [r.name for r in KERNELS if r.name != "triton"])
both_dtypes = pytest.mark.parametrize("dtype", ["float32", "bfloat16"])

MASKED = -1
# A gradient is rounded to the dtype of the logits.
GRADIENT_RTOL = {"float32": 2e-5, "bfloat16": 4e-3}
UNDERFLOW = 1e-30  # Smaller entries of a gradient may be flushed to zero.


def awkward_batch():
    """A masked row holds NaN, and one scored row overflows when it is shifted by its label."""
    labels, logits = batch((3, 5), 301)
    labels[0, :2] = MASKED
    logits[0, 0] = np.nan
    logits[1, 1, labels[1, 1]] = -200
    return labels, logits


@pytest.mark.cpu
@every_route
@both_dtypes
@pytest.mark.parametrize("from_logits", [True, False], ids=["logits", "probabilities"])
def test_each_route_gives_the_oracles_losses(name, dtype, from_logits, routes):
    labels, logits = awkward_batch()
    scores = (logits if from_logits else softmax(logits)).astype(dtype)

    def losses_of(labels, scores):
        return token_nll(labels, scores, from_logits=from_logits, mask_token_id=MASKED)

    with routing.using(first=name):
        losses = run(MODE_OF_ROUTE[name], losses_of, labels, scores)

    assert_close(losses, oracle.nll(labels, scores, from_logits, scored=labels != MASKED))
    assert routes()[0] == name


@pytest.mark.cpu
@trains
@every_route
@both_dtypes
def test_each_route_gives_the_oracles_gradient(name, dtype):
    labels, logits = awkward_batch()
    logits = logits.astype(dtype)
    loss = TokenCrossentropy(mask_token_id=MASKED, reduction="sum")

    with routing.using(first=name):
        result = gradient(MODE_OF_ROUTE[name], lambda x, y: loss(y, x), logits, labels)

    expected = oracle.gradient(labels, logits, weights=labels != MASKED)
    assert_close(result, expected, rtol=GRADIENT_RTOL[dtype], atol=UNDERFLOW)


LARGE_EAGER_CALL = routing.Facts(
    framework=BACKEND,
    device="cpu",
    traced=False,
    from_logits=True,
    scores_dtype="float32",
    compute_dtype="float32",
    num_scores=10**8,
    vocab_size=50_000,
    dense_rows=True,
    libraries=("numba", "triton"),
)


def choice(route, on=("numpy", "jax", "tensorflow", "torch"), **changed_facts):
    """A case: on these backends, a large eager call with these changes takes this route."""
    facts = LARGE_EAGER_CALL._replace(**changed_facts)
    return pytest.param(route, facts, marks=only(*on), id=f"{route} for {changed_facts}")


@pytest.mark.parametrize(
    ("route", "facts"),
    [
        choice("numba"),
        choice("numba", scores_dtype="float16"),
        choice("numpy_blocks", num_scores=100),
        choice("numpy_blocks", on=["jax"], libraries=()),
        choice("numpy_blocks", on=["tensorflow"], compute_dtype="float64"),
        choice("numpy_blocks", on=["torch"], num_scores=100, device="cuda"),
        choice("torch_blocks", on=["torch"], dense_rows=False),
        choice("torch_blocks", on=["torch"], device="mps"),
        choice("torch_blocks", on=["torch"], device="cuda", libraries=()),
        choice("triton", on=["torch"], device="cuda"),
        choice("torch_operator", on=["torch"], device="cuda", traced=True, scores_dtype="bfloat16"),
        choice("two_passes", on=["torch"], device="cuda", traced=True),
        choice("fixed_point", on=["jax"], traced=True),
        choice("one_pass", on=["jax"], traced=True, device="multi_cpu"),
        choice("one_pass", on=["jax", "tensorflow"], device="gpu"),
        choice("graph_loop", on=["tensorflow"], device="gpu", num_scores=100),
        choice("xla_loop", on=["tensorflow"], traced=True),
        choice("graph_loop", on=["tensorflow"], traced=True, num_scores=None),
    ],
)
def test_the_facts_decide_the_kernel(route, facts):
    assert routing.first_fit(KERNELS, facts).name == route


@pytest.mark.parametrize(
    ("route", "facts"),
    [
        choice("blocks"),
        choice("blocks_operator", on=["torch"], traced=True),
        choice("built_logits", vocab_size=256),
        choice("built_logits", num_scores=10**5),
    ],
)
def test_the_facts_decide_the_route_of_lazy_logits(route, facts):
    assert routing.first_fit(FUSED_ROUTES, facts).name == route


@pytest.mark.parametrize(
    ("changed_facts", "in_numpy"),
    [
        pytest.param({}, True, id="on a CPU"),
        pytest.param({"device": "cuda", "num_scores": 10**6}, True, id="few scores on a GPU"),
        pytest.param({"device": "cuda"}, False, id="many scores on a GPU"),
        pytest.param({"traced": True}, False, id="in a trace"),
    ],
)
def test_the_steps_for_each_token_run_in_numpy_where_that_is_quicker(changed_facts, in_numpy):
    facts = LARGE_EAGER_CALL._replace(framework="torch", **changed_facts)
    assert tokens_in_numpy(facts) == in_numpy
