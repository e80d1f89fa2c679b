"""What a step of `FusedHead` passes to its `call`, and what it gets back.

The step gives `call` the labels and weights with the inputs, and gets each token's loss in place
of logits. So the losses travel wherever Keras takes predictions: out of `jax.grad`, through
torch's DistributedDataParallel, and to the loss and the metrics. Those carry only nests of tensors,
so each record travels as a dict, whose keys no user's input has.
"""

from typing import Any, NamedTuple, TypeVar

from keras_perplexity._backends import Array


class StepInputs(NamedTuple):
    x: Any
    labels: Array
    sample_weight: Array | None


class StepOutputs(NamedTuple):
    losses: Array
    is_top1: Array | None
    mask: Array | None
    """The Keras mask that the logits would have."""


Record = TypeVar("Record", StepInputs, StepOutputs)


def pack(record: Record) -> dict[str, Any]:
    """Return the record as a dict. Fields that are None are left out."""
    fields = zip(record._fields, record, strict=True)
    return {_key(name): value for name, value in fields if value is not None}


def unpack(kind: type[Record], packed: Any) -> Record | None:
    """Undo `pack`, or return None if `packed` is anything but a packed record of this kind."""
    if not isinstance(packed, dict) or _key(kind._fields[0]) not in packed:
        return None
    values: list[Any] = [packed.get(_key(name)) for name in kind._fields]
    return kind(*values)


def _key(field_name: str) -> str:
    return f"fused_head_{field_name}"
