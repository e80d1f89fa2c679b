"""Gives each variable of our metrics a path of its own, which a model's state tree needs."""

import collections
from collections.abc import Iterator
from typing import Any

import keras

from keras_perplexity._backends import Function
from keras_perplexity._keras.patches.wrapping import Ours, wrap_method


def install() -> None:
    wrap_method(keras.Model, "get_state_tree", _with_distinct_paths)
    wrap_method(keras.Model, "set_state_tree", _with_distinct_paths)


def _with_distinct_paths(method: Function) -> Function:
    """Metrics of one name may serve several outputs, or be both weighted and not."""

    def with_state_tree(self: keras.Model, *args: Any, **kwargs: Any) -> Any:
        times_seen: collections.Counter[str] = collections.Counter()
        for variable in _variables_of_our_metrics(self):
            # An earlier call may have numbered the path, so take what comes before the name.
            scope, _, _ = variable.path.rpartition(variable.name)
            path = scope + variable.name
            number = times_seen[path]
            variable._path = f"{path}_{number}" if number else path
            times_seen[path] += 1
        return method(self, *args, **kwargs)

    return with_state_tree


def _variables_of_our_metrics(model: keras.Model) -> Iterator[keras.Variable]:
    for entry in model.metrics:
        # One entry is a container of all the metrics that `compile` was given.
        for metric in getattr(entry, "metrics", [entry]):
            if issubclass(type(metric), Ours):
                yield from metric.variables
