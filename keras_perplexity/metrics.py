"""The Keras metrics: state and configuration around the loss of each token.

A metric keeps two sums, of weighted losses in nats and of weighted units (tokens or bytes). Its
figure is a function of their ratio. `_core` turns each batch into the losses and the weights.
"""

import contextlib
import math
import threading
from collections.abc import Iterable
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_perplexity._backends import Array, backend
from keras_perplexity._backends.arrays import (
    INT32_MAX,
    accurate_sum,
    as_array,
    cast,
    clip,
    dtype_name,
    entry_point,
    namespace,
    stack,
    to_numpy,
    to_numpy_if_concrete,
    unstack,
)
from keras_perplexity._backends.warnings import warn
from keras_perplexity._core import arguments, running_sums, shared_pass
from keras_perplexity._core.arguments import MaskTokenId
from keras_perplexity._core.errors import Faults, fault_messages
from keras_perplexity._core.inputs import read_batch
from keras_perplexity._core.tokens import Options, Tokens, score_batch
from keras_perplexity._keras import internals
from keras_perplexity._keras.bases import StepAwareMetric


class _Totals(NamedTuple):
    """The sums of a metric. Its one variable holds them in this order, and so do stored files."""

    nats: Array
    units: Array
    faults: Faults[Array]
    """For each kind of wrong value, the number of compiled steps that met it."""

    def to_vector(self) -> Array:
        return stack([self.nats, self.units, *self.faults])


def _totals_from_vector(vector: Array) -> _Totals:
    nats, units, *faults = unstack(vector)
    return _Totals(nats, units, Faults(*faults))


_NO_FAULTS: Faults[Array] = Faults(bad_label=0.0, bad_weight=0.0, wrong_kind=0.0)
_NUM_SUMS = len(_Totals(0.0, 0.0, _NO_FAULTS).to_vector())


def _add_batch(tokens: Tokens, state: Array) -> Array:
    """Return the state with a batch's totals added."""
    units = tokens.weights
    if tokens.num_bytes is not None:
        # A bad label may be clipped to a token of 0 bytes. It counts as 1, or the units could
        # stay 0, and `result` would give 0 in place of NaN.
        num_bytes = clip(tokens.num_bytes, 1, INT32_MAX)
        units = units * cast(num_bytes, dtype_name(units))
    faults = _NO_FAULTS  # In NumPy, a wrong value has raised by now.
    if backend.is_tensor(units):
        dtype = dtype_name(tokens.losses)
        faults = Faults(*(cast(backend.xp.any(flags), dtype) for flags in tokens.faults))
    totals = _Totals(accurate_sum(tokens.weights * tokens.losses), accurate_sum(units), faults)
    return running_sums.add(state, totals.to_vector())


