"""The adapter for KerasHub's models, whose classes say more than a Keras model's do."""

from typing import Any

import keras

from keras_perplexity.corpus.models.adapters.base import MAX_DEFAULT_CONTEXT_LENGTH
from keras_perplexity.corpus.models.adapters.keras_model import KerasAdapter


def is_keras_hub(model: Any) -> bool:
    return _is_instance(model, "CausalLM") or _is_instance(model, "Backbone")


class KerasHubAdapter(KerasAdapter):
    def __init__(self, model: keras.Model, name: str) -> None:
        super().__init__(model, name)
        self.gives_logits = _is_instance(model, "CausalLM")
        self.gives_hidden_states = _is_instance(model, "Backbone")
        limits = [self.fixed_length, self.positions, MAX_DEFAULT_CONTEXT_LENGTH]
        self.default_context_length = min(limit for limit in limits if limit is not None)
        soft_cap = getattr(model, "final_logit_soft_cap", None)
        if soft_cap:
            self.soft_caps["final_logit_soft_cap"] = soft_cap


def _is_instance(model: Any, class_name: str) -> bool:
    """KerasHub is no dependency, so its classes are known by name."""
    return any(
        kind.__name__ == class_name and kind.__module__.startswith("keras_hub.")
        for kind in type(model).__mro__
    )
