"""`LazyLogits` under what torch offers only on a GPU: autocast to tensor cores, and CUDA graphs."""

import numpy as np
import pytest
from fused.common import exact_logits, head_inputs
from support import oracle
from support.helpers import array, framework, only, tensor

from keras_perplexity import LazyLogits, TokenCrossentropy

pytestmark = [only("torch"), pytest.mark.gpu]

MASK_ID = -100
# These bound the norm of the error over that of the result. bfloat16 logits have 8 bits.
MAX_FLOAT32_ERROR = 1e-5
MAX_BFLOAT16_ERROR = 2e-2


@pytest.fixture
def inputs():
    return head_inputs(token_shape=(300,), vocab_size=20_011, hidden_size=8)


def labels_with_masks(inputs, num_masked):
    labels = inputs.labels.copy()
    labels[:num_masked] = MASK_ID
    return labels


def kernel_grad_error(kernel_grad, inputs, labels):
    logits = exact_logits(inputs.hidden, inputs.kernel)
    exact = inputs.hidden.T @ oracle.gradient(labels, logits, weights=labels != MASK_ID)
    return np.linalg.norm(array(kernel_grad) - exact) / np.linalg.norm(exact)


def make_loss(inputs):
    """Return the summed loss as a function of the labels, and the kernel that it trains."""
    hidden = tensor(inputs.hidden)
    kernel = tensor(inputs.kernel).requires_grad_()
    loss = TokenCrossentropy(mask_token_id=MASK_ID, reduction="sum")
    return lambda labels: loss(labels, LazyLogits(hidden, kernel)), kernel


def test_under_autocast_the_matmuls_are_in_bfloat16_and_the_gradient_in_float32(inputs):
    loss_of, kernel = make_loss(inputs)

    with framework.autocast("cuda", framework.bfloat16):
        loss = loss_of(tensor(inputs.labels))
    loss.backward()

    assert kernel.grad.dtype == framework.float32
    error = kernel_grad_error(kernel.grad, inputs, inputs.labels)
    # An error above that of float32 shows that the matmuls were in bfloat16.
    assert MAX_FLOAT32_ERROR < error < MAX_BFLOAT16_ERROR


def test_a_captured_graph_follows_the_labels_of_each_replay(inputs):
    loss_of, kernel = make_loss(inputs)
    static_labels = tensor(labels_with_masks(inputs, num_masked=200))
    # torch asks for a first run on a stream of its own.
    with framework.cuda.stream(framework.cuda.Stream()):
        framework.autograd.grad(loss_of(static_labels), kernel)
    framework.cuda.synchronize()
    graph = framework.cuda.CUDAGraph()
    with framework.cuda.graph(graph):
        (kernel_grad,) = framework.autograd.grad(loss_of(static_labels), kernel)

    for num_masked in (10, 250):
        labels = labels_with_masks(inputs, num_masked)
        static_labels.copy_(tensor(labels))
        graph.replay()

        assert kernel_grad_error(kernel_grad, inputs, labels) < MAX_FLOAT32_ERROR


def test_compiling_to_reduce_overhead_gives_the_gradient_of_each_batch(inputs):
    loss_of, kernel = make_loss(inputs)
    framework.compiler.reset()
    compiled = framework.compile(loss_of, mode="reduce-overhead", fullgraph=True)

    # The first calls warm up and record, and the later ones replay.
    for num_masked in (200, 100, 10, 250):
        labels = labels_with_masks(inputs, num_masked)
        (kernel_grad,) = framework.autograd.grad(compiled(tensor(labels)), kernel)

        assert kernel_grad_error(kernel_grad, inputs, labels) < MAX_FLOAT32_ERROR