class NatsPerUnit(StepAwareMetric):
    """The base of both metrics. A subclass says what figure the nats per unit stand for."""

    _token_bytes: Array | None = None
    """If given, the unit is the byte. If not, it is the token."""

    def __init__(
        self, from_logits: bool, mask_token_id: MaskTokenId, dtype: Any, name: str, **kwargs: Any
    ) -> None:
        self._sums_dtype = arguments.compute_dtype(dtype)
        super().__init__(dtype=dtype, name=name, **kwargs)
        self.from_logits = bool(from_logits)
        self.mask_token_id = arguments.read_mask_token_id(mask_token_id)
        self._lock = threading.RLock()
        scope_name = self.name.replace("/", ">")  # A slash separates the parts of a path.
        with keras.name_scope(scope_name):
            # `add_variable` cannot turn autocast off, so under mixed precision a layer would
            # read the state in 16 bits.
            self._state = keras.Variable(
                lambda shape, dtype: np.zeros(shape, dtype),
                shape=running_sums.state_shape(_NUM_SUMS),
                dtype=self._sums_dtype,
                trainable=False,
                autocast=False,
                aggregation="sum",
                synchronization="on_read",
                name="sums",
            )

    def _figure(self, nats_per_unit: Array) -> Array:
        raise NotImplementedError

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
        y_pred = shared_pass.losses_if_lazy(y_true, y_pred, sample_weight, self._options())
        batch = read_batch(
            y_true,
            y_pred,
            sample_weight,
            from_logits=self.from_logits,
            token_bytes=self._token_bytes,
        )
        with self._locked(probe=batch.labels):
            old_state = self._read_state()
            new_state = score_batch(batch, self._options(), _add_batch, old_state)
            self._write_state(old_state, new_state)

    @entry_point
    def result(self) -> Array:
        """Return the figure for all batches since the last reset, or 0 if nothing was scored."""
        with self._locked():
            state = to_numpy_if_concrete(self._read_state())
            is_traced = backend.is_tensor(state)
            if not is_traced:
                state = cast(state, "float64")
            totals = _totals_from_vector(running_sums.read(state))
        if not is_traced and any(totals.faults):
            self._warn_of(totals.faults)
        xp = namespace(state)
        # If the sum of the weights has overflowed, the ratio means nothing.
        nats_per_unit = xp.where(xp.isfinite(totals.units), totals.nats / totals.units, math.nan)
        figure = xp.where(totals.units == 0, 0, self._figure(nats_per_unit))
        return backend.to_tensor(cast(figure, self._sums_dtype))

    def reset_state(self) -> None:
        """Forget all batches, as `fit` does at the start of each epoch."""
        with self._locked():
            super().reset_state()

    @entry_point
    def merge_state(self, metrics: Iterable[NatsPerUnit]) -> None:
        """Add the totals of other instances of this metric, which stay unchanged.

        Args:
            metrics: Metrics that have seen other batches, such as those of other processes.

        Raises:
            ValueError: If one of them is another kind of metric.

        >>> total = type(metric).from_config(metric.get_config())
        >>> total.merge_state([metric])
        >>> float(total.result()) == float(metric.result())
        True
        """
        others = [metrics] if isinstance(metrics, keras.metrics.Metric) else list(metrics)
        for other in others:
            # A subclass may be merged with its parent, unless it computes another figure.
            has_same_figure = getattr(type(other), "_figure", None) is type(self)._figure
            if not has_same_figure:
                raise ValueError(
                    f"`metrics` must hold instances of {type(self).__name__}. Received: {other!r}"
                )
        # The others are read first: holding two locks at once could deadlock.
        other_states = [other._copy_state() for other in others]
        with self._locked():
            old_state = self._read_state()
            new_state = old_state
            for other_state in other_states:
                new_state = running_sums.merge(new_state, other_state)
            self._write_state(old_state, new_state)

    def get_config(self) -> dict[str, Any]:
        ids = self.mask_token_id
        return {
            **super().get_config(),
            "from_logits": self.from_logits,
            "mask_token_id": list(ids) if isinstance(ids, tuple) else ids,
        }

    def __reduce__(self) -> tuple[Any, ...]:
        # Keras's own pickling, which `copy` uses too, would drop the totals.
        state = to_numpy(self._read_state()).tolist()
        return type(self).from_config, (self.get_config(),), state

    def __setstate__(self, state: list[list[float]]) -> None:
        self._state.assign(np.array(state, self._sums_dtype))

    def _options(self) -> Options:
        return Options(arguments.as_id_tuple(self.mask_token_id), self._sums_dtype)

    def _locked(self, probe: Array = None) -> contextlib.AbstractContextManager[Any]:
        """Keep other threads from the state. A compiler could not translate a lock.

        Args:
            probe: An argument of the call. TensorFlow and torch know whether they are tracing,
                but on JAX only an array shows that.
        """
        return self._lock if backend.is_concrete(probe) else contextlib.nullcontext()

    def _read_state(self) -> Array:
        state = as_array(self._state, "state")
        if backend.is_tensor(state):
            return state
        # Keras's NumPy backend narrows a float64 variable's first value.
        return cast(state, self._sums_dtype)

    def _copy_state(self) -> Array:
        with self._locked():
            # torch assigns to a variable in place, so the addition makes a copy.
            return to_numpy_if_concrete(self._read_state()) + 0

    def _write_state(self, old_state: Array, new_state: Array) -> None:
        new_state = backend.to_tensor(new_state, like=old_state)
        would_leak_tracer = backend.is_tracer(new_state) and not backend.is_tracer(old_state)
        if would_leak_tracer and not internals.is_stateless():
            raise ValueError(
                "`update_state` cannot change a metric inside `jax.jit` or another JAX "
                "transformation. Pass the state in and out instead: "
                "`state = metric.stateless_update_state(state, y_true, y_pred)`."
            )
        self._state.assign(new_state)

    def _warn_of(self, fault_counts: Faults[Array]) -> None:
        if internals.is_building():
            return
        messages = fault_messages(from_logits=self.from_logits)
        causes = [text for text, count in zip(messages, fault_counts, strict=True) if count]
        warn(
            f"`{self.name}` is NaN until it is reset, because of bad input in a compiled "
            f"step: {' '.join(causes)}"
        )


@keras.saving.register_keras_serializable(package="keras_perplexity")
class Perplexity(NatsPerUnit):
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

    Pass it to `compile`, or call `update_state` for each batch and then `result`.

    Raises:
        ValueError: If `mask_token_id` holds anything but integers, or `dtype` is no float.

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
class BitsPerByte(NatsPerUnit):
    """Cross-entropy in bits for each byte of text, which compares across tokenizers.

    `sum(w * -log2 p(label)) / sum(w * token_bytes[label])`, with `w` as in `Perplexity`. It is
    used in the same way.

    Args:
        token_bytes: The length in bytes of each token of the vocabulary. Tokens of length
            0, such as special tokens, count in neither sum. The function `token_bytes` makes it.
        from_logits: Whether `y_pred` holds logits, and not probabilities.
        mask_token_id: A label, or several, to leave out. It may be outside the vocabulary.
        dtype: `"float64"` for 64-bit arithmetic and state. Any other float gives float32.
        name: The metric's name in logs.

    Raises:
        ValueError: If `token_bytes` is no list of lengths, or another argument is wrong.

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
        self.token_bytes = arguments.read_token_bytes(token_bytes)
        self._token_bytes = backend.to_tensor(self.token_bytes)

    def _figure(self, nats_per_unit: Array) -> Array:
        return nats_per_unit / math.log(2)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "token_bytes": self.token_bytes.tolist()}
