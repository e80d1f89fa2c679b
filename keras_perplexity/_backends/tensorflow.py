"""The TensorFlow adapter."""

import types
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from keras_perplexity._backends.portable import Array, Backend


class TensorFlowBackend(Backend):
    compiles_each_shape = True
    sum_dtype = "float64"
    xp = types.SimpleNamespace(
        abs=tf.abs,
        amax=tf.reduce_max,
        any=tf.reduce_any,
        bool=tf.bool,
        broadcast_to=tf.broadcast_to,
        clip=tf.clip_by_value,
        concatenate=lambda tensors: tf.concat(tensors, 0),
        exp=tf.exp,
        floor=tf.floor,
        isfinite=tf.math.is_finite,
        log=tf.math.log,
        ones_like=tf.ones_like,
        reshape=tf.reshape,
        squeeze=tf.squeeze,
        stack=tf.stack,
        sum=tf.reduce_sum,
        where=lambda mask, a, b: tf.where(mask, *_same_dtype(a, b)),
        zeros_like=tf.zeros_like,
    )

    def is_tensor(self, x: object) -> bool:
        return isinstance(x, tf.Tensor)

    def is_concrete(self, x: Array) -> bool:
        return tf.executing_eagerly()

    def prefers_numpy(self, scores: Array) -> bool:
        return not self.is_tensor(scores) or is_on_cpu(scores)

    def tracks_gradient(self, x: Array) -> bool:
        return self.is_tensor(x) and x.dtype.is_floating

    def stop_gradient(self, x: Array) -> Array:
        return x if tf.executing_eagerly() or not self.is_tensor(x) else tf.stop_gradient(x)

    def unwrap(self, x: Any) -> Any:
        x = super().unwrap(x)
        if isinstance(x, tf.RaggedTensor | tf.SparseTensor):
            raise ValueError(
                f"Expected a dense tensor. Received a {type(x).__name__}. Pad it, and "
                "mask the padding with `mask_token_id` or `sample_weight`."
            )
        x = tf.convert_to_tensor(x) if tf.is_tensor(x) else x
        if self.is_tensor(x) and x.shape.rank is None:
            raise ValueError("Received a tensor of unknown rank. Use `tf.ensure_shape`.")
        return x

    def to_tensor(self, x: Array, like: Array = None) -> Array:
        return tf.convert_to_tensor(x)

    def cast(self, x: Array, dtype: str) -> Array:
        return tf.cast(x, dtype)

    def take(self, x: Array, indices: Array) -> Array:
        return tf.gather(x, indices)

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
            # Replicas' losses are added up, so each returns its share of the mean.
            total, count = replica.all_reduce("SUM", [total, count])
            count *= replica.num_replicas_in_sync
        return super().mean_over_replicas(total, count)

    def predictor(self, model: keras.Model, eager: Callable[[Any], Any]) -> Callable[[Any], Any]:
        compiled = tf.function(eager, jit_compile=True)
        # A direct call would warn of retracing, though the shapes are few.
        return lambda inputs: compiled.get_concrete_function(inputs)(inputs)

    def run(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return _run_without_autograph(self, function, *args, **kwargs)


def is_on_cpu(x: tf.Tensor) -> bool:
    if device := tf.DeviceSpec.from_string(x.device).device_type:
        return device == "CPU"
    # A graph's tensors are placed later, on an accelerator if there is one.
    return all(other.device_type == "CPU" for other in tf.config.list_logical_devices())


def _same_dtype(a: Any, b: Any) -> tuple[Array, Array]:
    dtype = a.dtype if tf.is_tensor(a) else b.dtype
    return tf.convert_to_tensor(a, dtype), tf.convert_to_tensor(b, dtype)


_run_without_autograph = tf.autograph.experimental.do_not_convert(Backend.run)
backend = TensorFlowBackend()
