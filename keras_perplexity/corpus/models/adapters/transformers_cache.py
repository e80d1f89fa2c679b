"""Runs a prompt that several rows share only once, through a transformers model's cache.

The cache holds the keys and values of the prompt. Each row gets a copy, and the model runs only
the rest of the row. `feeder` confirms on the user's own windows that this changes no output.
"""

import copy
import inspect
from typing import Any

import numpy as np
import torch

from keras_perplexity.corpus.models.adapters.base import Call, PrefixRunner

# Other layers hold recurrent state, or compress or quantize what they keep.
_EXACT_CACHE_LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer")


def runner_for(model: Any) -> PrefixRunner | None:
    """Return a runner, if the model's cache holds plain keys and values and nothing else."""
    try:
        cache = _empty_cache(model)
        is_exact = all(type(layer).__name__ in _EXACT_CACHE_LAYERS for layer in cache.layers)
    except Exception:  # This model, or this release of transformers, has no such cache.
        return None
    return _CachedPrefixes(model) if is_exact else None


def _empty_cache(model: Any) -> Any:
    from transformers import DynamicCache

    return DynamicCache(config=model.config)


class _CachedPrefixes:
    """It keeps the last cache, as one prompt may serve many batches."""

    def __init__(self, model: Any) -> None:
        self._model = model
        # transformers is renaming this argument, and PEFT's wrapper does not show it.
        inner_model = model.get_base_model() if hasattr(model, "get_base_model") else model
        has_new_name = "cache" in inspect.signature(inner_model.forward).parameters
        self._cache_argument = "cache" if has_new_name else "past_key_values"
        self._prefixes = np.zeros((0, 0), "int32")
        self._cache: Any = None

    def __call__(self, call: Call, ids: np.ndarray, shared_length: int) -> Any:
        prefixes, prefix_of_row = np.unique(ids[:, :shared_length], axis=0, return_inverse=True)
        if not np.array_equal(prefixes, self._prefixes):
            filled_cache = _empty_cache(self._model)
            self._run(call, prefixes, filled_cache)
            self._cache = filled_cache
            self._prefixes = prefixes
        if self._cache.get_seq_length() != shared_length:
            raise RuntimeError("The model does not fill the cache that it is given.")
        cache = copy.deepcopy(self._cache)
        cache.batch_select_indices(torch.from_numpy(prefix_of_row.reshape(-1)))
        return self._run(call, ids[:, shared_length:], cache)

    def _run(self, call: Call, ids: np.ndarray, cache: Any) -> Any:
        options = {self._cache_argument: cache, "use_cache": True}
        return call(ids, np.ones(ids.shape, "bool"), **options)
