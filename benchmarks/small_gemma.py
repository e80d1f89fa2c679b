"""Train a small random Gemma of 262,144 classes at 8 x 1,024, and print the process's peak memory.

KERAS_BACKEND=jax python benchmarks/small_gemma.py
"""

import keras_hub
import numpy as np
from measure import BACKEND, resident

from keras_perplexity import FusedHead, Perplexity, TokenCrossentropy

CLASSES = 262_144
backbone = keras_hub.models.GemmaBackbone(
    CLASSES,
    num_layers=2,
    num_query_heads=1,
    num_key_value_heads=1,
    hidden_dim=32,
    intermediate_dim=128,
    head_dim=32,
    final_logit_soft_cap=30.0,
)
fused = FusedHead(keras_hub.models.GemmaCausalLM(backbone))
fused.compile("adam", TokenCrossentropy(), metrics=[Perplexity(from_logits=True)])
ids = np.random.default_rng(0).integers(CLASSES, size=(8, 1025), dtype="int32")
inputs = {"token_ids": ids[:, :-1], "padding_mask": np.ones((8, 1024), "int32")}
before = resident()
fused.fit(inputs, ids[:, 1:], batch_size=8, epochs=2, verbose=2)
print(f"{BACKEND}: {before:.0f} MiB before training, {resident('VmHWM'):.0f} MiB at the peak")
