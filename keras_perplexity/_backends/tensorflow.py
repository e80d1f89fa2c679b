"""The adapters for TensorFlow. `base.py` says what each method is for."""

import functools
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf
from tensorflow.python.eager import record  # Nothing public says whether a tape is recording.

from keras_perplexity._backends.base import (
    Array,
    Autodiff,
    Backend,
    Compiler,
    Function,
    Size,
    make_xp,
)

_IS_FROZEN = "_keras_perplexity_is_frozen"


def is_frozen(x: Array) -> bool:
    """Whether `read_variable` made `x` of a frozen variable. A tape watches those of Keras too."""
    return getattr(x, _IS_FROZEN, False)


def _where(condition: Array, if_true: Array | float, if_false: Array | float) -> Array:
    """As `tf.where`, but a Python number takes the dtype of the other branch, as in NumPy."""
    tensor: Array = if_true if tf.is_tensor(if_true) else if_false
    if_true = tf.convert_to_tensor(if_true, tensor.dtype)
    if_false = tf.convert_to_tensor(if_false, tensor.dtype)
    return tf.where(condition, if_true, if_false)


@functools.cache
def _device_type(device_name: str) -> str:
    device_type = tf.DeviceSpec.from_string(device_name).device_type
    if device_type is None:
        # A graph's tensors are placed later, on an accelerator if there is one. That is
        # listed after the CPU.
        device_type = tf.config.list_logical_devices()[-1].device_type
    return device_type.lower()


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

    def is_tensor(self, x: object) -> bool:
        return isinstance(x, tf.Tensor)

    def is_concrete(self, x: Array) -> bool:
        return tf.executing_eagerly()

    def device_type(self, x: Array) -> str:
        return _device_type(x.device)

    def unwrap(self, x: Any) -> Any:
        x = super().unwrap(x)
        if not tf.is_tensor(x):
            return x
        if isinstance(x, tf.RaggedTensor | tf.SparseTensor):
            raise ValueError(
                f"Expected a dense tensor. Received a {type(x).__name__}. Pad it, and "
                "mask the padding with `mask_token_id` or `sample_weight`."
            )
        if not self.is_tensor(x):  # It only acts like a tensor, as a `tf.Variable` does.
            x = tf.convert_to_tensor(x)
        if x.shape.rank is None:
            raise ValueError("Received a tensor of unknown rank. Use `tf.ensure_shape`.")
        return x

    def read_variable(self, x: Any) -> Any:
        if not isinstance(x, keras.Variable | tf.Variable):
            return x
        # An update leaves this tensor alone: it copies a buffer that is still being read.
        value = tf.convert_to_tensor(super().read_variable(x))
        setattr(value, _IS_FROZEN, not x.trainable)
        return value

    def to_tensor(self, x: Array, like: Array = None) -> Array:
        return tf.convert_to_tensor(x)

    def cast(self, x: Array, dtype: str) -> Array:
        return tf.cast(x, dtype)

    def accurate_sum(self, x: Array, axis: Sequence[int] | int | None) -> Array:
        if self.device_type(x) != "cpu":
            return tf.reduce_sum(x, axis)
        # A CPU adds the terms one by one, so a float32 sum would lose the later ones.
        total = tf.reduce_sum(tf.cast(x, "float64"), axis)
        return tf.cast(total, x.dtype)

    def arange(self, count: Size, like: Array) -> Array:
        return tf.range(count)

    def take(self, x: Array, indices: tuple[Array, ...]) -> Array:
        return tf.gather_nd(x, tf.stack(indices, axis=-1))

    def take_along_last_axis(self, x: Array, indices: Array) -> Array:
        return tf.gather(x, indices, batch_dims=indices.shape.rank)

    def shape(self, x: Array) -> tuple[Size, ...]:
        sizes = list(x.shape)
        for axis, size in enumerate(sizes):
            if size is None:
                sizes[axis] = tf.shape(x)[axis]
        return tuple(sizes)

    def require_shape(self, x: Array, shape: tuple[Size, ...], message: str) -> Array:
        if x.shape.is_fully_defined() and not any(map(tf.is_tensor, shape)):
            return x
        expected = tf.stack(shape)
        assertion = tf.debugging.assert_equal(tf.shape(x), expected, message)
        with tf.control_dependencies([assertion]):
            # XLA drops assertions. But only an array of the expected shape can be both broadcast
            # and reshaped to it, so there one of these two operations fails.
            return tf.broadcast_to(x, expected) + 0 * tf.reshape(x, expected)

    def cond(self, condition: Array, if_true: Function, if_false: Function) -> Array:
        return tf.cond(condition, if_true, if_false)

    def mean_over_replicas(self, total: Array, count: Array) -> Array:
        replica = tf.distribute.get_replica_context()
        if replica is not None and replica.num_replicas_in_sync > 1:
            try:
                total, count = replica.all_reduce("SUM", [total, count])
            except RuntimeError as error:
                # In a loop or a function of its own, a replica cannot meet the others. The
                # mean is then its own, as with Keras's losses.
                if "merge_call" not in str(error):
                    raise
            # Keras adds up the replicas' losses, so each returns its share of the mean.
            count *= replica.num_replicas_in_sync
        return super().mean_over_replicas(total, count)


class TensorFlowAutodiff(Autodiff):
    def tracks_gradient(self, x: Array) -> bool:
        return backend.is_tensor(x) and x.dtype.is_floating and record.could_possibly_record()

    def stop_gradient(self, x: Array) -> Array:
        if backend.is_tensor(x) and (self.tracks_gradient(x) or not backend.is_concrete(x)):
            return tf.stop_gradient(x)
        return x

    def custom_gradient(
        self, forward: Function, backward: Function, x: Array, *constants: Array
    ) -> Array:
        # A second derivative flows through `y` only if this is the `y` that the caller gets. So
        # `gradient` reads the variable below, and not the direct result of `forward`.
        def gradient(upstream: Array) -> Array:
            x_grad = backward(tf.convert_to_tensor(upstream), y, x, *constants)
            return tf.cast(x_grad, x.dtype)

        @tf.custom_gradient
        def function(x: Array) -> tuple[Array, Function]:
            return forward(x, *constants), gradient

        y = function(x)
        return y


@functools.cache
def _with_xla(function: Function) -> Function:
    return tf.function(function, jit_compile=True, autograph=False)


# AutoGraph would rewrite our `if`s and loops, none of which depends on a traced value.
_run_without_autograph = tf.autograph.experimental.do_not_convert(Compiler.run_entry_point)


class TensorFlowCompiler(Compiler):
    compiles_each_shape = True

    def with_xla(self, function: Function) -> Function:
        return _with_xla(function)

    def run_entry_point(self, function: Function, *args: Any, **kwargs: Any) -> Any:
        return _run_without_autograph(self, function, *args, **kwargs)


backend = TensorFlowBackend()
autodiff = TensorFlowAutodiff()
compiler = TensorFlowCompiler()
