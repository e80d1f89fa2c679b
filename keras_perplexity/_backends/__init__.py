"""The adapter for the active Keras backend. No other module asks Keras which that is."""

import importlib

import keras

from keras_perplexity._backends.base import Array, Backend

_name = keras.backend.backend()
_module = _name if _name in ("jax", "tensorflow", "torch") else "base"
backend: Backend = importlib.import_module(f"{__name__}.{_module}").backend

__all__ = ["Array", "backend"]
