"""What the loss of `LazyLogits` costs in memory, matmuls and compilations.

Tests are never timed, so these count operations or inspect the compiled program.
"""

import pytest
from fused.common import head_inputs
from support.helpers import framework, only, tensor

from keras_perplexity import LazyLogits, TokenCrossentropy
from keras_perplexity._fused import tile_forward, tile_sizes
from keras_perplexity._fused.contract import Head, Operands, Targets

MIB = 2**20


def hlo_of_the_forward_pass(scored, labels, hidden, kernel):
    """Return the XLA program that TensorFlow makes of the tiles' forward pass on a CPU."""
    head = Head(soft_cap=None, transposed=False, dtype="float32", with_top1=True)
    operands = Operands(hidden, kernel, bias=None)
    forward = framework.function(tile_forward.over_blocks, jit_compile=True, autograph=False)
    get_program = forward.experimental_get_compiler_ir(
        head, tile_sizes.CPU, operands, Targets(labels, scored), with_hidden_grad=True
    )
    return get_program(stage="hlo")


@only("tensorflow")
def test_the_number_of_scored_rows_is_no_constant_of_the_compiled_program():
    """TensorFlow compiles again for each new value of an input that XLA needs as a constant."""
    row_count = 1024
    inputs = head_inputs(token_shape=(row_count,))

    hlo = hlo_of_the_forward_pass(
        scored=tensor(inputs.labels >= 0),
        labels=tensor(inputs.labels),
        hidden=tensor(inputs.hidden),
        kernel=tensor(inputs.kernel),
    )

    # HLO's first line holds `(parameters)->results`, and writes an array as `dtype[shape]{layout}`.
    signature = hlo.splitlines()[0]
    vector_layout = "{0}"
    labels_parameter = f"s32[{row_count}]{vector_layout}"
    mask_parameter = f"pred[{row_count}]{vector_layout}"
    end_of_parameters = ")->"
    # The mask and the labels are still parameters of the program, which a constant would not be.
    assert f"{labels_parameter}, {mask_parameter}{end_of_parameters}" in signature


@only("jax")
@pytest.mark.parametrize(
    "training", [pytest.param(False, id="evaluation"), pytest.param(True, id="training")]
)
def test_a_compiled_step_needs_far_less_memory_than_the_hidden_states(training):
    labels = framework.ShapeDtypeStruct((32, 4096), "int32")
    # The hidden states take 512 MiB, and the logits would take 128 GiB.
    hidden = framework.ShapeDtypeStruct((32, 4096, 1024), "float32")
    kernel = framework.ShapeDtypeStruct((1024, 262_144), "float32")
    step = TokenCrossentropy()
    if training:
        step = framework.grad(step, argnums=1)

    program = framework.jit(step).lower(labels, LazyLogits(hidden, kernel)).compile()

    assert program.memory_analysis().temp_size_in_bytes < 32 * MIB


# The forward pass computes the gradient of the hidden states while it has each tile of logits.
FORWARD_MATMULS = ["logits", "gradient of the hidden states"]
# Only a trained kernel needs the backward pass over the tiles, which were not kept.
BACKWARD_MATMULS = ["logits again", "gradient of the kernel"]


@only("torch")
@pytest.mark.parametrize(
    ("trains_kernel", "matmuls"),
    [
        pytest.param(False, FORWARD_MATMULS, id="frozen kernel"),
        pytest.param(True, FORWARD_MATMULS + BACKWARD_MATMULS, id="trained kernel"),
    ],
)
def test_masked_rows_cost_no_matmul(trains_kernel, matmuls):
    from torch.utils.flop_counter import FlopCounterMode

    scored_count = 10
    hidden_size = 6
    vocab_size = 50_000
    inputs = head_inputs(token_shape=(100,), vocab_size=vocab_size, hidden_size=hidden_size)
    inputs.labels[scored_count:] = -1
    hidden = tensor(inputs.hidden).requires_grad_()
    kernel = tensor(inputs.kernel).requires_grad_(trains_kernel)
    loss = TokenCrossentropy(mask_token_id=-1)

    with FlopCounterMode(display=False) as counter:
        loss(inputs.labels, LazyLogits(hidden, kernel)).backward()

    # Each term of a matmul costs a multiplication and an addition.
    flops_per_matmul = 2 * scored_count * hidden_size * vocab_size
    assert counter.get_total_flops() == len(matmuls) * flops_per_matmul
