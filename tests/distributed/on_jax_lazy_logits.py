"""Checks `LazyLogits` on JAX with four virtual devices: its results, memory and traffic.

`test_distribution.py` runs this in a fresh process, since JAX fixes its devices as it starts.
"""

import functools
import math
import re
from typing import NamedTuple

import jax
import keras
import numpy as np
from common import always_in_blocks
from fused.common import exact_logits, head_inputs
from fused.exact import exact_outputs
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from support.helpers import assert_close, relative_error

from keras_perplexity import LazyLogits, TokenCrossentropy

MESH_AXES = ("data", "model")
AUTO_MESH = jax.make_mesh((2, 2), MESH_AXES, (AxisType.Auto, AxisType.Auto))
EXPLICIT_MESH = jax.make_mesh((2, 2), MESH_AXES, (AxisType.Explicit, AxisType.Explicit))

MASK_ID = -100
SOFT_CAP = 6.0
# The entries of a summed loss's gradient are float32 sums of terms near 1, which cancel.
GRADIENT_ATOL = 2e-5
# A bfloat16 gradient is rounded once on each device and once in their sum, by up to 0.4% each time.
MAX_BFLOAT16_ERROR = 8e-3
# Each of several devices may take this many times the memory of a single one.
MAX_MEMORY_RATIO = 1.2
# The traffic between the devices may be this many times that of built logits.
MAX_TRAFFIC_RATIO = 1.5
# For a block, the devices exchange up to three numbers for each of up to 1,024 rows.
MAX_VALUES_FOR_A_BLOCK = 3 * 1024

# These sizes are for steps that are only compiled, and would be too large to run.
LARGE_LENGTH = 4096
LARGE_HIDDEN_SIZE = 256
LARGE_VOCAB_SIZE = 65_536
BYTES_PER_FLOAT32 = 4

NUM_SEQUENCES = 4
VOCAB_SIZE = 64
INPUTS = head_inputs(token_shape=(NUM_SEQUENCES, 40), vocab_size=VOCAB_SIZE)
# The devices have unequal numbers of blocks, and one has none.
INPUTS.labels[0] = MASK_ID
INPUTS.labels[1, :30] = MASK_ID
PARAMETERS = {"hidden": INPUTS.hidden, "kernel": INPUTS.kernel, "bias": INPUTS.bias}
EXACT = exact_outputs(PARAMETERS, INPUTS.labels, INPUTS.labels != MASK_ID, soft_cap=SOFT_CAP)


class Layout(NamedTuple):
    """The mesh axes over which each axis of the arrays is sharded."""

    sequences: str | tuple[str, ...] | None = None
    positions: str | None = None
    vocabulary: str | tuple[str, ...] | None = None
    kernel_rows: str | None = None


DATA_PARALLEL = Layout(sequences=MESH_AXES)
MODEL_PARALLEL = Layout(vocabulary=MESH_AXES)
FULLY_SHARDED = Layout(sequences=MESH_AXES, vocabulary=MESH_AXES)
AS_IN_KERAS_HUB = Layout(sequences="data", vocabulary="model", kernel_rows="data")
BY_POSITION = Layout(positions="data", vocabulary="model")


def specs(layout):
    """Return the partition specs of the parameters, and that of the labels."""
    tokens = PartitionSpec(layout.sequences, layout.positions)
    parameters = {
        "hidden": tokens,
        "kernel": PartitionSpec(layout.kernel_rows, layout.vocabulary),
        "bias": PartitionSpec(layout.vocabulary),
    }
    return parameters, tokens


def shardings(mesh, layout):
    return jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs(layout))


def sharded_inputs(mesh, layout):
    return jax.device_put((PARAMETERS, INPUTS.labels), shardings(mesh, layout))


def lazy_loss(parameters, labels, transposed=False):
    loss = TokenCrossentropy(mask_token_id=MASK_ID, reduction="sum")
    return loss(labels, LazyLogits(**parameters, soft_cap=SOFT_CAP, transposed=transposed))


