"""KerasHub's tokenizers, preprocessors and models: tiny random ones, and real with `--download`."""

import json

import keras
import numpy as np
import pytest
from support import oracle
from support.corpora import SCRIPTS, bigram, bpe, evaluate, sentencepiece_proto
from support.helpers import array, assert_close, only

from keras_perplexity import FusedHead, Perplexity, TokenCrossentropy, token_bytes
from keras_perplexity._kernels import routes as _routes

pytestmark = [
    pytest.mark.hub,
    pytest.mark.filterwarnings("ignore:Layer .* does not support masking"),
]
TEXTS = ["An assignment, at once!", "A name."]
IDS = np.arange(1, 600, 50)


@pytest.fixture(scope="module")
def hub():
    import keras_hub

    return keras_hub


def gpt2_tokenizer(hub, **options):
    """As in GPT-2, id 0 is both the padding and "!"."""
    spec = json.loads(bpe().to_str())["model"]
    vocabulary = {"<|endoftext|>" if k == "</s>" else k: i for k, i in spec["vocab"].items()}
    vocabulary["<s>"], vocabulary["!"] = vocabulary["!"], 0
    return hub.models.GPT2Tokenizer(vocabulary, [" ".join(m) for m in spec["merges"]], **options)


def gpt2(hub):
    keras.utils.set_random_seed(0)
    preprocessor = hub.models.GPT2CausalLMPreprocessor(gpt2_tokenizer(hub), sequence_length=16)
    backbone = hub.models.GPT2Backbone(600, 1, 2, 8, 8, dropout=0, max_sequence_length=16)
    backbone.token_embedding.embeddings.assign(backbone.token_embedding.embeddings * 20)
    return hub.models.GPT2CausalLM(backbone, preprocessor)


@pytest.mark.filterwarnings("ignore:.*(of model loading|Skipping variable loading)")  # Of `lm`.
def test_padding_is_not_scored_by_the_model_or_its_fused_head(hub, tmp_path):
    lm = gpt2(hub)
    x, y, weights = lm.preprocessor(TEXTS)
    expected = oracle.perplexity(array(y), array(lm(x)), array(weights))
    lm.compile(metrics=[Perplexity(from_logits=True)])
    lm.preprocessor = None  # To run it in `evaluate`, KerasHub needs tensorflow-text.
    logs = lm.evaluate(x, y, sample_weight=weights, return_dict=True, verbose=0)
    assert_close(logs["perplexity"], expected)
    fused = FusedHead(lm)
    fused.compile("adam", TokenCrossentropy(), metrics=[Perplexity(from_logits=True)])
    with _routes.using("tiles"):
        assert_close(
            fused.fit(x, y, sample_weight=weights, verbose=0).history["perplexity"], expected
        )
    assert oracle.perplexity(array(y), array(lm(x)), array(weights)) < expected
    fused.save(tmp_path / "fused.keras")
    loaded = keras.saving.load_model(tmp_path / "fused.keras")
    assert int(loaded.optimizer.iterations) == 1
    assert_close(loaded.model(x), array(lm(x)))


@only("torch")
def test_tokenizers(hub):
    def score(tokenizer, texts=TEXTS, **options):
        return evaluate(texts, bigram(), tokenizer=tokenizer, **options)

    tokenizer, padding = gpt2_tokenizer(hub), gpt2_tokenizer(hub, sequence_length=32)
    preprocessor = hub.models.GPT2CausalLMPreprocessor(tokenizer, sequence_length=4)
    clean = score(lambda text: array(tokenizer(text)), bos_token_id=1)
    assert score(padding, bos_token_id=1) == score(preprocessor) == clean
    for truncating in (padding, lambda text: preprocessor(text)):
        with pytest.raises(ValueError, match="sequence_length=None"):
            score(truncating, "word " * 300)
    for each in (tokenizer, hub.tokenizers.SentencePieceTokenizer(sentencepiece_proto())):
        sizes = [token_bytes(each)[array(each(text)).astype(int)].sum() for text in SCRIPTS]
        assert sizes == [len(text.encode()) for text in SCRIPTS]
    assert token_bytes(preprocessor)[1] == 0


@only("torch", "jax")
def test_a_model_that_carries_its_tokenizer(hub):
    lm = gpt2(hub)
    x, y, weights = lm.preprocessor(TEXTS)
    expected = oracle.nll(array(y), array(lm(x)), scored=(array(weights) != 0) & (array(y) != 1))
    assert evaluate(TEXTS, lm, context_length=16).nll == pytest.approx(expected.sum())
    with pytest.raises(ValueError, match="only 16 positions"):
        evaluate("word " * 300, lm, context_length=32)
    with pytest.raises(ValueError, match="hidden states"):
        evaluate([1, 2, 3], lm.backbone)


SIZES = {"vocabulary_size": 600, "image_size": 8, "num_layers": 1, "num_query_heads": 2}
SIZES |= {"num_key_value_heads": 1, "hidden_dim": 8, "intermediate_dim": 8, "head_dim": 4}


@only("torch", "jax")
def test_gemma_3_with_vision_on_text(hub):
    vision = hub.models.Gemma3VisionEncoder(8, 4, 1, 4, 1, 4, 8, pool_size=2)
    seeing, blind = (hub.models.Gemma3Backbone(**SIZES, vision_encoder=v) for v in (vision, None))
    for name in [layer.name for layer in blind.layers if layer.weights]:
        blind.get_layer(name).set_weights(seeing.get_layer(name).get_weights())
    reports = [evaluate(IDS, hub.models.Gemma3CausalLM(None, b)) for b in (seeing, blind)]
    assert reports[0].nll == pytest.approx(reports[1].nll)


@only("torch")
@pytest.mark.filterwarnings("ignore:You are using a softmax")  # Over the patches of no image.
def test_gemma_4_with_its_positions_and_its_cap(hub, routes):
    vision = hub.models.Gemma4VisionEncoder(8, 4, 1, 4, 1, 4, 4, 8, pool_size=2)
    backbone = hub.models.Gemma4Backbone(**SIZES, vision_encoder=vision)
    lm = hub.models.Gemma4CausalLM(None, backbone, final_logit_cap=0.5)
    ids = IDS[None, :-1]
    inputs = {"token_ids": ids, "padding_mask": ids * 0 + 1, "position_ids": np.arange(11)[None]}
    inputs |= {"vision_mask": ids * 0, "vision_indices": ids[:, :0]}
    inputs |= {
        "pixel_values": np.zeros((1, 0, 1, 48)),
        "pixel_position_ids": np.zeros((1, 0, 1, 2)),
    }
    logits = lm(inputs)
    expected = oracle.nll(IDS[None, 1:], array(logits)).sum()
    assert evaluate(IDS, lm, context_length=16).nll == pytest.approx(expected)
    assert "built_logits" in routes()
    with pytest.raises(ValueError, match="encoder and a decoder"):
        evaluate(IDS, hub.models.T5Backbone(600, 1, 1, 4, 4))
