"""The Triton kernel for a block of logits: on a GPU if there is one, and else in the interpreter.

The package chooses it only on a GPU, so these tests call it directly.
"""

import importlib

import numpy as np
import pytest
from support import oracle
from support.helpers import array, assert_close, batch, only, tensor

from keras_perplexity._fused.adapters import block_ops
from keras_perplexity._fused.contract import WHOLE_VOCABULARY, BlockLogits, Head

pytestmark = [
    only("torch"),
    pytest.mark.needs("triton"),
    # Triton's interpreter computes in NumPy, which warns of overflow.
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]

# A gradient is rounded to the dtype of the logits. In float32, the error of `exp` dominates.
GRADIENT_RTOL = {"float32": 2e-5, "float16": 1e-3}
# The smallest entries of a gradient underflow in float16, whose smallest value is 6e-8.
GRADIENT_ATOL = 1e-7
# The kernel's `tanh` has an absolute error of a few float32 roundings, which the cap multiplies.
LOSS_ATOL = 3e-6
# A tiny loss is `exp` of logits near -40, whose float32 rounding becomes its relative error.
TINY_LOSS_RTOL = 1e-4


def run_kernel(products, labels, *, weights=None, bias=None, soft_cap=None):
    kernel_module = importlib.import_module("keras_perplexity._fused.triton")
    buffer = block_ops.new_buffer(*products.shape, like=tensor(products))
    buffer[...] = tensor(products)
    head = Head(
        soft_cap=soft_cap,
        transposed=False,
        dtype="float32",
        matmul_dtype=products.dtype.name,
        on_cpu=False,
        with_top1=True,
    )
    block = BlockLogits(
        products=buffer,
        bias=None if bias is None else tensor(bias),
        labels=tensor(labels.astype("int32")),
        sum_weights=None if weights is None else tensor(weights),
        shard=WHOLE_VOCABULARY,
    )
    return kernel_module.softmax(head, block)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("vocab_size", [5, 20_011])
def test_losses_and_gradients_match_the_oracle(vocab_size, dtype):
    labels, logits = batch(shape=(3,), vocabulary=vocab_size)
    labels[:2] = [0, vocab_size - 1]
    logits = logits.astype(dtype)
    weights = np.float32([1, 0, 2.5])

    results = run_kernel(logits, labels, weights=weights)

    expected_grad = oracle.gradient(labels, logits, weights)
    assert_close(results.losses, oracle.nll(labels, logits))
    assert_close(results.products_grad, expected_grad, GRADIENT_RTOL[dtype], GRADIENT_ATOL)


def test_the_bias_comes_before_the_soft_cap():
    soft_cap = 3.0
    labels, products = batch(shape=(3,), vocabulary=37)
    bias = np.linspace(-2, 2, 37, dtype="float32")
    weights = np.ones(3, "float32")

    results = run_kernel(products, labels, weights=weights, bias=bias, soft_cap=soft_cap)

    tanh = np.tanh((products.astype("float64") + bias) / soft_cap)
    expected_grad = oracle.gradient(labels, soft_cap * tanh, weights) * (1 - tanh**2)
    assert_close(results.losses, oracle.nll(labels, soft_cap * tanh), atol=LOSS_ATOL)
    assert_close(results.products_grad, expected_grad, GRADIENT_RTOL["float32"], GRADIENT_ATOL)


def test_extreme_logits_give_the_oracles_losses():
    labels, logits = batch(shape=(5,), vocabulary=9000)
    labels[:] = 8500
    logits[0] += 1e6
    logits[1, 8500] = -1e9
    logits[2, 8500] = -np.inf
    logits[3, :8400] = -np.inf
    logits[4, 7] = np.nan

    results = run_kernel(logits, labels)

    assert_close(results.losses, oracle.nll(labels, logits))


def test_a_confident_prediction_keeps_its_digits():
    logits = np.float32([[0, 40, 1]])

    results = run_kernel(logits, labels=np.array([1]), weights=np.float32([1]))

    odds_of_other_tokens = np.exp(-40) + np.exp(-39)
    assert_close(results.losses, [odds_of_other_tokens], rtol=TINY_LOSS_RTOL)
    assert_close(results.products_grad[0, 1], -odds_of_other_tokens, rtol=TINY_LOSS_RTOL)


def test_of_equal_logits_only_the_first_is_the_top_one():
    logits = np.float32([[1, 3, 3, 2]] * 4)

    results = run_kernel(logits, labels=np.arange(4))

    assert array(results.is_top1).tolist() == [0, 1, 0, 0]
