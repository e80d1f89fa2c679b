"""Data, and the ways each backend runs and differentiates a function."""

import importlib
import os
import pathlib
import subprocess
import sys

import keras
import numpy as np
import pytest

ROOT = pathlib.Path(__file__).parents[2]
BACKEND = keras.backend.backend()
framework = importlib.import_module(BACKEND)

COMPILED = {"jax": ["jit"], "tensorflow": ["graph", "unknown sizes", "xla"], "torch": ["compile"]}
COMPILED = COMPILED.get(BACKEND, [])
every_mode = pytest.mark.parametrize("mode", ["eager", *COMPILED])
compiled_modes = pytest.mark.parametrize("mode", COMPILED)
STEPS = {
    "jax": [{"run_eagerly": True}, {"jit_compile": True}],
    "tensorflow": [{"run_eagerly": True}, {"jit_compile": False}, {"jit_compile": True}],
    "torch": [{"jit_compile": False}, {"jit_compile": True}],
}.get(BACKEND, [{}])
# Keras 3.12 on torch takes only one.
SEVERAL_STEPS = {
    "steps_per_execution": 1 if (BACKEND, keras.__version__) == ("torch", "3.12.0") else 2
}


def only(*backends):
    """Mark a test of something that other backends do not have."""
    return pytest.mark.only(*backends)


trains = only("jax", "tensorflow", "torch")


def batch(shape=(3, 5), vocabulary=11, seed=0):
    rng = np.random.default_rng(seed)
    logits = 2 * rng.standard_normal((*shape, vocabulary), dtype="float32")
    return rng.integers(vocabulary, size=shape), logits


def softmax(logits):
    e = np.exp(logits - logits.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def tensor(x):
    x = np.asarray(x)
    if BACKEND == "jax":
        return framework.numpy.asarray(x)
    if BACKEND == "torch" and x.dtype.kind == "u":
        return framework.tensor(x)
    return keras.ops.convert_to_tensor(x, x.dtype.name)


def array(x):
    x = x.value if isinstance(x, keras.Variable) else x
    return np.asarray(x.detach().double().cpu() if hasattr(x, "detach") else x).astype("float64")


def assert_close(actual, expected, rtol=2e-6, atol=0.0):
    np.testing.assert_allclose(array(actual), expected, rtol=rtol, atol=atol)


def run(mode, function, *arrays):
    """Call `function` on the arrays as tensors."""
    tensors = [tensor(x) for x in arrays]
    if mode == "jit":
        function = framework.jit(function)
    elif mode in ("compile", "inductor"):
        framework.compiler.reset()
        compiler = "aot_eager" if mode == "compile" else "inductor"
        function = framework.compile(function, backend=compiler, fullgraph=True)
    elif mode == "unknown sizes":
        specs = [framework.TensorSpec([None] * len(x.shape), x.dtype) for x in tensors]
        function = framework.function(function, input_signature=specs)
    elif mode != "eager":
        function = framework.function(function, jit_compile=mode == "xla")
    return function(*tensors)


def update(mode, metric, *arrays):
    """Update `metric` as a step in that mode would, and return it."""
    if mode != "jit":
        run(mode, lambda *tensors: metric.update_state(*tensors), *arrays)
        return metric
    state = [variable.value for variable in metric.variables]
    state = run(mode, lambda *tensors: metric.stateless_update_state(state, *tensors), *arrays)
    for variable, value in zip(metric.variables, state, strict=True):
        variable.assign(value)
    return metric


def grad(function):
    """The gradient of a scalar function with respect to its first argument."""
    if BACKEND == "jax":
        return framework.grad(function)

    def on_tensorflow(x, *rest):
        with framework.GradientTape() as tape:
            tape.watch(x)
            y = function(x, *rest)
        return tape.gradient(y, x)

    def on_torch(x, *rest):
        again = x.requires_grad
        x = x.requires_grad_()
        return framework.autograd.grad(function(x, *rest), x, create_graph=again)[0]

    return on_torch if BACKEND == "torch" else on_tensorflow


def gradient(mode, function, *arrays):
    if BACKEND != "torch":
        return run(mode, grad(function), *arrays)
    x = tensor(arrays[0]).requires_grad_()
    run(mode, lambda *rest: function(x, *rest), *arrays[1:]).backward()
    return x.grad


def language_model(vocabulary=11, mask_zero=False, activation=None):
    keras.utils.set_random_seed(0)
    ids = keras.Input((None,), dtype="int32")
    start = keras.initializers.RandomNormal(stddev=1.0)
    hidden = keras.layers.Embedding(vocabulary, 8, start, mask_zero=mask_zero)(ids)
    return keras.Model(ids, keras.layers.Dense(vocabulary, activation=activation)(hidden))


def padded_text(sequences=8, length=6, vocabulary=11):
    """Inputs and labels, with 0 as padding in both."""
    rng = np.random.default_rng(1)
    x, y = rng.integers(1, vocabulary, size=(2, sequences, length))
    real = np.arange(length) < rng.integers(1, length + 1, size=(sequences, 1))
    return x * real, y * real


def python(*arguments, cwd=ROOT, **environment):
    """Run Python on this checkout, and return what it printed."""
    path = os.pathsep.join([os.environ.get("PYTHONPATH", ""), str(ROOT), str(ROOT / "tests")])
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": path.lstrip(os.pathsep), **environment},
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]
    return done.stdout
