"""What a transformers model says of itself, and how to stop it before its output layer."""

import contextlib
import inspect
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

from keras_perplexity._backends import Array

_AFTER_THE_HEAD = re.compile(r"logits?_(soft_?cap|scal)|(lm_head|output)_multiplier")


class _Stop(BaseException):
    """Carries the hidden states out of a call. No handler in the model should catch it."""


def is_transformers(model: Any) -> bool:
    return hasattr(getattr(model, "config", None), "get_text_config") and callable(model)


def options(model: Any) -> dict[str, Any]:
    """Nothing would read a cache of keys and values."""
    parameters = inspect.signature(getattr(model, "forward", model)).parameters.values()
    takes = any(p.name == "use_cache" or p.kind is p.VAR_KEYWORD for p in parameters)
    return {"use_cache": False} if takes else {}


def positions(model: Any) -> int | None:
    config = model.config.get_text_config()
    limit = getattr(config, "max_position_embeddings", getattr(config, "max_seq_len", None))
    if not isinstance(limit, int) or limit < 1:
        return None
    rope = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    if rope.get("rope_type", rope.get("type")) in ("linear", "yarn"):  # Stretched once and for all.
        original = rope.get("original_max_position_embeddings", limit)
        return max(limit, int(original * (rope.get("factor") or 1)))
    return limit


def after_the_head(model: Any) -> dict[str, float]:
    """The settings by which the whole model caps or scales its logits."""
    return {
        name: value
        for name, value in vars(model.config.get_text_config()).items()
        if _AFTER_THE_HEAD.search(name) and not re.search("attn|attention|router", name)
        if isinstance(value, int | float) and value not in (0, 1)
    }


def linear_head(model: Any) -> Any:
    """The output layer, if it is a plain product."""
    head = getattr(model, "get_output_embeddings", lambda: None)()
    return head if type(head) is sys.modules["torch"].nn.Linear else None


@contextlib.contextmanager
def before(head: Any, visit: Callable[[Array], Array]) -> Iterator[None]:
    """Let `visit` see, and replace, what the model hands its output layer."""
    with head.register_forward_pre_hook(lambda _, args: visit(*args)):
        yield


def hidden_states(head: Any, call: Callable[[], Any]) -> Array:
    def stop(hidden: Array) -> Array:
        raise _Stop(hidden)

    try:
        with before(head, stop):
            call()
    except _Stop as stopped:
        return stopped.args[0]
    raise RuntimeError("The model did not call its output layer.")


def is_bare_product(head: Callable[[Array], Array], rows: Array) -> bool:
    """Whether `head` only applies one `Linear`, be it from within a lambda."""
    torch, seen = sys.modules["torch"], []

    def note(module: Any, args: Any, output: Array) -> None:
        if isinstance(module, torch.nn.Linear) and torch.equal(args[0].float(), rows.float()):
            seen.append(output.to(torch.float32, copy=True))

    with torch.nn.modules.module.register_module_forward_hook(note):
        output = head(rows)
    return any(torch.equal(x, output.float()) for x in seen)
