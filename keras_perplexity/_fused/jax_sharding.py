"""Runs the pass on JAX, where its arrays may be sharded over several devices.

Left to itself, XLA would move rows between devices to form each block, and add up the weight's
gradient after each. While a function is traced, the shardings are not known yet. So the pass is a
`custom_partitioning`, which XLA calls back once they are. Each device then runs the pass on its own
rows and its own classes, and the gradients are added up once, at the end.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from keras_perplexity._backends import Array
from keras_perplexity._fused import block_pass
from keras_perplexity._fused.contract import (
    Head,
    Operands,
    PassOutputs,
    Targets,
    VocabShard,
    Wanted,
)

type MeshAxes = tuple[str, ...]
"""The names of the mesh's axes over which one axis of an array is sharded."""


def run_pass(head: Head, wanted: Wanted, operands: Operands, targets: Targets) -> PassOutputs:
    mesh = jax.typeof(operands.hidden).sharding.mesh
    has_one_device = jax.device_count() == 1 and mesh.size <= 1
    is_in_shard_map = bool(jax.sharding.get_abstract_mesh().manual_axes)
    if has_one_device or is_in_shard_map:
        return block_pass.run_pass(head, wanted, operands, targets)

    partitioned = custom_partitioning(functools.partial(_run_unsharded, head, wanted))
    partitioned.def_partition(
        partition=functools.partial(_partition, head, wanted),
        sharding_rule=_sharding_rule(head, wanted, operands, targets),
        need_replication_factors=("hidden",),
    )
    # A `custom_partitioning` has no rule for `jax.vmap`.
    return jax.custom_batching.sequential_vmap(partitioned)(operands, targets)


def _run_unsharded(head: Head, wanted: Wanted, operands: Operands, targets: Targets) -> PassOutputs:
    """A `custom_partitioning` refuses a function that captures constants. An inner `jit` may."""
    return jax.jit(functools.partial(block_pass.run_pass, head, wanted))(operands, targets)


class _Axes[Label](NamedTuple):
    """A label for each axis of the pass's arrays.

    That is a name such as "vocab" for the sharding rule, and else `MeshAxes` such as `("model",)`.
    """

    tokens: list[Label]
    hidden: Label
    vocab: Label


class _Signature(NamedTuple):
    """The arguments and the outputs of the pass, with a description in place of each array."""

    operands: Operands
    targets: Targets
    outputs: PassOutputs


def _signature[Label](
    head: Head,
    wanted: Wanted,
    operands: Operands,
    targets: Targets,
    axes: _Axes[Label],
    describe: Callable[[list[Label]], Any],
) -> _Signature:
    """Put a description in place of each array that is present.

    Args:
        describe: Turns the labels of an array's axes into a text such as "hidden vocab", or into a
            sharding.
    """
    weight_axes = [axes.vocab, axes.hidden] if head.transposed else [axes.hidden, axes.vocab]
    for_tokens = describe(axes.tokens)
    for_operands = Operands(
        hidden=describe([*axes.tokens, axes.hidden]),
        weight=describe(weight_axes),
        bias=None if operands.bias is None else describe([axes.vocab]),
    )
    grads = [x if is_wanted else None for x, is_wanted in zip(for_operands, wanted, strict=True)]
    return _Signature(
        operands=for_operands,
        targets=jax.tree.map(lambda _: for_tokens, targets),
        outputs=PassOutputs(for_tokens, for_tokens if head.with_top1 else None, Operands(*grads)),
    )


def _sharding_rule(head: Head, wanted: Wanted, operands: Operands, targets: Targets) -> str:
    """Say which axes of the arrays correspond, as in "token0 hidden, hidden vocab -> token0"."""
    token_names = [f"token{axis}" for axis in range(targets.labels.ndim)]
    names = _Axes(token_names, hidden="hidden", vocab="vocab")
    signature = _signature(head, wanted, operands, targets, names, describe=" ".join)
    inputs = jax.tree.leaves([signature.operands, signature.targets])
    outputs = jax.tree.leaves(signature.outputs)
    return f"{', '.join(inputs)} -> {', '.join(outputs)}"


