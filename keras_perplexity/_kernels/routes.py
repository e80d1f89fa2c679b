"""Which kernel serves which input, and how it is called.

A table is read from the top, and the first route that fits is taken. It lists the routes that run
in NumPy, then those of the active backend. Each condition stands below the tables, with its reason.
"""

from typing import NamedTuple

import numpy as np

from keras_perplexity._backends import Array, backend, compiler
from keras_perplexity._backends.arrays import (
    SIXTEEN_BIT_FLOATS,
    convert_like,
    stack,
    to_numpy,
    unstack,
)
from keras_perplexity._kernels import blocks, formula, routing
from keras_perplexity._kernels.contract import (
    GradientFactors,
    GradientKernel,
    Kernel,
    Rows,
    RowSums,
)
from keras_perplexity._kernels.routing import Facts, Route


class _Tables(NamedTuple):
    kernels: list[Route[Kernel]]
    fast_gradients: list[Route[GradientKernel]]
    """These serve only eager calls on logits, and cannot be differentiated again."""
    general_gradients: list[Route[GradientKernel]]


def _numpy_tables() -> _Tables:
    """Eager calls on a CPU, and on torch small ones on a GPU, which are copied to the host."""
    return _Tables(
        kernels=[
            Route(
                "numba",
                _numba,
                can_run=_numba_can_run,
                pays_off=_repays_numba,
                library="numba",
                in_numpy=True,
            ),
            Route(
                "numpy_blocks",
                blocks.row_sums,
                can_run=_numpy_can_run,
                pays_off=_numpy_pays_off,
                in_numpy=True,
            ),
        ],
        fast_gradients=[
            Route(
                "numpy_blocks",
                blocks.gradient,
                can_run=_numpy_can_run,
                pays_off=_numpy_pays_off,
                in_numpy=True,
            ),
        ],
        general_gradients=[],
    )


# Each of the next three functions imports kernels that need its framework.


def _jax_tables() -> _Tables:
    from keras_perplexity._kernels import fixed_point

    return _Tables(
        kernels=[
            Route(
                "fixed_point",
                fixed_point.row_sums,
                can_run=_fixed_point_can_run,
                pays_off=_fixed_point_pays_off,
            ),
            Route("one_pass", formula.one_pass),
        ],
        fast_gradients=[],
        general_gradients=[Route("formula", formula.gradient)],
    )


def _tensorflow_tables() -> _Tables:
    from keras_perplexity._kernels import tensorflow_loop

    with_xla = compiler.with_xla
    return _Tables(
        kernels=[
            Route("one_pass", with_xla(formula.one_pass), pays_off=_xla_pays_off_on_accelerator),
            Route("xla_loop", with_xla(tensorflow_loop.row_sums), pays_off=_has_fixed_shape),
            Route("graph_loop", tensorflow_loop.row_sums),
        ],
        fast_gradients=[],
        general_gradients=[
            Route("xla_formula", with_xla(formula.gradient), pays_off=_xla_pays_off),
            Route("formula", formula.gradient),
        ],
    )


def _torch_tables() -> _Tables:
    from keras_perplexity._kernels import torch_operator

    operator = torch_operator.as_operator(_choose_and_run_kernel)
    return _Tables(
        kernels=[
            Route("triton", _triton, can_run=_triton_can_run, library="triton"),
            Route("torch_blocks", blocks.row_sums, can_run=_is_eager),
            Route(
                "torch_operator", operator, can_run=_is_traced, pays_off=_torch_operator_pays_off
            ),
            Route("two_passes", formula.two_passes),
        ],
        fast_gradients=[
            Route("triton", _triton_gradient, can_run=_triton_can_run, library="triton"),
            Route("torch_blocks", blocks.gradient, can_run=_is_eager),
        ],
        general_gradients=[Route("formula", formula.gradient)],
    )


# Numba and Triton are optional and slow to import, so they load when they are first used.


def _numba(rows: Rows) -> RowSums:
    from keras_perplexity._kernels import numba

    return numba.row_sums(rows)


def _triton(rows: Rows) -> RowSums:
    from keras_perplexity._kernels import triton

    return triton.row_sums(rows)


