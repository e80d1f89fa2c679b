"""Fine-tune distilgpt2 with LoRA on raw text, without building its logits.

It is an ordinary KerasHub script, except for the one line that has `FusedHead`.

KerasHub does not import on Keras 3.16, so install an earlier one:

pip install ".[jax]" "keras<3.16" keras-hub grain safetensors
KERAS_BACKEND=jax python examples/fine_tune_lora.py
"""

import calendar
import random

import keras
import keras_hub

from keras_perplexity import FusedHead, Perplexity

PRESET = "hf://distilbert/distilgpt2"
CHECKPOINT = "best.weights.h5"
LENGTH = 24
BATCH_SIZE = 8


def make_texts(days: list[int]) -> list[str]:
    """Return a question and its answer for these days of every month, in random order."""
    texts = []
    for month in range(1, 13):
        for day in days:
            answer = f"day {day} of {calendar.month_name[month]}"
            texts.append(f"Write {day}/{month} in words.\nAnswer: {answer}")
    random.shuffle(texts)
    return texts


def load_language_model() -> keras.Model:
    lm = keras_hub.models.CausalLM.from_preset(PRESET)
    lm.preprocessor.sequence_length = LENGTH
    return lm


def measure_perplexity(lm: keras.Model, texts: list[str]) -> float:
    logs = lm.evaluate(texts, batch_size=BATCH_SIZE, return_dict=True, verbose=0)
    return logs["perplexity"]


keras.utils.set_random_seed(0)
training_texts = make_texts(days=[1, 7, 10, 16, 22, 28])
validation_texts = make_texts(days=[5, 20])

lm = FusedHead(load_language_model())  # This is the only changed line.
lm.backbone.enable_lora(rank=4)
lm.compile(
    optimizer=keras.optimizers.Adam(learning_rate=1e-2),
    loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    weighted_metrics=[Perplexity(from_logits=True)],
    sampler="greedy",
)
print(f"Before: perplexity {measure_perplexity(lm, validation_texts):.4f}")

save_best = keras.callbacks.ModelCheckpoint(
    CHECKPOINT, monitor="val_perplexity", save_best_only=True, save_weights_only=True
)
stop_early = keras.callbacks.EarlyStopping(monitor="val_perplexity", restore_best_weights=True)
lm.fit(
    training_texts,
    validation_data=(validation_texts,),
    batch_size=BATCH_SIZE,
    epochs=3,
    shuffle=False,  # KerasHub does not shuffle text, so `make_texts` has done that.
    callbacks=[save_best, stop_early],
    verbose=2,
)
print(f"After: perplexity {measure_perplexity(lm, validation_texts):.4f}")
print(lm.generate("Write 5/3 in words.\nAnswer:", max_length=LENGTH))

# The checkpoint is an ordinary weights file, so the model loads it without `FusedHead`.
plain = load_language_model()
# It is only evaluated, so it needs no optimizer.
plain.compile(optimizer=None, weighted_metrics=[Perplexity(from_logits=True)])
plain.load_weights(CHECKPOINT)
print(f"The plain model: perplexity {measure_perplexity(plain, validation_texts):.4f}")