def assert_exact(loss, gradients):
    assert_close(loss, EXACT.loss)
    for name, gradient in gradients.items():
        assert_close(gradient, EXACT.gradients[name], atol=GRADIENT_ATOL)


def check_the_loss_and_the_gradients(mesh, layout):
    step = jax.jit(jax.value_and_grad(lazy_loss))

    assert_exact(*step(*sharded_inputs(mesh, layout)))


def check_a_transposed_kernel_as_that_of_a_tied_embedding():
    parameters, labels = sharded_inputs(AUTO_MESH, AS_IN_KERAS_HUB)
    parameters["kernel"] = parameters["kernel"].T
    assert parameters["kernel"].sharding.spec == PartitionSpec("model", "data")
    loss_of = functools.partial(lazy_loss, transposed=True)

    loss, gradients = jax.jit(jax.value_and_grad(loss_of))(parameters, labels)

    gradients["kernel"] = gradients["kernel"].T
    assert_exact(loss, gradients)


def check_bfloat16_gradients_are_added_up_over_the_devices():
    rounded = {name: x.astype("bfloat16") for name, x in PARAMETERS.items()}
    inputs = jax.device_put((rounded, INPUTS.labels), shardings(AUTO_MESH, AS_IN_KERAS_HUB))

    gradients = jax.jit(jax.grad(lazy_loss))(*inputs)

    exact = exact_outputs(rounded, INPUTS.labels, INPUTS.labels != MASK_ID, soft_cap=SOFT_CAP)
    for name, expected in exact.gradients.items():
        assert relative_error(gradients[name], expected) < MAX_BFLOAT16_ERROR


def check_the_accuracy_over_a_sharded_vocabulary():
    parameters, _ = sharded_inputs(AUTO_MESH, AS_IN_KERAS_HUB)
    labels = exact_logits(**PARAMETERS).argmax(-1)
    # Only the first sequence gets wrong labels.
    labels[0] = (labels[0] + 1) % VOCAB_SIZE

    accuracy = keras.metrics.SparseCategoricalAccuracy()(labels, LazyLogits(**parameters))

    assert_close(accuracy, (NUM_SEQUENCES - 1) / NUM_SEQUENCES)


def check_gradients_inside_shard_map_with_a_replicated_kernel():
    parameter_specs, label_spec = specs(DATA_PARALLEL)

    def total_loss(parameters, labels):
        return jax.lax.psum(lazy_loss(parameters, labels), MESH_AXES)

    step = jax.shard_map(
        jax.value_and_grad(total_loss),
        mesh=AUTO_MESH,
        in_specs=(parameter_specs, label_spec),
        out_specs=(PartitionSpec(), parameter_specs),
    )

    assert_exact(*jax.jit(step)(*sharded_inputs(AUTO_MESH, DATA_PARALLEL)))


def check_inputs_that_are_sharded_only_inside_the_program():
    def step(*inputs):
        inputs = jax.lax.with_sharding_constraint(inputs, shardings(AUTO_MESH, AS_IN_KERAS_HUB))
        return jax.value_and_grad(lazy_loss)(*inputs)

    assert_exact(*jax.jit(step)(PARAMETERS, INPUTS.labels))


def check_vmap_over_sequences():
    in_axes = ({"hidden": 0, "kernel": None, "bias": None}, 0)

    def total_loss(parameters, labels):
        return jax.vmap(lazy_loss, in_axes)(parameters, labels).sum()

    assert_exact(*jax.jit(jax.value_and_grad(total_loss))(PARAMETERS, INPUTS.labels))


def compile_large_step(loss, mesh, layout, num_sequences):
    """Compile a step that is too large to run. Each gradient is sharded as its parameter is."""
    token_shape = (num_sequences, LARGE_LENGTH)
    shapes = {
        "hidden": (*token_shape, LARGE_HIDDEN_SIZE),
        "kernel": (LARGE_HIDDEN_SIZE, LARGE_VOCAB_SIZE),
        "bias": (LARGE_VOCAB_SIZE,),
    }
    parameters = {name: jax.ShapeDtypeStruct(shape, "float32") for name, shape in shapes.items()}
    labels = jax.ShapeDtypeStruct(token_shape, "int32")
    parameter_shardings, label_sharding = shardings(mesh, layout)
    step = jax.jit(
        jax.value_and_grad(loss),
        in_shardings=(parameter_shardings, label_sharding),
        out_shardings=(None, parameter_shardings),
    )
    return step.lower(parameters, labels).compile()


