"""DataParallel, and ModelParallel with the vocabulary sharded, on four virtual devices."""

import itertools
import re

import jax
import keras
import numpy as np
from common import build, check_evaluate_and_fit
from jax.sharding import NamedSharding, PartitionSpec
from support import oracle
from support.helpers import assert_close, batch

from keras_perplexity import LazyLogits, Perplexity, TokenCrossentropy

distribution = keras.distribution
devices = distribution.list_devices("cpu")
assert len(devices) == 4
mesh = distribution.DeviceMesh((2, 2), ["batch", "model"], devices)
layouts = distribution.LayoutMap(mesh)
layouts[".*table/embeddings"] = (None, "model")
layouts[".*head/kernel"] = (None, "model")

for plan in (
    distribution.DataParallel(devices=devices),
    distribution.ModelParallel(layout_map=layouts, batch_dim_name="batch"),
):
    with plan.scope():
        model, _ = build()
        check_evaluate_and_fit(model)
assert model.weights[0].value.addressable_shards[0].data.shape == (64, 32)

# Large enough that one device would sum slices of each row.
labels, logits = batch((8, 16), 8192)
logits[0, 0, labels[0, 0]] = -100
loss, metric = TokenCrossentropy(reduction="sum"), Perplexity(True)


def step(state, labels, logits):
    return metric.stateless_update_state(state, labels, logits), jax.grad(loss, 1)(labels, logits)


explicit = jax.make_mesh((2, 2), ("batch", "model"), (jax.sharding.AxisType.Explicit,) * 2)
specs = [(("batch", "model"), None, None), ("batch", None, "model"), (None, "batch", "model")]
for grid, spec in itertools.product([mesh.backend_mesh, explicit], specs):
    y = jax.device_put(labels, NamedSharding(grid, PartitionSpec(*spec[:2])))
    x = jax.device_put(logits, NamedSharding(grid, PartitionSpec(*spec)))
    program = jax.jit(step).lower(metric.stateless_reset_state(), y, x).compile()
    shapes = re.findall(r"f32\[([\d,]+)\]", program.as_text())
    assert max(np.prod([int(n) for n in s.split(",")]) for s in shapes) <= 1.01 * logits.size / 4
    state, gradient = program(metric.stateless_reset_state(), y, x)
    assert_close(metric.stateless_result(state), oracle.perplexity(labels, logits))
    assert_close(gradient, oracle.gradient(labels, logits, 1), rtol=2e-5)
    eager = Perplexity(True)
    eager.update_state(y, x)
    eager.update_state(labels, logits)
    assert_close(eager(labels, x), oracle.perplexity(labels, logits))

# Neither a kernel that is sharded on either axis, nor the hidden states, are gathered.
hidden, kernel = batch((8, 1024), 40)[1], batch((40,), 8192)[1] / 10
ids = batch((8, 1024), 8192)[0]
exact = sum(oracle.nll(y, h @ kernel).sum() for y, h in zip(ids, hidden, strict=True))


def put(x, *spec):
    return jax.device_put(x, NamedSharding(mesh.backend_mesh, PartitionSpec(*spec)))


for transposed, spec in [(False, (None, "model")), (True, ("model", "batch"))]:
    weights = put(kernel.T if transposed else kernel, *spec)
    arguments = put(ids, "batch"), LazyLogits(put(hidden, "batch"), weights, None, None, transposed)
    program = jax.jit(jax.value_and_grad(loss, 1)).lower(*arguments).compile()
    shapes = {s for s in re.findall(r"f32\[([\d,]+)\]", program.as_text()) if "40" in s.split(",")}
    assert max(np.prod([int(n) for n in s.split(",")]) for s in shapes) < 0.6 * kernel.size, shapes
    assert_close(program(*arguments)[0], exact)
with jax.set_mesh(explicit):
    assert_close(Perplexity(True)(labels, x), oracle.perplexity(labels, logits))
    assert_close(jax.grad(loss, 1)(y, x), oracle.gradient(labels, logits, 1), rtol=2e-5)
print("passed")
