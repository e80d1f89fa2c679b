"""What a corpus evaluation returns, and how that is compared, stored and drawn.

A `Report` is a `Protocol` and some `columns` of sums. The other modules each do one thing with
those. Nothing here runs a model, and nothing imports from the rest of `corpus`.
"""

# Pickles of 0.2.0 and 0.3.0 look for the class here.
from keras_perplexity.corpus.report.report import Report

__all__ = ["Report"]