def check_memory_does_not_grow_with_the_number_of_devices():
    one_device = jax.sharding.Mesh(np.array([jax.devices()[:1]]), MESH_AXES)

    on_one = compile_large_step(lazy_loss, one_device, DATA_PARALLEL, num_sequences=1)
    on_four = compile_large_step(lazy_loss, AUTO_MESH, DATA_PARALLEL, num_sequences=4)

    bytes_on_one = on_one.memory_analysis().temp_size_in_bytes
    bytes_on_four = on_four.memory_analysis().temp_size_in_bytes
    bytes_of_logits = LARGE_LENGTH * LARGE_VOCAB_SIZE * BYTES_PER_FLOAT32
    assert bytes_on_one < bytes_of_logits / 2
    assert bytes_on_four < MAX_MEMORY_RATIO * bytes_on_one


def built_loss(parameters, labels):
    logits = parameters["hidden"] @ parameters["kernel"] + parameters["bias"]
    log_probabilities = jax.nn.log_softmax(logits)
    return -(jax.nn.one_hot(labels, logits.shape[-1]) * log_probabilities).sum()


class Collective(NamedTuple):
    num_values: int
    is_in_loop: bool


def collectives(program):
    """List the operations of a compiled program that move values between devices.

    Such a line reads like `%sum = f32[256,64]{1,0} all-reduce(%x), ...`.
    """
    found = []
    is_in_loop = False
    for line in program.as_text().splitlines():
        if line.endswith("{"):  # A computation starts. All but the entry belong to loops here.
            is_in_loop = not line.startswith("ENTRY")
        match = re.search(r"= (.*?) (all-\w+|all-to-all|reduce-scatter|collective-permute)\(", line)
        if match is not None:
            shapes = re.findall(r"\[([\d,]+)\]", match.group(1))
            num_values = sum(math.prod(map(int, shape.split(","))) for shape in shapes)
            found.append(Collective(num_values, is_in_loop))
    return found


def check_the_traffic_is_that_of_built_logits(layout):
    lazy = collectives(compile_large_step(lazy_loss, AUTO_MESH, layout, num_sequences=4))
    built = collectives(compile_large_step(built_loss, AUTO_MESH, layout, num_sequences=4))

    assert all(x.num_values <= MAX_VALUES_FOR_A_BLOCK for x in lazy if x.is_in_loop), lazy
    lazy_traffic = sum(x.num_values for x in lazy)
    built_traffic = sum(x.num_values for x in built)
    assert 0 < lazy_traffic < MAX_TRAFFIC_RATIO * built_traffic


def main():
    for layout in (DATA_PARALLEL, MODEL_PARALLEL, FULLY_SHARDED, AS_IN_KERAS_HUB, BY_POSITION):
        check_the_loss_and_the_gradients(AUTO_MESH, layout)
    with jax.set_mesh(EXPLICIT_MESH):
        check_the_loss_and_the_gradients(EXPLICIT_MESH, AS_IN_KERAS_HUB)
    check_a_transposed_kernel_as_that_of_a_tied_embedding()
    check_bfloat16_gradients_are_added_up_over_the_devices()
    check_the_accuracy_over_a_sharded_vocabulary()
    check_gradients_inside_shard_map_with_a_replicated_kernel()
    check_inputs_that_are_sharded_only_inside_the_program()
    check_vmap_over_sequences()
    check_memory_does_not_grow_with_the_number_of_devices()
    for layout in (DATA_PARALLEL, MODEL_PARALLEL):
        check_the_traffic_is_that_of_built_logits(layout)
    print("passed")


if __name__ == "__main__":
    with always_in_blocks():
        main()
