"""The model, the data and the checks that the scripts `on_*.py` share.

However a batch is spread over replicas, the results must be those of one device. The data are
padded unevenly, so a mean of the replicas' means would be wrong.
"""

from typing import NamedTuple

import keras
import numpy as np
from support import oracle
from support.helpers import array, assert_close

from keras_perplexity import BitsPerByte, FusedHead, Perplexity, TokenCrossentropy
from keras_perplexity._kernels import routing

VOCAB_SIZE = 64
LENGTH = 6
PAD_ID = 0
BYTES_PER_TOKEN = 2
LEARNING_RATE = 0.5

# Replicas add float32 values in their own order, and training carries that rounding forward.
TRAINING_RTOL = 1e-5
# A weight can end up near zero, where its rounding error is not small in relative terms.
WEIGHT_ATOL = 1e-6

# There are two batches of four sequences. The second half of the first has nothing to score.
REAL_LENGTHS = np.array([6, 3, 0, 0, 1, 1, 6, 5])
BATCH_SIZE = 4
FIRST_BATCH = slice(0, BATCH_SIZE)
SECOND_BATCH = slice(BATCH_SIZE, 2 * BATCH_SIZE)
BATCHES = [FIRST_BATCH, SECOND_BATCH]
ALL_SEQUENCES = slice(None)

rng = np.random.default_rng(0)
IS_REAL = np.arange(LENGTH) < REAL_LENGTHS[:, None]
IDS = rng.integers(1, VOCAB_SIZE, size=IS_REAL.shape, dtype="int32")
LABELS = rng.integers(1, VOCAB_SIZE, size=IS_REAL.shape, dtype="int32")
LABELS[~IS_REAL] = PAD_ID
SAMPLE_WEIGHTS = rng.uniform(0.5, 2, size=IS_REAL.shape).astype("float32")
SAMPLE_WEIGHTS[~IS_REAL] = 0

# The model's logits are rows of this table, so the oracle can take the same training steps.
LOGIT_TABLE = rng.standard_normal((VOCAB_SIZE, VOCAB_SIZE)).astype("float32")
LOGITS = LOGIT_TABLE[IDS]

# This is the whole data set, as the arguments of `evaluate` and `fit`.
ARRAY_DATA = {"x": IDS, "y": LABELS, "sample_weight": SAMPLE_WEIGHTS, "batch_size": BATCH_SIZE}


class Outcome(NamedTuple):
    """What a model shows after both batches."""

    logs: dict
    weights: list


def always_in_blocks():
    """Return a context in which `FusedHead` works in blocks, even on input as small as ours."""
    return routing.using(first="blocks")


def masked_perplexity():
    return Perplexity(from_logits=True, mask_token_id=PAD_ID)


def exact_perplexity(sequences):
    """Return the oracle's weighted perplexity of these sequences, before any training."""
    return oracle.perplexity(LABELS[sequences], LOGITS[sequences], SAMPLE_WEIGHTS[sequences])


def build_table_model(perplexity=None):
    """Return a compiled model. Pass `perplexity` to keep hold of its weighted metric."""
    if perplexity is None:
        perplexity = masked_perplexity()
    table = keras.layers.Embedding(VOCAB_SIZE, VOCAB_SIZE, name="table")
    model = keras.Sequential([keras.Input((LENGTH,), dtype="int32"), table])
    table.embeddings.assign(LOGIT_TABLE)

    token_bytes = [BYTES_PER_TOKEN] * VOCAB_SIZE
    bits_per_byte = BitsPerByte(token_bytes, from_logits=True, mask_token_id=PAD_ID)
    model.compile(
        optimizer=keras.optimizers.SGD(LEARNING_RATE),
        loss=TokenCrossentropy(mask_token_id=PAD_ID),
        metrics=[Perplexity(from_logits=True, name="unweighted")],
        weighted_metrics=[perplexity, bits_per_byte],
    )
    return model


