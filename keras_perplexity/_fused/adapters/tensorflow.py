"""The tiles' primitives on TensorFlow. `base.py` says what each method is for."""

from collections.abc import Callable

import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla
from tensorflow.python.eager import record  # Nothing public says what a tape is watching.

from keras_perplexity._backends import Array, Function
from keras_perplexity._backends.base import Size
from keras_perplexity._fused.adapters.base import Backward, Forward, State, TileOps
from keras_perplexity._fused.contract import NeededGrads, Operands, Targets, TileOutputs


class TensorFlowTileOps(TileOps):
    arrays_are_mutable = False
    pads_blocks = True

    def full(self, shape: tuple[Size, ...], value: float, like: Array) -> Array:
        return tf.fill(tuple(shape), tf.constant(value, like.dtype))

    def matmul(
        self, a: Array, b: Array, dtype: str, transpose_a: bool = False, transpose_b: bool = False
    ) -> Array:
        return tf.cast(tf.matmul(a, b, transpose_a, transpose_b), dtype)

    def gather(self, matrix: Array, indices: Array, axis: int) -> Array:
        if axis == 0:
            return tf.gather(matrix, indices)
        # To gather whole columns, XLA would first transpose the matrix. So this gathers values.
        every_row = tf.range(matrix.shape[0])
        coordinates = tf.stack(tf.meshgrid(every_row, indices), axis=-1)
        return tf.gather_nd(matrix, coordinates)

    def take_rows(self, x: Array, positions: Array) -> Array:
        return tf.gather(x, positions, batch_dims=1)

    def add_rows(self, x: Array, positions: Array, rows: Array) -> Array:
        only_group = tf.zeros_like(positions)
        return tf.tensor_scatter_nd_add(x, tf.stack([only_group, positions], axis=-1), rows)

    def read_slice(self, x: Array, axis: int, start: Size, size: int) -> Array:
        # With `tf.slice`, XLA would compile anew for each number of scored rows.
        sizes = list(x.shape)
        sizes[axis] = size
        values = xla.dynamic_slice(x, _slice_origin(x, axis, start), sizes)
        return tf.reshape(values, sizes)  # The operation leaves its result's shape unknown.

    def write_slice(self, x: Array, axis: int, start: Size, values: Array) -> Array:
        return xla.dynamic_update_slice(x, values, _slice_origin(x, axis, start))

    def loop(self, count: Size, body: Callable[[Size, State], State], state: State) -> State:
        # A loop carries only tensors, so the fields of the state that are None stay outside it.
        def to_tensors(record: State) -> list[Array]:
            return _present(*tf.nest.flatten(record))

        def to_record(tensors: list[Array]) -> State:
            remaining = iter(tensors)
            return tf.nest.map_structure(lambda x: None if x is None else next(remaining), state)

        def step(index: Array, tensors: list[Array]) -> tuple[Array, list[Array]]:
            return index + 1, to_tensors(body(index, to_record(tensors)))

        _, tensors = tf.while_loop(
            cond=lambda index, _: index < count,
            body=step,
            loop_vars=(0, to_tensors(state)),
            # Outside XLA, iterations would overlap, and each would hold a block.
            parallel_iterations=1,
        )
        return to_record(tensors)

    def differentiable(
        self, forward: Forward, backward: Backward, operands: Operands, targets: Targets
    ) -> TileOutputs:
        watched = NeededGrads(
            hidden=record.should_record_backprop([operands.hidden]),
            weight_or_bias=record.should_record_backprop(_present(operands.weight, operands.bias)),
        )
        needed = watched
        if not tf.executing_eagerly():
            # A graph may be differentiated later, and drops the gradients that nothing uses.
            needed = NeededGrads(hidden=True, weight_or_bias=True)
        with record.stop_recording():
            outputs = forward(operands, targets, with_hidden_grad=watched.hidden)
            outputs = tf.nest.map_structure(_stop_gradient_if_present, outputs)
        inputs = _present(*operands)

        def gradients(upstream: Array) -> list[Array | None]:
            with record.stop_recording():
                grads = backward(operands, targets, outputs, tf.convert_to_tensor(upstream), needed)
            pairs = zip(operands, grads, strict=True)
            return [_without_second_derivative(grad, inputs) for x, grad in pairs if x is not None]

        losses = _attach_gradients(outputs.losses, inputs, gradients)
        return outputs._replace(losses=losses)


def _slice_origin(x: Array, axis: int, start: Size) -> Array:
    origin = [0] * x.shape.rank
    origin[axis] = start
    return tf.stack(origin)


def _present(*tensors: Array | None) -> list[Array]:
    return [x for x in tensors if x is not None]


def _stop_gradient_if_present(x: Array | None) -> Array | None:
    return None if x is None else tf.stop_gradient(x)


def _attach_gradients(value: Array, inputs: list[Array], gradients: Function) -> Array:
    """Return `value` as a function of `inputs`, whose gradients are `gradients(upstream)`."""

    @tf.custom_gradient
    def function(*inputs: Array) -> tuple[Array, Function]:
        return tf.identity(value), gradients

    return function(*inputs)


def _without_second_derivative(gradient: Array | None, inputs: list[Array]) -> Array | None:
    """Make a second derivative an error, where it would silently be 0."""

    def refuse(upstream: Array) -> None:
        raise NotImplementedError("`LazyLogits` has no second derivatives.")

    if gradient is None:
        return None
    return _attach_gradients(gradient, inputs, refuse)


tile_ops = TensorFlowTileOps()
