"""The compiled calls of a Keras model, kept from one evaluation to the next.

Compiling takes seconds, which a training callback would otherwise pay at each epoch.
"""

import functools
import weakref
from typing import Any, NamedTuple

import keras

from keras_perplexity._backends import Function
from keras_perplexity._fused.refusals import CannotSplitError
from keras_perplexity._fused.split import Split
from keras_perplexity._keras import internals
from keras_perplexity.corpus.models.runtimes import runtime
from keras_perplexity.corpus.models.runtimes.base import CompiledCall, without_compiling
from keras_perplexity.lazy_logits import LazyLogits


class SplitCalls(NamedTuple):
    split: Split
    body: CompiledCall
    head: CompiledCall


class _Signature(NamedTuple):
    """All that a compiled call has built in. The values of variables are not among that."""

    variable_ids: list[int]
    layer_settings: list[dict[str, Any]]
    compiles: bool


class ModelCalls(NamedTuple):
    """Nothing in here may keep the model alive, as the model is the key of the cache."""

    signature: _Signature
    whole: CompiledCall
    parts: SplitCalls | None


_cache: weakref.WeakKeyDictionary[keras.Model, ModelCalls] = weakref.WeakKeyDictionary()


def calls_of(model: keras.Model) -> ModelCalls:
    signature = _Signature(
        variable_ids=[id(variable) for variable in model.variables],
        layer_settings=[_settings_of(layer) for layer in internals.all_layers(model)],
        compiles=bool(model.built and model.jit_compile and not model.run_eagerly),
    )
    if model not in _cache or _cache[model].signature != signature:
        _cache[model] = _make_calls(model, signature)
    return _cache[model]


def _settings_of(layer: keras.Layer) -> dict[str, Any]:
    settings = {"dtype_policy": layer.dtype_policy.name}
    for name, value in vars(layer).items():
        if not name.startswith("_") and isinstance(value, bool | int | float | str | None):
            settings[name] = value
    return settings


def _built(output: Any) -> Any:
    """A `LazyLogits` that left a compiled call would take a copy of its kernel along."""
    return output.build() if isinstance(output, LazyLogits) else output


def _make_calls(model: keras.Model, signature: _Signature) -> ModelCalls:
    variables = model.variables
    weak_model = weakref.proxy(model)

    def prepare(function: Function) -> CompiledCall:
        if signature.compiles:
            return runtime.compile(function, variables)
        return without_compiling(function)

    def call_whole(inputs: Any) -> Any:
        return keras.tree.map_structure(_built, weak_model(inputs, training=False))

    whole = prepare(call_whole)
    try:
        split = Split(model)
    except CannotSplitError:
        return ModelCalls(signature, whole, parts=None)
    body = prepare(functools.partial(split.hidden, training=False))
    return ModelCalls(signature, whole, SplitCalls(split, body, prepare(split.own_logits)))
