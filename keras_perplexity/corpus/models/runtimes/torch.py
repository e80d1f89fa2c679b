"""Runs a user's model on PyTorch. `base.py` says what each method is for."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import torch

from keras_perplexity._backends import Array, backend
from keras_perplexity.corpus.models.runtimes.base import Runtime


class TorchRuntime(Runtime):
    @contextlib.contextmanager
    def inference_mode(self, model: object) -> Iterator[None]:
        # `model.train()` afterwards would also switch on the modules that the user had left off.
        modules = model.modules() if isinstance(model, torch.nn.Module) else ()
        in_training = [module for module in modules if module.training]
        try:
            for module in in_training:
                module.training = False
            with torch.no_grad():
                yield
        finally:
            for module in in_training:
                module.training = True

    def to_model_input(self, ids: np.ndarray, model: Any) -> Array:
        """Return int64 ids, on the device of a torch module's weights or else on Keras's own."""
        first_weight = None
        if isinstance(model, torch.nn.Module) and not isinstance(model, keras.Layer):
            first_weight = next(model.parameters(), None)
        if first_weight is not None and first_weight.is_meta:
            # accelerate has offloaded the weight. Its hooks move the ids to where they are needed.
            return torch.from_numpy(ids.astype("int64"))
        return backend.to_tensor(ids.astype("int64"), like=first_weight)


runtime = TorchRuntime()
