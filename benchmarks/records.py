"""The rows that the sections measure, and that the tables and the chart show.

A row travels as one line of JSON, and `run.py --save` stores it in that form. To keep saved files
loadable, do not rename a key. Each `ms` maps a contestant's name to its milliseconds.
"""

from collections.abc import Sequence
from typing import NotRequired, TypedDict


class Row(TypedDict, total=False):
    """Where a row was measured. `sections.py` adds these keys to every row."""

    section: str
    backend: str
    gpu: bool


class BatchRow(Row):
    """The time of one update with one batch."""

    shape: Sequence[int]
    input: str  # What the scores are, such as "float32 logits".
    masked: NotRequired[bool]
    ms: dict[str, float]


class UpdateRow(BatchRow):
    """The time of one update, with each contestant's memory and accuracy."""

    read: float  # The milliseconds that it takes to read the scores once.
    mib: dict[str, float | None]  # The peak memory that the update adds.
    error: dict[str, float]  # The relative error of the perplexity.


class StepRow(Row):
    """The time of one step of a model that builds its logits."""

    step: str  # This is "evaluate" or "fit".
    jit_compile: bool
    bias: bool  # Whether the output layer has a bias.
    ms: dict[str, float]


class WorkRow(Row):
    """The time of a piece of work that is described in words."""

    work: str
    ms: dict[str, float]
    mib: NotRequired[float | None]  # The peak memory that our contestant adds.
    growth: NotRequired[dict[str, float]]  # The MiB gained in the second half of a stream.


def format_shape(shape: Sequence[int]) -> str:
    """Write a shape as in "8x256x50257"."""
    return "x".join(str(size) for size in shape)
