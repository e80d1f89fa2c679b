"""Perplexity of whole corpora.

`evaluation` drives a run, in which each document passes through these steps:

1. `text` turns it into token ids.
2. `windows` cuts the ids into windows that fit the model.
3. `batching` groups windows of similar length.
4. `scorer` runs the `models` on a batch, and returns figures for each position.
5. `ledger` adds those up, and makes a `report` of the sums.
"""

import sys

from keras_perplexity.corpus.report import comparison, figures

# A pickle names the module of each class, and those of 0.2.0 and 0.3.0 use these names.
sys.modules[f"{__name__}.comparison"] = comparison
sys.modules[f"{__name__}.figures"] = figures
