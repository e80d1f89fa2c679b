"""The fields of a row of ids: what the libraries call them, and which tokens they select.

A row is a mapping, as a tokenizer, a data set or a collator gives it. Beside the ids it may say
which tokens are padding and which are scored. `packing` reads where its documents start.
"""

import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from keras_perplexity._backends.arrays import as_array, is_float, is_integer, to_numpy, unbox

Fields = Mapping[str, Any]

# These are the names in transformers and in KerasHub.
IDS = ("input_ids", "token_ids")
PADDING_MASKS = ("attention_mask", "padding_mask")
# These are the names in `apply_chat_template` and in TRL.
SCORING_MASKS = ("assistant_masks", "completion_mask")
# TRL writes `seq_lengths`, and the `DataCollatorWithFlattening` of transformers the others.
PACKING = ("position_ids", "seq_lengths", "cu_seq_lens_q", "seq_idx")
# Only ids give these a meaning. That is not so for `labels`, which may be a classifier's.
ABOUT_TOKENS = (*SCORING_MASKS, "loss_mask", *PACKING)

# The label that transformers gives a token that is not scored.
_UNLABELLED = -100

HOW_TO_UNBATCH = (
    "If it is a batch, pass its rows without padding: `dataset.unbatch()`, "
    "`DataLoader(..., batch_size=None)` or `itertools.chain.from_iterable(batches)`."
)


def present(row: Fields, names: tuple[str, ...]) -> list[str]:
    """Return those of `names` that the row has. A data set fills a missing field with None."""
    return [name for name in names if name in row and row[name] is not None]


def name_of_ids(row: Fields) -> str | None:
    return next(iter(present(row, IDS)), None)


def is_number(value: Any) -> bool:
    """Whether `value` is one number. NaN is not, as pandas writes it for a missing text."""
    value = unbox(value)
    return isinstance(value, numbers.Number) and value == value


def read_flat(given: Any, name: str, *, allow_bool: bool = False) -> np.ndarray:
    """Return a sequence of numbers, or a batch of only one such, as an array of one axis."""
    if isinstance(given, bytes):
        return np.frombuffer(given, "uint8")
    if hasattr(given, "to_list"):  # A ragged tensor cannot be read as an array.
        given = given.to_list()
    array = to_numpy(as_array(given, name))
    if array.ndim == 2 and len(array) == 1:
        array = array[0]

    holds_numbers = is_integer(array) or is_float(array) or (allow_bool and array.dtype == bool)
    if array.ndim == 1 and holds_numbers:
        return array
    message = (
        f"Expected a flat sequence of {name}. Received: shape {array.shape} and dtype "
        f"{array.dtype}."
    )
    if array.ndim > 1:
        message += f" {HOW_TO_UNBATCH}"
    raise ValueError(message)


def read_per_token(row: Fields, name: str, length: int, *, allow_bool: bool = False) -> np.ndarray:
    """Return a field that has an entry for each of the row's `length` ids."""
    array = read_flat(row[name], name, allow_bool=allow_bool)
    if len(array) != length:
        raise ValueError(f"`{name}` has {len(array)} entries, but there are {length} ids.")
    return array


def real_tokens(row: Fields, length: int) -> np.ndarray:
    """Return, for each id of the row, whether it is a token and not padding."""
    is_real = _intersect_masks(row, PADDING_MASKS, length)
    if is_real is None:
        return np.ones(length, "bool")
    return is_real


def labelled_tokens(row: Fields, ids: np.ndarray, is_real: np.ndarray) -> np.ndarray | None:
    """Return, for each id, whether the labels and every mask let it be scored.

    Returns None if the row has neither labels nor such masks.
    """
    _refuse_loss_mask(row, is_real)
    is_selected = _intersect_masks(row, SCORING_MASKS, len(ids))
    has_label = _read_labels(row, ids, is_real)
    if is_selected is None:
        return has_label
    if has_label is None:
        return is_selected
    return is_selected & has_label


def refuse_sample_weights(row: Fields, given_weights: Any) -> None:
    """Refuse the weights of a Keras `(x, y, sample_weight)`, unless they only mask the padding."""
    if given_weights is None or is_number(given_weights):
        return
    weights = read_flat(given_weights, "sample_weight", allow_bool=True)
    is_real = real_tokens(row, len(weights))
    # Each weight belongs to the prediction of the next token.
    predicts_real_token = is_real[:-1] & is_real[1:]
    if np.any(weights[:-1][predicts_real_token] != 1):
        raise ValueError(
            "Its sample weights leave out or weigh some tokens. Pass only the mapping of inputs, "
            "with a `completion_mask` that is 1 at each token to score."
        )


def _intersect_masks(row: Fields, names: tuple[str, ...], length: int) -> np.ndarray | None:
    """Return where all the row's masks of these names are 1, or None if it has none."""
    intersection = None
    for name in present(row, names):
        mask = _read_mask(row, name, length)
        if intersection is None:
            intersection = mask
        else:
            intersection = intersection & mask
    return intersection


def _read_mask(row: Fields, name: str, length: int) -> np.ndarray:
    values = read_per_token(row, name, length, allow_bool=True)
    mask = values == 1
    if np.count_nonzero(mask) != np.count_nonzero(values):
        other_values = values[~mask & (values != 0)]
        raise ValueError(
            f"`{name}` must hold only 0 and 1. Received: {other_values[0]}. If it numbers the "
            "documents of a packed row, pass those numbers as `seq_idx`."
        )
    return mask


def _read_labels(row: Fields, ids: np.ndarray, is_real: np.ndarray) -> np.ndarray | None:
    """Return whether each id has a label, or None if the row has no label for each token."""
    given = row.get("labels")
    if given is None:
        return None
    is_class_label = isinstance(unbox(given), numbers.Number | str)
    if is_class_label:
        return None
    labels = read_per_token(row, "labels", len(ids))
    has_label = labels != _UNLABELLED
    if (is_real & has_label & (labels != ids)).any():
        raise ValueError(f"Each of `labels` must be the id at its own position, or {_UNLABELLED}.")
    return has_label


def _refuse_loss_mask(row: Fields, is_real: np.ndarray) -> None:
    """Libraries disagree on whether `loss_mask` marks a token or the position that predicts it."""
    if row.get("loss_mask") is None:
        return
    mask = _read_mask(row, "loss_mask", len(is_real))
    if not mask[is_real].all():
        raise ValueError(
            "`loss_mask` may mark the tokens to score, or the positions before them. Pass it as "
            "`completion_mask`, which is 1 at each token to score."
        )
