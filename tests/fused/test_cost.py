"""What the loss of `LazyLogits` costs in memory, matmuls and compilations.

Tests are never timed, so these count operations or inspect the compiled program.
"""

import re

import keras
import pytest
from fused.common import head_inputs
from support.helpers import framework, keras_loss, only, tensor

from keras_perplexity import LazyLogits, TokenCrossentropy
from keras_perplexity._fused import block_pass
from keras_perplexity._fused.adapters import block_ops
from keras_perplexity._fused.contract import NONE_WANTED, Operands, Targets
from keras_perplexity._fused.operands import make_head

MIB = 2**20
# `_fused/block_sizes.py` allows a block's logits this much on a CPU. All else takes far less.
BYTES_OF_A_BLOCK = 224 * MIB
BYTES_OF_SMALL_ARRAYS = 16 * MIB

FROZEN_MATMULS = ["logits", "gradient of the hidden states"]
TRAINED_MATMULS = [*FROZEN_MATMULS, "gradient of the kernel"]
frozen_and_trained = pytest.mark.parametrize(
    ("trains_kernel", "matmuls"),
    [
        pytest.param(False, FROZEN_MATMULS, id="frozen kernel"),
        pytest.param(True, TRAINED_MATMULS, id="trained kernel"),
    ],
)
# A compiled pass has one loop for whole blocks, and one for the small ones at the end.
LOOPS_OF_A_COMPILED_PASS = 2


def count_flops(step):
    from torch.utils.flop_counter import FlopCounterMode

    with FlopCounterMode(display=False) as counter:
        step()
    return counter.get_total_flops()


@only("torch")
@pytest.mark.parametrize(
    "make_loss",
    [
        pytest.param(lambda: TokenCrossentropy(mask_token_id=-1), id="our loss"),
        pytest.param(lambda: keras_loss(ignore_class=-1), id="Keras's loss"),
    ],
)
@frozen_and_trained
@pytest.mark.cpu
def test_each_matmul_is_of_the_scored_rows_alone(trains_kernel, matmuls, make_loss):
    scored_count = 10
    inputs = head_inputs(token_shape=(100,), vocab_size=50_000)
    inputs.labels[scored_count:] = -1
    hidden = tensor(inputs.hidden).requires_grad_()
    kernel = tensor(inputs.kernel).requires_grad_(trains_kernel)

    flops = count_flops(lambda: make_loss()(inputs.labels, LazyLogits(hidden, kernel)).backward())

    # Each term of a matmul costs a multiplication and an addition.
    flops_per_matmul = 2 * scored_count * inputs.kernel.size
    assert flops == len(matmuls) * flops_per_matmul


def jax_program(*, trained, hidden_shape, vocab_size, hidden_dtype="float32"):
    """Trace the loss, and its gradient for each array that `trained` names."""
    labels = framework.ShapeDtypeStruct(hidden_shape[:-1], "int32")
    arrays = {
        "hidden": framework.ShapeDtypeStruct(hidden_shape, hidden_dtype),
        "kernel": framework.ShapeDtypeStruct((hidden_shape[-1], vocab_size), "float32"),
    }
    trained_arrays = {name: x for name, x in arrays.items() if name in trained}
    frozen_arrays = {name: x for name, x in arrays.items() if name not in trained}

    def loss_of(trained_arrays, frozen_arrays, labels):
        return TokenCrossentropy()(labels, LazyLogits(**trained_arrays, **frozen_arrays))

    step = framework.jit(framework.value_and_grad(loss_of))
    return step.lower(trained_arrays, frozen_arrays, labels)