def oracle_outcome(*, learning_rate):
    """Take the table model through both batches, in float64 and on one device."""
    table = LOGIT_TABLE.astype("float64")
    batch_logits = []
    batch_losses = []
    for sequences in BATCHES:
        ids = IDS[sequences]
        labels = LABELS[sequences]
        logits = table[ids]
        loss_weights = SAMPLE_WEIGHTS[sequences] / IS_REAL[sequences].sum()
        loss = np.sum(loss_weights * oracle.nll(labels, logits))
        gradient = oracle.gradient(labels, logits, loss_weights)
        np.add.at(table, ids, -learning_rate * gradient)
        batch_logits.append(logits)
        batch_losses.append(loss)

    all_logits = np.concatenate(batch_logits)
    perplexity = oracle.perplexity(LABELS, all_logits, weights=SAMPLE_WEIGHTS)
    logs = {
        "loss": np.mean(batch_losses),
        "perplexity": perplexity,
        "unweighted": oracle.perplexity(LABELS, all_logits, weights=IS_REAL),
        "bits_per_byte": np.log2(perplexity) / BYTES_PER_TOKEN,
    }
    return Outcome(logs=logs, weights=[table])


def fit_model_with_a_head(data, *, fused):
    """Train an embedding and an output layer, always from the same weights."""
    hidden_size = 4
    embedding = keras.layers.Embedding(VOCAB_SIZE, hidden_size)
    head = keras.layers.Dense(VOCAB_SIZE, name="head")
    model = keras.Sequential([keras.Input((LENGTH,), dtype="int32"), embedding, head])
    embedding.embeddings.assign(LOGIT_TABLE[:, :hidden_size])
    head.kernel.assign(LOGIT_TABLE[:hidden_size])
    head.bias.assign(LOGIT_TABLE[hidden_size])
    if fused:
        model = FusedHead(model)
    model.compile(
        optimizer=keras.optimizers.SGD(LEARNING_RATE),
        loss=TokenCrossentropy(mask_token_id=PAD_ID),
        metrics=[Perplexity(from_logits=True)],
        weighted_metrics=["accuracy"],
    )

    with always_in_blocks():
        history = model.fit(**data, shuffle=False, verbose=0)
    return Outcome(logs=history.history, weights=[array(weight) for weight in model.weights])


def check_evaluate_gives_the_logs_of_one_device(model, data):
    expected = oracle_outcome(learning_rate=0)

    logs = model.evaluate(**data, return_dict=True, verbose=0)

    for name, value in expected.logs.items():
        assert_close(logs[name], value, rtol=TRAINING_RTOL)


def check_fit_gives_the_logs_and_weights_of_one_device(model, data):
    expected = oracle_outcome(learning_rate=LEARNING_RATE)

    history = model.fit(**data, shuffle=False, verbose=0)

    for name, value in expected.logs.items():
        assert_close(history.history[name], value, rtol=TRAINING_RTOL)
    (expected_table,) = expected.weights
    assert_close(model.get_layer("table").embeddings, expected_table, atol=WEIGHT_ATOL)


def check_a_fused_head_trains_like_the_plain_model(data):
    """The plain model can be the reference, since the checks above hold one to the oracle."""
    plain = fit_model_with_a_head(data, fused=False)

    fused = fit_model_with_a_head(data, fused=True)

    assert fused.logs.keys() == plain.logs.keys()
    for name, value in plain.logs.items():
        assert_close(fused.logs[name], value, rtol=TRAINING_RTOL, atol=WEIGHT_ATOL)
    for fused_weight, plain_weight in zip(fused.weights, plain.weights, strict=True):
        assert_close(fused_weight, plain_weight, rtol=TRAINING_RTOL, atol=WEIGHT_ATOL)


def check_evaluate_and_fit(model, data):
    """Run the three checks above. Call this in the distribution's scope, with a new table model."""
    check_evaluate_gives_the_logs_of_one_device(model, data)
    check_fit_gives_the_logs_and_weights_of_one_device(model, data)
    check_a_fused_head_trains_like_the_plain_model(data)