def _choose_axes(head: Head, mesh: Mesh, operands: Operands) -> _Axes[MeshAxes]:
    """Keep the shardings of the tokens and of the vocabulary. The hidden axis is gathered.

    If a mesh's axis shards both, as in fully sharded data parallelism, the weight is gathered.
    """
    num_token_axes = operands.hidden.ndim - 1
    tokens = [_mesh_axes(mesh, operands.hidden, axis) for axis in range(num_token_axes)]
    used = _joined(tokens)
    vocab = _mesh_axes(mesh, operands.weight, head.vocab_axis)
    return _Axes(tokens, hidden=(), vocab=tuple(name for name in vocab if name not in used))


def _mesh_axes(mesh: Mesh, x: jax.ShapeDtypeStruct, axis: int) -> MeshAxes:
    """Return the mesh's axes that shard an axis of `x`, if they cut it into equal parts."""
    if not isinstance(x.sharding, NamedSharding):
        return ()
    entry = x.sharding.spec[axis]  # It is None, a name, or a tuple of names.
    names = tuple(jax.tree.leaves(entry))
    num_shards = math.prod(mesh.shape[name] for name in names)
    return names if x.shape[axis] % num_shards == 0 else ()


def _joined(axes: list[MeshAxes]) -> MeshAxes:
    return tuple(name for names in axes for name in names)


def _partition(
    head: Head, wanted: Wanted, mesh: Mesh, arguments: tuple[Operands, Targets], outputs: Any
) -> tuple[Any, ...]:
    """Return the mesh, the function for one device, and the shardings that this needs."""
    mesh = _mesh_or_fallback(mesh, arguments)
    operands, targets = arguments
    axes = _choose_axes(head, mesh, operands)

    def sharding(mesh_axes: list[MeshAxes]) -> NamedSharding:
        return NamedSharding(mesh, PartitionSpec(*mesh_axes))

    shardings = _signature(head, wanted, operands, targets, axes, describe=sharding)
    run_on_device = functools.partial(_run_on_device, head, wanted, axes)
    return mesh, run_on_device, shardings.outputs, (shardings.operands, shardings.targets)


def _mesh_or_fallback(mesh: Mesh, arguments: tuple[Operands, Targets]) -> Mesh:
    """JAX passes an empty mesh if the program's inputs have none. Everything is then gathered."""
    if not mesh.empty:
        return mesh
    operands, _ = arguments
    devices = sorted(operands.hidden.sharding.device_set, key=lambda device: device.id)
    return Mesh(np.array(devices), ("devices",))


def _run_on_device(
    head: Head, wanted: Wanted, axes: _Axes[MeshAxes], operands: Operands, targets: Targets
) -> PassOutputs:
    token_axes = _joined(axes.tokens)
    # Under the user's `jax.set_mesh`, JAX would take this device's arrays for sharded ones.
    no_mesh = AbstractMesh(axis_sizes=(), axis_names=())
    with jax.sharding.use_abstract_mesh(no_mesh):
        outputs = block_pass.run_pass(head, wanted, operands, targets, _MeshShard(axes.vocab))
        grads = Operands(
            hidden=_add_up(outputs.grads.hidden, axes.vocab, like=operands.hidden),
            weight=_add_up(outputs.grads.weight, token_axes, like=operands.weight),
            bias=_add_up(outputs.grads.bias, token_axes, like=operands.bias),
        )
    return outputs._replace(grads=grads)


def _add_up(grad: Array | None, mesh_axes: MeshAxes, like: Array) -> Array | None:
    """Sum a gradient over devices. That of a bfloat16 operand travels in bfloat16.

    In float16 it could overflow, as it is still multiplied by the loss scale.
    """
    if grad is None or not mesh_axes:
        return grad
    sent = grad.astype(like.dtype) if like.dtype == "bfloat16" else grad
    return jax.lax.psum(sent, mesh_axes).astype(grad.dtype)


class _MeshShard(VocabShard):
    def __init__(self, mesh_axes: MeshAxes) -> None:
        self._mesh_axes = mesh_axes

    def first_class(self, shard_size: int) -> Array:
        return jax.lax.axis_index(self._mesh_axes) * shard_size if self._mesh_axes else 0

    def max_over_shards(self, x: Array) -> Array:
        return jax.lax.pmax(x, self._mesh_axes)

    def sum_over_shards(self, x: Array) -> Array:
        return jax.lax.psum(x, self._mesh_axes)
