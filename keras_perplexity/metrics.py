"""Keras metrics: state and configuration around the per-token losses."""

import contextlib
import functools
import itertools
import math
import threading
from collections.abc import Iterable
from typing import Any

import keras
import numpy as np

from keras_perplexity._backends import Array, backend
from keras_perplexity._backends.arrays import (
    as_array,
    cast,
    clip,
    dtype_name,
    entry_point,
    namespace,
    readable,
    sum_tokens,
    to_numpy,
)
from keras_perplexity._core import arguments as _arguments
from keras_perplexity._core import errors as _faults
from keras_perplexity._core import running_sums as _running_sums
from keras_perplexity._core import tokens as _tokens
from keras_perplexity._core.arguments import MaskTokenId
from keras_perplexity._core.inputs import read_batch
from keras_perplexity._keras import internals as _keras


def _add_batch(tokens: _tokens.Tokens, state: Array) -> Array:
    units, dtype = tokens.weights, dtype_name(tokens.losses)
    if tokens.sizes is not None:  # A bad label's size may be 0, yet its NaN must show.
        units = units * cast(clip(tokens.sizes, 1), dtype_name(units))
    xp, axes = namespace(units), tuple(range(1, len(tokens.wrong.shape)))
    sums = [sum_tokens(tokens.weights * tokens.losses), sum_tokens(units)]
    if xp is np:  # A fault raises, and this result is dropped.
        return _running_sums.add(state, np.array([*sums, 0, 0, 0]))
    faults = cast(xp.any(tokens.wrong, axes), dtype)
    return _running_sums.add(state, xp.concatenate([xp.stack(sums), faults]))


