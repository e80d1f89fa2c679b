"""Wrong values: an error where they can be read, a flag where they cannot."""

from collections.abc import Sequence

import numpy as np

from keras_perplexity._arrays import is_building, to_numpy
from keras_perplexity._backends import Array
from keras_perplexity._inputs import Batch

NEGATIVE_PROBABILITY = (
    "{} holds a negative value, so it is not a probability. For logits, pass `from_logits=True`."
)
CAUSES = (
    "`y_true` holds a label that is not a whole number from 0 to the vocabulary size "
    "minus 1 (or is too large to be exact in its float type). If it marks padding, pass it "
    "as `mask_token_id`.",
    "`sample_weight` holds a negative, infinite or NaN weight.",
    NEGATIVE_PROBABILITY.format("`y_pred`"),
)


class BadValueError(ValueError):
    """A wrong value at a scored position."""

    def __init__(self, message: str, position: Sequence[int] = ()) -> None:
        super().__init__(message)
        self.position = position


def refuse(wrong: Array, batch: Batch) -> None:
    """Raise for the first wrong value. `wrong` says where each of `CAUSES` applies."""
    if is_building():
        return
    cause, *position = np.argwhere(to_numpy(wrong))[0].tolist()
    if cause == 2:
        value = to_numpy(batch.scores[tuple(position)]).min()
    else:
        values = to_numpy(batch.weights if cause else batch.labels)
        value = np.broadcast_to(values, tuple(wrong.shape[1:]))[tuple(position)]
    raise BadValueError(
        f"{CAUSES[cause]} Received: {value!s} at position {tuple(position)}, with `y_pred` of "
        f"shape {tuple(batch.scores.shape)}.",
        tuple(position),
    )
