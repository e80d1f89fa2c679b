"""`BitsPerByte`."""

import math

import numpy as np
import pytest
from support import oracle
from support.helpers import assert_close, batch, every_mode, update

from keras_perplexity import BitsPerByte

SIZES = np.array([0, 1, 2, 3, 0, 5, 1, 1, 4, 2, 7])


@every_mode
def test_weighted_bits_over_weighted_bytes(mode):
    labels, logits = batch((6, 9))
    weights = np.random.default_rng(0).random((6, 9), "float32")
    labels[0, :2] = -100
    counted = (labels >= 0) & (SIZES[labels % 11] > 0)
    logits[~counted] = np.nan
    bits = (weights * oracle.nll(labels, logits, scored=counted)).sum() / math.log(2)
    metric = BitsPerByte(SIZES, True, -100)
    for part in (slice(0, 2), slice(2, 6)):
        update(mode, metric, labels[part], logits[part], weights[part])
    assert_close(metric.result(), bits / (weights * counted * SIZES[labels % 11]).sum())


def test_a_bad_label_is_not_taken_for_a_special_token():
    with pytest.raises(ValueError, match="y_true"):
        BitsPerByte(SIZES, True)([11], np.zeros((1, 11)))


def test_table_must_fit_the_vocabulary():
    with pytest.raises(ValueError, match="10 entries, but `y_pred` has 11"):
        BitsPerByte(SIZES[1:], True)(*batch())


@pytest.mark.parametrize("table", [[], [0, 0], [1, -1], [1.5], [[1]], 3, [math.nan], ["a"]])
def test_bad_tables(table):
    with pytest.raises(ValueError, match="token_bytes"):
        BitsPerByte(table)
