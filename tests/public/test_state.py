"""Accumulation, merging, copying and configuration."""

import copy
import json
import math
import pickle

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

THIRDS = np.zeros(63, "int32"), np.ones((63, 3), "float32")


@pytest.mark.parametrize("seed", range(5))
def test_batching_and_merging_do_not_matter(seed):
    rng = np.random.default_rng(seed)
    labels, logits = batch((40, 7), seed=seed)
    weights = rng.random((40, 7)) * (rng.random((40, 7)) > 0.4)
    streamed, merged, shards = Perplexity(True), Perplexity(True), []
    for part in np.split(rng.permutation(40), np.sort(rng.integers(40, size=6))):
        shards.append(Perplexity(True))
        for metric in (streamed, shards[-1]):
            metric.update_state(labels[part], logits[part], weights[part])
    before = [array(shard.result()) for shard in shards]
    merged.merge_state(iter(shards))
    for metric in (streamed, merged):
        assert_close(metric.result(), oracle.perplexity(labels, logits, weights))
    assert [array(shard.result()) for shard in shards] == before


@every_mode
def test_small_batches_still_count_after_billions_of_tokens(mode):
    """In float32, 63 added to 2**32 is lost. The unmasked count is a constant to compilers."""
    metric = Perplexity()
    metric.update_state([0], [[1.0, 0.0]], sample_weight=2.0**32)

    def steps(state, labels, p):
        if mode == "unknown sizes":
            state.set_shape(metric.variables[0].shape)
        for _ in range(3):
            (state,) = metric.stateless_update_state([state], labels, p)
        return state

    state = np.float32(array(metric.variables[0]))
    state = run("inductor" if mode == "compile" else mode, steps, state, *THIRDS)
    nats, tokens = array(state).sum(0)[:2]
    assert tokens == 2**32 + 3 * 63
    assert nats == pytest.approx(3 * 63 * math.log(3), rel=1e-6)


@only("jax", "tensorflow")
def test_no_drift_over_a_billion_tokens():
    metric = Perplexity()
    labels, p = np.zeros(1021, "int32"), np.ones((1021, 3), "float32")
    steps = 2**20 if BACKEND == "jax" else 2**16

    def loop(labels, p):
        def step(_, state):
            return metric.stateless_update_state([state], labels, p)[0]

        return keras.ops.fori_loop(0, steps, step, keras.ops.zeros(metric.variables[0].shape))

    state = run("jit" if BACKEND == "jax" else "xla", loop, labels, p)
    assert array(state).sum(0)[1] == 1021 * steps
    assert_close(metric.stateless_result([state]), 3, rtol=1e-6)


def test_no_drift_in_eager_calls():
    metric = Perplexity()
    metric.update_state([0], [[0.5, 0.5]], sample_weight=2.0**30)
    for _ in range(2000):
        metric.update_state(*THIRDS)
    nats = 2**30 * math.log(2) + 126_000 * math.log(3)
    assert_close(metric.result(), math.exp(nats / (2**30 + 126_000)), rtol=2e-7)


@every_mode
def test_no_drift_within_one_huge_batch(mode):
    count = 2**22 + 5
    weights = np.full(count, 0.1, "float32")
    metric = update(mode, Perplexity(), np.zeros(count, "int8"), np.ones((count, 3), "f4"), weights)
    assert_close(metric.result(), 3, rtol=1e-6)


def test_merge_refuses_other_metrics_and_keeps_its_state():
    metric, other = Perplexity(), Perplexity(dtype="bfloat16")
    metric.update_state(*THIRDS)
    other.update_state([0], [[0.1, 0.9]])
    for stranger in (keras.metrics.Mean(), BitsPerByte([1])):
        with pytest.raises(ValueError, match="instances of Perplexity"):
            metric.merge_state([other, stranger])
    assert_close(metric.result(), 3)


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))]
)
@pytest.mark.parametrize("make", [Perplexity, lambda **kwargs: BitsPerByte([2] * 11, **kwargs)])
def test_copies_keep_their_totals_and_are_independent(clone, make):
    metric = make(from_logits=True, mask_token_id=[1, 2], name="mine")
    before = array(metric(*batch()))
    twin = clone(metric)
    assert twin.get_config() == metric.get_config()
    after = array(twin(*batch(seed=1)))
    assert array(metric.result()) == before != after
    assert array(metric(*batch(seed=1))) == after


def test_config_has_keras_hubs_keys():
    config = {"name": "ppl", "dtype": "float32", "from_logits": True, "mask_token_id": 0}
    assert Perplexity.from_config(config).get_config() == config
    config = Perplexity(mask_token_id=np.array([0, 3])).get_config()
    assert json.loads(json.dumps(config))["mask_token_id"] == [0, 3]


@every_mode
def test_stateless_api(mode):
    metric = Perplexity(True)

    def step(labels, logits):
        state = metric.stateless_update_state(metric.stateless_reset_state(), labels, logits)
        return metric.stateless_result(state)

    assert_close(run(mode, step, *batch()), oracle.perplexity(*batch()))
    assert array(metric.result()) == 0


@pytest.mark.keras
def test_can_be_created_while_keras_builds_a_model():
    with keras.StatelessScope():
        metric = Perplexity()
    assert_close(metric(*THIRDS), 3)


@pytest.mark.keras
def test_inside_a_mixed_precision_layer():
    class Scorer(keras.layers.Layer):
        def __init__(self):
            super().__init__(dtype="mixed_bfloat16")
            self.metric = Perplexity()

        def call(self, labels, p):
            self.metric.update_state(labels, p)
            return p

    layer = Scorer()
    for _ in range(5):
        layer(*map(tensor, THIRDS))
    assert_close(layer.metric.result(), 3)


@only("jax")
def test_constants_inside_a_users_jit():
    labels, logits = batch()
    metric, constant = Perplexity(True), tensor(logits)

    @framework.jit
    def step(state, logits):
        state = metric.stateless_update_state(state, labels, constant)
        return metric.stateless_update_state(state, labels, logits)

    state = step(metric.stateless_reset_state(), logits)
    assert_close(metric.stateless_result(state), oracle.perplexity(labels, logits))
