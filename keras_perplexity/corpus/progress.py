"""The progress bar of `evaluate_corpus`."""

import sys

import keras

from keras_perplexity.corpus.report.figures import exp
from keras_perplexity.corpus.scorer import BatchFigures

_SECONDS_BETWEEN_UPDATES_IN_A_TERMINAL = 0.1
# A log keeps every update, so it gets fewer.
_SECONDS_BETWEEN_UPDATES_IN_A_LOG = 2


class ProgressBar:
    """Keras's progress bar, over windows, with the running perplexity."""

    def __init__(self, verbose: int | str) -> None:
        if verbose == "auto":
            verbose = 1
        if sys.stdout and sys.stdout.isatty():
            interval = _SECONDS_BETWEEN_UPDATES_IN_A_TERMINAL
        else:
            interval = _SECONDS_BETWEEN_UPDATES_IN_A_LOG
        self._bar = keras.utils.Progbar(
            target=None,
            verbose=verbose,
            interval=interval,
            stateful_metrics=["perplexity"],
            unit_name="window",
        )
        self._windows = 0
        self._nll = 0.0
        self._tokens = 0.0

    def advance(self, figures: BatchFigures, *, windows: int, expected_windows: int | None) -> None:
        """Count a batch of `windows`. `expected_windows` estimates the whole run, if possible."""
        self._windows += windows
        self._nll += figures.nll.sum()
        self._tokens += figures.tokens.sum()
        perplexity = exp(self._nll / self._tokens)
        self._bar.target = expected_windows
        # Keras would end the bar on reaching its target, which is only an estimate.
        self._bar.update(self._windows, values=[("perplexity", perplexity)], finalize=False)

    def finish(self) -> None:
        self._bar.target = self._windows
        self._bar.update(self._windows, finalize=True)
