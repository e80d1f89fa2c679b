"""The adapter for the active Keras backend. No other module asks which that is."""

import importlib

import keras

from keras_perplexity._backends.portable import Array, Backend

_active = keras.backend.backend()
NAME = _active if _active in ("jax", "tensorflow", "torch") else "portable"
backend: Backend = importlib.import_module(f"{__name__}.{NAME}").backend

__all__ = ["NAME", "Array", "backend"]
