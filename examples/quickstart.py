"""Train a tiny byte-level language model on Python's own documentation.

It shows the loss and the metric in `compile`, on padded batches. Nothing is downloaded.
"""

from pydoc_data.topics import topics

import keras
import numpy as np

from keras_perplexity import Perplexity, TokenCrossentropy

VOCAB_SIZE = 256  # Each byte is a token.
LENGTH = 64
PAD_ID = 0
TEST_LINES = 512
MIN_SPACES = 3  # A line with fewer spaces is seldom prose.


def load_ids() -> np.ndarray:
    """Return one line of English in each row, cut or padded on the right to `LENGTH + 1` ids."""
    lines = set()
    for text in topics.values():
        for line in text.splitlines():
            lines.add(line.strip().encode())
    prose = [line for line in sorted(lines) if line.count(b" ") >= MIN_SPACES]

    ids = np.full((len(prose), LENGTH + 1), PAD_ID, dtype="int32")
    for row, line in enumerate(prose):
        line_ids = list(line[: LENGTH + 1])
        ids[row, : len(line_ids)] = line_ids
    return ids


keras.utils.set_random_seed(0)
ids = load_ids()
np.random.default_rng(0).shuffle(ids)

# The label of each position is the byte that follows it.
train_inputs = ids[TEST_LINES:, :-1]
train_labels = ids[TEST_LINES:, 1:]
test_inputs = ids[:TEST_LINES, :-1]
test_labels = ids[:TEST_LINES, 1:]

model = keras.Sequential(
    [
        keras.Input((LENGTH,), dtype="int32"),
        keras.layers.Embedding(VOCAB_SIZE, output_dim=32),
        keras.layers.Conv1D(filters=128, kernel_size=6, padding="causal", activation="relu"),
        keras.layers.Dense(VOCAB_SIZE),
    ]
)
model.compile(
    optimizer=keras.optimizers.Adam(learning_rate=0.01),
    loss=TokenCrossentropy(mask_token_id=PAD_ID),
    metrics=[Perplexity(from_logits=True, mask_token_id=PAD_ID)],
)

before = model.evaluate(test_inputs, test_labels, return_dict=True, verbose=0)
model.fit(train_inputs, train_labels, epochs=4, verbose=2)
after = model.evaluate(test_inputs, test_labels, return_dict=True, verbose=0)
print(f"Test perplexity fell from {before['perplexity']:.1f} to {after['perplexity']:.1f}")
