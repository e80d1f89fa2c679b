"""Whatever stops a run, its exception carries the report of the documents that are done."""

import io
import itertools
import re

import numpy as np
import pytest
from support.corpora import CHECK_CALLS, IDS, V, bigram, evaluate
from support.helpers import only

BATCH_SIZE = 4
OPTIONS = {"context_length": 32, "batch_size": BATCH_SIZE, "keep_tokens": True}
# A window waits several batches for others of its length, and no later document can be reported
# until it has run. So this many windows may have been fed in vain.
MOST_WINDOWS_LOST = 12 * BATCH_SIZE
# A resumed run groups its windows otherwise, which may change how float32 rounds.
REGROUPING_RTOL = 1e-6
UNKNOWN_ID = 99


class FailingModel:
    """Answers as `model` does for a number of calls, and then raises."""

    def __init__(self, model, error_type, good_calls):
        self.model = model
        self.error_type = error_type
        self.good_calls = good_calls
        self.batch_sizes = []

    def __call__(self, ids):
        if len(self.batch_sizes) >= self.good_calls:
            raise self.error_type
        self.batch_sizes.append(len(ids))
        return self.model(ids)


def one_short_document_and_many_long_ones():
    """The short one finds no other of its length, so it must not wait for a full batch."""
    rng = np.random.default_rng(0)
    documents = [IDS[:3]]
    for _ in range(150):
        length = rng.integers(20, 90)
        documents.append(rng.integers(V, size=length))
    return documents


@pytest.mark.parametrize("error_type", [KeyboardInterrupt, RuntimeError])
def test_an_interrupted_run_keeps_its_work_and_can_be_resumed(error_type):
    documents = one_short_document_and_many_long_ones()
    model = bigram(V)
    failing_model = FailingModel(model, error_type, good_calls=60)
    uninterrupted = evaluate(documents, model, **OPTIONS)

    with pytest.raises(error_type, match="partial_report") as caught:
        evaluate(documents, failing_model, **OPTIONS)
    partial = caught.value.partial_report
    remaining_documents = documents[len(partial.documents) :]
    resumed = partial.merge(evaluate(remaining_documents, model, **OPTIONS))

    windows_fed = sum(failing_model.batch_sizes[CHECK_CALLS:])
    windows_kept = len(partial.columns["window_nll"])
    assert windows_kept >= windows_fed - MOST_WINDOWS_LOST
    for name, expected in uninterrupted.columns.items():
        np.testing.assert_allclose(resumed.columns[name], expected, rtol=REGROUPING_RTOL)


@only("numpy")
def test_a_bad_document_loses_none_before_it():
    good_documents = [[3, 1, 4, 1, 5], [9, 2, 6]]

    with pytest.raises(ValueError, match="Document 2") as caught:
        evaluate([*good_documents, [UNKNOWN_ID], IDS])

    assert caught.value.partial_report == evaluate(good_documents)


@only("numpy")
def test_a_bad_first_document_leaves_no_partial_report():
    with pytest.raises(ValueError, match="Document 0") as caught:
        evaluate([[UNKNOWN_ID]])

    assert caught.value.partial_report is None


# Following the advice in the exception's note.

ROW_COUNT = 60
PART_LENGTHS = [9, 3, 14]
ONE_WINDOW_AT_A_TIME = {"context_length": 8, "batch_size": 1, "keep_tokens": True}
# Consecutive calls end the run at each of the five windows of an item.
at_each_window_of_an_item = pytest.mark.parametrize("good_calls", range(30, 35))


def random_parts(rng):
    return [rng.integers(V, size=length) for length in PART_LENGTHS]


def packed_rows():
    rng = np.random.default_rng(0)
    rows = []
    for _ in range(ROW_COUNT):
        rows.append({"input_ids": np.concatenate(random_parts(rng)), "seq_lengths": PART_LENGTHS})
    return rows


