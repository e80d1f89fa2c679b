"""`evaluate_corpus`: streams documents through a model and keeps only sums."""

import array
import collections
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import keras
import numpy as np

from keras_perplexity._arguments import integer
from keras_perplexity._arrays import entry_point
from keras_perplexity._backends import backend
from keras_perplexity._faults import NEGATIVE_PROBABILITY, BadValueError
from keras_perplexity.corpus import documents as reading
from keras_perplexity.corpus import windows
from keras_perplexity.corpus.figures import exp
from keras_perplexity.corpus.report import Report
from keras_perplexity.corpus.scorer import Model, Scorer


@entry_point
def evaluate_corpus(
    model: Model,
    documents: Any,
    *,
    context_length: int,
    stride: int | None = None,
    from_logits: bool = False,
    tokenizer: reading.Tokenizer | None = None,
    bos_token_id: int | None = None,
    repeat_bos: bool = True,
    head: Model | None = None,
    batch_size: int | None = None,
    verbose: int | str = "auto",
) -> Report:
    """Score every token of every document exactly once, in sliding windows.

    Window `k` feeds `context_length` tokens from position `k * stride`, and scores the
    targets that no earlier window has. Documents never see each other.

    Args:
        model: A causal Keras model, or any callable from a `(batch, length)` tensor of ids
            to next-token predictions of shape `(batch, length, vocabulary)`.
        documents: An iterable, read once, of id sequences or of strings. A lone string or
            flat sequence of ids is one document.
        context_length: The most tokens that the model is fed at once.
        stride: From 1 to `context_length`, which is the default and means no overlap.
        from_logits: Whether the predictions are logits rather than probabilities.
        tokenizer: A callable from a string to its ids.
        bos_token_id: Put before each document that lacks it, so that the first token is
            scored too. Figures per word, character and byte need it.
        repeat_bos: Whether later windows have the BOS in place of their first token.
        head: If given, `model` returns hidden states and this maps `(rows, width)` of them
            to predictions. It gets scored positions only, a block at a time.
        batch_size: Windows in each call. By default, as many as hold 2,048 tokens.
        verbose: `"auto"` or 1 for a progress bar, 2 for its last line, 0 for nothing.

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
    corpus, count = reading.as_corpus(documents)

    with backend.inference(model), backend.inference(head):
        scorer = Scorer(model, head, bool(from_logits), context_length)
        if bos_token_id is not None:
            bos_token_id = integer(bos_token_id, "bos_token_id", 0, scorer.vocabulary_size - 1)
        repeat_bos = bool(repeat_bos) and bos_token_id is not None
        protocol = windows.Protocol(
            context_length, stride, bos_token_id, repeat_bos, scorer.vocabulary_size
        )
        ledger, progress = _Ledger(protocol), _Progress(verbose)
        for batch in windows.batches(
            ledger.cut(reading.read(corpus, tokenizer, protocol)),
            batch_size,
            shortest=scorer.fixed_length or 1,
            longest=context_length,
            coarse=backend.compiles_each_shape,
        ):
            try:
                losses = scorer.losses(batch)
            except BadValueError as error:  # Ids were checked, so it is the predictions.
                document = ledger.columns["window_document"][batch.numbers[error.position[0]]]
                cause = NEGATIVE_PROBABILITY.format("The model's output")
                raise ValueError(f"Document {document}: {cause}") from None
            ledger.add(batch, losses)
            progress.advance(batch, losses, ledger.expected_windows(count))
    report = ledger.report()
    progress.finish()
    return report


class _Ledger:
    """A few numbers for each document, window and position."""

    def __init__(self, protocol: windows.Protocol) -> None:
        self.protocol = protocol
        self.columns: dict[str, array.array] = collections.defaultdict(lambda: array.array("q"))
        self.columns["window_nll"] = array.array("d")
        self.position_nll = np.zeros(protocol.context_length)
        self.position_tokens = np.zeros(protocol.context_length, "int64")

    def cut(self, documents: Iterable[reading.Document]) -> Iterator[windows.Window]:
        """Yield the documents' windows, each with a row kept for it: batching reorders them."""
        for index, document in enumerate(documents):
            for name, value in document.facts.items():
                self.columns[f"document_{name}"].append(value)
            first = len(self.columns["window_nll"])
            count = len(windows.starts(len(document.sequence), self.protocol))
            for name, value in {"document": index, "nll": 0, "tokens": 0}.items():
                self.columns[f"window_{name}"].extend([value] * count)
            yield from windows.cut(document.sequence, self.protocol, first)

    def add(self, batch: windows.Batch, losses: np.ndarray) -> None:
        for number, nll, tokens in zip(
            batch.numbers, losses.sum(1), batch.scored.sum(1), strict=True
        ):
            self.columns["window_nll"][number] = nll
            self.columns["window_tokens"][number] = tokens
        length = min(losses.shape[1], self.protocol.context_length)
        self.position_nll[:length] += losses.sum(0)[:length]
        self.position_tokens[:length] += batch.scored.sum(0)[:length]

    def expected_windows(self, documents: int | None) -> int | None:
        seen = len(self.columns["document_ids_hash"])
        return documents and len(self.columns["window_nll"]) * documents // seen

    def report(self) -> Report:
        if not self.columns["window_nll"]:
            raise ValueError(
                f"Nothing to score in {len(self.columns['document_ids_hash'])} documents. A "
                "document needs two tokens, or one with `bos_token_id`."
            )
        columns = {name: np.array(values) for name, values in self.columns.items()}
        positions = {"position_nll": self.position_nll, "position_tokens": self.position_tokens}
        return Report(self.protocol, columns | positions)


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

    def advance(self, batch: windows.Batch, losses: np.ndarray, expected: int | None) -> None:
        self.windows += len(losses)
        self.nll += losses.sum()
        self.tokens += int(batch.scored.sum())
        self.bar.target = expected
        self.bar.update(self.windows, [("perplexity", exp(self.nll / self.tokens))], False)

    def finish(self) -> None:
        self.bar.target = self.windows
        self.bar.update(self.windows, finalize=True)
