"""The section `stream`: the cost of the first call, and of batches whose length keeps changing.

A metric that compiled anew for each length would show here as lost time and as growing memory.
"""

import math
import sys
from collections.abc import Iterator

import numpy as np
from backend import ids_to_device, to_device, wait_for
from batches import Batch, Shape, make_batch, rng
from contestants import METRIC_CLASSES, eager_metric
from memory import resident_memory
from records import WorkRow, format_shape
from timing import time_call

FIRST_SHAPE = Shape(batch_size=8, length=256, vocab_size=50_257)


def rows() -> Iterator[WorkRow]:
    """This must run first in its process, so that the first call pays for every compilation."""
    batch = make_batch(FIRST_SHAPE)
    yield measure_first_call(batch)
    yield measure_stream(batch.labels, batch_size=4, vocab_size=1000, lengths=range(20, 50))
    yield measure_stream(batch.labels, batch_size=8, vocab_size=50_257, lengths=range(170, 190))


def measure_first_call(batch: Batch) -> WorkRow:
    ours = eager_metric(METRIC_CLASSES["ours"](from_logits=True))
    milliseconds = time_call(ours.update, *batch.arguments())
    return WorkRow(work=f"first call, {format_shape(FIRST_SHAPE)}", ms={"ours": milliseconds})


def measure_stream(
    all_labels: np.ndarray, *, batch_size: int, vocab_size: int, lengths: range
) -> WorkRow:
    """Update each metric once for each length, with labels that are cut from `all_labels`."""
    all_logits = rng.standard_normal((batch_size, max(lengths), vocab_size), dtype="float32")
    total_times = {}
    growth = {}
    for library, metric_class in METRIC_CLASSES.items():
        contestant = eager_metric(metric_class(from_logits=True))
        times = []
        resident_mib = []
        for length in lengths:
            logits = wait_for(to_device(all_logits[:, :length].copy()))
            labels = ids_to_device(all_labels[:batch_size, :length] % vocab_size)
            times.append(time_call(contestant.update, labels, logits))
            # The batch itself must not count as memory that the metric keeps.
            del labels, logits
            resident_mib.append(resident_memory() if sys.platform == "linux" else math.nan)
        total_times[library] = sum(times)
        halfway = len(lengths) // 2
        growth[library] = resident_mib[-1] - resident_mib[halfway]

    shortest = Shape(batch_size=batch_size, length=min(lengths), vocab_size=vocab_size)
    work = f"{len(lengths)} lengths from {format_shape(shortest)}"
    return WorkRow(work=work, ms=total_times, growth=growth)
