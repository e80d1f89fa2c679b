"""The table of routes: each is held to the oracle, and the choice follows from facts alone."""

import numpy as np
import pytest
from support import oracle
from support.helpers import BACKEND, assert_close, batch, gradient, run, softmax

from keras_perplexity import TokenCrossentropy, token_nll
from keras_perplexity._kernels import routes as _routes

MODES = {
    "numba": dict.fromkeys(["numpy", "jax", "tensorflow", "torch"], "eager"),
    "numpy_blocks": dict.fromkeys(["numpy", "jax", "tensorflow", "torch"], "eager"),
    "triton": {},  # It needs a GPU to be chosen. See test_triton.py.
    "torch_blocks": {"torch": "eager"},
    "torch_operator": {"torch": "compile"},
    "two_passes": {"torch": "compile"},
    "fixed_point": {"jax": "jit"},
    "one_pass": {"jax": "jit", "tensorflow": "graph"},
    "xla_loop": {"tensorflow": "graph"},
    "graph_loop": {"tensorflow": "unknown sizes"},
    **{name: {} for name in ("built_logits", "tiles_operator", "tiles")},  # test_lazy_logits.py
}


@pytest.mark.cpu
@pytest.mark.parametrize("name", [r.name for r in _routes.TABLE if BACKEND in MODES[r.name]])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_each_route_against_the_oracle(name, dtype, routes):
    labels, logits = batch((3, 5), 301)
    labels[0, :2], logits[0, 0], logits[1, 1, labels[1, 1]] = -1, np.nan, -200
    mode, p, logits = MODES[name][BACKEND], softmax(logits).astype(dtype), logits.astype(dtype)
    with _routes.using(name):
        for scores, from_logits in [(logits, True), (p, False)]:
            losses = run(mode, lambda y, x, k=from_logits: token_nll(y, x, k, -1), labels, scores)
            assert_close(losses, oracle.nll(labels, scores, from_logits, labels >= 0))
        if BACKEND != "numpy":
            loss = TokenCrossentropy(-1, "sum")
            result = gradient(mode, lambda x, y: loss(y, x), logits, labels)
            expected = oracle.gradient(labels, logits, labels >= 0)
            assert_close(result, expected, 2e-5 if dtype == "float32" else 4e-3, atol=1e-30)
    assert routes()[0] == name


LARGE = _routes.Facts(
    "torch", "cpu", False, True, "float32", "float32", 10**8, 50_000, True, ("numba", "triton")
)


@pytest.mark.parametrize(
    ("name", "facts"),
    [
        ("numba", {}),
        ("numba", {"framework": "jax", "dtype": "float16"}),
        ("numpy_blocks", {"framework": "jax", "installed": ()}),
        ("numpy_blocks", {"framework": "tensorflow", "precision": "float64"}),
        ("numpy_blocks", {"values": 100}),
        ("numpy_blocks", {"values": 100, "device": "cuda"}),
        ("torch_blocks", {"dense_rows": False}),
        ("torch_blocks", {"device": "mps"}),
        ("torch_blocks", {"device": "cuda", "installed": ()}),
        ("triton", {"device": "cuda"}),
        ("torch_operator", {"device": "cuda", "traced": True, "dtype": "bfloat16"}),
        ("two_passes", {"device": "cuda", "traced": True}),
        ("fixed_point", {"framework": "jax", "traced": True}),
        ("one_pass", {"framework": "jax", "traced": True, "device": "cpus"}),
        ("one_pass", {"framework": "jax", "device": "gpu"}),
        ("one_pass", {"framework": "tensorflow", "device": "gpu"}),
        ("graph_loop", {"framework": "tensorflow", "device": "gpu", "values": 100}),
        ("xla_loop", {"framework": "tensorflow", "traced": True}),
        ("graph_loop", {"framework": "tensorflow", "traced": True, "values": None}),
        ("tiles", {"lazy": True}),
        ("tiles", {"lazy": True, "values": 10**5, "dtype": "bfloat16"}),
        ("tiles_operator", {"lazy": True, "traced": True}),
        ("built_logits", {"lazy": True, "width": 256}),
        ("built_logits", {"lazy": True, "values": 10**5}),
    ],
    ids=str,
)
def test_the_choice(name, facts):
    assert _routes.first_fit(LARGE._replace(**facts)).name == name


def test_where_the_steps_for_each_token_run():
    on_gpu = LARGE._replace(device="cuda")
    facts = LARGE, on_gpu._replace(values=10**6), on_gpu, LARGE._replace(traced=True)
    assert list(map(_routes.tokens_on_host, facts)) == [True, True, False, False]
