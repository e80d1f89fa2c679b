"""Documents as users hold them give the clean form's report, or an error that says what to do.

The clean forms are a list of strings and a list of lists of ids. Most of this is the same on
every backend, so it runs only on NumPy.
"""

import glob
import io

import numpy as np
import pandas as pd
import pytest
from support.corpora import IDS, digits, evaluate
from support.helpers import framework, only

from keras_perplexity import compare

TEXTS = ["31 4", "", "15 92 65"]
ROWS = [[3, 1, 4, 1, 5], [9, 2, 6]]
PADDED_ROWS = [[3, 1, 4, 1, 5], [0, 0, 9, 2, 6]]
PADDING_MASK = [[1, 1, 1, 1, 1], [0, 0, 1, 1, 1]]
PADDED_BATCH = {"input_ids": PADDED_ROWS, "attention_mask": PADDING_MASK}
BOS_ID = 12  # It is no digit, so no text holds it.
UNLABELLED = -100  # The label that transformers gives a position that is not to be scored.


def score(documents, bos_token_id=BOS_ID, **options):
    return evaluate(documents, tokenizer=digits, bos_token_id=bos_token_id, **options)


# Text in memory.


def as_series(texts):
    """The index does not start at 0, as after a data frame was filtered."""
    return pd.Series(texts, index=[7, 8, 9])


def as_rows_with_a_class_label(texts):
    return [{"text": text, "labels": 1} for text in texts]


def as_text_streams(texts):
    return [io.StringIO(text) for text in texts]


def as_byte_streams_with_a_byte_order_mark(texts):
    return [io.BytesIO(text.encode("utf-8-sig")) for text in texts]


@only("numpy")
@pytest.mark.parametrize(
    "convert",
    [
        as_series,
        as_rows_with_a_class_label,
        as_text_streams,
        as_byte_streams_with_a_byte_order_mark,
    ],
)
def test_each_form_of_text_gives_the_report_of_plain_strings(convert):
    documents = convert(TEXTS)

    assert score(documents) == score(TEXTS)


# Text in files.


@pytest.fixture
def paths(tmp_path):
    """A file for each of `TEXTS`. The first two begin with a byte order mark."""
    encodings = ["utf-8-sig", "utf-8-sig", "utf-8"]
    paths = [tmp_path / f"{index}.txt" for index in range(len(TEXTS))]
    for path, text, encoding in zip(paths, TEXTS, encodings, strict=True):
        path.write_text(text, encoding=encoding)
    return paths


@only("numpy")
def test_paths_give_the_report_of_their_text(paths):
    assert score(paths) == score(TEXTS)


@only("numpy")
def test_a_lone_path_is_one_document(paths):
    assert score(paths[0]) == score(TEXTS[0])


@only("numpy")
def test_an_open_file_is_read_and_left_open(paths):
    with paths[0].open(encoding="utf-8") as file:
        report = score([file])

        assert report == score(TEXTS[0])
        assert file.seek(0) == 0


@only("numpy")
@pytest.mark.parametrize("form", ["one file", "the result of glob", "a folder"])
def test_names_of_files_as_strings_are_refused(form, paths, tmp_path):
    names = {
        "one file": str(paths[0]),
        "the result of glob": glob.glob(f"{tmp_path}/*"),
        "a folder": str(tmp_path),
    }

    with pytest.raises(ValueError, match=r"pathlib\.Path"):
        score(names[form])


@only("numpy")
def test_the_name_of_a_file_is_scored_when_it_is_marked_as_text(paths):
    report = score([{"text": str(paths[0])}])

    assert report.words == 1


@only("numpy")
def test_one_text_among_others_may_be_the_name_of_a_file(paths):
    report = score([str(paths[0]), "12"])

    assert len(report.documents) == 2


@only("numpy")
@pytest.mark.usefixtures("paths")
def test_the_path_of_a_folder_is_refused(tmp_path):
    with pytest.raises(ValueError, match="is a folder"):
        score(tmp_path)


# Ids.

FORMS_OF_IDS = {
    "a column": {"input_ids": ROWS},
    "a padded batch": PADDED_BATCH,
    "a list of padded batches": [
        {"input_ids": np.array(PADDED_ROWS), "attention_mask": np.array(PADDING_MASK)}
    ],
    "a batch of KerasHub": {
        "token_ids": np.array(PADDED_ROWS),
        "padding_mask": np.array(PADDING_MASK, dtype=bool),
    },
    "rows with labels and text": [{"input_ids": row, "labels": row, "text": "1"} for row in ROWS],
    "a series": pd.Series(ROWS),
}


@only("numpy")
@pytest.mark.parametrize("form", FORMS_OF_IDS)
def test_each_form_of_ids_gives_the_report_of_plain_lists(form):
    assert score(FORMS_OF_IDS[form]) == score(ROWS)


@only("numpy")
def test_a_reader_may_reuse_its_buffer():
    rows = [IDS[:3], IDS[3:6]]

    def read_into_one_buffer():
        buffer = np.zeros(3, "int32")
        for row in rows:
            buffer[:] = row
            yield buffer

    assert evaluate(read_into_one_buffer()) == evaluate(rows)


# Labels.

LABELLED_POSITIONS = np.array([2, 6, 7])
with_and_without_bos = pytest.mark.parametrize("bos_token_id", [None, BOS_ID])


def partly_labelled_row():
    is_labelled = np.isin(np.arange(len(IDS)), LABELLED_POSITIONS)
    return {"input_ids": IDS, "labels": np.where(is_labelled, IDS, UNLABELLED)}


