"""How long an input a transformers model takes, and from which length on its positions change."""

from typing import Any, NamedTuple


class Limits(NamedTuple):
    """Lengths in tokens. None stands for no limit."""

    trained: int | None
    """The length that the model is made for."""
    positions: int | None
    """The longest input allowed: `trained`, or None if the model is made to go beyond that."""
    max_padded_length: int | None
    """A longer input changes the rotary embedding of all its positions, the early ones too."""

    def without(self, count: int) -> Limits:
        """Return what is left for the input if `count` positions are taken."""
        return Limits(*(None if limit is None else limit - count for limit in self))


def limits_of(model: Any, config: Any) -> Limits:
    trained = _declared_positions(config)
    if trained is None:
        return Limits(trained=None, positions=None, max_padded_length=None)
    trained = min([trained, *_position_table_sizes(model)])

    # ALiBi and recurrent models have no embedding of positions to run out of.
    is_unbounded = bool(getattr(config, "alibi", False)) or config.model_type == "rwkv"
    thresholds = []
    for rope in _rope_settings(config):
        original = rope.get("original_max_position_embeddings") or trained
        match rope.get("rope_type", rope.get("type")):
            case "linear" | "yarn":  # These stretch the positions once and for all.
                trained = max(trained, int(original * (rope.get("factor") or 1)))
            case "longrope":
                thresholds.append(original)
            case "dynamic":  # This is dynamic NTK scaling, which stretches them to fit the input.
                thresholds.append(trained)
                is_unbounded = True
    positions = None if is_unbounded else trained
    return Limits(trained, positions, max_padded_length=min(thresholds, default=None))


def _declared_positions(config: Any) -> int | None:
    for name in ("max_position_embeddings", "max_seq_len", "max_target_positions"):
        limit = getattr(config, name, None)
        if isinstance(limit, int):
            return limit if limit > 0 else None
    return None


def _position_table_sizes(model: Any) -> list[int]:
    """RoBERTa and its kin number their positions from after the padding id, so they have fewer."""
    sizes = []
    for name, module in model.named_modules():
        padding_id = getattr(module, "padding_idx", None)
        if name.endswith("position_embeddings") and padding_id is not None:
            sizes.append(module.num_embeddings - padding_id - 1)
    return sizes


def skips_padding_ids(model: Any) -> bool:
    """Whether a token's position is its place among the ids that are not the padding id."""
    return any(
        "position" in name and getattr(module, "padding_idx", None) is not None
        for name, module in model.named_modules()
    )


def _rope_settings(config: Any) -> list[dict[str, Any]]:
    """A configuration has one set of rotary settings, or a set for each type of layer."""
    rope = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    by_layer_type = [value for value in rope.values() if isinstance(value, dict)]
    return by_layer_type or [rope]