def _triton_gradient(rows: Rows, factors: GradientFactors, in_place: bool = False) -> Array:
    from keras_perplexity._kernels import triton

    return triton.gradient(rows, factors, in_place)


# The conditions.

# NumPy takes a millisecond for this many scores. Numba first compiles for half a second.
_MIN_SCORES_FOR_NUMBA = 2**21
# torch's blocks are faster than NumPy's, but each of its operations costs more to start.
_MIN_SCORES_FOR_TORCH = 2**15
# An eager call under XLA compiles for each shape, which fewer scores do not repay.
_MIN_SCORES_FOR_EAGER_XLA = 2**22
# The fixed-point kernel saves a copy of the scores, which costs little up to this many.
_MAX_SCORES_TO_COPY = 2**19
# From this many classes on, its int32 sums have no bit left for each term.
_FIXED_POINT_VOCAB_LIMIT = 2**27


def _is_eager(facts: Facts) -> bool:
    return not facts.traced


def _is_traced(facts: Facts) -> bool:
    return facts.traced


def _suits_numba(facts: Facts) -> bool:
    return (
        facts.device == "cpu"
        and facts.compute_dtype == "float32"
        and facts.scores_dtype in ("float32", *SIXTEEN_BIT_FLOATS)
    )


def _numba_can_run(facts: Facts) -> bool:
    return _is_eager(facts) and _suits_numba(facts) and facts.dense_rows


def _repays_numba(facts: Facts) -> bool:
    return "numba" in facts.libraries and facts.has_at_least(_MIN_SCORES_FOR_NUMBA)


def _numpy_can_run(facts: Facts) -> bool:
    """torch's tensors on a GPU can be copied to the host. That pays off only for small ones."""
    return _is_eager(facts) and (facts.device == "cpu" or facts.framework == "torch")


def _numpy_pays_off(facts: Facts) -> bool:
    return facts.framework != "torch" or not facts.has_at_least(_MIN_SCORES_FOR_TORCH)


def _fixed_point_can_run(facts: Facts) -> bool:
    """It slices rows, which would move shards between devices. So "multi_cpu" is left out."""
    return facts.traced and facts.device == "cpu" and facts.vocab_size < _FIXED_POINT_VOCAB_LIMIT


def _fixed_point_pays_off(facts: Facts) -> bool:
    """A copy of a single row costs little too, however long that is."""
    return not facts.has_at_most(max(_MAX_SCORES_TO_COPY, facts.vocab_size))


def _xla_pays_off_on_accelerator(facts: Facts) -> bool:
    """On a CPU, XLA would store all the terms of the sum."""
    return facts.device != "cpu" and (facts.traced or facts.has_at_least(_MIN_SCORES_FOR_EAGER_XLA))


def _has_fixed_shape(facts: Facts) -> bool:
    """In a graph with unknown sizes, XLA would compile for each shape of a stream."""
    return facts.traced and facts.num_scores is not None


def _xla_pays_off(facts: Facts) -> bool:
    return _xla_pays_off_on_accelerator(facts) or _has_fixed_shape(facts)


def _triton_can_run(facts: Facts) -> bool:
    return _is_eager(facts) and facts.device == "cuda" and facts.has_at_least(1)


def _torch_operator_pays_off(facts: Facts) -> bool:
    """Compiled code is half as fast as Numba. In 16 bits, every eager kernel beats it."""
    is_16_bits = facts.scores_dtype in SIXTEEN_BIT_FLOATS
    runs_numba = _suits_numba(facts) and _repays_numba(facts)
    return facts.from_logits and (is_16_bits or runs_numba)


# Calling a route.


def run_kernel(route: Route[Kernel], rows: Rows) -> RowSums:
    """Run a route's kernel, and return its sums as the kind of array that `rows.labels` is.

    If the route's library proves not to work on this machine, another route takes over.
    """
    try:
        sums = route.function(_convert_for(route, rows))
    except Exception as error:
        if route.library is None or not _library_is_at_fault(route, rows, error):
            raise
        routing.give_up_on(route.library, error)
        return _choose_and_run_kernel(rows)
    if backend.is_tensor(sums.total) == backend.is_tensor(rows.labels):
        return sums
    stacked = convert_like(stack(sums), rows.labels)  # One transfer is cheaper than three.
    return RowSums(*unstack(stacked))


