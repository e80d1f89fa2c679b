"""Perplexity of whole corpora."""

import sys

from keras_perplexity.corpus.report import comparison, figures

# A pickle names the module of each class, and those of 0.2.0 and 0.3.0 use these names.
sys.modules[f"{__name__}.comparison"] = comparison
sys.modules[f"{__name__}.figures"] = figures
