"""What lets one test run on every backend: data, conversions, and ways to run a function.

A *mode* is a way to run a function. Every backend has "eager". The compiled modes are:

- JAX: "jit" is `jax.jit`.
- TensorFlow: "graph" is `tf.function`, "unknown sizes" is the same with no size known while it
  traces, and "xla" is the same with XLA.
- PyTorch: "compile" is `torch.compile` without code generation, which is quick. "inductor" adds
  code generation. It is slow, so only the tests that ask for it use it.
"""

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
# This is the active backend's own module: `jax`, `tensorflow`, `torch` or `numpy`.
framework = importlib.import_module(BACKEND)

_COMPILED_BY_BACKEND = {
    "jax": ["jit"],
    "tensorflow": ["graph", "unknown sizes", "xla"],
    "torch": ["compile"],
    "numpy": [],
}
COMPILED = _COMPILED_BY_BACKEND[BACKEND]
every_mode = pytest.mark.parametrize("mode", ["eager", *COMPILED])
compiled_modes = pytest.mark.parametrize("mode", COMPILED)

# These are the options of `model.compile` for each way to run a step, with the eager way first.
_STEPS_BY_BACKEND = {
    "jax": [{"run_eagerly": True}, {"jit_compile": True}],
    "tensorflow": [{"run_eagerly": True}, {"jit_compile": False}, {"jit_compile": True}],
    "torch": [{"jit_compile": False}, {"jit_compile": True}],
    "numpy": [{}],
}
STEPS = _STEPS_BY_BACKEND[BACKEND]
EAGER_OPTIONS = STEPS[0]
# These suit a model that serves only as a reference. A few tiny steps are quickest eagerly, except
# on JAX, where each eager operation is compiled by itself. There the default is one compiled step.
QUICKEST_OPTIONS = {} if BACKEND == "jax" else EAGER_OPTIONS

if BACKEND == "torch" and keras.__version__.startswith("3.15."):
    # On PyTorch, this version of Keras refuses more than one step per execution.
    SEVERAL_STEPS = {"steps_per_execution": 1}
else:
    SEVERAL_STEPS = {"steps_per_execution": 2}

# This allows for a few roundings in float32, each of which is up to 6e-8.
FLOAT32_RTOL = 2e-6

_HIDDEN_SIZE = 8
_SUBPROCESS_TIMEOUT_SECONDS = 600


def only(*backends):
    """Mark a test of something that other backends do not have."""
    return pytest.mark.only(*backends)


# The NumPy backend has no gradients, so it cannot train.
trains = only("jax", "tensorflow", "torch")


def batch(shape=(3, 5), vocabulary=11, seed=0):
    """Random labels of that shape, and float32 logits for them."""
    rng = np.random.default_rng(seed)
    logits = 2 * rng.standard_normal((*shape, vocabulary), dtype="float32")
    labels = rng.integers(vocabulary, size=shape)
    return labels, logits


def softmax(logits):
    """The probabilities for NumPy logits, in the same dtype."""
    exponentials = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return exponentials / exponentials.sum(axis=-1, keepdims=True)


def tensor(x):
    """Convert to a tensor of the backend, with the same dtype if the backend has it."""
    x = np.asarray(x)
    if BACKEND == "jax":
        return framework.numpy.asarray(x)
    if BACKEND == "torch" and x.dtype.kind == "u":
        # Keras would change or refuse the wider unsigned dtypes.
        return framework.tensor(x)
    return keras.ops.convert_to_tensor(x, dtype=x.dtype.name)


def array(x):
    """Convert a tensor, a variable or a number to a float64 NumPy array."""
    if isinstance(x, keras.Variable):
        x = x.value
    is_torch_tensor = hasattr(x, "detach")
    if is_torch_tensor:
        x = x.detach().double().cpu()
    return np.asarray(x).astype("float64")


def assert_close(actual, expected, rtol=FLOAT32_RTOL, atol=0.0):
    """Compare a result of any backend with NumPy values. NaN is equal to NaN."""
    np.testing.assert_allclose(array(actual), expected, rtol=rtol, atol=atol)


def relative_error(actual, expected):
    """Return the norm of the error over that of the expected array."""
    return np.linalg.norm(array(actual) - expected) / np.linalg.norm(expected)


def run(mode, function, *arrays):
    """Call `function` in that mode, on the arrays as tensors."""
    tensors = [tensor(x) for x in arrays]
    function = _in_mode(mode, function, tensors)
    return function(*tensors)


