"""Refuses a user's `head` that leaves out what the whole model does after its output layer."""

import sys

import numpy as np

from keras_perplexity._backends import Array, backend
from keras_perplexity._backends.arrays import to_numpy
from keras_perplexity.corpus.models.adapters.base import ModelAdapter
from keras_perplexity.corpus.models.heads import Head

# A cap shows only in large logits, so the hidden states are scaled up to this magnitude.
_LARGE_HIDDEN_STATE = 1e3
_MIN_MAGNITUDE = 1e-3
_CAP_RTOL = 0.02  # A capped logit may pass the cap by its rounding to 16 bits.


def check_given_head(adapter: ModelAdapter, head: Head, ids: np.ndarray, hidden: Array) -> None:
    """Raise if the whole model is known to do more after `hidden` than `head` does.

    Args:
        ids: A few valid ids.
        hidden: The model's hidden states for them, with a row for each.
    """
    for name, soft_cap in adapter.soft_caps.items():
        if not _is_capped(head, hidden, soft_cap):
            raise _leaves_out(f"{name}={soft_cap}, which caps its logits")
    if backend.name != "torch" or not _is_bare_linear(head, hidden):
        return
    if adapter.logit_scales:
        settings = [f"{name}={scale}" for name, scale in adapter.logit_scales.items()]
        raise _leaves_out(f"{' and '.join(settings)}, which scales its logits")
    if adapter.needs_more_than_a_linear_head(ids):
        raise _leaves_out("further steps before or after its output layer")


def _leaves_out(what: str) -> ValueError:
    return ValueError(
        f"`head` leaves out the model's {what}. Pass the whole model and no `head`: it is split "
        "where that is exact. For a head of your own, pass the model inside a function: "
        "`lambda ids: model(ids)`."
    )


def _is_capped(head: Head, hidden: Array, soft_cap: float) -> bool:
    magnitude = max(float(np.abs(to_numpy(hidden)).max()), _MIN_MAGNITUDE)
    logits = head.predictions(hidden * (_LARGE_HIDDEN_STATE / magnitude))
    return bool(np.abs(to_numpy(logits)).max() <= soft_cap * (1 + _CAP_RTOL))


def _is_bare_linear(head: Head, hidden: Array) -> bool:
    """Whether `head` returns what one `Linear` makes of its input, be it from within a lambda."""
    torch = sys.modules["torch"]
    linear_outputs = []

    def note_output(module: object, args: tuple[Array, ...], output: Array) -> None:
        if isinstance(module, torch.nn.Linear) and torch.equal(args[0].float(), hidden.float()):
            linear_outputs.append(output.to(torch.float32, copy=True))

    with torch.nn.modules.module.register_module_forward_hook(note_output):
        logits = head.predictions(hidden)
    return any(torch.equal(output, logits.float()) for output in linear_outputs)
