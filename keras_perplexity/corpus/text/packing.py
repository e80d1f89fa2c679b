"""Finds the documents of a packed row, which holds several of them end to end.

Any of the fields in `fields.PACKING` may say where they start. Each function here returns the
boundaries: the indices, among the row's tokens without padding, at which a further document starts.
"""

import numpy as np

from keras_perplexity.corpus.text import fields
from keras_perplexity.corpus.text.fields import Fields


def find_boundaries(row: Fields, is_real: np.ndarray, labelled: np.ndarray | None) -> list[int]:
    """Return the boundaries on which all the row's fields agree.

    Args:
        is_real: For each id of the row, whether it is a token and not padding.
        labelled: For each token, whether it may be scored. None means that all may.
    """
    names = fields.present(row, fields.PACKING)
    if not names:
        return []

    first_name, *other_names = names
    boundaries = _read_boundaries(row, first_name, is_real)
    for name in other_names:
        if _read_boundaries(row, name, is_real) != boundaries:
            raise ValueError(
                f"`{first_name}` and `{name}` disagree on where the row's documents start. "
                "Remove the one that is wrong."
            )

    may_hide_padding = names == ["position_ids"] and not fields.present(row, fields.PADDING_MASKS)
    if boundaries and may_hide_padding:
        _refuse_unmasked_padding(boundaries, len(is_real), labelled)
    return boundaries


def _read_boundaries(row: Fields, name: str, is_real: np.ndarray) -> list[int]:
    if name == "seq_lengths":
        lengths = row[name]
        if fields.is_number(lengths):
            lengths = [lengths]
        return _from_lengths(fields.read_flat(lengths, name), name, is_real)
    if name == "cu_seq_lens_q":
        cumulative_lengths = fields.read_flat(row[name], name)
        return _from_lengths(np.diff(cumulative_lengths), name, is_real)

    values = fields.read_per_token(row, name, len(is_real))[is_real]
    if name == "seq_idx":
        return _from_document_numbers(values)
    return _from_positions(values, is_real)


def _from_document_numbers(document_numbers: np.ndarray) -> list[int]:
    last_tokens = np.flatnonzero(document_numbers[1:] != document_numbers[:-1])
    return (last_tokens + 1).tolist()


def _from_lengths(lengths: np.ndarray, name: str, is_real: np.ndarray) -> list[int]:
    """The lengths may count the row's padding or leave it out."""
    token_count = np.count_nonzero(is_real)
    are_counts = np.all((lengths >= 0) & (lengths % 1 == 0))
    if not are_counts or lengths.sum() not in (token_count, len(is_real)):
        raise ValueError(
            f"The lengths in `{name}` must add up to the row's {token_count} tokens. Received: "
            f"{lengths.tolist()}. If the row is padded, pass its `attention_mask`."
        )
    document_numbers = np.repeat(np.arange(len(lengths)), lengths.astype("int64"))
    if len(document_numbers) == len(is_real):
        document_numbers = document_numbers[is_real]
    return _from_document_numbers(document_numbers)


def _from_positions(positions: np.ndarray, is_real: np.ndarray) -> list[int]:
    """A document starts wherever the positions go back to their lowest.

    The first may start higher, as it does if the positions count padding on the left.
    """
    if len(positions) == 0:
        return []
    steps = np.diff(positions.astype("float64"))
    steps_if_padding_counts = np.diff(np.flatnonzero(is_real))
    continues_document = (steps == 1) | (steps == steps_if_padding_counts)
    boundaries = np.flatnonzero(~continues_document) + 1

    lowest = positions.min()
    jumps = boundaries[positions[boundaries] != lowest]
    if len(jumps) > 0:
        jump = jumps[0]
        raise ValueError(
            f"`position_ids` must count up by one, or restart at {lowest} where a document "
            f"starts. Received: {positions[jump]} after {positions[jump - 1]}. If the row is "
            "padded, pass its `attention_mask`."
        )
    return boundaries.tolist()


def _refuse_unmasked_padding(
    boundaries: list[int], length: int, labelled: np.ndarray | None
) -> None:
    """Padding repeats one position, so it looks like documents of one token at an end of the row.

    That does no harm if they are not scored.
    """
    lone_tokens = []
    if boundaries[0] == 1:
        lone_tokens.append(0)
    if boundaries[-1] == length - 1:
        lone_tokens.append(length - 1)
    if not lone_tokens:
        return
    if labelled is None or labelled[lone_tokens].any():
        raise ValueError(
            "By its `position_ids`, the row starts or ends with a document of one token, which "
            "may be padding. Pass its `attention_mask`, which is all 1 if there is no padding."
        )