def _in_mode(mode, function, tensors):
    match mode:
        case "eager":
            return function
        case "jit":
            return framework.jit(function)
        case "graph":
            return framework.function(function, jit_compile=False)
        case "xla":
            return framework.function(function, jit_compile=True)
        case "unknown sizes":
            signature = [_spec_without_sizes(x) for x in tensors]
            return framework.function(function, input_signature=signature)
        case "compile":
            return _torch_compile(function, compiler="aot_eager")
        case "inductor":
            return _torch_compile(function, compiler="inductor")
    raise ValueError(f"There is no such mode. Received: mode={mode!r}")


def _spec_without_sizes(x):
    rank = len(x.shape)
    return framework.TensorSpec([None] * rank, x.dtype)


def _torch_compile(function, compiler):
    # PyTorch limits how often it compiles the same code, so it must forget the earlier tests.
    framework.compiler.reset()
    return framework.compile(function, backend=compiler, fullgraph=True)


def update(mode, metric, *arrays):
    """Update `metric` as a step in that mode would, and return it."""
    if mode == "jit":
        _update_without_side_effects(metric, arrays)
        return metric

    def step(*tensors):
        return metric.update_state(*tensors)

    run(mode, step, *arrays)
    return metric


def _update_without_side_effects(metric, arrays):
    """A function under `jax.jit` cannot assign variables, so pass the state in and out."""
    old_state = [variable.value for variable in metric.variables]

    def step(*tensors):
        return metric.stateless_update_state(old_state, *tensors)

    new_state = run("jit", step, *arrays)
    for variable, value in zip(metric.variables, new_state, strict=True):
        variable.assign(value)


def grad(function):
    """Return the function that gives a scalar function's gradient for its first argument."""

    def on_tensorflow(x, *rest):
        with framework.GradientTape() as tape:
            tape.watch(x)
            value = function(x, *rest)
        return tape.gradient(value, x)

    def on_torch(x, *rest):
        # An outer `grad` can differentiate this gradient only if it has a graph of its own.
        is_inside_grad = x.requires_grad
        x.requires_grad_()
        value = function(x, *rest)
        (x_grad,) = framework.autograd.grad(value, x, create_graph=is_inside_grad)
        return x_grad

    if BACKEND == "jax":
        return framework.grad(function)
    if BACKEND == "torch":
        return on_torch
    return on_tensorflow


def gradient(mode, function, *arrays):
    """Compute a scalar function's gradient for the first array, in that mode."""
    if BACKEND != "torch":
        return run(mode, grad(function), *arrays)

    # `torch.compile` takes the forward pass alone, and derives the backward pass from it.
    first_array, *other_arrays = arrays
    x = tensor(first_array).requires_grad_()

    def forward(*other_tensors):
        return function(x, *other_tensors)

    value = run(mode, forward, *other_arrays)
    value.backward()
    return x.grad


def language_model(vocabulary=11, mask_zero=False, activation=None):
    """An embedding and an output layer, with the same weights on every call."""
    keras.utils.set_random_seed(0)
    ids = keras.Input((None,), dtype="int32")
    embedding = keras.layers.Embedding(
        vocabulary,
        _HIDDEN_SIZE,
        embeddings_initializer=keras.initializers.RandomNormal(stddev=1.0),
        mask_zero=mask_zero,
    )
    hidden = embedding(ids)
    scores = keras.layers.Dense(vocabulary, activation=activation)(hidden)
    return keras.Model(ids, scores)


def keras_loss(**options):
    """Keras's own cross-entropy of logits."""
    return keras.losses.SparseCategoricalCrossentropy(from_logits=True, **options)


def padded_text(sequences=8, length=6, vocabulary=11):
    """Inputs and labels of random lengths, both padded at the end with 0."""
    rng = np.random.default_rng(1)
    inputs, labels = rng.integers(1, vocabulary, size=(2, sequences, length))
    lengths = rng.integers(1, length + 1, size=(sequences, 1))
    is_padding = np.arange(length) >= lengths
    inputs[is_padding] = 0
    labels[is_padding] = 0
    return inputs, labels


def python(*arguments, cwd=ROOT, **environment):
    """Run Python on this checkout, require that it succeeds, and return what it printed."""
    search_path = [str(ROOT), str(ROOT / "tests")]
    inherited_path = os.environ.get("PYTHONPATH")
    if inherited_path:
        search_path.insert(0, inherited_path)
    process = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(search_path), **environment},
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=_SUBPROCESS_TIMEOUT_SECONDS,
    )
    end_of_output = process.stdout[-3000:] + process.stderr[-6000:]
    assert process.returncode == 0, end_of_output
    return process.stdout
