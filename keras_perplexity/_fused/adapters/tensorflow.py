"""The pass's primitives on TensorFlow. `base.py` says what each method is for."""

from collections.abc import Callable

import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla
from tensorflow.compiler.xla import xla_data_pb2
from tensorflow.python.eager import record  # Nothing public says what a tape is watching.

from keras_perplexity._backends import Array, Function
from keras_perplexity._backends.base import Size
from keras_perplexity._backends.tensorflow import is_frozen
from keras_perplexity._fused.adapters.base import Backward, BlockOps, Forward
from keras_perplexity._fused.contract import HeadLosses, Operands, Targets, Wanted


class TensorFlowBlockOps(BlockOps):
    is_compiled = True

    def matmul(
        self, a: Array, b: Array, dtype: str, transpose_a: bool = False, transpose_b: bool = False
    ) -> Array:
        if a.dtype == dtype:
            return tf.matmul(a, b, transpose_a, transpose_b)
        # `tf.matmul` would round the result to the operands' dtype.
        axes = xla_data_pb2.DotDimensionNumbers(
            lhs_contracting_dimensions=[0 if transpose_a else 1],
            rhs_contracting_dimensions=[1 if transpose_b else 0],
        )
        return xla.dot_general(a, b, axes, preferred_element_type=dtype, use_v2=True)

    def new_buffer(self, num_rows: int, num_columns: int, like: Array) -> None:
        return None

    def matmul_into(self, buffer: None, a: Array, b: Array, transpose_b: bool) -> Array:
        return tf.matmul(a, b, transpose_b=transpose_b)

    def zeros(self, shape: tuple[Size, ...], dtype: str, like: Array) -> Array:
        return tf.zeros(shape, dtype)

    def take_rows(self, x: Array, positions: Array) -> Array:
        return tf.gather(x, positions)

    def add_rows(self, x: Array, positions: Array, rows: Array) -> Array:
        return tf.tensor_scatter_nd_add(x, positions[:, None], rows)

    def optimization_barrier(self, x: Array) -> Array:
        (result,) = xla.optimization_barrier(x)
        return tf.ensure_shape(result, x.shape)

    def read_slice(self, x: Array, axis: int, start: Size, size: int) -> Array:
        # With `tf.slice`, XLA would compile anew for each number of scored rows.
        sizes = list(x.shape)
        sizes[axis] = size
        values = xla.dynamic_slice(x, _slice_origin(x, axis, start), sizes)
        return tf.reshape(values, sizes)  # The operation leaves its result's shape unknown.

    def write_slice(self, x: Array, axis: int, start: Size, values: Array) -> Array:
        return xla.dynamic_update_slice(x, values, _slice_origin(x, axis, start))

    def loop[State](self, count: Size, body: Callable[[Size, State], State], state: State) -> State:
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
        )
        return to_record(tensors)

    def differentiable(
        self, forward: Forward, backward: Backward, operands: Operands, targets: Targets
    ) -> HeadLosses:
        tracked = Wanted(*(_is_watched(x) and not is_frozen(x) for x in operands))
        if tf.executing_eagerly():
            needed = Wanted(*map(_is_watched, operands))
        else:
            # A graph may be differentiated later, and drops the gradients that nothing uses.
            needed = Wanted(*(x is not None for x in operands))
        with record.stop_recording():
            outputs = forward(operands, targets, tracked)
            outputs = tf.nest.map_structure(_stop_gradient_if_present, outputs)
        inputs = _present(*operands)

        def gradients(upstream: Array) -> list[Array | None]:
            upstream = tf.convert_to_tensor(upstream)
            with record.stop_recording():
                grads = backward(operands, targets, outputs.grads, upstream, needed)
            pairs = zip(operands, grads, strict=True)
            return [_without_second_derivative(grad, inputs) for x, grad in pairs if x is not None]

        return HeadLosses(_attach_gradients(outputs.losses, inputs, gradients), outputs.is_top1)


def _is_watched(x: Array | None) -> bool:
    return x is not None and record.should_record_backprop([x])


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


block_ops = TensorFlowBlockOps()
