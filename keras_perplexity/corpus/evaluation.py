"""`evaluate_corpus`: streams documents through a model and keeps only sums.

This module checks the arguments and connects the steps that the package's docstring lists.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from keras_perplexity._backends import compiler
from keras_perplexity._backends.arrays import entry_point
from keras_perplexity._core.arguments import integer
from keras_perplexity.corpus import batching, windows
from keras_perplexity.corpus.interruption import attach_partial_report
from keras_perplexity.corpus.ledger import Ledger
from keras_perplexity.corpus.models.adapters import adapt
from keras_perplexity.corpus.models.adapters.base import ModelAdapter
from keras_perplexity.corpus.models.adapters.transformers_backend import explaining_wrong_backend
from keras_perplexity.corpus.models.language_model import LanguageModel, Model
from keras_perplexity.corpus.models.runtimes import runtime
from keras_perplexity.corpus.progress import ProgressBar
from keras_perplexity.corpus.report.protocol import Protocol
from keras_perplexity.corpus.report.report import Report
from keras_perplexity.corpus.scorer import Scorer
from keras_perplexity.corpus.text import tokenizers
from keras_perplexity.corpus.text.reader import Reader

# A report has sums for each position of the window, so a limit keeps them within memory.
_MAX_CONTEXT_LENGTH = 2**24


class _Sizes(NamedTuple):
    """The sizes that the user chose, checked and as Python ints."""

    context_length: int
    stride: int
    batch_size: int | None


@entry_point
def evaluate_corpus(
    model: Model,
    documents: Any,
    *,
    context_length: int | None = None,
    stride: int | None = None,
    from_logits: bool | None = None,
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
    """Measure a language model's perplexity on documents of any length.

    A window slides over each document, and every token is scored exactly once. Window `k` feeds
    `context_length` tokens from position `k * stride`, and scores the tokens that no earlier
    window has scored. Documents never see each other.

    For a transformers model, `evaluate_corpus(model, texts, tokenizer=tokenizer)` is enough, with
    `KERAS_BACKEND=torch`. A KerasHub model needs only `evaluate_corpus(model, texts)`.

    Args:
        model: A causal Keras or transformers model, or any callable from a `(batch, length)`
            tensor of ids to next-token predictions of shape `(batch, length, vocabulary)`.
        documents: An iterable of strings, `pathlib.Path`s, id sequences, or rows with `"text"` or
            `"input_ids"`. It is read once. A lone string, path or id sequence is one document.
        context_length: The most tokens that the model is fed at once. By default, the positions
            of a transformers or KerasHub model, up to 2,048, or a Keras model's fixed input
            length. Other models need it.
        stride: How far each window starts after the last, from 1 to `context_length`. The default
            is `context_length`, so windows do not overlap. Less gives each token more context.
        from_logits: Whether the predictions are logits rather than probabilities. By default they
            are for a transformers or KerasHub language model, and are not for any other.
        tokenizer: A tokenizer, or any callable from a string to its ids. By default, that of
            a KerasHub model.
        bos_token_id: The beginning-of-sequence token (BOS). It is put before each document that
            lacks it, so that the first token is scored too, as figures per word, character and
            byte require. By default, the token that the tokenizer puts before each text. If there
            is none, and neither `context_length` nor `prompts` is given, texts get the
            tokenizer's BOS or else its end-of-sequence token.
        repeat_bos: Whether later windows have the BOS in place of their first token.
        head: The output layer, if `model` returns hidden states. It maps `(rows, hidden_size)`
            of them to predictions, and gets only scored positions, a block at a time.
        batch_size: The number of windows in each call. By default, as many as hold 2,048 tokens.
        verbose: `"auto"` or 1 for a progress bar, 2 for its last line, 0 for nothing.
        prompts: What comes before the documents, as text or ids like them: one for each, or one
            for all. The model sees a prompt, but its tokens are not scored.
        keep_tokens: Whether each of `report.documents` keeps its `token_ids` and `token_nll`.
        reference: A second model with the same vocabulary. The report then says how far the
            predictions of `model` are from this one's.
        full_last_window: Whether a document's last window is extended backward to full length.

    Returns:
        A `Report`, with the perplexity and other figures of the corpus and of each document.

    Raises:
        ValueError: If an argument is not valid, if there is nothing to score, or if the
            documents, tokenizer or model would give a wrong figure, as a tokenizer that truncates
            or a model that is not causal would. The message names the cause.

        Any exception, Ctrl-C included, has the attribute `partial_report`. It is the report of
        the documents that were done, or None.

    Example:
        This model guesses evenly among the 256 bytes.

        >>> import numpy as np
        >>> uniform = lambda ids: np.ones((*ids.shape, 256))
        >>> options = dict(context_length=8, tokenizer=str.encode, bos_token_id=0, verbose=0)
        >>> report = evaluate_corpus(uniform, ["one fish", "two fish"], **options)
        >>> report.tokens, round(report.perplexity, 2), round(report.bits_per_byte, 2)
        (16, 256.0, 8.0)
    """
    if verbose not in ("auto", 0, 1, 2):
        raise ValueError(f'`verbose` must be "auto", 0, 1 or 2. Received: verbose={verbose!r}')

    reader = None
    ledger = None
    try:
        adapter = adapt(model, "model")
        reference_adapter = None if reference is None else adapt(reference, "reference")
        adapters = [x for x in (adapter, reference_adapter) if x is not None]
        sizes = _read_sizes(adapters, context_length, stride, batch_size)
        if from_logits is None:
            from_logits = head is None and adapter.gives_logits
        if tokenizer is None:
            tokenizer = tokenizers.carried_by(adapter.model)
        reader = Reader(documents, prompts, tokenizer)
        # A user who sets the context is spelling out a protocol, often to match a published figure.
        # No BOS is added to that unasked, nor before a prompt, which is fed as it is written.
        uses_model_defaults = context_length is None and prompts is None
        if bos_token_id is None and uses_model_defaults:
            bos_token_id = _default_bos(reader, adapter)

        with _inference_mode(model, head, reference), explaining_wrong_backend():
            scorer = _make_scorer(
                adapter, head, reference_adapter, sizes, from_logits=bool(from_logits)
            )
            bos_token_id = _choose_bos(bos_token_id, reader.start, scorer.vocabulary_size)
            protocol = Protocol(
                context_length=sizes.context_length,
                stride=sizes.stride,
                bos_token_id=bos_token_id,
                repeat_bos=bool(repeat_bos) and bos_token_id is not None,
                vocabulary_size=scorer.vocabulary_size,
                full_last_window=bool(full_last_window),
                prompted=prompts is not None,
            )
            ledger = Ledger(protocol, keep_tokens=bool(keep_tokens))
            progress = ProgressBar(verbose)

            shapes = _batch_shapes(scorer.models, sizes)
            every_window = _read_windows(reader, protocol, ledger, max_length=shapes.max_length)
            for batch in batching.batches(every_window, shapes):
                figures = scorer.score(batch)
                ledger.add(batch, figures)
                expected = _estimate_window_count(reader, ledger)
                progress.advance(figures, windows=len(batch.windows), expected_windows=expected)
        report = _final_report(ledger)
    except BaseException as error:
        attach_partial_report(error, ledger, reader)
        raise
    progress.finish()
    return report


def _read_sizes(
    adapters: list[ModelAdapter], context_length: Any, stride: Any, batch_size: Any
) -> _Sizes:
    if context_length is None:
        context_length = _default_context_length(adapters)
    context_length = integer(context_length, "context_length", low=1, high=_MAX_CONTEXT_LENGTH)
    if stride is None:
        stride = context_length
    stride = integer(stride, "stride", low=1, high=context_length)
    if batch_size is not None:
        batch_size = integer(batch_size, "batch_size", low=1)
    return _Sizes(context_length, stride, batch_size)


def _default_context_length(adapters: list[ModelAdapter]) -> int:
    lengths = []
    for adapter in adapters:
        if adapter.default_context_length is None:
            raise ValueError(
                f"Pass `context_length`, the most tokens to feed at once, as `{adapter.name}` "
                "does not say how many it takes."
            )
        lengths.append(adapter.default_context_length)
    return min(lengths)


def _default_bos(reader: Reader, adapter: ModelAdapter) -> int | None:
    """Return the token that stands before a text in the model's training data, if any is known."""
    if reader.tokenizer is None:  # Documents of ids are scored as they are.
        return None
    for token_id in (reader.start, reader.tokenizer.document_separator, adapter.document_separator):
        if token_id is not None:
            return token_id
    return None


