"""`LazyLogits` under what torch offers only on a GPU: autocast to tensor cores, and CUDA graphs."""

import numpy as np
import pytest
from fused.common import head_inputs
from fused.exact import Outputs, exact_outputs
from support.helpers import framework, only, relative_error, tensor

from keras_perplexity import LazyLogits, TokenCrossentropy

pytestmark = [only("torch"), pytest.mark.gpu]

MASK_ID = -100
# These bound the norm of the error over that of the result. bfloat16 logits have 8 bits.
MAX_FLOAT32_ERROR = 1e-5
MAX_BFLOAT16_ERROR = 2e-2

INPUTS = head_inputs(token_shape=(300,), vocab_size=20_011, hidden_size=8)
PARAMETERS = {"hidden": INPUTS.hidden, "kernel": INPUTS.kernel, "bias": INPUTS.bias}
LOSS = TokenCrossentropy(mask_token_id=MASK_ID, reduction="sum")


@pytest.fixture
def parameters():
    return {name: tensor(x).requires_grad_() for name, x in PARAMETERS.items()}


def labels_with_masks(num_masked):
    labels = INPUTS.labels.copy()
    labels[:num_masked] = MASK_ID
    return labels


def summed_loss(parameters, labels):
    return LOSS(labels, LazyLogits(**parameters))


def with_gradients(loss, parameters):
    gradients = framework.autograd.grad(loss, list(parameters.values()))
    return Outputs(loss.detach(), dict(zip(parameters, gradients, strict=True)))


def largest_error(outputs, labels):
    """Return the largest relative error among the loss and its gradients."""
    exact = exact_outputs(PARAMETERS, labels, token_weights=labels != MASK_ID)
    errors = [relative_error(outputs.loss, exact.loss)]
    for name, gradient in outputs.gradients.items():
        errors.append(relative_error(gradient, exact.gradients[name]))
    return np.max(errors)


def test_under_autocast_the_matmuls_are_in_bfloat16_and_the_gradients_in_float32(parameters):
    with framework.autocast("cuda", framework.bfloat16):
        loss = summed_loss(parameters, tensor(INPUTS.labels))
    outputs = with_gradients(loss, parameters)

    assert {gradient.dtype for gradient in outputs.gradients.values()} == {framework.float32}
    # An error above that of float32 shows that the matmuls were in bfloat16.
    assert MAX_FLOAT32_ERROR < largest_error(outputs, INPUTS.labels) < MAX_BFLOAT16_ERROR


def test_a_captured_graph_follows_the_labels_of_each_replay(parameters):
    static_labels = tensor(labels_with_masks(num_masked=200))
    # torch asks for a first run on a stream of its own, which must not overlap with other work.
    framework.cuda.synchronize()
    with framework.cuda.stream(framework.cuda.Stream()):
        with_gradients(summed_loss(parameters, static_labels), parameters)
    framework.cuda.synchronize()
    graph = framework.cuda.CUDAGraph()
    with framework.cuda.graph(graph):
        outputs = with_gradients(summed_loss(parameters, static_labels), parameters)

    for num_masked in (10, 250):
        labels = labels_with_masks(num_masked)
        static_labels.copy_(tensor(labels))
        graph.replay()

        assert largest_error(outputs, labels) < MAX_FLOAT32_ERROR


def test_compiling_to_reduce_overhead_gives_the_gradients_of_each_batch(parameters):
    framework.compiler.reset()
    compiled_loss = framework.compile(summed_loss, mode="reduce-overhead", fullgraph=True)

    # The first calls warm up and record, and the later ones replay.
    for num_masked in (200, 100, 10, 250):
        labels = labels_with_masks(num_masked)
        outputs = with_gradients(compiled_loss(parameters, tensor(labels)), parameters)

        assert largest_error(outputs, labels) < MAX_FLOAT32_ERROR
