"""The way into the fused head: which function turns hidden states into losses.

`ROUTES` is read from the top, and the first route that fits is taken, as in `_kernels/routes.py`.
"""

import functools
import math
from collections.abc import Callable
from typing import TypeAlias

from keras_perplexity._backends import backend
from keras_perplexity._backends.arrays import SIXTEEN_BIT_FLOATS, dtype_name
from keras_perplexity._fused import tile_backward, tile_forward
from keras_perplexity._fused.contract import Head, HeadLosses, Operands, Targets
from keras_perplexity._fused.operands import build_logits
from keras_perplexity._fused.tile_autodiff import Passes, differentiable_losses
from keras_perplexity._kernels import routing
from keras_perplexity._kernels.contract import Rows
from keras_perplexity._kernels.cross_entropy import cross_entropy
from keras_perplexity._kernels.routes import KERNELS
from keras_perplexity._kernels.routing import Facts, Route

HeadFunction: TypeAlias = Callable[[Head, Operands, Targets], HeadLosses]

SMALL_VOCAB_SIZE = 512
"""Up to here, a row of logits is no longer than a typical hidden state, so tiles save little."""

_FEW_LOGITS = 2**22  # These take 16 MiB in float32.
_MAX_VOCAB_SIZE_FOR_FLOAT32_COPY = 4096


def choose(head: Head, operands: Operands, *, traced: bool) -> Route[HeadFunction]:
    """The facts are those of the logits that the operands stand for, with the weight's dtype."""
    token_shape = tuple(operands.hidden.shape)[:-1]
    vocab_size = operands.weight.shape[head.vocab_axis]
    facts = routing.facts_of(
        operands.hidden, from_logits=True, compute_dtype=head.dtype, traced=traced
    )
    facts = facts._replace(
        scores_dtype=dtype_name(operands.weight),
        num_scores=None if None in token_shape else math.prod(token_shape) * vocab_size,
        vocab_size=vocab_size,
    )
    return routing.choose(ROUTES, facts)


def _through_built_logits(head: Head, operands: Operands, targets: Targets) -> HeadLosses:
    """Build the logits, and hand them to an ordinary kernel."""
    xp = backend.xp
    # An unscored row may hold NaN, which would reach the weight's gradient.
    hidden = xp.where(targets.scored[..., None], operands.hidden, 0)
    logits = build_logits(head, operands._replace(hidden=hidden))
    facts = routing.facts_of(
        logits, from_logits=True, compute_dtype=head.dtype, traced=not backend.is_concrete(logits)
    )
    rows = Rows(logits, targets.labels, targets.scored, from_logits=True, dtype=head.dtype)
    losses = cross_entropy(routing.choose(KERNELS, facts), rows).losses
    if not head.with_top1:
        return HeadLosses(losses, is_top1=None)
    top_classes = backend.cast(xp.argmax(logits, -1), "int32")
    is_top1 = targets.scored & (top_classes == targets.labels)
    return HeadLosses(losses, backend.cast(is_top1, head.dtype))


def _logits_are_few(facts: Facts) -> bool:
    """A few logits take little memory, and with them training takes three matmuls, not four."""
    if facts.num_scores == 0 or facts.vocab_size <= SMALL_VOCAB_SIZE:
        return True
    # To build logits, a 16-bit weight is copied to float32, which may outweigh them by far.
    is_16_bits = facts.scores_dtype in SIXTEEN_BIT_FLOATS
    if is_16_bits and facts.vocab_size > _MAX_VOCAB_SIZE_FOR_FLOAT32_COPY:
        return False
    return facts.has_at_most(_FEW_LOGITS)


def _has_rows(facts: Facts) -> bool:
    return facts.has_at_least(1)


def _is_traced_and_has_rows(facts: Facts) -> bool:
    return facts.traced and _has_rows(facts)


def _make_table() -> list[Route[HeadFunction]]:
    tiles = Passes(tile_forward.forward, tile_backward.backward)
    through_tiles = functools.partial(differentiable_losses, tiles)
    in_numpy = backend.name == "numpy"  # This backend's tensors are NumPy arrays.
    table: list[Route[HeadFunction]] = [
        Route("built_logits", _through_built_logits, pays_off=_logits_are_few, in_numpy=in_numpy)
    ]
    if backend.name == "torch":
        from keras_perplexity._fused import torch_operator

        operators = Passes(torch_operator.forward, torch_operator.backward)
        through_operators = functools.partial(differentiable_losses, operators)
        table.append(Route("tiles_operator", through_operators, can_run=_is_traced_and_has_rows))
    table.append(Route("tiles", through_tiles, can_run=_has_rows, in_numpy=in_numpy))
    return table


ROUTES = _make_table()
