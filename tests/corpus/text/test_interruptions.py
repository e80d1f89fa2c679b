"""Whatever stops a run, its exception carries the report of the documents that are done."""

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
