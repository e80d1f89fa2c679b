"""A small language model in each style that `FusedHead` accepts, and data for them."""

import keras
import numpy as np
import pytest
from keras import layers
from support.helpers import padded_text

VOCAB_SIZE = 1100
HIDDEN_SIZE = 8
PADDING_ID = 0
MASK_ID = -100

# Keras 3.16 gives this warning while it builds a model with `TimeDistributed` after a mask.
ignores_dropped_masks = pytest.mark.filterwarnings("ignore:Layer .* does not support masking")
needs_reversible_embedding = pytest.mark.skipif(
    not hasattr(layers, "ReversibleEmbedding"), reason="This Keras has no `ReversibleEmbedding`."
)


def token_ids_and_labels():
    token_ids, labels = padded_text(vocabulary=VOCAB_SIZE)
    # A tied head predicts its input, so these labels give it an accuracy above zero.
    labels[:, 0] = token_ids[:, 0]
    labels[0, 1] = MASK_ID
    return token_ids, labels


TOKEN_IDS, LABELS = token_ids_and_labels()
SAMPLE_WEIGHT = np.resize(np.float32([0, 0.5, 1, 1.5, 2]), LABELS.shape)
LENGTH = TOKEN_IDS.shape[1]
# These labels are all in the vocabulary, as Keras's loss needs them without `ignore_class`.
VALID_LABELS = np.maximum(LABELS, 0)


def build_seeded(build_model):
    keras.utils.set_random_seed(0)
    model = build_model()
    if not model.built:
        model.build((None, None))
    return model


def token_input():
    return keras.Input((None,), dtype="int32")


def embedding(layer_class=layers.Embedding, **options):
    initializer = keras.initializers.RandomNormal(stddev=1.0, seed=1)
    return layer_class(VOCAB_SIZE, HIDDEN_SIZE, embeddings_initializer=initializer, **options)


def dense_model(**head_options):
    table = embedding(mask_zero=True)
    head = layers.Dense(
        VOCAB_SIZE, kernel_regularizer="l2", bias_initializer="random_normal", **head_options
    )
    return keras.Sequential([table, head])


def lora_model():
    model = dense_model()
    model.build((None, None))
    head = model.layers[-1]
    head.enable_lora(rank=2, b_initializer="random_normal")
    return model


def frozen_head_without_bias():
    return dense_model(trainable=False, use_bias=False)


def nested_model():
    """Its head is in an inner model, whose body behaves otherwise in training and adds a loss."""
    token_ids = token_input()
    dropout = layers.Dropout(rate=0.5, seed=0)
    normalization = layers.BatchNormalization(activity_regularizer="l2")
    inner = keras.Sequential([embedding(), dropout, normalization, layers.Dense(VOCAB_SIZE)])
    to_float32 = layers.Activation("linear", dtype="float32")
    return keras.Model(token_ids, to_float32(inner(token_ids)))


def sequential_with_input():
    token_ids = keras.Input((LENGTH,), dtype="int32")
    return keras.Sequential([token_ids, embedding(), layers.Dense(VOCAB_SIZE)])


def time_distributed_model():
    token_ids = keras.Input((LENGTH,), dtype="int32")
    head = layers.TimeDistributed(layers.Dense(VOCAB_SIZE, bias_initializer="random_normal"))
    return keras.Sequential([token_ids, embedding(mask_zero=True), head])


def einsum_model(equation="abc,cd->abd", bias_axes="d"):
    token_ids = token_input()
    head = layers.EinsumDense(
        equation, (None, VOCAB_SIZE), bias_axes=bias_axes, bias_initializer="random_normal"
    )
    return keras.Model(token_ids, head(embedding()(token_ids)))


def transposed_einsum_model():
    return einsum_model("btd,vd->btv", bias_axes=None)


def miniature_gpt():
    """As in the example on keras.io, the hidden states are a second output, which has no loss."""
    token_ids = token_input()
    embedded = embedding()(token_ids)
    attention = layers.MultiHeadAttention(num_heads=1, key_dim=4, use_bias=False)
    attended = attention(embedded, embedded, use_causal_mask=True)
    hidden = layers.LayerNormalization()(embedded + attended)
    logits = layers.Dense(VOCAB_SIZE, name="logits")(hidden)
    return keras.Model(token_ids, [logits, hidden])


def reversible_model(**embedding_options):
    token_ids = token_input()
    table = embedding(layers.ReversibleEmbedding, **embedding_options)
    # The residual is small, so that each hidden state stays close to its token's embedding.
    residual = layers.Dense(HIDDEN_SIZE)(table(token_ids)) / 9
    hidden = residual + table(token_ids)
    return keras.Model(token_ids, table(hidden, reverse=True))


def tied_model_with_a_soft_cap():
    return reversible_model(logit_soft_cap=20.0)


def untied_model_with_a_cap_in_ops():
    model = reversible_model(tie_weights=False)
    soft_cap = 0.1
    capped_logits = keras.ops.tanh(model.output / soft_cap) * soft_cap
    return keras.Model(model.input, capped_logits)


STYLES_WITH_ONE_OUTPUT = [
    dense_model,
    sequential_with_input,
    lora_model,
    frozen_head_without_bias,
    nested_model,
    time_distributed_model,
    einsum_model,
    transposed_einsum_model,
    pytest.param(tied_model_with_a_soft_cap, marks=needs_reversible_embedding),
    pytest.param(untied_model_with_a_cap_in_ops, marks=needs_reversible_embedding),
]
