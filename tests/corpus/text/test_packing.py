"""The parts of a packed row are documents, which never see each other."""

import numpy as np
import pytest
from support.corpora import V, evaluate
from support.helpers import only

pytestmark = only("numpy")

BOS_ID = 12
UNLABELLED = -100
PARTS = [[3, 1, 4], [1, 5, 9, 2, 6, 5], [3, 5]]
PACKED = [3, 1, 4, 1, 5, 9, 2, 6, 5, 3, 5]
POSITIONS = [0, 1, 2, 0, 1, 2, 3, 4, 5, 0, 1]

PACKING_FIELDS = {
    "position_ids": {"position_ids": POSITIONS},
    "positions that start at 2": {"position_ids": np.add(POSITIONS, 2)},
    "unsigned positions": {"position_ids": np.array(POSITIONS, "uint8")},
    "a first part that began in an earlier row": {"position_ids": [7, 8, 9, *POSITIONS[3:]]},
    "seq_lengths": {"seq_lengths": [3, 6, 2]},
    "both": {"position_ids": POSITIONS, "seq_lengths": [3, 6, 2]},
}


def score(documents, **options):
    return evaluate(documents, bos_token_id=BOS_ID, **options)


@pytest.mark.parametrize("form", PACKING_FIELDS)
@pytest.mark.parametrize("bos_token_id", [None, BOS_ID])
def test_a_packed_row_gives_the_report_of_its_parts(form, bos_token_id):
    row = {"input_ids": PACKED, **PACKING_FIELDS[form]}

    assert evaluate(row, bos_token_id=bos_token_id) == evaluate(PARTS, bos_token_id=bos_token_id)


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({}, id="position_ids"),
        pytest.param({"return_position_ids": False, "return_seq_idx": True}, id="seq_idx"),
        pytest.param(
            {"return_position_ids": False, "return_flash_attn_kwargs": True}, id="cu_seq_lens_q"
        ),
    ],
)
@pytest.mark.parametrize("in_a_data_set", [False, True], ids=["alone", "in a data set"])
def test_the_flattening_collator_of_transformers_is_undone(options, in_a_data_set):
    from transformers import DataCollatorWithFlattening

    collator = DataCollatorWithFlattening(return_tensors="np", **options)
    batch = collator([{"input_ids": part} for part in PARTS])
    documents = [batch] if in_a_data_set else batch

    assert evaluate(documents) == evaluate(PARTS)


@pytest.mark.parametrize("seed", range(10))
def test_a_packed_padded_and_masked_row_gives_the_report_of_its_parts(seed):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(1, 8, size=5)
    padding = rng.integers(3, size=2)  # On the left and on the right.
    parts = []
    for length in lengths:
        ids = rng.integers(V, size=length)
        parts.append({"input_ids": ids, "completion_mask": rng.integers(2, size=length)})

    def pack(arrays):
        return np.pad(np.concatenate(arrays), padding)

    row = {
        "input_ids": pack([part["input_ids"] for part in parts]),
        "completion_mask": pack([part["completion_mask"] for part in parts]),
        "position_ids": pack([np.arange(length) for length in lengths]),
        "attention_mask": pack([np.ones(length) for length in lengths]),
        "seq_lengths": lengths,
    }

    assert score([row]) == score(parts)


@pytest.mark.parametrize(
    "positions",
    [
        pytest.param([[1, 1, 0, 1, 2], [0, 1, 2, 3, 4]], id="as generate fills them"),
        pytest.param([[0, 0, 0, 1, 2], [0, 1, 2, 3, 4]], id="zeros in the padding"),
        pytest.param([[0, 1, 2, 3, 4]], id="one row for all"),
        pytest.param([0, 1, 2, 3, 4], id="flat for all"),
    ],
)
def test_the_positions_of_left_padding_start_no_document(positions):
    batch = {
        "input_ids": [[0, 0, 3, 1, 4], [1, 5, 9, 2, 6]],
        "attention_mask": [[0, 0, 1, 1, 1], [1, 1, 1, 1, 1]],
        "position_ids": positions,
    }

    assert score(batch) == score([[3, 1, 4], [1, 5, 9, 2, 6]])


def test_positions_may_count_the_padding_inside_a_row():
    row = {"input_ids": [3, 0, 1, 4], "attention_mask": [1, 0, 1, 1], "position_ids": [0, 1, 2, 3]}

    assert score(row) == score([3, 1, 4])


def test_padding_without_a_mask_is_harmless_if_it_has_no_labels():
    row = {
        "input_ids": [*PACKED, 0, 0],
        "position_ids": [*POSITIONS, 0, 0],
        "labels": [*PACKED, UNLABELLED, UNLABELLED],
    }

    assert score(row).nll == score(PARTS).nll


def test_a_shared_prompt_comes_before_each_part():
    row = {"input_ids": PACKED, "position_ids": POSITIONS}

    assert score([row], prompts=[7, 8]) == score(PARTS, prompts=[7, 8])


@pytest.mark.parametrize("prompt_count", [1, len(PARTS)], ids=["for each row", "for each part"])
def test_packed_rows_take_no_prompts_of_their_own(prompt_count):
    row = {"input_ids": PACKED, "position_ids": POSITIONS}

    with pytest.raises(ValueError, match="Packed rows take only one for all"):
        score([row], prompts=[[7, 8]] * prompt_count)


def test_a_packed_prompt_is_refused():
    with pytest.raises(ValueError, match="A prompt must be one sequence"):
        score(PARTS, prompts={"input_ids": PACKED, "position_ids": POSITIONS})


@pytest.mark.parametrize(
    ("packing", "message"),
    [
        pytest.param({"position_ids": [0, 1, 5, 6, 7]}, "5 after 1", id="a gap"),
        pytest.param({"position_ids": [0, 1, 2, 1, 2]}, "1 after 2", id="a branch"),
        pytest.param({"position_ids": [1, 1, 0, 1, 2]}, "attention_mask", id="ones on the left"),
        pytest.param({"position_ids": [0, 0, 0, 1, 2]}, "may be padding", id="zeros on the left"),
        pytest.param({"position_ids": [0, 1, 2, 0, 0]}, "may be padding", id="zeros on the right"),
        pytest.param({"seq_lengths": [2, 2]}, "add up", id="too few tokens"),
        pytest.param({"seq_lengths": [6, -1]}, "add up", id="a negative length"),
        pytest.param(
            {"seq_lengths": [2, 3], "position_ids": [0, 1, 2, 0, 1]}, "disagree", id="a conflict"
        ),
    ],
)
def test_unclear_packing_is_refused_with_the_cause(packing, message):
    with pytest.raises(ValueError, match=message):
        score([{"input_ids": [3, 1, 4, 1, 5], **packing}])
