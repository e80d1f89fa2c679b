"""Takes the user's model through three steps: check it, split it if it can be, and run batches."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from keras_perplexity._backends import Array, compiler
from keras_perplexity._backends.arrays import namespace
from keras_perplexity._fused.routes import SMALL_VOCAB_SIZE
from keras_perplexity.corpus.models import checks, distances, outputs
from keras_perplexity.corpus.models.adapters.base import (
    Call,
    CallableAdapter,
    ModelAdapter,
    SplitFailedError,
    SplitModel,
)
from keras_perplexity.corpus.models.feeder import Feeder, Rows
from keras_perplexity.corpus.models.given_head import check_given_head
from keras_perplexity.corpus.models.heads import Head

Model = Callable[..., Any]


class ModelOutput(NamedTuple):
    values: Array
    """Predictions, or hidden states if there is a head. The first two axes are the batch's."""
    head: Head | None


class LanguageModel:
    """A model that has passed its checks.

    Attributes:
        adapter: What the model says of itself.
        vocabulary_size: The number of classes that it predicts.
        depends_on_batch: Whether each window must be fed alone.
        may_be_padded: Whether windows may be padded, and share the cache of a prompt.
    """

    def __init__(
        self,
        adapter: ModelAdapter,
        *,
        head: Model | None,
        from_logits: bool,
        context_length: int,
        max_rows: int | None,
    ) -> None:
        """
        Args:
            head: The user's `head`, for a model that returns hidden states.
            max_rows: The most rows that a call of the checks may have, if there is a limit.
        """
        self.adapter = adapter
        self.name = adapter.name
        self._from_logits = from_logits
        self._given_head = None if head is None else self._read_head(head)
        if adapter.fixed_length is not None and context_length > adapter.fixed_length:
            raise ValueError(
                f"`context_length` is {context_length}, but the {self.name}'s input has length "
                f"{adapter.fixed_length}."
            )

        rows = min(checks.PROBE_ROWS, max_rows or checks.PROBE_ROWS)
        length = min(checks.PROBE_LENGTH, context_length, adapter.positions or context_length)
        probe = checks.make_probe(length, self._input_vocab_size(rows, length))
        self._probe_ids = probe.causality_batch()[:rows]
        findings = self._check(probe, rows)
        self.vocabulary_size = findings.vocab_size
        self.depends_on_batch = findings.depends_on_batch
        self.may_be_padded = self._may_be_padded(findings)
        self._rounding = self._find_rounding(findings)

        split = self._split()
        if split is None:
            self._use(self._call_whole, self._given_head)
        else:
            self._use(split.body, split.head)

    def run(self, rows: Rows) -> ModelOutput:
        try:
            return ModelOutput(self._feeder.run(rows), self._head)
        except SplitFailedError:  # From here on, the model runs whole.
            self._use(self._call_whole, head=None)
            return self.run(rows)

    def _use(self, call: Call, head: Head | None) -> None:
        self._feeder = Feeder(self.adapter, call, self._probe_ids, self._rounding)
        self._head = head

    def _call_whole(self, ids: np.ndarray, padding_mask: np.ndarray, **options: Any) -> Array:
        output = self.adapter.call(ids, padding_mask, **options)
        if self._given_head is not None:
            return outputs.read_hidden_states(output, self.name, ids.shape)
        return outputs.read_predictions(output, self.name, ids.shape, from_logits=self._from_logits)

    def _read_head(self, head: Model) -> Head:
        def checked_head(hidden: Array) -> Array:
            token_shape = (hidden.shape[0],)
            return outputs.read_predictions(
                head(hidden), "head", token_shape, from_logits=self._from_logits
            )

        return Head(checked_head)

    def _predict(self, ids: np.ndarray) -> Array:
        """Return the predictions for unpadded ids, through the user's head if there is one."""
        if self._given_head is None:
            return self._call_whole(ids, np.ones(ids.shape, "bool"))
        predictions = self._given_head.predictions(self._hidden_rows(ids))
        return namespace(predictions).reshape(predictions, (*ids.shape, -1))

    def _hidden_rows(self, ids: np.ndarray) -> Array:
        hidden = self._call_whole(ids, np.ones(ids.shape, "bool"))
        return namespace(hidden).reshape(hidden, (ids.size, -1))

    def _input_vocab_size(self, rows: int, length: int) -> int:
        """The probe's ids must be valid, as on a GPU a bad one ends the process."""
        if self.adapter.input_vocab_size is not None:
            return self.adapter.input_vocab_size
        # The number of classes shows in one call. It is small, unless its shape must be compiled.
        shape = (rows, length) if compiler.compiles_each_shape else (1, min(2, length))
        return self._predict(np.zeros(shape, "int32")).shape[-1]

    def _check(self, probe: checks.Probe, rows: int) -> checks.Findings:
        findings = checks.check_model(
            self.name, self._predict, probe, rows=rows, from_logits=self._from_logits
        )
        adapter = self.adapter
        if self._given_head is None:
            if adapter.gives_hidden_states:
                raise ValueError(outputs.FORGOTTEN_HEAD)
        elif self._from_logits and not isinstance(adapter, CallableAdapter):
            ids = self._probe_ids
            check_given_head(adapter, self._given_head, ids, self._hidden_rows(ids))
        return findings

    def _may_be_padded(self, findings: checks.Findings) -> bool:
        if findings.depends_on_batch:
            return False
        if compiler.compiles_each_shape:  # Padding is needed here, so `feeder` tests it.
            return True
        if isinstance(self.adapter, CallableAdapter):  # It cannot say what padding would change.
            return False
        # Padding changes the order of sums, which moves a 16-bit model's figure by a thousandth.
        # A CPU gains too little from padding to be worth that.
        return not (self._is_16_bits(findings) and findings.is_on_cpu)

    def _is_16_bits(self, findings: checks.Findings) -> bool:
        return findings.is_16_bits or self.adapter.computes_in_16_bits

    def _find_rounding(self, findings: checks.Findings) -> float:
        """Return how far rounding alone can move an output between calls of different shapes."""
        if not self.may_be_padded:
            # Taking rounding for a difference then costs only a few tiny calls.
            return distances.FLOAT32_ROUNDING
        if self._is_16_bits(findings):
            return distances.SIXTEEN_BIT_ROUNDING
        if not findings.is_on_cpu:
            return distances.ACCELERATOR_ROUNDING
        return distances.FLOAT32_ROUNDING

    def _split(self) -> SplitModel | None:
        """Without its output layer, a model builds no logits for positions that are not scored."""
        pays_off = self.vocabulary_size > SMALL_VOCAB_SIZE
        if self._given_head is None and self._from_logits and pays_off:
            return self.adapter.split(self._probe_ids)
        return None
