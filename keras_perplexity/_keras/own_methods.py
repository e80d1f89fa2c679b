"""Runs a method that a model's class overrides, but hands the result to another model.

KerasHub's `fit` turns text into batches of ids and then calls `super().fit`. Its `compile` fills in
defaults and then calls `super().compile`. `FusedHead` needs that first part as it is, and has to
take the place of the second.
"""

from typing import Any

import keras

from keras_perplexity._backends import Function


def is_overridden(model: keras.Model, name: str) -> bool:
    return getattr(type(model), name, None) is not getattr(keras.Model, name, None)


def with_super_replaced(replacement: Function, model: keras.Model, name: str) -> Function:
    """Return the model's method `name`, made to call `replacement` where it would call Keras's."""

    def call_replacement(self: keras.Model, *args: Any, **kwargs: Any) -> Any:
        return replacement(*args, **kwargs)

    # `super()` follows the order of a class's bases. This puts one more just before Keras's, as in
    # GPT2CausalLM -> CausalLM -> Task -> PipelineModel -> Replacement -> keras.Model.
    last_base = type("Replacement", (keras.Model,), {name: call_replacement})
    view_class = type(type(model).__name__, (type(model), last_base), {})

    # The view is the same model under that class: both have one dictionary of attributes.
    view: keras.Model = object.__new__(view_class)
    object.__setattr__(view, "__dict__", vars(model))
    return getattr(view, name)