@only("numpy")
@with_and_without_bos
def test_only_labelled_positions_are_scored(bos_token_id):
    whole = score([IDS], bos_token_id=bos_token_id, keep_tokens=True)
    # Count from the end, because without a BOS the first token has no loss.
    positions_from_the_end = LABELLED_POSITIONS - len(IDS)
    expected_nll = whole.documents[0].token_nll[positions_from_the_end].sum()

    report = score([partly_labelled_row()], bos_token_id=bos_token_id, keep_tokens=True)

    assert report.documents[0].token_ids.tolist() == [4, 2, 6]
    assert report.nll == pytest.approx(expected_nll)


@only("numpy")
@with_and_without_bos
def test_the_same_ids_with_other_labels_are_another_document(bos_token_id):
    whole = score([IDS], bos_token_id=bos_token_id, keep_tokens=True)
    part = score([partly_labelled_row()], bos_token_id=bos_token_id, keep_tokens=True)

    with pytest.raises(ValueError, match="different documents"):
        compare(part, whole)


# The containers of the frameworks.

reads_tf_data = only("tensorflow", "jax")


@pytest.fixture
def tf():
    import tensorflow

    return tensorflow


@reads_tf_data
def test_a_tf_dataset_of_strings_is_read(tf):
    dataset = tf.data.Dataset.from_tensor_slices(TEXTS)

    assert score(dataset) == score(TEXTS)


@reads_tf_data
def test_a_tf_dataset_of_batches_of_strings_is_read(tf):
    dataset = tf.data.Dataset.from_tensor_slices(TEXTS).batch(2)

    assert score(dataset) == score(TEXTS)


@reads_tf_data
def test_a_tf_dataset_of_rows_with_text_is_read(tf):
    dataset = tf.data.Dataset.from_tensor_slices(TEXTS).map(lambda text: {"text": text})

    assert score(dataset) == score(TEXTS)


@reads_tf_data
def test_a_tensor_of_strings_is_read(tf):
    assert score(tf.constant(TEXTS)) == score(TEXTS)


@reads_tf_data
def test_a_ragged_tensor_of_ids_is_read(tf):
    assert score(tf.ragged.constant(ROWS)) == score(ROWS)


@reads_tf_data
def test_a_tf_dataset_of_single_ids_is_one_document(tf):
    dataset = tf.data.Dataset.from_tensor_slices(IDS)

    assert score(dataset) == score(IDS)


@reads_tf_data
def test_a_tf_dataset_of_padded_batches_with_a_mask_is_read(tf):
    dataset = tf.data.Dataset.from_tensor_slices(PADDED_BATCH).batch(2)

    assert score(dataset) == score(ROWS)


@reads_tf_data
def test_a_tf_dataset_of_padded_batches_without_a_mask_is_refused(tf):
    dataset = tf.data.Dataset.from_tensor_slices(PADDED_ROWS).batch(2)

    with pytest.raises(ValueError, match="unbatch"):
        score(dataset)


@only("torch")
def test_a_data_loader_that_does_not_batch_is_read():
    loader = framework.utils.data.DataLoader(TEXTS, batch_size=None)

    assert score(loader) == score(TEXTS)


@only("torch")
@pytest.mark.parametrize(
    "dataset",
    [
        pytest.param(TEXTS, id="strings"),
        pytest.param([IDS, IDS], id="lists of ids"),
        pytest.param([{"input_ids": IDS, "attention_mask": [1] * len(IDS)}] * 2, id="rows of ids"),
        pytest.param([{"text": text} for text in TEXTS], id="rows of text"),
    ],
)
def test_a_data_loader_that_batches_is_refused(dataset):
    loader = framework.utils.data.DataLoader(dataset, batch_size=2)

    with pytest.raises(ValueError, match="batch_size=None"):
        score(loader)


# What is ambiguous or broken.


@only("numpy")
@pytest.mark.parametrize(
    ("documents", "message"),
    [
        pytest.param(pd.DataFrame({"text 1": TEXTS}), "Pick a column", id="a whole table"),
        pytest.param(pd.Series([None, "12"]), "Document 0: .*dropna", id="a missing first text"),
        pytest.param(
            pd.Series(["12", None], dtype="string"),
            "Document 1: .*dropna",
            id="a missing text in a string column",
        ),
        pytest.param(
            [{"content": "12"}], r"Pick the right field.*\['content'\]", id="an unknown field"
        ),
        pytest.param(
            [{"input_ids": IDS, "labels": [*IDS[1:], UNLABELLED]}],
            "its own position",
            id="labels that are already shifted",
        ),
        pytest.param(
            [{"input_ids": IDS, "attention_mask": [1]}],
            "has 1 entries",
            id="a mask of another length",
        ),
    ],
)
def test_unclear_documents_are_refused_with_the_cause(documents, message):
    with pytest.raises(ValueError, match=message):
        score(documents)


@only("numpy")
def test_a_lone_keras_example_is_one_document():
    example = ({"token_ids": np.array(IDS)}, np.roll(IDS, -1), np.ones(len(IDS), int))

    assert evaluate(example) == evaluate([example])


@only("numpy")
def test_a_column_of_a_filtered_table_gives_its_rows():
    column = pd.Series([IDS, IDS[::-1]], index=[4, 9])

    assert evaluate({"input_ids": column}) == evaluate([IDS, IDS[::-1]])


@only("numpy")
def test_a_row_whose_ids_are_missing_is_read_as_its_text():
    row = {"text": "3141", "input_ids": None}

    assert evaluate([row], tokenizer=digits) == evaluate(["3141"], tokenizer=digits)


@only("numpy")
def test_a_padding_function_may_make_no_token_of_the_first_document():
    def padded_digits(text):
        ids = [12, *digits(text)]
        return ids + [0] * (16 - len(ids))

    texts = ["...", "3141", "59"]

    report = evaluate(texts, tokenizer=padded_digits)

    assert [document.tokens for document in report.documents] == [0, 4, 2]
