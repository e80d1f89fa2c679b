"""Checks data and model parallelism on JAX, with four virtual devices.

`test_distribution.py` runs this in a fresh process, since JAX fixes its devices as it starts.
"""

import math
import re
from typing import NamedTuple

import jax
import keras
from common import ARRAY_DATA, VOCAB_SIZE, build_table_model, check_evaluate_and_fit
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from support import oracle
from support.helpers import assert_close, batch

from keras_perplexity import Perplexity, TokenCrossentropy

DEVICE_COUNT = 4
MESH_SHAPE = (2, 2)
MESH_AXES = ("batch", "model")

# A gradient is a float32 exponential, which turns the absolute error of a logit into a relative
# one. That is larger than the error of a sum of losses.
GRADIENT_RTOL = 2e-5
# A buffer may be a little larger than one device's share of the logits, but not hold two shares.
MAX_SHARES_OF_LOGITS = 1.01

DEVICES = keras.distribution.list_devices("cpu")
assert len(DEVICES) == DEVICE_COUNT
KERAS_MESH = keras.distribution.DeviceMesh(MESH_SHAPE, list(MESH_AXES), DEVICES)
# The compiler works out how results are sharded on the first mesh. On the second, each array's
# type says so.
AUTO_MESH = KERAS_MESH.backend_mesh
EXPLICIT_MESH = jax.make_mesh(MESH_SHAPE, MESH_AXES, (AxisType.Explicit, AxisType.Explicit))

# The vocabulary is so large that one device would sum each row in slices.
LARGE_VOCAB_SIZE = 8192
LABELS, LOGITS = batch(shape=(8, 16), vocabulary=LARGE_VOCAB_SIZE)
# One label is so unlikely that its probability underflows in float32.
LOGITS[0, 0, LABELS[0, 0]] = -100
EXACT_PERPLEXITY = oracle.perplexity(LABELS, LOGITS)
EXACT_GRADIENT = oracle.gradient(LABELS, LOGITS, weights=1)

summed_loss = TokenCrossentropy(reduction="sum")
loss_gradient = jax.grad(summed_loss, argnums=1)


class Layout(NamedTuple):
    """The mesh axes over which each axis of the logits is sharded."""

    sequences: str | tuple[str, ...] | None = None
    positions: str | None = None
    vocabulary: str | None = None


BY_SEQUENCE = Layout(sequences=MESH_AXES)
BY_SEQUENCE_AND_VOCABULARY = Layout(sequences="batch", vocabulary="model")
BY_POSITION_AND_VOCABULARY = Layout(positions="batch", vocabulary="model")


def shard(values, mesh, *axes):
    return jax.device_put(values, NamedSharding(mesh, PartitionSpec(*axes)))


def shard_batch(mesh, layout):
    labels = shard(LABELS, mesh, layout.sequences, layout.positions)
    logits = shard(LOGITS, mesh, layout.sequences, layout.positions, layout.vocabulary)
    return labels, logits


def float32_shapes(program):
    """Return the shape of every float32 array that a compiled program has on one device."""
    shapes = set()
    for sizes in re.findall(r"f32\[([\d,]+)\]", program.as_text()):
        shapes.add(tuple(int(size) for size in sizes.split(",")))
    return shapes


def check_data_parallel_gives_the_results_of_one_device():
    distribution = keras.distribution.DataParallel(devices=DEVICES)

    with distribution.scope():
        check_evaluate_and_fit(build_table_model(), ARRAY_DATA)


def check_a_sharded_vocabulary_gives_the_results_of_one_device():
    layouts = keras.distribution.LayoutMap(KERAS_MESH)
    layouts[".*table/embeddings"] = (None, "model")
    layouts[".*head/kernel"] = (None, "model")
    distribution = keras.distribution.ModelParallel(layout_map=layouts, batch_dim_name="batch")

    with distribution.scope():
        model = build_table_model()
        check_evaluate_and_fit(model, ARRAY_DATA)

    table = model.get_layer("table").embeddings.value
    first_shard = table.addressable_shards[0].data
    assert first_shard.shape == (VOCAB_SIZE, VOCAB_SIZE // 2)


def check_a_compiled_step_is_right_without_gathering_the_logits(mesh, layout):
    labels, logits = shard_batch(mesh, layout)
    metric = Perplexity(from_logits=True)
    empty_state = metric.stateless_reset_state()

    def step(state, labels, logits):
        new_state = metric.stateless_update_state(state, labels, logits)
        return new_state, loss_gradient(labels, logits)

    program = jax.jit(step).lower(empty_state, labels, logits).compile()
    state, gradient = program(empty_state, labels, logits)

    largest_buffer = max(math.prod(shape) for shape in float32_shapes(program))
    assert largest_buffer <= MAX_SHARES_OF_LOGITS * LOGITS.size / DEVICE_COUNT
    assert_close(metric.stateless_result(state), EXACT_PERPLEXITY)
    assert_close(gradient, EXACT_GRADIENT, rtol=GRADIENT_RTOL)


def check_eager_updates_may_mix_sharded_and_host_arrays(mesh, layout):
    sharded_labels, sharded_logits = shard_batch(mesh, layout)
    metric = Perplexity(from_logits=True)

    metric.update_state(sharded_labels, sharded_logits)
    metric.update_state(LABELS, LOGITS)
    result = metric(LABELS, sharded_logits)

    assert_close(result, EXACT_PERPLEXITY)


def check_eager_calls_work_while_an_explicit_mesh_is_set():
    sharded_labels, sharded_logits = shard_batch(EXPLICIT_MESH, BY_POSITION_AND_VOCABULARY)

    with jax.set_mesh(EXPLICIT_MESH):
        metric = Perplexity(from_logits=True)
        perplexity = metric(LABELS, sharded_logits)
        gradient = loss_gradient(sharded_labels, sharded_logits)

        assert_close(perplexity, EXACT_PERPLEXITY)
        assert_close(gradient, EXACT_GRADIENT, rtol=GRADIENT_RTOL)


def main():
    check_data_parallel_gives_the_results_of_one_device()
    check_a_sharded_vocabulary_gives_the_results_of_one_device()
    for mesh in (AUTO_MESH, EXPLICIT_MESH):
        for layout in (BY_SEQUENCE, BY_SEQUENCE_AND_VOCABULARY, BY_POSITION_AND_VOCABULARY):
            check_a_compiled_step_is_right_without_gathering_the_logits(mesh, layout)
            check_eager_updates_may_mix_sharded_and_host_arrays(mesh, layout)
    check_eager_calls_work_while_an_explicit_mesh_is_set()
    print("passed")


if __name__ == "__main__":
    main()
