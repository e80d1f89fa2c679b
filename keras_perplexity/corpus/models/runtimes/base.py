"""Runs a user's model, as NumPy does. Each runtime overrides what its framework changes."""

import contextlib
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from keras_perplexity._backends import Array, Function, backend

type ChangedVariables = dict[int, Array]
"""The new values of the variables that a model's calls have changed, by position. It starts empty
for each evaluation."""

type CompiledCall = Callable[[ChangedVariables, Any], Any]


class Runtime:
    def inference_mode(self, model: object) -> contextlib.AbstractContextManager[Any]:
        """Return a scope in which `model` is in inference mode and no gradients are recorded."""
        return contextlib.nullcontext()

    def to_model_input(self, ids: np.ndarray, model: Function) -> Array:
        """Return ids as a tensor that `model` takes."""
        return backend.to_tensor(ids)

    def with_index_checks(self, function: Function) -> Function:
        """Return `function`, made to raise for an index out of bounds where it would hide one."""
        return function

    def compile(self, function: Function, variables: list[keras.Variable]) -> CompiledCall:
        """Compile a function of one nest of inputs, which reads `variables`."""
        return without_compiling(function)


def without_compiling(function: Function) -> CompiledCall:
    return lambda changed, inputs: function(inputs)


runtime = Runtime()
