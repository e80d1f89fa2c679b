"""What a training step would cost on a GPU under torch, counted on tensors that hold no values.

The sizes are those of Gemma 2 2B. A stand-in for the launch of a Triton kernel notes what it
would move.
"""

import dataclasses
import importlib

import pytest
from support.helpers import framework, only

from keras_perplexity import LazyLogits, TokenCrossentropy
from keras_perplexity._backends import backend
from keras_perplexity._kernels.routing import using

pytestmark = [only("torch"), pytest.mark.needs("triton")]

NUM_TOKENS = 8192
HIDDEN_SIZE = 2304
VOCAB_SIZE = 256_000
GIB = 2**30


@dataclasses.dataclass
class Cost:
    num_operations: int = 0
    bytes_moved: int = 0
    largest_block_bytes: int = 0
    matmul_dtypes: set = dataclasses.field(default_factory=set)


def counting(cost):
    """Return a context that adds to `cost` each operation, with all that it reads and writes."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            result = operation(*args, **(kwargs or {}))
            name = operation.__name__
            cost.num_operations += 1
            if not operation.is_view and "empty" not in name:
                tensors = [x for x in (*args, result) if framework.is_tensor(x)]
                cost.bytes_moved += sum(x.nbytes for x in tensors)
            if name.startswith(("mm", "addmm")):
                *_, a, b = filter(framework.is_tensor, args)
                cost.matmul_dtypes |= {a.dtype, b.dtype}
            return result

    return Counting()


@pytest.fixture(params=["bfloat16", "float32"], ids=["bfloat16 kernel", "float32 kernel"])
def cost(request, monkeypatch):
    triton_kernels = importlib.import_module("keras_perplexity._kernels.triton")
    cost = Cost()

    def count_launch(kernel, rows, *own_arguments):
        """The kernel of the losses reads the logits. That of the gradient also writes them."""
        is_gradient = kernel is triton_kernels._gradient_kernel
        cost.num_operations += 1
        cost.bytes_moved += rows.scores.nbytes * (2 if is_gradient else 1)
        cost.largest_block_bytes = max(cost.largest_block_bytes, rows.scores.nbytes)

    monkeypatch.setattr(triton_kernels, "_launch", count_launch)
    monkeypatch.setattr(backend, "device_type", lambda x: "cuda")
    with framework.device("meta"):
        hidden = framework.empty(NUM_TOKENS, HIDDEN_SIZE, dtype=framework.bfloat16)
        kernel = framework.empty(VOCAB_SIZE, HIDDEN_SIZE, dtype=getattr(framework, request.param))
        labels = framework.empty(NUM_TOKENS, dtype=framework.int64)
    logits = LazyLogits(hidden.requires_grad_(), kernel.requires_grad_(), transposed=True)

    with using(first="blocks"), counting(cost):
        TokenCrossentropy()(labels, logits).backward()
    return cost


def test_a_step_dispatches_few_operations(cost):
    assert cost.num_operations < 1000


def test_a_step_moves_fewer_bytes_than_plain_cross_entropy(cost):
    bytes_per_logit_of_plain_cross_entropy = 50

    assert cost.bytes_moved / (NUM_TOKENS * VOCAB_SIZE) < bytes_per_logit_of_plain_cross_entropy


def test_a_block_of_logits_takes_less_than_a_gibibyte(cost):
    assert 0 < cost.largest_block_bytes < GIB


def test_every_matmul_can_use_the_tensor_cores(cost):
    assert cost.matmul_dtypes == {framework.bfloat16}
