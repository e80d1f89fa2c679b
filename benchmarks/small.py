"""The section `small`: eager updates with batches so small that a call's fixed cost shows."""

from collections.abc import Iterator

from batches import Shape, make_batch, name_of_scores
from contestants import METRIC_CLASSES, eager_metric
from records import BatchRow
from timing import race

SHAPES = [
    Shape(batch_size=2, length=5, vocab_size=10),
    Shape(batch_size=32, length=256, vocab_size=256),
]


def rows() -> Iterator[BatchRow]:
    for shape in SHAPES:
        yield measure_update(shape, from_logits=True)
        yield measure_update(shape, from_logits=False)


def measure_update(shape: Shape, *, from_logits: bool) -> BatchRow:
    batch = make_batch(shape, from_logits=from_logits)
    updates = {}
    for library, metric_class in METRIC_CLASSES.items():
        metric = metric_class(from_logits=from_logits)
        updates[library] = eager_metric(metric).update

    times = race(updates, make_arguments=batch.arguments, repeats=30)
    return BatchRow(shape=shape, input=name_of_scores(from_logits=from_logits), ms=times)