def _choose_bos(given: Any, tokenizer_start: int | None, vocabulary_size: int) -> int | None:
    """Return the BOS that the user gave, or else the token that the tokenizer puts first."""
    if given is None:
        given = tokenizer_start
    if given is None:
        return None
    bos = integer(given, "bos_token_id", low=0, high=vocabulary_size - 1)
    if tokenizer_start is not None and tokenizer_start != bos:
        raise ValueError(
            f"The tokenizer starts each text with {tokenizer_start}, but `bos_token_id` is {bos}. "
            "Leave out `bos_token_id`, or turn the tokenizer's off (`add_special_tokens=False`)."
        )
    return bos


@contextlib.contextmanager
def _inference_mode(*models: Model | None) -> Iterator[None]:
    """Run these models without dropout or gradients, and restore their modes afterward."""
    with contextlib.ExitStack() as scopes:
        for model in models:
            scopes.enter_context(runtime.inference_mode(model))
        yield


def _make_scorer(
    adapter: ModelAdapter,
    head: Model | None,
    reference_adapter: ModelAdapter | None,
    sizes: _Sizes,
    *,
    from_logits: bool,
) -> Scorer:
    """Check the model and any reference, which runs each of them a few times."""

    def check(adapter: ModelAdapter, head: Model | None) -> LanguageModel:
        return LanguageModel(
            adapter,
            head=head,
            from_logits=from_logits,
            context_length=sizes.context_length,
            max_rows=_batch_size([adapter], sizes),
        )

    model = check(adapter, head)
    reference = None if reference_adapter is None else check(reference_adapter, head=None)
    return Scorer(model, reference, from_logits=from_logits)


