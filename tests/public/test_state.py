"""A metric's state: how it accumulates, merges, is copied, and is passed around without drift."""

import copy
import functools
import json
import math
import pickle
from typing import NamedTuple

import keras
import numpy as np
import pytest
from support import oracle
from support.helpers import (
    BACKEND,
    array,
    assert_close,
    batch,
    every_mode,
    framework,
    only,
    run,
    tensor,
    update,
)

from keras_perplexity import BitsPerByte, Perplexity

DIE_SIDES = 3

# Without drift, only the rounding within one batch remains, however many batches there are.
NO_DRIFT_RTOL = 1e-6
# Where one exact batch outweighs the rest, only the rounding of the float32 result remains.
RESULT_ROUNDING_RTOL = 2e-7


def die_rolls(count, label_dtype="int32"):
    """Labels and uniform probabilities, whose perplexity is `DIE_SIDES`."""
    labels = np.zeros(count, label_dtype)
    probabilities = np.ones((count, DIE_SIDES), "float32")
    return labels, probabilities


class Totals(NamedTuple):
    nats: float
    tokens: float


def totals_of(state):
    """Read a state. Each column is one total, held as a high part and a low part."""
    columns = array(state).sum(axis=0)
    return Totals(nats=columns[0], tokens=columns[1])


class Part(NamedTuple):
    labels: np.ndarray
    logits: np.ndarray
    weights: np.ndarray


class SplitData(NamedTuple):
    parts: list[Part]
    perplexity: float


@pytest.fixture(params=range(5), ids="seed {}".format)
def split_data(request):
    """Weighted sequences, dealt at random into seven parts, some of which may be empty."""
    seed = request.param
    rng = np.random.default_rng(seed)
    sequences = 40
    labels, logits = batch(shape=(sequences, 7), seed=seed)
    weights = rng.random(labels.shape)
    weights[rng.random(labels.shape) <= 0.4] = 0
    order = rng.permutation(sequences)
    cuts = np.sort(rng.integers(sequences, size=6))
    parts = []
    for rows in np.split(order, cuts):
        parts.append(Part(labels=labels[rows], logits=logits[rows], weights=weights[rows]))
    return SplitData(parts=parts, perplexity=oracle.perplexity(labels, logits, weights))


def test_the_split_into_batches_does_not_matter(split_data):
    metric = Perplexity(from_logits=True)

    for part in split_data.parts:
        metric.update_state(part.labels, part.logits, part.weights)

    assert_close(metric.result(), split_data.perplexity)


def test_merging_gives_the_figure_for_all_shards_and_leaves_them_unchanged(split_data):
    shards = []
    for part in split_data.parts:
        shard = Perplexity(from_logits=True)
        shard.update_state(part.labels, part.logits, part.weights)
        shards.append(shard)
    shard_results = [array(shard.result()) for shard in shards]
    merged = Perplexity(from_logits=True)

    merged.merge_state(iter(shards))

    assert_close(merged.result(), split_data.perplexity)
    assert [array(shard.result()) for shard in shards] == shard_results


@pytest.mark.parametrize(
    "make_other_kind",
    [keras.metrics.Mean, functools.partial(BitsPerByte, token_bytes=[1])],
    ids=["Mean", "BitsPerByte"],
)
def test_merging_another_kind_of_metric_is_refused_and_the_state_is_kept(make_other_kind):
    metric = Perplexity()
    metric.update_state(*die_rolls(63))
    same_kind = Perplexity(dtype="bfloat16")
    same_kind.update_state([0], [[0.1, 0.9]])
    other_kind = make_other_kind()

    with pytest.raises(ValueError, match="instances of Perplexity"):
        metric.merge_state([same_kind, other_kind])

    assert_close(metric.result(), DIE_SIDES)


@every_mode
def test_small_batches_still_count_after_billions_of_tokens(mode):
    """In float32, 63 added to 2**32 is lost, so the state keeps what is rounded off.

    Without a mask, the count of tokens is a constant, and a compiler could simplify that away.
    """
    earlier_tokens = 2**32
    batch_size = 63
    batches = 3
    metric = Perplexity()
    metric.update_state([0], [[1.0, 0.0]], sample_weight=float(earlier_tokens))
    (variable,) = metric.variables
    labels, probabilities = die_rolls(batch_size)
    if mode == "compile":
        # Only Inductor simplifies arithmetic.
        mode = "inductor"

    def add_batches(state, labels, probabilities):
        if mode == "unknown sizes":
            state.set_shape(variable.shape)
        for _ in range(batches):
            (state,) = metric.stateless_update_state([state], labels, probabilities)
        return state

    state = run(mode, add_batches, np.float32(array(variable)), labels, probabilities)

    totals = totals_of(state)
    new_tokens = batches * batch_size
    assert totals.tokens == earlier_tokens + new_tokens
    assert totals.nats == pytest.approx(new_tokens * math.log(DIE_SIDES), rel=NO_DRIFT_RTOL)