@only("jax")
@frozen_and_trained
def test_given_16_bit_hidden_states_an_accelerator_multiplies_in_16_bits(
    trains_kernel, matmuls, monkeypatch
):
    monkeypatch.setattr(block_ops, "has_16_bit_matmul", lambda x, dtype: True)

    program = jax_program(
        trained=["hidden", "kernel"] if trains_kernel else ["hidden"],
        hidden_shape=(4096, 4),
        vocab_size=50_000,
        hidden_dtype="bfloat16",
    )

    # A matmul's line ends as in `: (tensor<32x4xbf16>, tensor<4x50000xbf16>) -> ...`.
    operand_dtypes = re.findall(r"dot_general.*: \(\S+x(\w+)>, \S+x(\w+)>\)", program.as_text())
    assert operand_dtypes == [("bf16", "bf16")] * len(matmuls) * LOOPS_OF_A_COMPILED_PASS


@only("jax")
@pytest.mark.cpu
@pytest.mark.parametrize(
    ("trained", "num_buffers"),
    [
        pytest.param([], 1, id="evaluation"),
        pytest.param(["hidden"], 2, id="frozen kernel"),
        pytest.param(["hidden", "kernel"], 2, id="trained kernel"),
    ],
)
def test_the_memory_of_a_compiled_step_is_that_of_a_block_and_not_of_the_batch(
    trained, num_buffers
):
    """One buffer holds a block's logits. In training, XLA needs a second for their gradient."""
    # The kernel takes 1 GiB, the hidden states 512 MiB, and the logits would take 128 GiB.
    program = jax_program(trained=trained, hidden_shape=(32, 4096, 1024), vocab_size=262_144)

    temporary_bytes = program.compile().memory_analysis().temp_size_in_bytes
    assert temporary_bytes < num_buffers * BYTES_OF_A_BLOCK + BYTES_OF_SMALL_ARRAYS


@only("tensorflow")
@pytest.mark.parametrize("trains_kernel", [False, True], ids=["frozen", "trained"])
def test_a_frozen_layer_costs_no_gradient_although_the_tape_watches_it(trains_kernel, monkeypatch):
    inputs = head_inputs(token_shape=(100,), vocab_size=50_000)
    layer = keras.layers.Dense(50_000, use_bias=False)
    layer.build(inputs.hidden.shape)
    layer.trainable = trains_kernel
    hidden = tensor(inputs.hidden)
    wanted_of_each_pass = []

    def record_pass(head, wanted, operands, targets):
        wanted_of_each_pass.append(wanted)
        return block_pass.zero_outputs(head, wanted, operands, targets)

    monkeypatch.setattr(block_pass, "run_pass", record_pass)

    with framework.GradientTape() as tape:
        tape.watch(hidden)
        TokenCrossentropy()(inputs.labels, LazyLogits(hidden, layer))

    (wanted,) = wanted_of_each_pass
    assert wanted.weight == trains_kernel


@only("tensorflow")
def test_the_number_of_scored_rows_is_no_constant_of_the_compiled_program():
    """TensorFlow compiles again for each new value of an input that XLA needs as a constant."""
    row_count = 1024
    inputs = head_inputs(token_shape=(row_count,))
    operands = Operands(tensor(inputs.hidden), tensor(inputs.kernel), bias=None)
    targets = Targets(labels=tensor(inputs.labels), scored=tensor(inputs.labels >= 0))
    head = make_head(operands, soft_cap=None, transposed=False, dtype="float32", with_top1=True)

    @framework.function(jit_compile=True, autograph=False)
    def run_pass(operands, targets):
        return block_pass.run_pass(head, NONE_WANTED, operands, targets)

    hlo = run_pass.experimental_get_compiler_ir(operands, targets)(stage="hlo")

    # HLO's first line holds `(parameters)->results`, and writes an array as `dtype[shape]{layout}`.
    signature = hlo.splitlines()[0]
    vector_layout = "{0}"
    labels_parameter = f"s32[{row_count}]{vector_layout}"
    mask_parameter = f"pred[{row_count}]{vector_layout}"
    end_of_parameters = ")->"
    # The mask and the labels are still parameters of the program, which a constant would not be.
    assert f"{labels_parameter}, {mask_parameter}{end_of_parameters}" in signature
