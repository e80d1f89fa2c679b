"""The way into the fused head: which function turns hidden states into losses.

`ROUTES` is read from the top, and the first route that fits is taken, as in `_kernels/routes.py`.
"""

import functools
import math
from collections.abc import Callable

from keras_perplexity._backends import backend
from keras_perplexity._fused import block_pass
from keras_perplexity._fused.contract import Head, HeadLosses, Operands, Pass, Targets
from keras_perplexity._fused.gradients import differentiable_losses
from keras_perplexity._fused.operands import build_logits
from keras_perplexity._kernels import routing
from keras_perplexity._kernels.contract import Rows
from keras_perplexity._kernels.cross_entropy import cross_entropy
from keras_perplexity._kernels.routes import KERNELS
from keras_perplexity._kernels.routing import Facts, Route

type HeadFunction = Callable[[Head, Operands, Targets], HeadLosses]

SMALL_VOCAB_SIZE = 512
"""Up to here, a row of logits is no longer than a typical hidden state, so blocks save little."""

_FEW_LOGITS = 2**22  # These take 16 MiB in float32.


def choose(head: Head, operands: Operands, *, traced: bool) -> Route[HeadFunction]:
    """The facts are those of the logits that the operands stand for."""
    token_shape = tuple(operands.hidden.shape)[:-1]
    vocab_size = operands.weight.shape[head.vocab_axis]
    facts = routing.facts_of(
        operands.hidden, from_logits=True, compute_dtype=head.dtype, traced=traced
    )
    facts = facts._replace(
        scores_dtype=head.matmul_dtype,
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
    """A few logits take little memory, and building them is quicker to start."""
    return facts.vocab_size <= SMALL_VOCAB_SIZE or facts.has_at_most(_FEW_LOGITS)


def _has_rows(facts: Facts) -> bool:
    return facts.has_at_least(1)


def _is_traced_and_has_rows(facts: Facts) -> bool:
    return facts.traced and _has_rows(facts)


def _through_blocks(run_pass: Pass) -> HeadFunction:
    return functools.partial(differentiable_losses, run_pass)


def _make_table() -> list[Route[HeadFunction]]:
    """Each framework's module is imported only on its own backend."""
    in_numpy = backend.name == "numpy"  # This backend's tensors are NumPy arrays.
    table: list[Route[HeadFunction]] = [
        Route("built_logits", _through_built_logits, pays_off=_logits_are_few, in_numpy=in_numpy)
    ]
    run_pass: Pass = block_pass.run_pass
    match backend.name:
        case "jax":
            from keras_perplexity._fused import jax_sharding

            run_pass = jax_sharding.run_pass
        case "tensorflow":
            from keras_perplexity._fused import tensorflow_xla

            run_pass = tensorflow_xla.run_pass
        case "torch":
            from keras_perplexity._fused import torch_operator

            through_operator = _through_blocks(torch_operator.run_pass)
            table.append(
                Route("blocks_operator", through_operator, can_run=_is_traced_and_has_rows)
            )
    table.append(Route("blocks", _through_blocks(run_pass), can_run=_has_rows, in_numpy=in_numpy))
    return table


ROUTES = _make_table()