def columns_of_packed_rows():
    rows = packed_rows()
    return {
        "input_ids": [row["input_ids"] for row in rows],
        "seq_lengths": [row["seq_lengths"] for row in rows],
    }


def padded_batches():
    rng = np.random.default_rng(0)
    mask = np.arange(max(PART_LENGTHS)) < np.array(PART_LENGTHS)[:, None]
    batches = []
    for _ in range(ROW_COUNT):
        batches.append({"input_ids": rng.integers(V, size=mask.shape), "attention_mask": mask})
    return batches


def interrupt(documents, good_calls, model=bigram(V), **options):
    """Return the exception of a run that Ctrl-C ends."""
    failing_model = FailingModel(model, KeyboardInterrupt, good_calls)
    with pytest.raises(KeyboardInterrupt) as caught:
        evaluate(documents, failing_model, **ONE_WINDOW_AT_A_TIME, **options)
    return caught.value


def finish(documents, model=bigram(V), **options):
    return evaluate(documents, model, **ONE_WINDOW_AT_A_TIME, **options)


def remaining_as_advised(error, documents):
    """Run the code that the exception's note gives for the remaining documents."""
    code = re.search(r"evaluate `(.*?)`", error.__notes__[-1])[1]
    return eval(code, {"itertools": itertools, "documents": documents})


def assert_same_columns(report, expected):
    assert report.columns.keys() == expected.columns.keys()
    for name, values in expected.columns.items():
        np.testing.assert_allclose(report.columns[name], values, rtol=REGROUPING_RTOL)


@only("numpy")
@at_each_window_of_an_item
@pytest.mark.parametrize("make_corpus", [packed_rows, columns_of_packed_rows, padded_batches])
def test_the_advice_resumes_a_corpus_whose_items_hold_several_documents(make_corpus, good_calls):
    documents = make_corpus()
    error = interrupt(documents, good_calls)

    rest = finish(remaining_as_advised(error, documents))

    assert_same_columns(error.partial_report.merge(rest), finish(documents))


@only("numpy")
def test_the_advice_counts_the_prompts_apart_from_the_batches():
    documents = padded_batches()
    prompts = [[index % V] for index in range(ROW_COUNT * len(PART_LENGTHS))]
    error = interrupt(documents, good_calls=30, prompts=prompts)
    prompts_done = int(re.search(r"the first (\d+) prompts", error.__notes__[-1])[1])

    rest = finish(remaining_as_advised(error, documents), prompts=prompts[prompts_done:])

    assert_same_columns(error.partial_report.merge(rest), finish(documents, prompts=prompts))


@only("numpy")
def test_the_advice_leaves_a_shared_prompt_alone():
    error = interrupt(packed_rows(), good_calls=30, prompts=IDS)

    assert "prompts" not in error.__notes__[-1]


@only("numpy")
def test_the_advice_resumes_the_lines_of_a_binary_file():
    content = "".join(f"line {index}\r\n" for index in range(ROW_COUNT)).encode()
    options = {"model": bigram(256), "tokenizer": str.encode}
    error = interrupt(io.BytesIO(content), good_calls=30, **options)
    assert "again in text mode" in error.__notes__[-1]
    reopened = io.TextIOWrapper(io.BytesIO(content), encoding="utf-8")

    rest = finish(remaining_as_advised(error, reopened), **options)

    assert_same_columns(error.partial_report.merge(rest), finish(io.BytesIO(content), **options))


@only("numpy")
def test_a_bad_part_of_a_packed_row_loses_no_row_before_it():
    good_row = {"input_ids": IDS, "seq_lengths": [5, 3]}
    bad_row = {"input_ids": [1, 2, 3, UNKNOWN_ID], "seq_lengths": [2, 2]}

    with pytest.raises(ValueError, match=r"Document 3 \(in row 1\)") as caught:
        evaluate([good_row, bad_row])

    assert caught.value.partial_report == evaluate([good_row])
