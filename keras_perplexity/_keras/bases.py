"""The base classes of our metrics and our loss, whose first instance patches Keras."""

from typing import Any

import keras

from keras_perplexity._keras.patches import patch_keras
from keras_perplexity._keras.patches.metric_weights import masking_zero_weights
from keras_perplexity._keras.patches.wrapping import Ours


class StepAwareMetric(Ours, keras.metrics.Metric):
    """A metric to minimize, which learns what Keras withholds from `compile(metrics=...)`."""

    _direction = "down"  # Callbacks read this in `mode="auto"`.

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        patch_keras()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        # A user's subclass may slice all its arguments before it calls ours. So each subclass's
        # `update_state` is wrapped, and the outermost call gets the weights.
        super().__init_subclass__(**kwargs)
        if "update_state" in vars(cls):
            cls.update_state = masking_zero_weights(vars(cls)["update_state"])


class StepAwareLoss(Ours, keras.losses.Loss):
    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        patch_keras()
