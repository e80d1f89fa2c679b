"""Only a text's own tokens are scored, whatever a real tokenizer pads, adds or truncates.

The clean form is a function that returns those tokens and nothing else. Most of this is the
same on every backend, so it runs only on NumPy.
"""

import functools

import keras
import pytest
from support.corpora import (
    BOS_ID,
    EOS_ID,
    TEXT,
    bigram,
    bpe,
    evaluate,
    sentencepiece_processor,
    transformers_tokenizer,
    uniform,
)
from support.helpers import only

SHORT_TEXTS = ["", "An assignment, at once!"]
ASCII_TEXTS = [*SHORT_TEXTS, TEXT[:90]]
TEXTS = [*ASCII_TEXTS, "语言"]
MODEL = bigram()


def score(tokenizer, texts=TEXTS, bos_token_id=BOS_ID):
    return evaluate(texts, MODEL, tokenizer=tokenizer, bos_token_id=bos_token_id)


@pytest.fixture(scope="module")
def clean_report():
    tokenizer = bpe()
    return score(lambda text: tokenizer.encode(text).ids)


# Padding and added tokens.

PADDING_OPTIONS = {
    "no padding": {},
    "to a fixed length": {"padding": "max_length", "max_length": 99},
    "to a multiple": {"padding": True, "pad_to_multiple_of": 8},
}


def without_its_mask(tokenizer):
    return lambda text: tokenizer(text)["input_ids"]


@only("numpy")
@pytest.mark.parametrize(
    ("template", "bos_token_id"),
    [
        pytest.param(None, BOS_ID, id="adds nothing"),
        pytest.param("$A </s>", BOS_ID, id="adds EOS"),
        # A BOS that the tokenizer adds is found without being named.
        pytest.param("<s> $A", None, id="adds BOS"),
        pytest.param("<s> $A </s>", None, id="adds both"),
    ],
)
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("has_mask", [True, False], ids=["with a mask", "without a mask"])
@pytest.mark.parametrize("padding", PADDING_OPTIONS)
def test_padding_and_added_tokens_are_not_scored(
    template, bos_token_id, side, has_mask, padding, clean_report
):
    tokenizer = transformers_tokenizer(template, padding_side=side)
    tokenizer = functools.partial(tokenizer, **PADDING_OPTIONS[padding])
    if not has_mask:
        tokenizer = without_its_mask(tokenizer)

    report = score(tokenizer, bos_token_id=bos_token_id)

    assert report == clean_report


@only("numpy")
@pytest.mark.parametrize("pad", [str.ljust, str.rjust], ids=["right", "left"])
@pytest.mark.parametrize("pad_character", [" ", "!"], ids=["space", "exclamation mark"])
def test_a_real_token_with_the_id_of_the_padding_is_scored(pad, pad_character):
    texts = ["plain", "!! both ends !", " spaces  ", "!"]

    def to_padded_bytes(text):
        return pad(text, 64, pad_character).encode()

    assert score(to_padded_bytes, texts) == score(str.encode, texts)


@only("numpy")
def test_a_bos_other_than_the_tokenizers_own_is_refused():
    with pytest.raises(ValueError, match="starts each text with 0, but `bos_token_id` is 1"):
        score(bpe("<s> $A"), bos_token_id=EOS_ID)


@only("numpy")
def test_two_tokens_before_each_text_are_refused():
    with pytest.raises(ValueError, match="puts 2 tokens before"):
        score(bpe("<s> </s> $A"))


@only("numpy")
def test_bits_per_byte_are_refused_without_a_bos():
    report = score(bpe(), bos_token_id=None)

    with pytest.raises(ValueError, match="pass its EOS"):
        _ = report.bits_per_byte


# Kinds of tokenizer.


def encode_method_that_pads():
    tokenizer = bpe()
    tokenizer.enable_padding(length=99, pad_id=7)
    return tokenizer.encode


def saved_with_truncation_on():
    tokenizer = transformers_tokenizer()
    tokenizer.backend_tokenizer.enable_truncation(max_length=8)
    return tokenizer


def with_a_short_model_max_length():
    return transformers_tokenizer(model_max_length=8)


@only("numpy")
@pytest.mark.parametrize(
    "make_tokenizer",
    [bpe, encode_method_that_pads, saved_with_truncation_on, with_a_short_model_max_length],
)
def test_each_form_of_a_tokenizer_gives_the_clean_report(make_tokenizer, clean_report):
    assert score(make_tokenizer()) == clean_report


