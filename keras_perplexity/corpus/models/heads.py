"""A model's output layer: confirming one that was found, and checking one that was given."""

from collections.abc import Callable
from typing import Any

import numpy as np

from keras_perplexity._backends import Array
from keras_perplexity._backends.arrays import to_numpy
from keras_perplexity._fused.contract import Head
from keras_perplexity._fused.operands import build_logits, read_operands
from keras_perplexity.corpus.models import checks
from keras_perplexity.corpus.models import transformers_models as transformers
from keras_perplexity.lazy_logits import LazyLogits


def build(logits: LazyLogits) -> Array:
    return build_logits(Head(logits.soft_cap, logits.transposed, "float32"), read_operands(logits))


def agrees(own: Array, logits: LazyLogits) -> bool:
    """Whether `logits` stands for the model's own output."""
    a, b = (to_numpy(x).astype("float32") for x in (own, build(logits)))
    tolerance = 0.02 if checks.is_16_bits(own) else 2e-3
    return a.shape == b.shape and bool(np.abs(a - b).max() <= tolerance * np.abs(a).max())


def split_transformers(
    model: Any, probe: Callable[[], Array]
) -> tuple[LazyLogits, Callable[..., Array]] | None:
    """Return the head, and a function that runs a call of the model up to it, if that is exact.

    Args:
        probe: Runs the whole model on a few ids.
    """
    if (layer := transformers.linear_head(model)) is None:
        return None
    seen = []

    def amplify(hidden: Array) -> Array:
        """A cap shows only in large logits, which these few tokens may not have."""
        sizes = hidden.float() @ layer.weight[:512].float().T
        seen.append(hidden * (30 / float(sizes.std())))
        return seen[-1]

    with transformers.before(layer, amplify):
        own = probe()
    (hidden,) = seen
    settings = transformers.after_the_head(model)
    cap = next((value for name, value in settings.items() if "cap" in name), None)
    scales = [
        x for name, value in settings.items() if "cap" not in name for x in (value, 1 / value)
    ]
    for scale in (1, *scales):
        logits = LazyLogits(hidden * scale, layer.weight, layer.bias, cap, transposed=True)
        if agrees(own, logits):
            return logits, lambda call, scale=scale: transformers.hidden_states(layer, call) * scale
    return None


def check_given(model: Any, head: Callable[[Array], Array], hidden: Array) -> None:
    """Refuse a head that leaves out what the model says it does after its output layer."""
    if transformers.is_transformers(model):
        settings = transformers.after_the_head(model)
    else:
        cap = getattr(model, "final_logit_soft_cap", None)  # A KerasHub backbone.
        settings = {"final_logit_soft_cap": cap} if cap else {}
    for name, value in settings.items():
        if "cap" in name:
            large = hidden * (1e3 / max(float(np.abs(to_numpy(hidden)).max()), 1e-3))
            wrong = np.abs(to_numpy(head(large))).max() > 1.02 * value
        else:
            wrong = transformers.is_bare_product(head, hidden)
        if wrong:
            raise ValueError(
                f"`head` leaves out the model's {name}={value}, which caps or scales its logits. "
                "Pass the whole model and no `head`: it is split where that is exact."
            )
