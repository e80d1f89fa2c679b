"""Lends the preprocessing of a KerasHub task to another model.

A task's `fit`, `evaluate` and `predict` turn text into batches of ids, and then call the method of
the next class in line, `keras.Model`. An object is made here whose next class passes those batches
to the other model. So the text is batched and preprocessed by KerasHub's own code.
"""

import functools
from typing import Any

import keras
import numpy as np

from keras_perplexity._backends import Function
from keras_perplexity._backends.arrays import holds_text_or_objects

DATA_METHODS = (
    *("fit", "evaluate", "predict"),
    *("train_on_batch", "test_on_batch", "predict_on_batch"),
)


def needs_preprocessing(task: keras.Model, x: Any) -> bool:
    """Whether `task` has a preprocessor, and `x` is text and not yet ids."""
    has_preprocessor = getattr(task, "preprocessor", None) is not None
    return has_preprocessor and _pipeline_class(task) is not None and _holds_text(x)


def preprocessing_method(task: keras.Model, target: keras.Model, name: str) -> Function:
    """Return the task's method `name`, made to end in `keras.Model`'s method of `target`."""
    pipeline = _forwarding_class(_pipeline_class(task))(name="pipeline")
    # Set as attributes, Keras would track both models as layers of this one.
    vars(pipeline).update(preprocess_samples=task.preprocess_samples, target=target)
    return getattr(pipeline, name)


def _pipeline_class(task: keras.Model) -> type | None:
    """KerasHub does not export this class."""
    return next((kind for kind in type(task).__mro__ if kind.__name__ == "PipelineModel"), None)


@functools.cache
def _forwarding_class(pipeline_class: type) -> type:
    def forward(name: str) -> Function:
        return lambda self, *args, **kwargs: getattr(keras.Model, name)(
            self.target, *args, **kwargs
        )

    forwarder = type("Forwarder", (keras.Model,), {name: forward(name) for name in DATA_METHODS})
    return type("Pipeline", (pipeline_class, forwarder), {})


def _holds_text(x: Any) -> bool:
    if hasattr(x, "element_spec"):  # It is a `tf.data.Dataset`.
        x = x.element_spec
    elif type(x).__module__.startswith("grain."):  # Such a data set can be read more than once.
        x = next(iter(x), None)
    return any(map(_is_text, keras.tree.flatten(x)))


def _is_text(x: Any) -> bool:
    dtype = getattr(x, "dtype", None)
    if isinstance(dtype, np.dtype):
        return holds_text_or_objects(dtype)
    return isinstance(x, str | bytes) or getattr(dtype, "name", "") in ("str", "string")
