"""How a route is chosen: facts about the input go in, and the first route that fits comes out.

The tables themselves are in `routes.py` for logits, and in `_fused/routes.py` for `LazyLogits`.
"""

import contextlib
import importlib.util
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from keras_perplexity._backends import Array, Function, backend, compiler
from keras_perplexity._backends.arrays import dtype_name, has_dense_rows
from keras_perplexity._backends.warnings import warn

_logger = logging.getLogger("keras_perplexity")


class Facts(NamedTuple):
    """All that the choice of a route depends on."""

    framework: str
    """That of the scores: "numpy", "jax", "tensorflow" or "torch"."""
    device: str
    """As `Backend.device_type` names it."""
    traced: bool
    from_logits: bool
    scores_dtype: str
    compute_dtype: str
    num_scores: int | None
    """The number of logits or probabilities, or None if a size is unknown at trace time."""
    vocab_size: int
    """It is 0 if it is unknown at trace time."""
    dense_rows: bool
    """Whether each row is contiguous in memory."""
    libraries: tuple[str, ...]
    """The optional libraries that are installed and work."""

    def has_at_least(self, num_scores: int) -> bool:
        """Input of an unknown size counts as large."""
        return self.num_scores is None or self.num_scores >= num_scores

    def has_at_most(self, num_scores: int) -> bool:
        return not self.has_at_least(num_scores + 1)


def _always(facts: Facts) -> bool:
    return True


class Route[F: Function](NamedTuple):
    """One row of a table. `F` is the signature that all functions of that table share."""

    name: str
    function: F
    can_run: Callable[[Facts], bool] = _always
    """Whether it gives the right result for this input."""
    pays_off: Callable[[Facts], bool] = _always
    """Whether it is a better choice for this input than the routes below it."""
    library: str | None = None
    """The optional library that it needs."""
    in_numpy: bool = False
    """Whether its function takes NumPy arrays. If not, it takes tensors."""


class _Settings:
    """The state of this process. Tests and benchmarks change it through `using`."""

    libraries = tuple(name for name in ("numba", "triton") if importlib.util.find_spec(name))
    forced_route: str | None = None


def facts_of(scores: Array, *, from_logits: bool, compute_dtype: str, traced: bool) -> Facts:
    shape = tuple(scores.shape)
    is_tensor = backend.is_tensor(scores)
    return Facts(
        framework=backend.name if is_tensor else "numpy",
        device=backend.device_type(scores) if is_tensor else "cpu",
        traced=traced,
        from_logits=from_logits,
        scores_dtype=dtype_name(scores),
        compute_dtype=compute_dtype,
        num_scores=None if None in shape else math.prod(shape),
        vocab_size=shape[-1] or 0,
        dense_rows=traced or has_dense_rows(scores),
        libraries=_Settings.libraries,
    )


def first_fit[F: Function](table: Sequence[Route[F]], facts: Facts) -> Route[F]:
    """Return the first route that can run and pays off, unless `using` forces another."""
    forced = _Settings.forced_route
    if forced is not None:
        for route in table:
            if route.name == forced and _can_run(route, facts):
                return route
    for route in table:
        if _can_run(route, facts) and route.pays_off(facts):
            return route
    raise ValueError(f"No route for {facts}")


def _can_run[F: Function](route: Route[F], facts: Facts) -> bool:
    if facts.framework == "numpy" and not route.in_numpy:
        return False
    if route.library is not None and route.library not in facts.libraries:
        return False
    return route.can_run(facts)


def choose[F: Function](table: Sequence[Route[F]], facts: Facts) -> Route[F]:
    """Return `first_fit`, and log it for users who ask why a call is slow."""
    route = first_fit(table, facts)
    _log(route.name, facts.framework, facts.device, facts.traced, facts.scores_dtype)
    return route


@compiler.call_while_tracing
def _log(name: str, framework: str, device: str, traced: bool, dtype: str) -> None:
    _logger.debug("Route %s: %s, %s, traced=%s, %s", name, framework, device, traced, dtype)


def give_up_on(library: str, error: Exception) -> None:
    """Take no more routes that need `library`, and tell the user why."""
    _remove_library(library)
    warn(f"{library} does not work here, so a slower path is used: {error!r}")


def _remove_library(library: str) -> None:
    """Take no more routes that need `library`, in this process."""
    _Settings.libraries = tuple(name for name in _Settings.libraries if name != library)


@contextlib.contextmanager
def using(first: str | None = None, without: str | None = None) -> Iterator[None]:
    """Take the route named `first` wherever it can run, or act as if a library were missing."""
    outer_route = _Settings.forced_route
    outer_libraries = _Settings.libraries
    _Settings.forced_route = first
    if without is not None:
        _remove_library(without)
    try:
        yield
    finally:
        _Settings.forced_route = outer_route
        _Settings.libraries = outer_libraries
