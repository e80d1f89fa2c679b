"""The wrong values that a batch can hold, and what users are told about each.

Where values can be read, a wrong one raises. Nothing can raise in a compiled step, so there it
makes the result NaN, and a metric notes its kind to name it later.
"""

from collections.abc import Sequence
from typing import NamedTuple


class Faults[Value](NamedTuple):
    """One value for each kind of fault: a message, a count, or a flag for each token."""

    bad_label: Value
    bad_weight: Value
    wrong_kind: Value
    """Logits were given for probabilities, or the reverse."""


def fault_messages(*, from_logits: bool) -> Faults[str]:
    return Faults(
        bad_label=(
            "`y_true` holds a label that is not a whole number from 0 to the vocabulary size "
            "minus 1 (or is too large to be exact in its float type). If it marks padding, pass "
            "it as `mask_token_id`."
        ),
        bad_weight="`sample_weight` holds a negative, infinite or NaN weight.",
        wrong_kind=wrong_kind_message("`y_pred`", from_logits=from_logits),
    )


def wrong_kind_message(subject: str, *, from_logits: bool) -> str:
    """Say that `subject` is not the kind of prediction that `from_logits` promises."""
    if from_logits:
        return (
            f"{subject} should hold logits, but holds probabilities: its rows are not negative "
            "and sum to 1. Remove the softmax, or use `from_logits=False` where it is offered."
        )
    return (
        f"{subject} holds a negative value, so it is not a probability. For logits, pass "
        "`from_logits=True`."
    )


class BadValueError(ValueError):
    """A wrong value at a scored position.

    Attributes:
        position: The index of the token in the labels.
    """

    def __init__(self, message: str, position: Sequence[int] = ()) -> None:
        super().__init__(message)
        self.position = position
