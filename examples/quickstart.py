"""Train a tiny byte-level language model on Python's own documentation."""

from pydoc_data.topics import topics

import keras
import numpy as np

from keras_perplexity import Perplexity, TokenCrossentropy

LENGTH, PAD = 64, 0
keras.utils.set_random_seed(0)

# One line of English in each row, padded on the right.
lines = sorted({line.strip().encode() for text in topics.values() for line in text.splitlines()})
lines = [line[: LENGTH + 1] for line in lines if line.count(b" ") > 2]
ids = np.array([list(line.ljust(LENGTH + 1, bytes([PAD]))) for line in lines], "int32")
np.random.default_rng(0).shuffle(ids)
train, test = ids[512:], ids[:512]

model = keras.Sequential(
    [
        keras.Input((LENGTH,), dtype="int32"),
        keras.layers.Embedding(256, 32),
        keras.layers.Conv1D(128, 6, padding="causal", activation="relu"),
        keras.layers.Dense(256),
    ]
)
model.compile(
    optimizer=keras.optimizers.Adam(0.01),
    loss=TokenCrossentropy(mask_token_id=PAD),
    metrics=[Perplexity(from_logits=True, mask_token_id=PAD)],
)

before = model.evaluate(test[:, :-1], test[:, 1:], return_dict=True, verbose=0)
model.fit(train[:, :-1], train[:, 1:], epochs=4, verbose=2)
after = model.evaluate(test[:, :-1], test[:, 1:], return_dict=True, verbose=0)
print(f"Test perplexity fell from {before['perplexity']:.1f} to {after['perplexity']:.1f}")
