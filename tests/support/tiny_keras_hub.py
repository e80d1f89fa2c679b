"""Tiny KerasHub tokenizers and models with random weights, for the tests marked `hub`.

KerasHub is imported inside each function, because pytest also collects those tests where it is
not installed.
"""

import json

import keras

from support.corpora import TOKENIZER_VOCAB_SIZE, bpe

TEXTS = ["An assignment, at once!", "A name."]
"""Texts of different lengths, both of which `gpt2` has to pad."""
GPT2_POSITIONS = 16

IGNORE_DROPPED_MASKS = "ignore:Layer .* does not support masking"
"""A filter for the warning that KerasHub's own layers cause."""


def gpt2_tokenizer(**options):
    """Return `bpe` as a KerasHub tokenizer. As in GPT-2, id 0 is both the padding and "!"."""
    import keras_hub

    trained = json.loads(bpe().to_str())["model"]
    vocabulary = trained["vocab"]
    vocabulary["<|endoftext|>"] = vocabulary.pop("</s>")
    # "<s>" gives up id 0, and takes the id that "!" had.
    vocabulary["<s>"] = vocabulary["!"]
    vocabulary["!"] = 0
    merges = [" ".join(pair) for pair in trained["merges"]]
    return keras_hub.models.GPT2Tokenizer(vocabulary, merges, **options)


def gpt2_preprocessor(sequence_length):
    """Return a preprocessor that pads or cuts each text to `sequence_length` tokens."""
    import keras_hub

    return keras_hub.models.GPT2CausalLMPreprocessor(
        gpt2_tokenizer(), sequence_length=sequence_length
    )


def gpt2():
    """Return a GPT-2 of one layer that carries its preprocessor."""
    import keras_hub

    keras.utils.set_random_seed(0)
    preprocessor = gpt2_preprocessor(sequence_length=GPT2_POSITIONS)
    backbone = keras_hub.models.GPT2Backbone(
        vocabulary_size=TOKENIZER_VOCAB_SIZE,
        num_layers=1,
        num_heads=2,
        hidden_dim=8,
        intermediate_dim=8,
        dropout=0,
        max_sequence_length=GPT2_POSITIONS,
    )
    # A new model predicts almost uniformly, so scoring the wrong tokens would hardly show.
    embeddings = backbone.token_embedding.embeddings
    embeddings.assign(embeddings * 20)
    return keras_hub.models.GPT2CausalLM(backbone=backbone, preprocessor=preprocessor)


_GEMMA_SIZES = {
    "vocabulary_size": TOKENIZER_VOCAB_SIZE,
    "image_size": 8,
    "num_layers": 1,
    "num_query_heads": 2,
    "num_key_value_heads": 1,
    "hidden_dim": 8,
    "intermediate_dim": 8,
    "head_dim": 4,
}
PATCH_SIZE = 4
_VISION_SIZES = {
    "image_size": 8,
    "patch_size": PATCH_SIZE,
    "num_heads": 1,
    "hidden_dim": 4,
    "num_layers": 1,
    "intermediate_dim": 4,
    "output_dim": 8,
    "pool_size": 2,
}


def gemma_3(*, with_vision):
    """Return a Gemma 3 of one layer, without a preprocessor."""
    import keras_hub

    vision_encoder = None
    if with_vision:
        vision_encoder = keras_hub.models.Gemma3VisionEncoder(**_VISION_SIZES)
    backbone = keras_hub.models.Gemma3Backbone(**_GEMMA_SIZES, vision_encoder=vision_encoder)
    return keras_hub.models.Gemma3CausalLM(preprocessor=None, backbone=backbone)


def gemma_4(*, final_logit_cap):
    """Return a Gemma 4 of one layer, with a vision encoder and without a preprocessor."""
    import keras_hub

    vision_encoder = keras_hub.models.Gemma4VisionEncoder(**_VISION_SIZES, head_dim=4)
    backbone = keras_hub.models.Gemma4Backbone(**_GEMMA_SIZES, vision_encoder=vision_encoder)
    return keras_hub.models.Gemma4CausalLM(
        preprocessor=None, backbone=backbone, final_logit_cap=final_logit_cap
    )


def t5_backbone():
    """Return a T5 of one encoder layer and one decoder layer."""
    import keras_hub

    return keras_hub.models.T5Backbone(
        vocabulary_size=TOKENIZER_VOCAB_SIZE,
        num_layers=1,
        num_heads=1,
        hidden_dim=4,
        intermediate_dim=4,
    )
