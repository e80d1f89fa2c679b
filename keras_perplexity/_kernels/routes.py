"""Which kernel runs: plain facts go in, and the first route that fits comes out."""

import contextlib
import importlib.util
import logging
import math
import pkgutil
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from keras_perplexity._backends import Array, backend
from keras_perplexity._backends.arrays import beside, dtype_name, has_dense_rows, to_numpy
from keras_perplexity._core.errors import warn


class Facts(NamedTuple):
    framework: str  # That of the scores: "numpy", "jax", "tensorflow" or "torch".
    device: str  # As `Backend.device` says.
    traced: bool
    from_logits: bool
    dtype: str
    precision: str  # The dtype of the arithmetic.
    values: int | None  # None if a size is unknown at trace time.
    width: int  # The vocabulary, or 0 if unknown.
    dense_rows: bool
    installed: tuple[str, ...]
    lazy: bool = False  # Whether the scores are `LazyLogits`. The dtype is then the kernel's.

    def eager(self, *devices: str) -> bool:
        return not self.traced and (not devices or self.device in devices)

    def at_least(self, values: int) -> bool:
        return self.values is None or self.values >= values


_FORMULA = "formula:gradient"


class Route(NamedTuple):
    name: str
    kernel: Any  # A function in `_kernels`, as "module:name".
    frameworks: tuple[str, ...]  # Whose scores it takes. With "numpy" it is given NumPy arrays.
    can: Callable[[Facts], bool] = lambda f: True
    pays: Callable[[Facts], bool] = lambda f: True
    gradient: str | None = _FORMULA  # If None, the next route that fits gives it.
    library: str | None = None  # An optional one that it needs.
    xla: bool = False  # Whether TensorFlow must compile it.
    lazy: bool = False

    @property
    def in_numpy(self) -> bool:
        return "numpy" in self.frameworks


_ANY = ("numpy", "jax", "tensorflow", "torch")
_16_BITS = ("bfloat16", "float16")
FEW_CLASSES = 512  # Up to here, a row of logits is no longer than a hidden state.


def _suits_numba(f: Facts) -> bool:
    return f.device == "cpu" and f.precision == "float32" and f.dtype in ("float32", *_16_BITS)


def _repays_numba(f: Facts) -> bool:
    # NumPy takes a millisecond for this many values. Numba first compiles for half a second.
    return "numba" in f.installed and f.at_least(2**21)


# fmt: off
TABLE = (
    Route("numba", "numba:row_sums", _ANY, gradient=None, library="numba",
          can=lambda f: f.eager() and _suits_numba(f) and f.dense_rows,
          pays=_repays_numba),
    Route("numpy_blocks", "blocks:row_sums", _ANY, gradient="blocks:gradient",
          can=lambda f: f.eager() and (f.device == "cpu" or f.framework == "torch"),
          # torch's blocks are faster, but each of its calls costs more to start.
          pays=lambda f: f.framework != "torch" or not f.at_least(2**15)),
    Route("triton", "triton:row_sums", ("torch",), gradient="triton:gradient", library="triton",
          can=lambda f: f.eager("cuda") and f.at_least(1)),
    Route("torch_blocks", "blocks:row_sums", ("torch",), gradient="blocks:gradient",
          can=lambda f: f.eager()),
    Route("torch_operator", "torch_operator:row_sums", ("torch",),
          can=lambda f: f.traced,
          # The compiler's own `exp` is half as fast as Numba's. In 16 bits its code is half
          # as fast as any eager kernel.
          pays=lambda f: f.from_logits and (
              f.dtype in _16_BITS or (_suits_numba(f) and _repays_numba(f)))),
    Route("two_passes", "formula:two_passes", ("torch",)),
    Route("fixed_point", "fixed_point:row_sums", ("jax",),
          # It slices rows, which would move sharded logits between "cpus". From 2**27 classes
          # on, an int32 sum has no bit left for each term.
          can=lambda f: f.traced and f.device == "cpu" and f.width < 2**27,
          # It saves a copy of the scores, which costs little for few values or one row.
          pays=lambda f: f.at_least(max(2**19, f.width) + 1)),
    Route("one_pass", "formula:one_pass", ("jax", "tensorflow"), xla=True,
          # On a CPU, XLA stores all the terms of this sum.
          pays=lambda f: f.framework == "jax" or (f.device != "cpu" and (
              f.traced or f.at_least(2**22)))),  # Less is not worth a compilation for each shape.
    Route("xla_loop", "tensorflow_loop:row_sums", ("tensorflow",), xla=True,
          # With unknown sizes, XLA would compile for each shape of a stream.
          pays=lambda f: f.traced and f.values is not None),
    Route("graph_loop", "tensorflow_loop:row_sums", ("tensorflow",)),

    Route("built_logits", None, _ANY, lazy=True,  # They then take one of the routes above.
          # Up to 16 MiB of logits, or those of few classes, take little memory, and their
          # gradient saves a product. But a large 16-bit kernel would be widened whole.
          pays=lambda f: f.values == 0 or f.width <= FEW_CLASSES or (
              not f.at_least(2**22 + 1) and (f.dtype not in _16_BITS or f.width <= 4096))),
    Route("tiles_operator", "torch_operator:losses", ("torch",), lazy=True,
          gradient="torch_operator:weight_gradients",
          can=lambda f: f.traced and f.at_least(1)),
    Route("tiles", "tiles:losses", _ANY, gradient="tiles:weight_gradients", lazy=True,
          can=lambda f: f.at_least(1)),
)
# fmt: on


