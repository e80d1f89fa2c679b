"""Wrong values: an error where they can be read, a flag where they cannot."""

import inspect
import warnings
from collections.abc import Sequence

NEGATIVE_PROBABILITY = (
    "{} holds a negative value, so it is not a probability. For logits, pass `from_logits=True`."
)
NOT_LOGITS = (
    "{} should hold logits, but holds probabilities: its rows are not negative and sum to 1. "
    "Remove the softmax, or use `from_logits=False` where it is offered."
)
_LIBRARIES = ("keras_perplexity", "keras", "keras_hub", "jax", "flax", "tensorflow", "torch")


def causes(from_logits: bool) -> dict[str, str]:
    """What can be wrong with each argument, in the order in which faults are stacked."""
    return {
        "y_true": "`y_true` holds a label that is not a whole number from 0 to the vocabulary "
        "size minus 1 (or is too large to be exact in its float type). If it marks padding, "
        "pass it as `mask_token_id`.",
        "sample_weight": "`sample_weight` holds a negative, infinite or NaN weight.",
        "y_pred": (NOT_LOGITS if from_logits else NEGATIVE_PROBABILITY).format("`y_pred`"),
    }


class BadValueError(ValueError):
    """A wrong value at a scored position."""

    def __init__(self, message: str, position: Sequence[int] = ()) -> None:
        super().__init__(message)
        self.position = position


def warn(message: str) -> None:
    """Warn at the user's line, however deep in this package or in Keras the call is."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
