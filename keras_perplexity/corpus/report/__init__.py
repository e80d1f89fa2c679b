"""What a corpus evaluation returns, and how that is compared, stored and drawn."""

# Pickles of 0.2.0 and 0.3.0 look for the class here.
from keras_perplexity.corpus.report.report import Report

__all__ = ["Report"]