@only("jax", "tensorflow")
def test_there_is_no_drift_over_a_long_compiled_loop():
    if BACKEND == "jax":
        mode = "jit"
        steps = 2**20  # This makes a billion tokens.
    else:
        mode = "xla"
        steps = 2**16
    batch_size = 1021
    labels, probabilities = die_rolls(batch_size)
    metric = Perplexity()
    (variable,) = metric.variables

    def loop(labels, probabilities):
        def add_batch(_, state):
            (state,) = metric.stateless_update_state([state], labels, probabilities)
            return state

        empty_state = keras.ops.zeros(variable.shape)
        return keras.ops.fori_loop(0, steps, add_batch, empty_state)

    state = run(mode, loop, labels, probabilities)

    assert totals_of(state).tokens == batch_size * steps
    assert_close(metric.stateless_result([state]), DIE_SIDES, rtol=NO_DRIFT_RTOL)


def test_there_is_no_drift_over_many_eager_calls():
    coin_flips = 2**30
    batch_size = 63
    batches = 2000
    labels, probabilities = die_rolls(batch_size)
    metric = Perplexity()
    metric.update_state([0], [[0.5, 0.5]], sample_weight=float(coin_flips))

    for _ in range(batches):
        metric.update_state(labels, probabilities)

    rolls = batches * batch_size
    nats = coin_flips * math.log(2) + rolls * math.log(DIE_SIDES)
    expected = math.exp(nats / (coin_flips + rolls))
    assert_close(metric.result(), expected, rtol=RESULT_ROUNDING_RTOL)


@every_mode
def test_there_is_no_drift_within_one_huge_batch(mode):
    batch_size = 2**22 + 5
    labels, probabilities = die_rolls(batch_size, label_dtype="int8")
    weights = np.full(batch_size, 0.1, "float32")
    metric = Perplexity()

    update(mode, metric, labels, probabilities, weights)

    assert_close(metric.result(), DIE_SIDES, rtol=NO_DRIFT_RTOL)


def pickle_and_unpickle(metric):
    return pickle.loads(pickle.dumps(metric))


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, pickle_and_unpickle])
@pytest.mark.parametrize(
    "make_metric",
    [Perplexity, functools.partial(BitsPerByte, token_bytes=[2] * 11)],
    ids=["Perplexity", "BitsPerByte"],
)
def test_a_copy_keeps_the_totals_and_is_independent(clone, make_metric):
    first_batch = batch(seed=0)
    second_batch = batch(seed=1)
    original = make_metric(from_logits=True, mask_token_id=[1, 2], name="mine")
    after_one_batch = array(original(*first_batch))

    duplicate = clone(original)
    after_two_batches = array(duplicate(*second_batch))

    assert duplicate.get_config() == original.get_config()
    assert after_two_batches != after_one_batch
    assert array(original.result()) == after_one_batch
    assert array(original(*second_batch)) == after_two_batches


def test_a_config_of_keras_hub_survives_a_round_trip():
    config = {"name": "ppl", "dtype": "float32", "from_logits": True, "mask_token_id": 0}

    metric = Perplexity.from_config(config)

    assert metric.get_config() == config


def test_mask_ids_from_numpy_can_be_stored_as_json():
    metric = Perplexity(mask_token_id=np.array([0, 3]))

    stored_config = json.loads(json.dumps(metric.get_config()))

    assert stored_config["mask_token_id"] == [0, 3]


@every_mode
def test_the_stateless_methods_give_the_figure_and_leave_the_metric_unchanged(mode):
    labels, logits = batch()
    metric = Perplexity(from_logits=True)

    def step(labels, logits):
        state = metric.stateless_reset_state()
        state = metric.stateless_update_state(state, labels, logits)
        return metric.stateless_result(state)

    result = run(mode, step, labels, logits)

    assert_close(result, oracle.perplexity(labels, logits))
    assert array(metric.result()) == 0


@only("jax")
def test_constants_and_tracers_may_be_mixed_inside_a_users_jit():
    labels, logits = batch()
    constant_logits = tensor(logits)
    metric = Perplexity(from_logits=True)

    @framework.jit
    def step(state, traced_logits):
        state = metric.stateless_update_state(state, labels, constant_logits)
        return metric.stateless_update_state(state, labels, traced_logits)

    state = step(metric.stateless_reset_state(), logits)

    assert_close(metric.stateless_result(state), oracle.perplexity(labels, logits))


@pytest.mark.keras
def test_a_metric_can_be_created_while_keras_builds_a_model():
    labels, probabilities = die_rolls(63)

    with keras.StatelessScope():
        metric = Perplexity()
    result = metric(labels, probabilities)

    assert_close(result, DIE_SIDES)


@pytest.mark.keras
def test_a_mixed_precision_layer_does_not_round_the_state_of_its_metric():
    class Scorer(keras.layers.Layer):
        def __init__(self):
            super().__init__(dtype="mixed_bfloat16")
            self.metric = Perplexity()

        def call(self, labels, probabilities):
            self.metric.update_state(labels, probabilities)
            return probabilities

    labels, probabilities = die_rolls(63)
    layer = Scorer()

    for _ in range(5):
        layer(tensor(labels), tensor(probabilities))

    assert_close(layer.metric.result(), DIE_SIDES)
