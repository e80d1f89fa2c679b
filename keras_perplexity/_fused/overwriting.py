"""Notices when the weights of a `LazyLogits` have been overwritten since it was made.

On JAX and TensorFlow, the arrays that it holds never change. On torch, an optimizer writes into
the very kernel, of which a copy would take too much memory. Logits of old hidden states and a new
kernel would give a plausible wrong number, so a fingerprint of the weights is kept.

torch counts the writes to a tensor, which costs nothing to read. But it misses those of fused
optimizers and through `.data`. So where the weights can be trained, their values are summed.
"""

import math
from typing import NamedTuple

from keras_perplexity._backends import Array, autodiff, backend
from keras_perplexity._fused.logit_factors import LogitFactors


class _Fingerprints(NamedTuple):
    are_checksums: bool
    """If not, they are counts of writes."""
    kernel: Array | None
    bias: Array | None


def watch(lazy: LogitFactors) -> None:
    """Note the weights as they are now."""
    is_trainable = any(getattr(x, "requires_grad", False) for x in (lazy.kernel, lazy.bias))
    # A trace has no counts of writes.
    as_checksums = is_trainable or not backend.is_concrete(lazy.kernel)
    lazy.fingerprints = _take_fingerprints(lazy, as_checksums=as_checksums)


def copy_weights(lazy: LogitFactors) -> None:
    """Let `lazy` hold a copy of each weight that an optimizer may be about to overwrite."""
    lazy.kernel = autodiff.copy_if_trained(lazy.kernel)
    lazy.bias = autodiff.copy_if_trained(lazy.bias)


def has_changed(lazy: LogitFactors) -> Array:
    """Whether the kernel or the bias has been overwritten: a bool, or a scalar tensor."""
    before = lazy.fingerprints
    if before is None:
        return False
    now = _take_fingerprints(lazy, as_checksums=before.are_checksums)
    return _differ(before.kernel, now.kernel) | _differ(before.bias, now.bias)


def require_unchanged(lazy: LogitFactors) -> None:
    """Raise if the weights have been overwritten. This ends a graph of `torch.compile`."""
    _raise_if(has_changed(lazy))


def checked(lazy: LogitFactors, *results: Array | None) -> list[Array | None]:
    """Return results that were just computed from the weights, after checking that they are intact.

    If they have been overwritten, this raises. A trace may not know that yet, and then gives NaN.
    """
    is_stale = has_changed(lazy)
    if backend.is_tensor(is_stale) and not backend.is_concrete(is_stale):
        return [_nan_if(is_stale, result) for result in results]
    _raise_if(is_stale)
    return list(results)


def _nan_if(is_stale: Array, result: Array | None) -> Array | None:
    if result is None:
        return None
    return backend.xp.where(is_stale, math.nan, result)


def _raise_if(is_stale: Array) -> None:
    if is_stale:
        raise changed_weights_error()


def changed_weights_error() -> ValueError:
    return ValueError(
        "The kernel or the bias of this `LazyLogits` has changed since it was made, as in an "
        "optimizer's step, so its logits can no longer be computed. Only the losses of the tokens "
        "that the loss has scored are kept, without a gradient. Use it before the step, or make "
        "a new one."
    )


def _take_fingerprints(lazy: LogitFactors, *, as_checksums: bool) -> _Fingerprints:
    fingerprint = autodiff.checksum if as_checksums else autodiff.count_writes
    return _Fingerprints(as_checksums, fingerprint(lazy.kernel), fingerprint(lazy.bias))


def _differ(before: Array | None, now: Array | None) -> Array:
    if before is None or now is None:
        return False
    if backend.is_tensor(before):
        return backend.xp.any(before != now)
    return before != now
