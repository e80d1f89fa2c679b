"""Reads what a model or a head returns, and names the cause if it is not what a corpus needs."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from keras_perplexity._backends import Array
from keras_perplexity._backends.arrays import is_float
from keras_perplexity._core.inputs import read_scores
from keras_perplexity.lazy_logits import LazyLogits

# The keys of transformers' outputs.
_LOGITS = "logits"
_HIDDEN_STATES = "last_hidden_state"

FORGOTTEN_HEAD = (
    "The model returns hidden states, not predictions. Pass the whole language model, or its "
    "output layer as `head`."
)


def read_predictions(
    output: Any, name: str, token_shape: tuple[int, ...], *, from_logits: bool
) -> Array:
    if isinstance(output, Mapping) and _LOGITS not in output and _HIDDEN_STATES in output:
        raise ValueError(FORGOTTEN_HEAD)
    output = _pick_tensor(output, _LOGITS, name, token_shape)
    predictions = read_scores(output, f"the output of {name}", from_logits=from_logits)
    _check_shape(predictions, name, token_shape)
    return predictions


def read_hidden_states(output: Any, name: str, token_shape: tuple[int, ...]) -> Array:
    if isinstance(output, Mapping) and _HIDDEN_STATES not in output and _LOGITS in output:
        raise ValueError("The model returns logits, so it needs no `head`.")
    output = _pick_tensor(output, _HIDDEN_STATES, name, token_shape)
    hidden = read_scores(output, f"the output of {name}", from_logits=False)
    _check_shape(hidden, name, token_shape)
    return hidden


def _pick_tensor(output: Any, key: str, name: str, token_shape: tuple[int, ...]) -> Any:
    if isinstance(output, Mapping) and key in output:
        output = output[key]
    if isinstance(output, LazyLogits):
        return output.build()
    # A list may hold the model's outputs, or be the one output as nested lists of numbers.
    is_list_of_outputs = isinstance(output, list) and len(output) > 0
    is_list_of_outputs = is_list_of_outputs and len(np.shape(output[0])) > len(token_shape)
    if is_list_of_outputs and len(output) == 1:
        return output[0]
    if is_list_of_outputs or isinstance(output, Mapping | tuple):
        raise ValueError(
            f"`{name}` must return one tensor, or a mapping with {key!r}. Received: a "
            f"{type(output).__name__}. Pick the right part: `lambda ids: model(ids)[0]`."
        )
    return output


def _check_shape(output: Array, name: str, token_shape: tuple[int, ...]) -> None:
    shape = tuple(output.shape)
    if shape[:-1] != token_shape or not is_float(output):
        raise ValueError(
            f"`{name}` must return a vector of floats for each position: shape {token_shape} and "
            f"one more axis. Received: shape {shape} and dtype {output.dtype}."
            + _likely_cause(shape, token_shape)
        )


def _likely_cause(shape: tuple[int, ...], token_shape: tuple[int, ...]) -> str:
    if len(token_shape) != 2 or not shape:  # Only a model is fed sequences, and a head is not.
        return ""
    rows, length = token_shape
    if shape[:-1] in [(rows,), (rows, 1)] and shape[:-1] != token_shape:
        return (
            " It seems to predict only after the last token. Give its recurrent layers "
            "`return_sequences=True`, and remove any pooling or `logits_to_keep`."
        )
    if len(shape) == 3 and shape[1] > length:
        extra = shape[1] - length
        return (
            f" It returns {extra} more positions than it is fed, as prompt tuning does for its "
            f"virtual tokens. If they come first, drop them: `logits[:, {extra}:]`."
        )
    return ""
