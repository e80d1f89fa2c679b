"""Wrong values: an error where they can be read, a flag where they cannot."""

import numpy as np

from keras_perplexity._arrays import cast, is_building, namespace, to_numpy
from keras_perplexity._backends import Array, backend

CAUSES = (
    "`y_true` holds a label that is not a whole number from 0 to the vocabulary size "
    "minus 1 (or is too large to be exact in its float type). If it marks padding, pass it "
    "as `mask_token_id`.",
    "`sample_weight` holds a negative, infinite or NaN weight.",
    "`y_pred` holds a negative value, so it is not a probability. For logits, pass "
    "`from_logits=True`.",
)


class BadValueError(ValueError):
    """A wrong value at a scored position."""

    def __init__(self, message: str, position: tuple[int, ...] = ()) -> None:
        super().__init__(message)
        self.position = position


def check(wrong: tuple[Array, ...], values: tuple[Array, ...]) -> list[Array]:
    """Raise for the first wrong value, or return a flag for each of `CAUSES`.

    Args:
        wrong: For each cause, where it applies.
        values: For each cause, the labels, weights or scores to quote.
    """
    xp = namespace(wrong[0])
    flags = [np.count_nonzero(where) > 0 if xp is np else xp.any(where) for where in wrong]
    for cause, flag, where, array in zip(CAUSES, flags, wrong, values, strict=True):
        if (xp is np or backend.is_concrete(flag)) and flag and not is_building():
            position = tuple(np.argwhere(to_numpy(where))[0].tolist())
            value = to_numpy(array[position])
            value = cast(value, "float64").min() if np.ndim(value) else value
            raise BadValueError(
                f"{cause} Received: {value} at position {position}, with `y_pred` of shape "
                f"{tuple(values[-1].shape)}.",
                position,
            )
    return flags
