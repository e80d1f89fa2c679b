"""`BitsPerByte`: the loss in bits, divided by the length of the scored tokens in bytes."""

import math

import numpy as np
import pytest
from support import oracle
from support.helpers import assert_close, batch, every_mode, update

from keras_perplexity import BitsPerByte

# Tokens 0 and 4 are special tokens. They stand for no text, so they are not scored.
TOKEN_BYTES = np.array([0, 1, 2, 3, 0, 5, 1, 1, 4, 2, 7])
VOCAB_SIZE = len(TOKEN_BYTES)
MASK_ID = -100


@every_mode
def test_the_result_is_weighted_bits_over_weighted_bytes(mode):
    labels, logits = batch(shape=(6, 9), vocabulary=VOCAB_SIZE)
    weights = np.random.default_rng(0).random(labels.shape, dtype="float32")
    label_bytes = TOKEN_BYTES[labels]
    labels[0, :2] = MASK_ID
    scored = (labels != MASK_ID) & (label_bytes > 0)
    logits[~scored] = np.nan
    metric = BitsPerByte(TOKEN_BYTES, from_logits=True, mask_token_id=MASK_ID)

    update(mode, metric, labels[:2], logits[:2], weights[:2])
    update(mode, metric, labels[2:], logits[2:], weights[2:])

    total_nats = (weights * oracle.nll(labels, logits, scored=scored)).sum()
    total_bits = total_nats / math.log(2)
    total_bytes = (weights * label_bytes)[scored].sum()
    assert_close(metric.result(), total_bits / total_bytes)


def test_a_label_past_the_end_is_not_taken_for_a_special_token():
    metric = BitsPerByte(TOKEN_BYTES, from_logits=True)
    logits = np.zeros((1, VOCAB_SIZE))

    with pytest.raises(ValueError, match="y_true"):
        metric([VOCAB_SIZE], logits)


def test_a_table_shorter_than_the_vocabulary_is_refused():
    labels, logits = batch(vocabulary=VOCAB_SIZE)
    metric = BitsPerByte(TOKEN_BYTES[1:], from_logits=True)

    with pytest.raises(ValueError, match="10 entries, but `y_pred` has 11"):
        metric(labels, logits)


@pytest.mark.parametrize(
    "token_bytes",
    [
        pytest.param([], id="empty"),
        pytest.param([0, 0], id="all zero"),
        pytest.param([1, -1], id="negative"),
        pytest.param([1.5], id="fraction"),
        pytest.param([[1]], id="nested"),
        pytest.param(3, id="scalar"),
        pytest.param([math.nan], id="NaN"),
        pytest.param(["a"], id="string"),
    ],
)
def test_a_table_that_holds_no_byte_lengths_is_refused(token_bytes):
    with pytest.raises(ValueError, match="token_bytes"):
        BitsPerByte(token_bytes)
