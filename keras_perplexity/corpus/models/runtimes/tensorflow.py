"""Runs a user's model on TensorFlow. `base.py` says what each method is for."""

from typing import Any

import keras
import tensorflow as tf

from keras_perplexity._backends import Function
from keras_perplexity.corpus.models.runtimes.base import ChangedVariables, CompiledCall, Runtime


class TensorFlowRuntime(Runtime):
    def compile(self, function: Function, variables: list[keras.Variable]) -> CompiledCall:
        compiled = tf.function(lambda inputs: function(inputs), jit_compile=True)

        def call(changed: ChangedVariables, inputs: Any) -> Any:
            # A direct call would warn of retracing, though the shapes are few.
            return compiled.get_concrete_function(inputs)(inputs)

        return call


runtime = TensorFlowRuntime()