def run_gradient(rows: Rows, factors: GradientFactors, *, differentiable: bool) -> Array:
    """Return the gradient with respect to `rows.scores`.

    Args:
        differentiable: Whether a second derivative may be taken through the result.
    """
    traced = not backend.is_concrete(rows.scores)
    table = GENERAL_GRADIENTS
    if rows.from_logits and not differentiable:
        table = FAST_GRADIENTS + GENERAL_GRADIENTS
    route = routing.first_fit(table, _facts_of(rows, traced=traced))
    gradient = route.function(_convert_for(route, rows), factors)
    return convert_like(gradient, rows.scores)


def kernel_for_block(rows: Rows) -> Route[Kernel]:
    """Choose the kernel for one block of a `LazyLogits`."""
    return routing.first_fit(KERNELS, _facts_of_block(rows))


def overwrite_with_gradient(rows: Rows, factors: GradientFactors) -> None:
    """Replace the contiguous logits of such a block by their gradient."""
    route = routing.first_fit(FAST_GRADIENTS, _facts_of_block(rows))
    route.function(rows, factors, in_place=True)


def _facts_of_block(rows: Rows) -> Facts:
    """A block counts as large, so that even a small last one stays on its device.

    It also counts as eager, because a CUDA graph can hold the launch of a Triton kernel.
    """
    return _facts_of(rows, traced=False)._replace(num_scores=None)


def _choose_and_run_kernel(rows: Rows) -> RowSums:
    """Serve an eager call."""
    route = routing.choose(KERNELS, _facts_of(rows, traced=False))
    return run_kernel(route, rows)


def _facts_of(rows: Rows, *, traced: bool) -> Facts:
    return routing.facts_of(
        rows.scores, from_logits=rows.from_logits, compute_dtype=rows.dtype, traced=traced
    )


def _convert_for(route: Route[Kernel] | Route[GradientKernel], rows: Rows) -> Rows:
    """Return the rows as the kind of array that the route's function takes."""
    if route.in_numpy:
        scores = to_numpy(rows.scores)
        labels = to_numpy(rows.labels)
        scored = to_numpy(rows.scored)
    else:
        scores = rows.scores
        labels = backend.to_tensor(rows.labels, like=scores)
        scored = backend.to_tensor(rows.scored, like=scores)
    return Rows(scores, labels, scored, rows.from_logits, rows.dtype)


def _library_is_at_fault(route: Route[Kernel], rows: Rows, error: Exception) -> bool:
    """Blame the route's library if it also fails on the smallest input, a single score.

    It may lack a C compiler, say, or the GPU may be too old.
    """
    # The name matches `MemoryError` and torch's `OutOfMemoryError`, without importing torch.
    is_out_of_memory = "Memory" in type(error).__name__
    if is_out_of_memory:
        return False
    try:
        _run_on_one_score(route, rows)
    except Exception:
        return True
    return False


def _run_on_one_score(route: Route[Kernel], rows: Rows) -> None:
    rank = len(rows.scores.shape)
    first_score = rows.scores[(slice(0, 1),) * rank]
    labels = np.zeros(first_score.shape[:-1], "int32")
    scored = np.ones(labels.shape, "bool")
    one_row = Rows(first_score, labels, scored, rows.from_logits, rows.dtype)
    route.function(_convert_for(route, one_row))


def _backend_tables() -> _Tables:
    match backend.name:
        case "jax":
            return _jax_tables()
        case "tensorflow":
            return _tensorflow_tables()
        case "torch":
            return _torch_tables()
    return _Tables(kernels=[], fast_gradients=[], general_gradients=[])


_NUMPY_TABLES = _numpy_tables()
_BACKEND_TABLES = _backend_tables()
KERNELS = _NUMPY_TABLES.kernels + _BACKEND_TABLES.kernels
FAST_GRADIENTS = _NUMPY_TABLES.fast_gradients + _BACKEND_TABLES.fast_gradients
GENERAL_GRADIENTS = _BACKEND_TABLES.general_gradients
