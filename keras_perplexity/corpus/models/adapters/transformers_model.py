"""The adapter for a transformers model, also inside PEFT: it asks the model's configuration."""

import functools
import inspect
import re
from typing import Any

import numpy as np

from keras_perplexity._backends import Array, backend
from keras_perplexity._backends.arrays import SIXTEEN_BIT_FLOATS, dtype_name
from keras_perplexity.corpus.models.adapters import transformers_positions
from keras_perplexity.corpus.models.adapters.base import (
    MAX_DEFAULT_CONTEXT_LENGTH,
    ModelAdapter,
    SplitFailedError,
    SplitModel,
    encoder_decoder_error,
)
from keras_perplexity.corpus.models.adapters.transformers_backend import wrong_backend_error
from keras_perplexity.corpus.models.runtimes import runtime

# The names of settings that act on the final logits, such as Gemma's `final_logit_softcapping`.
_SOFT_CAP_NAME = re.compile(r"logits?_soft_?cap")
_SCALE_NAME = re.compile(r"logits?_scal|(lm_head|output)_multiplier")
_INNER_LAYER_NAME = re.compile(r"attn|attention|router")


def is_transformers(model: Any) -> bool:
    return hasattr(getattr(model, "config", None), "get_text_config")


class TransformersAdapter(ModelAdapter):
    def __init__(self, model: Any, name: str) -> None:
        super().__init__(model, name)
        if backend.name != "torch":
            raise wrong_backend_error(f"`{name}` is a transformers model")
        if getattr(model.config, "is_encoder_decoder", False):
            raise encoder_decoder_error(name)
        config = model.config.get_text_config()
        self.gives_logits = True
        self.input_vocab_size = getattr(config, "vocab_size", None)
        self.document_separator = _document_separator(config)
        self.computes_in_16_bits = any(
            dtype_name(weight) in SIXTEEN_BIT_FLOATS for weight in model.parameters()
        )
        self.soft_caps = _settings(config, _SOFT_CAP_NAME)
        self.logit_scales = _settings(config, _SCALE_NAME)

        # Prompt tuning and its kin put learned tokens before the input, which take up positions.
        peft_config = getattr(model, "active_peft_config", None)
        self._virtual_tokens = getattr(peft_config, "num_virtual_tokens", None) or 0
        limits = transformers_positions.limits_of(model, config).without(self._virtual_tokens)
        self.positions = limits.positions
        self.max_padded_length = limits.max_padded_length
        self.default_context_length = min(
            limits.trained or MAX_DEFAULT_CONTEXT_LENGTH, MAX_DEFAULT_CONTEXT_LENGTH
        )

        takes_use_cache = _takes_argument(model, "use_cache")
        # Unless a prompt is shared, nothing would read a cache of keys and values.
        self._options = {"use_cache": False} if takes_use_cache else {}
        # After a cache, positions go on from its length. These two would have counted otherwise.
        has_other_positions = self._virtual_tokens or transformers_positions.skips_padding_ids(
            model
        )
        if takes_use_cache and not has_other_positions:
            from keras_perplexity.corpus.models.adapters import transformers_cache

            self.run_after_prefix = transformers_cache.runner_for(model)

    def call(self, ids: np.ndarray, padding_mask: np.ndarray, **options: Any) -> Any:
        output = self._forward(ids, **options)
        if self._virtual_tokens and "logits" in output:
            return {"logits": _last_positions(output["logits"], ids)}
        return output

    def split(self, ids: np.ndarray) -> SplitModel | None:
        """The proof is a record of what the model does with its logits, taken in every call."""
        from keras_perplexity.corpus.models.adapters import transformers_split

        layer = transformers_split.plain_output_layer(self.model)
        if layer is None:
            return None
        try:
            first = transformers_split.record(layer, functools.partial(self._forward, ids))
        except SplitFailedError, Exception:
            # The whole model has run on these ids, so whatever fails is due to the split.
            return None

        def body(ids: np.ndarray, padding_mask: np.ndarray, **options: Any) -> Array:
            forward = functools.partial(self._forward, ids, **options)
            recording = transformers_split.record(layer, forward)
            if recording.recipe != first.recipe:
                raise SplitFailedError
            return _last_positions(recording.hidden, ids)

        return SplitModel(body, transformers_split.make_head(layer, first.recipe))

    def needs_more_than_a_linear_head(self, ids: np.ndarray) -> bool:
        from keras_perplexity.corpus.models.adapters import transformers_twin

        tensor = runtime.to_model_input(ids, self.model)
        return transformers_twin.does_more_than_a_matmul(self.model, tensor, self._options)

    def _forward(self, ids: np.ndarray, **options: Any) -> Any:
        """A causal model needs no attention mask for padding on the right."""
        return self.model(runtime.to_model_input(ids, self.model), **(self._options | options))


def _last_positions(output: Array, ids: np.ndarray) -> Array:
    """Leave out the positions of any virtual tokens."""
    _, length = ids.shape
    return output[:, -length:]


def _takes_argument(model: Any, name: str) -> bool:
    parameters = inspect.signature(getattr(model, "forward", model)).parameters.values()
    return any(p.name == name or p.kind is p.VAR_KEYWORD for p in parameters)


def _document_separator(config: Any) -> int | None:
    for name in ("bos_token_id", "eos_token_id"):
        token_id = getattr(config, name, None)
        # A shrunken configuration may keep an id that its vocabulary no longer has.
        if isinstance(token_id, int) and 0 <= token_id < getattr(config, "vocab_size", 0):
            return token_id
    return None


def _settings(config: Any, pattern: re.Pattern[str]) -> dict[str, float]:
    """Return the settings whose names match and that have an effect. Some are properties."""
    settings = {}
    for name in dir(config):
        if pattern.search(name) and not _INNER_LAYER_NAME.search(name):
            value = getattr(config, name)
            if isinstance(value, int | float) and value not in (0, 1):
                settings[name] = value
    return settings
