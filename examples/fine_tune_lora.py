"""Fine-tune distilgpt2 with LoRA on padded prompts and responses, without building its logits.

pip install ".[jax]" "keras<3.16" keras-hub safetensors
KERAS_BACKEND=jax python examples/fine_tune_lora.py
"""

import calendar

import keras
import keras_hub
import numpy as np

from keras_perplexity import FusedHead, Perplexity, TokenCrossentropy

LENGTH = 24
keras.utils.set_random_seed(0)
lm = keras_hub.models.CausalLM.from_preset("hf://distilbert/distilgpt2")
tokenizer = lm.preprocessor.tokenizer


def example(month, day):
    """Return the padded ids, where they are real, and where they are the response."""
    prompt = tokenizer(f"Write {day}/{month} in words.\nAnswer:").tolist()
    response = tokenizer(f" day {day} of {calendar.month_name[month]}").tolist()
    ids = np.concatenate([prompt, response, [tokenizer.end_token_id]])
    places = np.arange(LENGTH + 1)
    real = places < len(ids)
    return np.pad(ids, (0, LENGTH + 1 - len(ids))), real, real & (places >= len(prompt))


def data(days):
    rows = [example(month, day) for month in range(1, 13) for day in days]
    ids, real, response = map(np.array, zip(*rows, strict=True))
    inputs = {"token_ids": ids[:, :-1], "padding_mask": real[:, :-1]}
    return {"x": inputs, "y": ids[:, 1:], "sample_weight": np.float32(response[:, 1:])}


def perplexity(model):
    return model.evaluate(**data([5, 20]), batch_size=8, return_dict=True, verbose=0)["perplexity"]


lm.backbone.enable_lora(rank=4)
fused = FusedHead(lm)
fused.compile(
    keras.optimizers.Adam(3e-3), TokenCrossentropy(), metrics=[Perplexity(from_logits=True)]
)
before = perplexity(fused)
fused.fit(**data(range(1, 29, 3)), batch_size=8, epochs=2, verbose=2)
after = perplexity(fused)

preprocessor, lm.preprocessor = lm.preprocessor, None  # So that `lm` takes ids too.
lm.compile(metrics=[Perplexity(from_logits=True)])
print(f"Before: perplexity {before:.4f}")
print(f"After: perplexity {after:.4f}")
print(f"The plain model: perplexity {perplexity(lm):.4f}")
lm.preprocessor = preprocessor
print(lm.generate("Write 5/3 in words.\nAnswer:", max_length=LENGTH))
