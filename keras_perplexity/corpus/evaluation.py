"""`evaluate_corpus`: streams documents through a model and keeps only sums."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from keras_perplexity._backends import backend
from keras_perplexity._backends.arrays import entry_point
from keras_perplexity._core.arguments import integer
from keras_perplexity.corpus import windows
from keras_perplexity.corpus.ledger import Ledger
from keras_perplexity.corpus.models.language_model import LanguageModel, Model, unwrap
from keras_perplexity.corpus.report.figures import exp
from keras_perplexity.corpus.report.report import Report
from keras_perplexity.corpus.scorer import Scorer
from keras_perplexity.corpus.text import tokenizers
from keras_perplexity.corpus.text.sequences import Reader


@entry_point
def evaluate_corpus(
    model: Model,
    documents: Any,
    *,
    context_length: int,
    stride: int | None = None,
    from_logits: bool = False,
    tokenizer: Any = None,
    bos_token_id: int | None = None,
    repeat_bos: bool = True,
    head: Model | None = None,
    batch_size: int | None = None,
    verbose: int | str = "auto",
    prompts: Any = None,
    keep_tokens: bool = False,
    reference: Model | None = None,
    full_last_window: bool = False,
) -> Report:
    """Score every token of every document exactly once, in sliding windows.

    Window `k` feeds `context_length` tokens from position `k * stride`, and scores the
    targets that no earlier window has. Documents never see each other.

    Args:
        model: A causal Keras model, or any callable from a `(batch, length)` tensor of ids
            to next-token predictions of shape `(batch, length, vocabulary)`.
        documents: An iterable, read once, of strings, paths or id sequences. A lone one of
            those is one document.
        context_length: The most tokens that the model is fed at once.
        stride: From 1 to `context_length`, which is the default and means no overlap.
        from_logits: Whether the predictions are logits rather than probabilities.
        tokenizer: A tokenizer, or any callable from a string to its ids. By default, that of
            a KerasHub model.
        bos_token_id: Put before each document that lacks it, so that the first token is
            scored too. Figures per word, character and byte need it. By default, the token
            that the tokenizer puts before each text, if any.
        repeat_bos: Whether later windows have the BOS in place of their first token.
        head: If given, `model` returns hidden states and this maps `(rows, width)` of them
            to predictions. It gets scored positions only, a block at a time.
        batch_size: Windows in each call. By default, as many as hold 2,048 tokens.
        verbose: `"auto"` or 1 for a progress bar, 2 for its last line, 0 for nothing.
        prompts: One for each document, or one for all. They are fed, but not scored.
        keep_tokens: Whether each document's figures keep `token_ids` and `token_nll`.
        reference: A second model of the same vocabulary, to measure the divergence from.
        full_last_window: Whether a document's last window is extended backward to full length.

    Raises:
        ValueError: For documents, a tokenizer or a model that would give a wrong figure.
            Whatever interrupts a run carries `partial_report`, of the documents that are done.

    >>> uniform = lambda ids: np.ones((*ids.shape, 4))
    >>> report = evaluate_corpus(uniform, [[0, 1, 2, 3], [3, 1]], context_length=2, verbose=0)
    >>> report.tokens, round(report.perplexity, 4)
    (4, 4.0)
    """
    context_length = integer(context_length, "context_length", 1, 2**24)
    stride = context_length if stride is None else integer(stride, "stride", 1, context_length)
    batch_size = None if batch_size is None else integer(batch_size, "batch_size", 1)
    if verbose not in ("auto", 0, 1, 2):
        raise ValueError(f'`verbose` must be "auto", 0, 1 or 2. Received: verbose={verbose!r}')
    ledger = None
    try:
        reader = Reader(
            documents,
            prompts,
            tokenizers.carried_by(unwrap(model)) if tokenizer is None else tokenizer,
        )
        with contextlib.ExitStack() as scopes:
            for part in (model, head, reference):
                scopes.enter_context(backend.inference(part))
            options = bool(from_logits), context_length, batch_size
            models = [LanguageModel(model, head, "model", *options)]
            if reference is not None:
                models.append(LanguageModel(reference, None, "reference", *options))
            scorer = Scorer(models, bool(from_logits))
            bos_token_id = _choose_bos(bos_token_id, reader.start, scorer.vocabulary_size)
            protocol = windows.Protocol(
                context_length,
                stride,
                bos_token_id,
                bool(repeat_bos) and bos_token_id is not None,
                scorer.vocabulary_size,
                bool(full_last_window),
                prompts is not None,
            )
            ledger, progress = Ledger(protocol, scorer.names, bool(keep_tokens)), _Progress(verbose)
            for batch in _batches(reader, ledger, models, protocol, batch_size):
                figures = scorer.figures(batch)
                ledger.add(batch, figures)
                expected = (
                    reader.size and ledger.windows_read * reader.size // ledger.documents_read
                )
                progress.advance(len(batch.windows), figures, expected)
        ledger.close()
        if (report := ledger.report()) is None:
            raise ValueError(
                f"Nothing to score in {ledger.documents_read} documents. A document needs two "
                "tokens, or one with `bos_token_id`."
            )
    except BaseException as error:
        _attach_partial_report(error, ledger)
        raise
    progress.finish()
    return report


def _choose_bos(given: Any, start: int | None, vocabulary_size: int) -> int | None:
    chosen = start if given is None else given
    bos = None if chosen is None else integer(chosen, "bos_token_id", 0, vocabulary_size - 1)
    if start not in (None, bos):
        raise ValueError(
            f"The tokenizer starts each text with {start}, but `bos_token_id` is {bos}. Leave "
            "out `bos_token_id`, or turn the tokenizer's off (`add_special_tokens=False`)."
        )
    return bos


def _batches(
    reader: Reader,
    ledger: Ledger,
    models: list[LanguageModel],
    protocol: windows.Protocol,
    size: int | None,
) -> Iterator[windows.WindowBatch]:
    longest = min(
        protocol.context_length, *(m.positions or protocol.context_length for m in models)
    )

    def every_window() -> Iterator[windows.Window]:
        for index, (ids, scored, facts) in enumerate(reader.sequences(protocol)):
            parts = windows.cut(index, ids, scored, protocol)
            if any(len(window.scored) > longest for window in parts):
                raise ValueError(
                    f"Document {index}: `context_length` is {protocol.context_length}, but the "
                    f"model has only {longest} positions. Lower it. To measure past them on "
                    "purpose, raise `max_position_embeddings` in the model's configuration."
                )
            ledger.open(facts, parts)
            yield from parts

    size = min((m.fixed_rows for m in models if m.fixed_rows), default=size)
    shortest = min((m.fixed_length or 1 for m in models), default=1)
    return windows.batches(every_window(), size, shortest, longest, backend.compiles_each_shape)


def _attach_partial_report(error: Any, ledger: Ledger | None) -> None:
    error.partial_report = ledger and ledger.report()
    if ledger and error.partial_report:
        done = ledger.documents_done
        error.add_note(
            f"The first {done} documents are in this exception's `partial_report`. To go on, "
            f"evaluate `itertools.islice(documents, {done}, None)`, and any prompts likewise, "
            "and pass that report to `partial_report.merge`."
        )


class _Progress:
    """Keras's progress bar, over windows, with the running perplexity."""

    def __init__(self, verbose: int | str) -> None:
        self.bar = keras.utils.Progbar(
            None,
            verbose=1 if verbose == "auto" else verbose,
            interval=0.1 if sys.stdout and sys.stdout.isatty() else 2,
            stateful_metrics=["perplexity"],
            unit_name="window",
        )
        self.windows, self.nll, self.tokens = 0, 0.0, 0

    def advance(self, count: int, figures: np.ndarray, expected: int | None) -> None:
        tokens, nll = figures[:2].sum((1, 2))
        self.windows, self.nll, self.tokens = (
            self.windows + count,
            self.nll + nll,
            self.tokens + tokens,
        )
        self.bar.target = expected
        self.bar.update(self.windows, [("perplexity", exp(self.nll / self.tokens))], False)

    def finish(self) -> None:
        self.bar.target = self.windows
        self.bar.update(self.windows, finalize=True)
