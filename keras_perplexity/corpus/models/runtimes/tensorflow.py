"""Runs a user's model on TensorFlow. `base.py` says what each method is for."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from keras_perplexity._backends import Function
from keras_perplexity.corpus.models.runtimes.base import CompiledCall, Runtime


class TensorFlowRuntime(Runtime):
    def with_index_checks(self, function: Function) -> Function:
        """XLA clamps an index, such as a position past the end of a table. Eager code raises.

        So the first input of each shape is also run eagerly.
        """
        checked_shapes = set()

        def checked(inputs: Any) -> Any:
            shapes = tuple(tuple(x.shape) for x in keras.tree.flatten(inputs))
            if shapes not in checked_shapes:
                with _functions_run_eagerly():
                    function(inputs)
                checked_shapes.add(shapes)
            return function(inputs)

        return checked

    def compile(self, function: Function, variables: list[keras.Variable]) -> CompiledCall:
        compiled = tf.function(lambda inputs: function(inputs), jit_compile=True)

        def call(inputs: Any) -> Any:
            if tf.config.functions_run_eagerly():
                return function(inputs)
            # A direct call would warn of retracing, though the shapes are few.
            return compiled.get_concrete_function(inputs)(inputs)

        checked_call = self.with_index_checks(call)
        return lambda changed, inputs: checked_call(inputs)


@contextlib.contextmanager
def _functions_run_eagerly() -> Iterator[None]:
    before = tf.config.functions_run_eagerly()
    tf.config.run_functions_eagerly(run_eagerly=True)
    try:
        yield
    finally:
        tf.config.run_functions_eagerly(before)


runtime = TensorFlowRuntime()
