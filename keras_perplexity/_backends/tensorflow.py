"""The TensorFlow adapter."""

import functools
from typing import Any

import keras
import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla
from tensorflow.python.eager import record  # Nothing public says whether a tape is recording.

from keras_perplexity._backends.base import Array, Backend, Function, make_xp


def _where(mask: Array, a: Any, b: Any) -> Array:
    dtype = a.dtype if tf.is_tensor(a) else b.dtype
    return tf.where(mask, tf.convert_to_tensor(a, dtype), tf.convert_to_tensor(b, dtype))


def _corner(x: Array, axis: int, start: Any) -> Array:
    return tf.stack([start if i == axis else 0 for i in range(x.shape.rank)])


def _only_once(gradient: Array, inputs: Any) -> Array:
    """Make a second derivative an error, where it would silently be 0."""

    def refuse(_: Array) -> None:
        raise NotImplementedError("`LazyLogits` has no second derivatives.")

    return tf.custom_gradient(lambda *_: (tf.identity(gradient), refuse))(*inputs)


@functools.cache
def _device_type(name: str) -> str:
    # A graph's tensors are placed later, on an accelerator if there is one.
    kinds = [device.device_type for device in tf.config.list_logical_devices()]
    return (tf.DeviceSpec.from_string(name).device_type or kinds[-1]).lower()


@functools.cache
def _compiled(function: Function) -> Function:
    return tf.function(function, jit_compile=True, autograph=False)


