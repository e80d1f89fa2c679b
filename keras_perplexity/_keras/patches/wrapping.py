"""How a method is wrapped, and how a wrapper tells whether a model uses this package."""

import functools
from collections.abc import Callable

import keras

from keras_perplexity._backends import Function
from keras_perplexity._keras import internals


class Ours:
    """Marks this package's metrics and its loss."""

    _options: Function
    """Returns the `Options` with which it scores tokens."""


def wrap_method(owner: type, name: str, wrap: Callable[[Function], Function]) -> None:
    """Replace a method by `wrap(method)`, which keeps its name, docstring and signature."""
    method = getattr(owner, name)
    setattr(owner, name, functools.wraps(method)(wrap(method)))


def before_steps(prepare: Callable[[keras.Model], None], kinds: tuple[str, ...]) -> None:
    """Call `prepare(model)` before any run of steps of these kinds: train, test or predict."""

    def wrap(method: Function) -> Function:
        def make_function(self: keras.Model, *args: object, **kwargs: object) -> object:
            prepare(self)
            return method(self, *args, **kwargs)

        return make_function

    for kind in kinds:
        name = f"make_{kind}_function"
        if hasattr(keras.Model, name):  # The NumPy backend cannot train.
            wrap_method(keras.Model, name, wrap)


def has_our_loss(model: keras.Model) -> bool:
    return any(isinstance(loss, Ours) for loss in internals.compiled_with(model).losses)


def has_our_loss_or_metric(model: keras.Model) -> bool:
    return any(isinstance(x, Ours) for x in internals.compiled_with(model).everything)
