"""An adapter for each kind of model. `base.py` says what an adapter answers."""

from typing import Any

import keras

from keras_perplexity.corpus.models.adapters.base import CallableAdapter, ModelAdapter
from keras_perplexity.corpus.models.adapters.keras_hub_model import KerasHubAdapter, is_keras_hub
from keras_perplexity.corpus.models.adapters.keras_model import KerasAdapter
from keras_perplexity.corpus.models.adapters.transformers_model import (
    TransformersAdapter,
    is_transformers,
)
from keras_perplexity.fused_head import FusedHead


def adapt(model: Any, name: str) -> ModelAdapter:
    """Return the adapter for `model`, which errors call by `name`. The model is not run yet."""
    if isinstance(model, FusedHead):
        model = model.model
    if not callable(model):
        raise ValueError(f"`{name}` must be a model or a function. Received: {model!r}")
    if is_keras_hub(model):
        return KerasHubAdapter(model, name)
    if isinstance(model, keras.Model):
        return KerasAdapter(model, name)
    if is_transformers(model):
        return TransformersAdapter(model, name)
    return CallableAdapter(model, name)
