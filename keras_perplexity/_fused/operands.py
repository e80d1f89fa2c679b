"""Checks the arrays of a `LazyLogits`, and builds its logits for those who need them whole."""

import math
from typing import Any

from keras_perplexity._backends import Array, backend
from keras_perplexity._backends.arrays import (
    SIXTEEN_BIT_FLOATS,
    as_array,
    cast,
    dtype_name,
    is_float,
)
from keras_perplexity._fused.adapters import block_ops
from keras_perplexity._fused.contract import Head, Operands
from keras_perplexity._fused.logit_factors import LogitFactors

xp = backend.xp


def read_operands(lazy: LogitFactors) -> Operands:
    """Return the arrays of `lazy`, or raise unless they are floats whose shapes fit together."""
    operands = Operands(
        hidden=_read_array(lazy.hidden, "hidden"),
        weight=_read_parameter(lazy.kernel, "kernel"),
        bias=None if lazy.bias is None else _read_parameter(lazy.bias, "bias"),
    )
    arrays = [x for x in operands if x is not None]
    if not _shapes_fit(operands, transposed=lazy.transposed):
        axes = "vocab_size, hidden_size" if lazy.transposed else "hidden_size, vocab_size"
        raise ValueError(
            f"`LazyLogits` with transposed={lazy.transposed} needs `hidden` of shape (..., "
            f"hidden_size), `kernel` of ({axes}) and `bias` of (vocab_size,). "
            f"Received: {[tuple(x.shape) for x in arrays]}."
        )
    if not all(map(is_float, arrays)):
        raise ValueError(f"`LazyLogits` needs floats. Received: {[x.dtype for x in arrays]}.")
    if operands.hidden.shape[-1] is None:  # A graph may not know this size, but the weight does.
        *token_shape, _ = backend.shape(operands.hidden)
        hidden_size = operands.weight.shape[1 if lazy.transposed else 0]
        operands = operands._replace(
            hidden=xp.reshape(operands.hidden, (*token_shape, hidden_size))
        )
    return operands


def _read_parameter(given: Any, name: str) -> Array:
    return _read_array(backend.gather_parameter(given), name)


def _read_array(given: Any, name: str) -> Array:
    array = as_array(given, name)
    if isinstance(given, list | tuple):  # NumPy would make float64 of Python's numbers.
        return cast(array, "float32")
    return array


def _shapes_fit(operands: Operands, *, transposed: bool) -> bool:
    if len(operands.hidden.shape) == 0 or len(operands.weight.shape) != 2:
        return False
    if transposed:
        vocab_size, hidden_size = operands.weight.shape
    else:
        hidden_size, vocab_size = operands.weight.shape
    if not hidden_size or not vocab_size:
        return False
    bias_fits = operands.bias is None or tuple(operands.bias.shape) == (vocab_size,)
    return bias_fits and operands.hidden.shape[-1] in (hidden_size, None)


def make_head(
    operands: Operands,
    soft_cap: float | None,
    *,
    transposed: bool,
    dtype: str,
    with_top1: bool = False,
) -> Head:
    """Return the constants of a pass over these tensors, whose results are in `dtype`."""
    on_cpu = backend.is_on_cpu(operands.hidden)
    return Head(soft_cap, transposed, dtype, _matmul_dtype(operands, dtype), on_cpu, with_top1)


def _matmul_dtype(operands: Operands, dtype: str) -> str:
    """Multiply in 16 bits where a layer would, if the device gains by that."""
    layers_dtype = _narrow_dtype_of_a_layer(operands)
    if dtype == "float64" or layers_dtype is None:
        return dtype
    return layers_dtype if block_ops.has_16_bit_matmul(operands.hidden, layers_dtype) else dtype


def _narrow_dtype_of_a_layer(operands: Operands) -> str | None:
    """A layer multiplies in 16 bits under autocast, and given 16-bit hidden states."""
    autocast_dtype = block_ops.autocast_dtype(operands.hidden)
    if autocast_dtype is not None:
        return autocast_dtype
    hidden_dtype = dtype_name(operands.hidden)
    weight_fits = dtype_name(operands.weight) in (hidden_dtype, "float32")
    return hidden_dtype if hidden_dtype in SIXTEEN_BIT_FLOATS and weight_fits else None


def build_logits(head: Head, operands: Operands) -> Array:
    """Return the logits themselves, in `head.dtype`."""
    *token_shape, hidden_size = backend.shape(operands.hidden)
    hidden = xp.reshape(operands.hidden, (math.prod(token_shape), hidden_size))
    hidden = cast(hidden, head.matmul_dtype)
    weight = cast(operands.weight, head.matmul_dtype)
    products = block_ops.matmul(hidden, weight, head.matmul_dtype, transpose_b=head.transposed)
    logits = cast(products, head.dtype)
    if operands.bias is not None:
        logits = logits + cast(operands.bias, head.dtype)[None]
    if head.soft_cap is not None:
        logits = head.soft_cap * xp.tanh(logits / head.soft_cap)
    return xp.reshape(logits, (*token_shape, logits.shape[-1]))
