"""How large a tile is, on each kind of device."""

from typing import NamedTuple

from keras_perplexity._backends import Array, backend


class TileSizes(NamedTuple):
    rows: int
    tail_rows: int
    """The rows in each of the small blocks with which a compiled loop ends."""
    classes: int
    is_cpu: bool


# A CPU's tile must stay in its cache, and these sizes were found by measurement. XLA's matmuls
# (on JAX and TensorFlow) are slower on rows whose length is a power of two, so it gets 960.
_CPU_CLASSES = 960 if backend.name in ("jax", "tensorflow") else 2048
CPU = TileSizes(rows=1024, tail_rows=128, classes=_CPU_CLASSES, is_cpu=True)

# An accelerator's tile must be large enough to hide the cost of a launch.
ACCELERATOR = TileSizes(rows=2048, tail_rows=256, classes=4096, is_cpu=False)


def sizes_for(hidden: Array) -> TileSizes:
    is_cpu = backend.device_type(hidden) in ("cpu", "multi_cpu")
    return CPU if is_cpu else ACCELERATOR