def first_fit(facts: Facts, table: tuple[Route, ...] = TABLE) -> Route:
    """The choice itself: a pure function."""
    for route in table:
        usable = facts.framework in route.frameworks and route.library in (None, *facts.installed)
        if usable and route.lazy == facts.lazy and route.can(facts) and route.pays(facts):
            return route
    raise ValueError(f"No route for {facts}")


def tokens_on_host(facts: Facts) -> bool:
    """Whether the steps for each token, around the kernel, are quicker in NumPy."""
    if facts.traced or facts.device == "cpu":
        return not facts.traced
    # On torch a few small transfers cost less than fifty launches, unless the kernel hides those.
    return facts.framework == "torch" and not facts.at_least(min(2**25, 2**14 * facts.width) + 1)


class _Process:
    """What this process has. Tests and benchmarks change the table, through `using`."""

    table: tuple[Route, ...] = TABLE
    installed = tuple(name for name in ("numba", "triton") if importlib.util.find_spec(name))


@contextlib.contextmanager
def using(first: str | None = None, without: str | None = None) -> Iterator[None]:
    """Take the route named `first` wherever it can run, or act as if a library were missing."""
    before = _Process.table, _Process.installed
    forced = [route._replace(pays=lambda f: True) for route in TABLE if route.name == first]
    _Process.table = (*forced, *TABLE)
    _Process.installed = tuple(name for name in before[1] if name != without)
    try:
        yield
    finally:
        _Process.table, _Process.installed = before


def facts_of(scores: Array, from_logits: bool, precision: str, traced: bool) -> Facts:
    shape, is_tensor = tuple(scores.shape), backend.is_tensor(scores)
    return Facts(
        backend.name if is_tensor else "numpy",
        backend.device(scores) if is_tensor else "cpu",
        traced,
        from_logits,
        dtype_name(scores),
        precision,
        None if None in shape else math.prod(shape),
        shape[-1] or 0,
        traced or has_dense_rows(scores),
        _Process.installed,
    )


def choose(facts: Facts) -> Route:
    route = first_fit(facts, _Process.table)
    _log(route.name, facts.framework, facts.device, facts.traced, facts.dtype)
    return route


_logger = logging.getLogger("keras_perplexity")


@backend.outside_trace
def _log(*values: Any) -> None:
    _logger.debug("Route %s: %s, %s, traced=%s, %s", *values)


def row_sums(route: Route, scores: Array, labels: Array, scored: Array, *options: Any) -> Array:
    """Run a route's kernel. The result is the same kind of array as `labels`."""
    try:
        return beside(_call(route, route.kernel, scores, labels, scored, *options), labels)
    except Exception as error:
        if not route.library or "Memory" in type(error).__name__ or _works(route, scores, *options):
            raise
        _Process.installed = tuple(name for name in _Process.installed if name != route.library)
        warn(f"{route.library} does not work here, so a slower path is used: {error!r}")
    from_logits, dtype = options
    route = choose(facts_of(scores, from_logits, dtype, traced=False))
    return row_sums(route, scores, labels, scored, *options)


def _works(route: Route, scores: Array, *options: Any) -> bool:
    """A library is given up only if it fails on one value too: no C compiler, an old GPU, ..."""
    one = scores[(slice(0, 1),) * len(scores.shape)]
    labels = np.zeros(one.shape[:-1], "int32")
    with contextlib.suppress(Exception):
        return _call(route, route.kernel, one, labels, labels == 0, *options) is not None
    return False


def gradient(scores: Array, labels: Array, scored: Array, factors: Any, from_logits: bool) -> Array:
    """Run the gradient of the first route that fits and has one."""
    facts = facts_of(scores, from_logits, dtype_name(factors[0]), not backend.is_concrete(scores))
    # All but the formula are for logits, and cannot be differentiated again.
    any_serves = from_logits and not (facts.traced or backend.tracks_gradient(scores))
    routes = [r for r in _Process.table if r.gradient == _FORMULA or (r.gradient and any_serves)]
    route = first_fit(facts, tuple(routes))
    result = _call(route, route.gradient, scores, labels, scored, factors, from_logits)
    return beside(result, scores)


def _call(route: Route, name: Any, scores: Array, labels: Array, scored: Array, *rest: Any) -> Any:
    scores = to_numpy(scores) if route.in_numpy else scores
    kernel = backend.compiled(function(name)) if route.xla else function(name)
    return kernel(scores, beside(labels, scores), beside(scored, scores), *rest)


_functions: dict[str, Callable[..., Array]] = {}


def function(name: Any) -> Callable[..., Array]:
    """The function in `_kernels` that a route names."""
    if name not in _functions:
        package = "_fused" if name.startswith("tiles:") else "_kernels"
        _functions[name] = pkgutil.resolve_name(f"keras_perplexity.{package}.{name}")
    return _functions[name]


for _route in TABLE:  # A compiler cannot import. Optional libraries wait until they are used.
    if backend.name in _route.frameworks and not _route.library:
        list(map(function, filter(None, (_route.kernel, _route.gradient))))
