"""Perplexity for Keras 3: right in every case, and fast on TensorFlow, JAX and PyTorch."""

from keras_perplexity import _import_keras  # noqa: F401  This must come first.
from keras_perplexity.byte_lengths import token_bytes
from keras_perplexity.corpus.evaluation import evaluate_corpus
from keras_perplexity.corpus.report.comparison import Comparison, compare
from keras_perplexity.corpus.report.report import Report
from keras_perplexity.functional import distribution_perplexity, perplexity, token_nll
from keras_perplexity.fused_head import FusedHead
from keras_perplexity.lazy_logits import LazyLogits
from keras_perplexity.losses import TokenCrossentropy
from keras_perplexity.metrics import BitsPerByte, Perplexity

__version__ = "0.4.0"

__all__ = [
    "BitsPerByte",
    "Comparison",
    "FusedHead",
    "LazyLogits",
    "Perplexity",
    "Report",
    "TokenCrossentropy",
    "compare",
    "distribution_perplexity",
    "evaluate_corpus",
    "perplexity",
    "token_bytes",
    "token_nll",
]
