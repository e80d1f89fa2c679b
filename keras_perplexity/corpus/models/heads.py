"""Heads turn rows of hidden states into predictions, so that only scored rows need any.

A head is either split off the model by its adapter, or given by the user.
"""

import dataclasses
from collections.abc import Callable

from keras_perplexity._backends import Array
from keras_perplexity._backends.arrays import dtype_name
from keras_perplexity._fused.logit_factors import LogitFactors
from keras_perplexity._fused.operands import build_logits, make_head, read_operands


class Head:
    """A function from `(rows, hidden_size)` to `(rows, vocab_size)`."""

    def __init__(self, function: Callable[[Array], Array]) -> None:
        self._function = function

    def predictions(self, hidden: Array) -> Array:
        return self._function(hidden)


class LazyHead(Head):
    """An output layer in float32 or wider, whose logits need not be built to be scored."""

    def __init__(self, template: LogitFactors) -> None:
        """The hidden states of `template` are ignored."""
        super().__init__(self._build)
        self._template = dataclasses.replace(template, hidden=None)

    def lazy_logits(self, hidden: Array) -> LogitFactors:
        return dataclasses.replace(self._template, hidden=hidden)

    def _build(self, hidden: Array) -> Array:
        lazy = self.lazy_logits(hidden)
        operands = read_operands(lazy)
        # The matmul is in the weight's own dtype, so the weight is not copied.
        dtype = dtype_name(operands.weight)
        head = make_head(operands, lazy.soft_cap, transposed=lazy.transposed, dtype=dtype)
        return build_logits(head, operands)
