"""Runs a user's model on JAX. `base.py` says what each method is for."""

from typing import Any

import jax
import keras

from keras_perplexity._backends import Array, Function
from keras_perplexity.corpus.models.runtimes.base import ChangedVariables, CompiledCall, Runtime


class JaxRuntime(Runtime):
    def compile(self, function: Function, variables: list[keras.Variable]) -> CompiledCall:
        @jax.jit
        def stateless_call(values: list[Array], inputs: Any) -> tuple[Any, ChangedVariables]:
            with keras.StatelessScope(list(zip(variables, values, strict=True))) as scope:
                before = [scope.get_current_value(variable) for variable in variables]
                output = function(inputs)
            after = [scope.get_current_value(variable) for variable in variables]
            # A variable that was assigned to holds a new object.
            changed = {i: value for i, value in enumerate(after) if value is not before[i]}
            return output, changed

        def call(changed: ChangedVariables, inputs: Any) -> Any:
            # Seeds are carried from call to call, or the checks would not notice dropout.
            values = [changed.get(i, variable.value) for i, variable in enumerate(variables)]
            output, newly_changed = stateless_call(values, inputs)
            changed.update(newly_changed)
            return output

        return call


runtime = JaxRuntime()
