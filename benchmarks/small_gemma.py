"""Train a small random Gemma with a large vocabulary, and print the process's peak memory.

    KERAS_BACKEND=jax python benchmarks/small_gemma.py

The logits of one batch would take 8 GiB, but `FusedHead` never builds them. This script stands
apart from `run.py`, and docs/performance.md quotes its figure.
"""

import keras_hub
import numpy as np
from backend import BACKEND
from memory import peak_resident_memory, resident_memory

from keras_perplexity import FusedHead, Perplexity, TokenCrossentropy

VOCAB_SIZE = 262_144
BATCH_SIZE = 8
LENGTH = 1024

backbone = keras_hub.models.GemmaBackbone(
    vocabulary_size=VOCAB_SIZE,
    num_layers=2,
    num_query_heads=1,
    num_key_value_heads=1,
    hidden_dim=32,
    intermediate_dim=128,
    head_dim=32,
    final_logit_soft_cap=30.0,
)
fused = FusedHead(keras_hub.models.GemmaCausalLM(backbone))
fused.compile(optimizer="adam", loss=TokenCrossentropy(), metrics=[Perplexity(from_logits=True)])

rng = np.random.default_rng(0)
ids = rng.integers(VOCAB_SIZE, size=(BATCH_SIZE, LENGTH + 1), dtype="int32")
inputs = {"token_ids": ids[:, :-1], "padding_mask": np.ones((BATCH_SIZE, LENGTH), dtype="int32")}
labels = ids[:, 1:]

mib_before = resident_memory()
fused.fit(inputs, labels, batch_size=BATCH_SIZE, epochs=2, verbose=2)
peak_mib = peak_resident_memory()
print(f"{BACKEND}: {mib_before:.0f} MiB before training, {peak_mib:.0f} MiB at the peak")