class _NatsPerUnit(_keras.Metric):
    """Sums weighted nats and weighted units (tokens or bytes), and counts faults."""

    _token_bytes: Array | None = None

    def __init__(
        self, from_logits: bool, mask_token_id: MaskTokenId, dtype: Any, name: str, **kwargs: Any
    ) -> None:
        self._precision = _arguments.precision(dtype)
        super().__init__(dtype=dtype, name=name, **kwargs)
        self.from_logits = bool(from_logits)
        self.mask_token_id = _arguments.token_ids(mask_token_id)
        self._lock = threading.RLock()
        # `add_variable` would let a mixed-precision layer read the state in 16 bits.
        with keras.name_scope(self.name.replace("/", ">")):
            self._state = keras.Variable(
                lambda shape, dtype: np.zeros(shape, dtype),
                shape=(2, 2 + len(_faults.causes(self.from_logits))),
                dtype=self._precision,
                trainable=False,
                autocast=False,
                aggregation="sum",
                synchronization="on_read",
                name="sums",
            )

    @entry_point
    def update_state(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> None:
        """Add a batch.

        Args:
            y_true: Token ids of any shape, such as `(batch, length)`.
            y_pred: Probabilities, logits or `LazyLogits`, of that shape plus a vocabulary axis.
            sample_weight: A scalar, or a weight for each sequence or each token.

        Raises:
            ValueError: For a wrong shape or type, and in an eager call for a wrong value
                at a scored position. The state stays as it was.
        """
        options = _tokens.Options(self.mask_token_id, self._precision)
        batch = read_batch(y_true, y_pred, sample_weight, self.from_logits, self._token_bytes)
        with self._locked(batch.labels):
            old = self._read()
            self._write(old, _tokens.summarize(_add_batch, options, batch, old))

    def reset_state(self) -> None:
        with self._locked():
            super().reset_state()

    def _locked(self, x: Array = None) -> contextlib.AbstractContextManager[Any]:
        """Keeps other threads from the state. A compiler could not translate a lock."""
        return self._lock if backend.is_concrete(x) else contextlib.nullcontext()

    def _write(self, old: Array, state: Array) -> None:
        state = backend.to_tensor(state, old)
        if backend.is_tracer(state) and not backend.is_tracer(old) and not _keras.is_stateless():
            raise ValueError(
                "`update_state` cannot change a metric inside `jax.jit` or another JAX "
                "transformation. Pass the state in and out instead: "
                "`state = metric.stateless_update_state(state, y_true, y_pred)`."
            )
        self._state.assign(state)

    def _read(self) -> Array:
        state = as_array(self._state, "state")
        # Keras's NumPy backend narrows a variable's first value.
        return state if backend.is_tensor(state) else cast(state, self._precision)

    @entry_point
    def result(self) -> Array:
        """Return the figure for all batches since the last reset; 0 if nothing was scored."""
        with self._locked():
            state = readable(self._read())
            xp = namespace(state)
            sums = _running_sums.read(cast(state, "float64") if xp is np else state)
        if xp is np and sums[2:].any() and not _keras.is_building():
            causes = itertools.compress(_faults.causes(self.from_logits).values(), sums[2:])
            _faults.warn(
                f"`{self.name}` is NaN until it is reset, because of bad input in a compiled "
                f"step: {' '.join(causes)}"
            )
        nats, units = sums[0], sums[1]
        figure = self._figure(xp.where(xp.isfinite(units), nats / units, math.nan))
        return backend.to_tensor(cast(xp.where(units == 0, 0, figure), self._precision))

    def _figure(self, nats_per_unit: Array) -> Array:
        raise NotImplementedError

    @entry_point
    def merge_state(self, metrics: Iterable["_NatsPerUnit"]) -> None:
        """Add the totals of other instances of this metric, which stay unchanged."""
        metrics = [metrics] if isinstance(metrics, keras.metrics.Metric) else list(metrics)
        for other in metrics:
            if getattr(type(other), "_figure", None) is not type(self)._figure:
                raise ValueError(
                    f"`metrics` must hold instances of {type(self).__name__}. Received: {other!r}"
                )
        parts = [part for other in metrics for part in other._snapshot()]
        with self._locked():
            old = self._read()
            self._write(old, functools.reduce(_running_sums.add, parts, old))

    def _snapshot(self) -> tuple[Array, Array]:
        with self._locked():
            state = readable(self._read())
            return state[0] + 0, state[1] + 0  # Copies: torch assigns in place.

    def get_config(self) -> dict[str, Any]:
        ids = self.mask_token_id
        return {
            **super().get_config(),
            "from_logits": self.from_logits,
            "mask_token_id": list(ids) if isinstance(ids, tuple) else ids,
        }

    def __reduce__(self) -> tuple[Any, ...]:
        # Keras's own pickling, which `copy` uses too, would drop the totals.
        return type(self).from_config, (self.get_config(),), to_numpy(self._read()).tolist()

    def __setstate__(self, state: list[list[float]]) -> None:
        self._state.assign(np.array(state, self._precision))


@keras.saving.register_keras_serializable(package="keras_perplexity")
class Perplexity(_NatsPerUnit):
    """The exponential of the weighted mean cross-entropy of all scored tokens.

    `exp(sum(w * -log p(label)) / sum(w))`, where a token's weight `w` is the product of
    `sample_weight`, the `mask_token_id` mask and the Keras mask of `y_pred`. Under
    `compile(metrics=...)` every weight but 0 counts as 1; `weighted_metrics=` applies them.

    Args:
        from_logits: Whether `y_pred` holds logits. If not, it holds probabilities, and
            each row is divided by its sum.
        mask_token_id: A label, or several, to leave out. It may be outside the vocabulary.
        dtype: `"float64"` for 64-bit arithmetic and state. Any other float gives float32.
        name: The metric's name in logs.

    >>> metric = Perplexity(mask_token_id=-100)
    >>> metric.update_state([[0, 1, -100]], [[[0.5, 0.5], [0.875, 0.125], [1.0, 0.0]]])
    >>> round(float(metric.result()), 4)
    4.0
    """

    def __init__(
        self,
        from_logits: bool = False,
        mask_token_id: MaskTokenId = None,
        dtype: Any = "float32",
        name: str = "perplexity",
        **kwargs: Any,
    ) -> None:
        super().__init__(from_logits, mask_token_id, dtype, name, **kwargs)

    def _figure(self, nats_per_unit: Array) -> Array:
        return namespace(nats_per_unit).exp(nats_per_unit)


@keras.saving.register_keras_serializable(package="keras_perplexity")
class BitsPerByte(_NatsPerUnit):
    """Cross-entropy in bits for each byte of text, which compares across tokenizers.

    `sum(w * -log2 p(label)) / sum(w * token_bytes[label])`, with `w` and the other
    arguments as in `Perplexity`.

    Args:
        token_bytes: The length in bytes of each token of the vocabulary. Tokens of length
            0, such as special tokens, count in neither sum.

    >>> metric = BitsPerByte([0, 4])
    >>> round(float(metric([1, 0], [[0.75, 0.25], [0.5, 0.5]])), 4)
    0.5
    """

    def __init__(
        self,
        token_bytes: Any,
        from_logits: bool = False,
        mask_token_id: MaskTokenId = None,
        dtype: Any = "float32",
        name: str = "bits_per_byte",
        **kwargs: Any,
    ) -> None:
        super().__init__(from_logits, mask_token_id, dtype, name, **kwargs)
        self.token_bytes = _arguments.byte_lengths(token_bytes)
        self._token_bytes = backend.to_tensor(self.token_bytes)

    def _figure(self, nats_per_unit: Array) -> Array:
        return nats_per_unit / math.log(2)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "token_bytes": self.token_bytes.tolist()}
