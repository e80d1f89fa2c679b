"""What the pass needs from each framework, beyond the array primitives of `_backends`."""

from keras_perplexity._backends import import_adapters
from keras_perplexity._fused.adapters.base import BlockOps

block_ops: BlockOps = import_adapters(__name__).block_ops

__all__ = ["block_ops"]