def batch_of_transformers():
    tokenizer = transformers_tokenizer()
    return tokenizer(TEXTS)


def padded_arrays_of_transformers():
    tokenizer = transformers_tokenizer()
    return tokenizer(TEXTS, padding=True, return_tensors="np")


def encodings_of_tokenizers():
    return bpe().encode_batch(TEXTS)


@only("numpy")
@pytest.mark.parametrize(
    "tokenize", [batch_of_transformers, padded_arrays_of_transformers, encodings_of_tokenizers]
)
def test_texts_that_were_tokenized_beforehand_give_the_clean_loss(tokenize, clean_report):
    report = evaluate(tokenize(), MODEL, bos_token_id=BOS_ID)

    assert report.nll == clean_report.nll


@only("numpy")
def test_each_token_of_a_sentencepiece_processor_is_scored():
    tokenizer = sentencepiece_processor()
    expected_tokens = sum(len(tokenizer.encode(text)) for text in TEXTS)

    assert score(tokenizer).tokens == expected_tokens


@only("numpy")
def test_a_uniform_model_over_the_tokens_of_byt5_needs_eight_bits_per_byte():
    from transformers import ByT5Tokenizer

    tokenizer = ByT5Tokenizer()
    model = uniform(vocab_size=256)

    report = evaluate(ASCII_TEXTS, model, tokenizer=tokenizer, bos_token_id=tokenizer.eos_token_id)

    assert report.bits_per_byte == pytest.approx(8)


@only("numpy")
def test_a_tokenizer_may_know_only_the_characters_of_its_corpus():
    vocabulary = {"A": 1, "C": 2, "G": 3, "T": 4}

    def tokenizer(text):
        return [vocabulary[base] for base in text]

    assert score(tokenizer, ["", "GATTACA"]).tokens == 7


@only("numpy")
def test_a_tokenizer_may_know_only_the_words_of_its_corpus():
    vocabulary = {"one": 1, "fish": 2}

    def tokenizer(text):
        return [vocabulary[word] for word in text.split(" ")]

    assert score(tokenizer, "one fish fish").tokens == 3


# Truncation.


def truncates_on_the_right():
    return functools.partial(transformers_tokenizer(), truncation=True, max_length=32)


def truncates_on_the_left_between_added_tokens():
    tokenizer = transformers_tokenizer("<s> $A </s>", truncation_side="left")
    return functools.partial(tokenizer, truncation=True, max_length=32)


def truncates_and_pads_without_a_mask():
    tokenizer = transformers_tokenizer()
    return lambda text: tokenizer.encode(text, truncation=True, padding="max_length", max_length=32)


def truncates_the_text_itself():
    return lambda text: text[:80].encode()


each_truncating_tokenizer = pytest.mark.parametrize(
    "make_tokenizer",
    [
        truncates_on_the_right,
        truncates_on_the_left_between_added_tokens,
        truncates_and_pads_without_a_mask,
        truncates_the_text_itself,
    ],
)


@only("numpy")
@each_truncating_tokenizer
def test_a_truncating_tokenizer_is_accepted_while_every_text_fits(make_tokenizer):
    report = score(make_tokenizer(), SHORT_TEXTS)

    assert report.words == 4


@only("numpy")
@each_truncating_tokenizer
def test_a_truncating_tokenizer_is_refused_at_the_first_text_that_it_cuts(make_tokenizer):
    texts = [*SHORT_TEXTS, "word " * 300]

    with pytest.raises(ValueError, match="Document 2: The tokenizer truncates"):
        score(make_tokenizer(), texts)


# Keras's own tokenizer, which needs TensorFlow.


def text_vectorization(**options):
    return keras.layers.TextVectorization(vocabulary=["an", "at", "once"], **options)


@only("tensorflow")
def test_the_padding_of_text_vectorization_is_not_scored():
    padding_layer = text_vectorization(output_sequence_length=32)
    plain_layer = text_vectorization()

    assert score(padding_layer, SHORT_TEXTS) == score(plain_layer, SHORT_TEXTS)


@only("tensorflow")
def test_truncation_by_text_vectorization_is_refused():
    layer = text_vectorization(output_sequence_length=32)

    with pytest.raises(ValueError, match="output_sequence_length=None"):
        score(layer, "once " * 300)
