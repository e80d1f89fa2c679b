"""How each framework runs a user's model for inference."""

from keras_perplexity._backends import import_adapters
from keras_perplexity.corpus.models.runtimes.base import Runtime

runtime: Runtime = import_adapters(__name__).runtime

__all__ = ["runtime"]
