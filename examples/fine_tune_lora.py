"""Fine-tune distilgpt2 with LoRA on padded prompts and responses, without building its logits.

pip install ".[jax]" "keras<3.16" keras-hub safetensors
KERAS_BACKEND=jax python examples/fine_tune_lora.py
"""

import calendar
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import keras_hub
import numpy as np

from keras_perplexity import FusedHead, Perplexity, TokenCrossentropy

LENGTH = 24
BATCH_SIZE = 8
MONTHS = range(1, 13)
TRAINING_DAYS = range(1, 29, 3)
TEST_DAYS = [5, 20]


class Example(NamedTuple):
    """A prompt and its response, padded on the right to `LENGTH + 1` tokens."""

    ids: np.ndarray
    is_real: np.ndarray  # This is false for the padding.
    is_response: np.ndarray


def make_example(tokenizer: Any, *, month: int, day: int) -> Example:
    prompt = tokenizer(f"Write {day}/{month} in words.\nAnswer:").tolist()
    response = tokenizer(f" day {day} of {calendar.month_name[month]}").tolist()
    ids = np.concatenate([prompt, response, [tokenizer.end_token_id]])

    positions = np.arange(LENGTH + 1)
    is_real = positions < len(ids)
    is_response = is_real & (positions >= len(prompt))
    padding = len(positions) - len(ids)
    return Example(ids=np.pad(ids, (0, padding)), is_real=is_real, is_response=is_response)


def make_data(tokenizer: Any, days: Sequence[int]) -> dict[str, Any]:
    """Return the arguments of `fit` or `evaluate`, for these days of every month."""
    examples = []
    for month in MONTHS:
        for day in days:
            examples.append(make_example(tokenizer, month=month, day=day))
    ids = np.stack([example.ids for example in examples])
    is_real = np.stack([example.is_real for example in examples])
    is_response = np.stack([example.is_response for example in examples])

    # Each position's label is the next token. Only the labels of the response have any weight.
    return {
        "x": {"token_ids": ids[:, :-1], "padding_mask": is_real[:, :-1]},
        "y": ids[:, 1:],
        "sample_weight": is_response[:, 1:].astype("float32"),
    }


def measure_perplexity(model: keras.Model, data: dict[str, Any]) -> float:
    logs = model.evaluate(**data, batch_size=BATCH_SIZE, return_dict=True, verbose=0)
    return logs["perplexity"]


keras.utils.set_random_seed(0)
language_model = keras_hub.models.CausalLM.from_preset("hf://distilbert/distilgpt2")
preprocessor = language_model.preprocessor
training_data = make_data(preprocessor.tokenizer, TRAINING_DAYS)
test_data = make_data(preprocessor.tokenizer, TEST_DAYS)

language_model.backbone.enable_lora(rank=4)
fused = FusedHead(language_model)
fused.compile(
    optimizer=keras.optimizers.Adam(learning_rate=3e-3),
    loss=TokenCrossentropy(),
    metrics=[Perplexity(from_logits=True)],
)
before = measure_perplexity(fused, test_data)
fused.fit(**training_data, batch_size=BATCH_SIZE, epochs=2, verbose=2)
after = measure_perplexity(fused, test_data)

# `FusedHead` shares its weights with the plain model, which has therefore been trained too.
# That model takes text, so set its preprocessor aside while it is given ids.
language_model.preprocessor = None
language_model.compile(metrics=[Perplexity(from_logits=True)])
plain = measure_perplexity(language_model, test_data)
language_model.preprocessor = preprocessor

print(f"Before: perplexity {before:.4f}")
print(f"After: perplexity {after:.4f}")
print(f"The plain model: perplexity {plain:.4f}")
print(language_model.generate("Write 5/3 in words.\nAnswer:", max_length=LENGTH))