def _batch_shapes(models: list[LanguageModel], sizes: _Sizes) -> batching.BatchShapes:
    """Return the shapes of batch that all the models can take."""
    adapters = [model.adapter for model in models]
    max_length = _least(sizes.context_length, *(x.positions for x in adapters))
    shapes = batching.BatchShapes(
        batch_size=_batch_size(adapters, sizes),
        # A model of a fixed length pads to it anyway, so shorter batches would save it nothing.
        min_length=min(x.fixed_length or 1 for x in adapters),
        max_length=max_length,
        max_padded_length=_least(max_length, *(x.max_padded_length for x in adapters)),
        few_shapes=compiler.compiles_each_shape,
        shares_prefixes=all(x.run_after_prefix is not None for x in adapters),
    )
    if any(model.depends_on_batch for model in models):
        shapes = shapes._replace(batch_size=1)
    if not all(model.may_be_padded for model in models):
        shapes = shapes._replace(max_padded_length=0, shares_prefixes=False)
    return shapes


def _batch_size(adapters: list[ModelAdapter], sizes: _Sizes) -> int | None:
    """Return the most rows in a call, or None if that depends on the length of the windows."""
    fixed_rows = [x.fixed_rows for x in adapters if x.fixed_rows is not None]
    if fixed_rows:
        return min(fixed_rows)
    fixed_lengths = [x.fixed_length for x in adapters if x.fixed_length is not None]
    if sizes.batch_size is None and fixed_lengths:
        return max(1, batching.BATCH_TOKENS // max(fixed_lengths))
    return sizes.batch_size


def _least(*limits: int | None) -> int:
    return min(limit for limit in limits if limit is not None)


def _read_windows(
    reader: Reader, protocol: Protocol, ledger: Ledger, *, max_length: int
) -> Iterator[windows.Window]:
    """Yield the windows of each document, once the ledger has been told to expect them."""
    for index, (sequence, items_done) in enumerate(reader.sequences(protocol)):
        document_windows = windows.cut(index, sequence.ids, sequence.scored, protocol)
        for window in document_windows:
            if window.length > max_length:
                raise ValueError(
                    f"Document {index}: `context_length` is {protocol.context_length}, but the "
                    f"model has only {max_length} positions. Lower it. To measure past them on "
                    "purpose, raise `max_position_embeddings` in the model's configuration."
                )
        ledger.open_document(sequence.facts, len(document_windows), items_done)
        yield from document_windows


def _estimate_window_count(reader: Reader, ledger: Ledger) -> int | None:
    """Extrapolate from the documents read so far, if the number of documents is known."""
    if reader.size is None:
        return None
    return ledger.windows_read * reader.size // ledger.documents_read


def _final_report(ledger: Ledger) -> Report:
    # Documents without a window may have been read after the last batch.
    ledger.close_finished_documents()
    report = ledger.report()
    if report is None:
        raise ValueError(
            f"Nothing to score in {ledger.documents_read} documents. A document needs two "
            "tokens, or one with `bos_token_id`."
        )
    return report