class TensorFlowBackend(Backend):
    name = "tensorflow"
    xp = make_xp(
        tf,
        all=tf.reduce_all,
        amax=tf.reduce_max,
        any=tf.reduce_any,
        clip=tf.clip_by_value,
        concatenate=lambda tensors, axis=0: tf.concat(tensors, axis),
        expm1=tf.math.expm1,
        isfinite=tf.math.is_finite,
        log=tf.math.log,
        log1p=tf.math.log1p,
        sum=tf.reduce_sum,
        where=_where,
    )
    compiles_each_shape = True
    cond = staticmethod(tf.cond)

    def is_tensor(self, x: object) -> bool:
        return isinstance(x, tf.Tensor)

    def is_concrete(self, x: Array) -> bool:
        return tf.executing_eagerly()

    def device(self, x: Array) -> str:
        return _device_type(x.device)

    def unwrap(self, x: Any) -> Any:
        x = super().unwrap(x)
        if isinstance(x, tf.RaggedTensor | tf.SparseTensor):
            raise ValueError(
                f"Expected a dense tensor. Received a {type(x).__name__}. Pad it, and "
                "mask the padding with `mask_token_id` or `sample_weight`."
            )
        x = tf.convert_to_tensor(x) if tf.is_tensor(x) and not self.is_tensor(x) else x
        if self.is_tensor(x) and x.shape.rank is None:
            raise ValueError("Received a tensor of unknown rank. Use `tf.ensure_shape`.")
        return x

    def to_tensor(self, x: Array, like: Array = None) -> Array:
        return tf.convert_to_tensor(x)

    def cast(self, x: Array, dtype: str) -> Array:
        return tf.cast(x, dtype)

    def long_sum(self, x: Array, axis: Any) -> Array:
        wide = "float64" if self.device(x) == "cpu" else x.dtype  # A CPU adds one by one.
        return tf.cast(tf.reduce_sum(tf.cast(x, wide), axis), x.dtype)

    def arange(self, count: Any, like: Array) -> Array:
        return tf.range(count)

    def take(self, x: Array, indices: tuple[Array, ...]) -> Array:
        return tf.gather_nd(x, tf.stack(indices, -1))

    def pick(self, x: Array, columns: Array) -> Array:
        return tf.gather(x, columns, batch_dims=columns.shape.rank)

    def shape(self, x: Array) -> tuple[Any, ...]:
        return tuple(tf.shape(x)[i] if n is None else n for i, n in enumerate(x.shape))

    def require_shape(self, x: Array, shape: tuple[Any, ...], message: str) -> Array:
        if None not in tuple(x.shape) and not any(map(tf.is_tensor, shape)):
            return x
        # XLA drops the assertion. Together the two operations accept only `shape` too.
        expected = tf.stack(shape)
        with tf.control_dependencies([tf.debugging.assert_equal(tf.shape(x), expected, message)]):
            return tf.broadcast_to(x, expected) + 0 * tf.reshape(x, expected)

    def mean_over_replicas(self, total: Array, count: Array) -> Array:
        replica = tf.distribute.get_replica_context()
        if replica is not None and replica.num_replicas_in_sync > 1:
            try:
                total, count = replica.all_reduce("SUM", [total, count])
            except RuntimeError as error:
                # In a loop or a function of its own a replica cannot meet the others. The
                # mean is then its own, as with Keras's losses.
                if "merge_call" not in str(error):
                    raise
            count *= replica.num_replicas_in_sync  # The replicas' losses will be added up.
        return super().mean_over_replicas(total, count)

    def full(self, shape: tuple[Any, ...], value: float, like: Array) -> Array:
        return tf.fill(tuple(shape), tf.constant(value, like.dtype))

    def matmul(self, a: Array, b: Array, transpose_a: bool, transpose_b: bool, dtype: str) -> Array:
        return tf.cast(tf.matmul(a, b, transpose_a, transpose_b), dtype)

    def gather(self, matrix: Array, indices: Array, axis: int) -> Array:
        if not axis:
            return tf.gather(matrix, indices)
        # To gather whole columns, XLA would first transpose the matrix.
        return tf.gather_nd(matrix, tf.stack(tf.meshgrid(tf.range(matrix.shape[0]), indices), -1))

    def take_rows(self, x: Array, places: Array) -> Array:
        return tf.gather(x, places, batch_dims=1)

    def add_rows(self, x: Array, places: Array, rows: Array) -> Array:
        return tf.tensor_scatter_nd_add(x, tf.stack([0 * places, places], -1), rows)

    def slice(self, x: Array, axis: int, start: Any, size: int) -> Array:
        # With `tf.slice`, XLA would compile anew for each count from which `start` follows.
        sizes = [size if i == axis else n for i, n in enumerate(x.shape)]
        return tf.reshape(xla.dynamic_slice(x, _corner(x, axis, start), sizes), sizes)

    def update(self, x: Array, axis: int, start: Any, part: Array) -> Array:
        return xla.dynamic_update_slice(x, part, _corner(x, axis, start))

    def loop(self, count: Any, body: Function, state: Any) -> Any:
        def step(i: Array, state: Any) -> Any:
            return i + 1, body(i, state)

        # Outside XLA, iterations would overlap, and each hold a block.
        return tf.while_loop(lambda i, _: i < count, step, (0, state), parallel_iterations=1)[1]

    def tracks_gradient(self, x: Array) -> bool:
        return self.is_tensor(x) and x.dtype.is_floating and record.could_possibly_record()

    def with_gradient(self, forward: Function, backward: Function, x: Array, *rest: Array) -> Array:
        def gradient(upstream: Array) -> Array:
            return tf.cast(backward(tf.convert_to_tensor(upstream), y, x, *rest), x.dtype)

        y = tf.custom_gradient(lambda x: (forward(x, *rest), gradient))(x)
        return y

    def with_gradients(
        self, forward: Function, backward: Function, fixed: tuple[Array, ...], inputs: Any
    ) -> list[Array]:
        watched = tuple(record.should_record_backprop([x]) for x in inputs)
        # A graph may be differentiated later, and drops the gradients that nothing uses.
        needed = watched if tf.executing_eagerly() else (True,) * len(inputs)
        with record.stop_recording():
            ys = [tf.stop_gradient(y) for y in forward(watched[0], *fixed, *inputs)]

        def gradients(upstream: Array) -> list[Array]:
            with record.stop_recording():
                results = backward(needed, tf.convert_to_tensor(upstream), ys, *fixed, *inputs)
            return [x if x is None else _only_once(x, inputs) for x in results]

        return [tf.custom_gradient(lambda *_: (tf.identity(ys[0]), gradients))(*inputs), *ys[1:]]

    def compiled(self, function: Function) -> Function:
        return _compiled(function)

    def run(self, function: Function, *args: Any, **kwargs: Any) -> Any:
        return _run_without_autograph(self, function, *args, **kwargs)

    def predictor(self, function: Function, variables: list[keras.Variable]) -> Function:
        compiled = tf.function(lambda inputs: function(inputs), jit_compile=True)
        # A direct call would warn of retracing, though the shapes are few.
        return lambda state, inputs: compiled.get_concrete_function(inputs)(inputs)


_run_without_autograph = tf.autograph.experimental.do_not_convert(Backend.run)
backend = TensorFlowBackend()
