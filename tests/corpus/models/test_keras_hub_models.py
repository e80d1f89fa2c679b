"""`evaluate_corpus` on tiny random KerasHub models, which say what inputs they need."""

import numpy as np
import pytest
from support import oracle, tiny_keras_hub
from support.corpora import EOS_ID, TOKENIZER_VOCAB_SIZE, evaluate
from support.helpers import array, only
from support.tiny_keras_hub import GPT2_POSITIONS, IGNORE_DROPPED_MASKS, PATCH_SIZE, TEXTS

pytestmark = [pytest.mark.hub, pytest.mark.filterwarnings(IGNORE_DROPPED_MASKS)]

IDS = np.arange(1, TOKENIZER_VOCAB_SIZE, 50)


@pytest.fixture(scope="module")
def gpt2():
    return tiny_keras_hub.gpt2()


@only("torch", "jax")
def test_a_model_that_carries_its_tokenizer_scores_text(gpt2):
    inputs, labels, weights = gpt2.preprocessor(TEXTS)
    is_real = array(weights) != 0
    # The preprocessor ends each text with an EOS, which is no part of the text.
    is_text = is_real & (array(labels) != EOS_ID)
    expected_nll = oracle.nll(array(labels), array(gpt2(inputs)), scored=is_text).sum()

    report = evaluate(TEXTS, gpt2, context_length=GPT2_POSITIONS)

    assert report.nll == pytest.approx(expected_nll)


@only("torch", "jax")
def test_a_window_past_the_position_embedding_is_refused(gpt2):
    with pytest.raises(ValueError, match=f"only {GPT2_POSITIONS} positions"):
        evaluate("word " * 300, gpt2, context_length=2 * GPT2_POSITIONS)


@only("torch", "jax")
def test_a_backbone_without_a_head_is_refused(gpt2):
    with pytest.raises(ValueError, match="hidden states"):
        evaluate([1, 2, 3], gpt2.backbone)


@only("torch")
def test_an_encoder_decoder_model_is_refused():
    model = tiny_keras_hub.t5_backbone()

    with pytest.raises(ValueError, match="encoder and a decoder"):
        evaluate(IDS, model)


@only("torch", "jax")
def test_the_vision_encoder_of_gemma_3_does_not_change_the_loss_of_text():
    multimodal = tiny_keras_hub.gemma_3(with_vision=True)
    text_only = tiny_keras_hub.gemma_3(with_vision=False)
    for layer in text_only.backbone.layers:
        if layer.weights:
            twin_layer = multimodal.backbone.get_layer(layer.name)
            layer.set_weights(twin_layer.get_weights())

    multimodal_report = evaluate(IDS, multimodal)
    text_only_report = evaluate(IDS, text_only)

    assert multimodal_report.nll == pytest.approx(text_only_report.nll)


def gemma_4_inputs(ids):
    """Return all that Gemma 4 takes for one row of text without images."""
    length = ids.shape[1]
    values_per_patch = 3 * PATCH_SIZE**2  # Each pixel has three colours.
    image_count = 0
    return {
        "token_ids": ids,
        "padding_mask": np.ones_like(ids),
        "position_ids": np.arange(length)[None],
        "vision_mask": np.zeros_like(ids),
        "vision_indices": np.zeros((1, 0), ids.dtype),
        "pixel_values": np.zeros((1, image_count, 1, values_per_patch)),
        "pixel_position_ids": np.zeros((1, image_count, 1, 2)),
    }


@only("torch")
# Keras warns of the softmax that the vision encoder takes over the patches of no image.
@pytest.mark.filterwarnings("ignore:You are using a softmax")
def test_gemma_4_is_given_its_positions_and_is_split_with_its_cap(routes):
    model = tiny_keras_hub.gemma_4(final_logit_cap=0.5)
    logits = model(gemma_4_inputs(IDS[None, :-1]))
    expected_nll = oracle.nll(IDS[None, 1:], array(logits)).sum()

    report = evaluate(IDS, model, context_length=16)

    assert report.nll == pytest.approx(expected_nll)
    assert "built_logits" in routes()
