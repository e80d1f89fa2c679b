"""An eager kernel as one opaque step of a graph that torch compiles."""

import torch

from keras_perplexity import _routes
from keras_perplexity._backends import Array, backend


# Without the tag, the compiler gives each call a copy of logits that it has computed.
@torch.library.custom_op(
    "keras_perplexity::row_sums", mutates_args=(), tags=[torch.Tag.flexible_layout]
)
def row_sums(
    scores: torch.Tensor, labels: torch.Tensor, scored: torch.Tensor, from_logits: bool, dtype: str
) -> torch.Tensor:
    """The layout is known only now, so this goes back to the table, as an eager call."""
    route = _routes.choose(_routes.facts_of(scores, from_logits, dtype, traced=False))
    return backend.run(_routes.row_sums, route, scores, labels, scored, from_logits, dtype)


@row_sums.register_fake
def _(scores: Array, labels: Array, scored: Array, from_logits: bool, dtype: str) -> Array:
    return scores.new_empty((3, *labels.shape), dtype=getattr(torch, dtype))
