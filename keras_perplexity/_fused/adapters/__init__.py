"""What the tiles need from each framework, beyond the array primitives of `_backends`."""

from keras_perplexity._backends import import_adapters
from keras_perplexity._fused.adapters.base import TileOps

tile_ops: TileOps = import_adapters(__name__).tile_ops

__all__ = ["tile_ops"]
