"""Only a text's own tokens are scored, whatever a real tokenizer pads, adds or truncates.

The clean form is a function that returns those tokens and nothing else. Most of this is the
same on every backend, so it runs only on NumPy.
"""

import functools
from unittest import mock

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
    sentencepiece_proto,
    small_sentencepiece,
    transformers_tokenizer,
    uniform,
)
from support.helpers import only

from keras_perplexity.corpus.text.tokenizers import Tokenizer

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
def test_a_real_token_next_to_left_padding_is_scored_though_a_space_would_join_it():
    tokenizer = bpe()
    pad_id = tokenizer.token_to_id("(")
    texts = ["A name", "(see above)"]

    def padded(text):
        ids = tokenizer.encode(text).ids
        return [pad_id] * (32 - len(ids)) + ids

    assert score(padded, texts) == score(tokenizer, texts)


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


@only("numpy")
def test_the_bos_and_eos_that_sentencepiece_adds_are_not_scored():
    import sentencepiece

    plain = sentencepiece_processor()
    adding = sentencepiece.SentencePieceProcessor(
        model_proto=sentencepiece_proto(), add_bos=True, add_eos=True
    )

    assert score(adding, bos_token_id=None) == score(plain, bos_token_id=plain.bos_id())


@only("numpy")
def test_a_word_model_of_sentencepiece_scores_a_text_that_ends_in_an_unknown_word():
    tokenizer = small_sentencepiece(["one fish two fish"], model_type="word")

    report = score(tokenizer, ["red", "one fish swims"], bos_token_id=tokenizer.bos_id())

    assert [document.tokens for document in report.documents] == [1, 3]


@only("numpy")
@pytest.mark.parametrize("side", ["left", "right"])
def test_the_padding_of_the_library_tokenizers_is_not_scored(side, clean_report):
    tokenizer = bpe("<s> $A </s>")
    tokenizer.enable_padding(direction=side, length=99, pad_id=7)

    assert score(tokenizer, bos_token_id=None) == clean_report


@only("numpy")
def test_special_tokens_that_a_partial_turns_off_give_no_bos():
    tokenizer = functools.partial(transformers_tokenizer("<s> $A"), add_special_tokens=False)

    assert score(tokenizer, bos_token_id=None).protocol.bos_token_id is None


@only("numpy")
def test_what_a_subclass_adds_by_itself_is_not_scored(clean_report):
    from transformers import PreTrainedTokenizerFast

    class AddsBos(PreTrainedTokenizerFast):
        def __call__(self, text):
            return [BOS_ID, *super().__call__(text)["input_ids"]]

    assert score(AddsBos(tokenizer_object=bpe()), bos_token_id=None) == clean_report


@only("numpy")
def test_a_tokenizer_that_can_be_asked_sees_each_document_once_and_no_other_text():
    tokenizer = transformers_tokenizer("<s> $A </s>")
    encode = tokenizer._encode_plus

    with mock.patch.object(tokenizer, "_encode_plus", side_effect=encode) as spy:
        score(tokenizer, ["one", "two fish"])

    assert [call.kwargs["text"] for call in spy.call_args_list] == ["one", "two fish"]


# The token that separates documents.


@only("numpy")
@pytest.mark.parametrize(
    ("names", "expected"),
    [
        pytest.param({"bos_token": "<s>", "eos_token": "</s>"}, BOS_ID, id="both"),
        pytest.param({"eos_token": "</s>"}, EOS_ID, id="only an EOS"),
        pytest.param({}, None, id="neither"),
    ],
)
def test_the_separator_is_the_named_bos_or_else_the_eos(names, expected):
    tokenizer = Tokenizer(transformers_tokenizer(**names), "text")

    assert tokenizer.document_separator == expected
    assert tokenizer.start is None


@only("numpy")
def test_the_separator_of_sentencepiece_is_its_bos():
    processor = sentencepiece_processor()

    assert Tokenizer(processor, "text").document_separator == processor.bos_id()


@only("numpy")
def test_a_function_names_no_separator():
    assert Tokenizer(str.encode, "text").document_separator is None


# Truncation.


def truncates_in_the_library_tokenizers():
    tokenizer = bpe("<s> $A </s>")
    tokenizer.enable_truncation(max_length=32)
    return tokenizer


def keeps_the_end_of_the_text():
    tokenizer = bpe()
    return lambda text: tokenizer.encode(text[-80:]).ids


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
        truncates_in_the_library_tokenizers,
        keeps_the_end_of_the_text,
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


@only("tensorflow")
def test_a_text_that_text_vectorization_strips_to_nothing_has_no_tokens():
    layer = text_vectorization(output_sequence_length=32)

    report = score(layer, ["...", "at once"])

    assert [document.tokens for document in report.documents] == [0, 2]


@only("tensorflow")
def test_a_text_that_just_fills_text_vectorization_is_scored():
    layer = text_vectorization(output_sequence_length=2)

    assert score(layer, "at once").tokens == 2


@only("tensorflow")
@pytest.mark.parametrize(
    ("text", "lost_bytes"),
    [
        pytest.param(" at  once", 0, id="spaces"),
        pytest.param("At once", 1, id="a capital"),
        pytest.param("at once!?", 2, id="punctuation"),
        pytest.param("at noon", 4, id="an unknown word"),
    ],
)
def test_text_vectorization_tells_what_it_loses(text, lost_bytes):
    assert score(text_vectorization(), text).lost_bytes == lost_bytes


@only("tensorflow")
def test_text_vectorization_that_counts_words_is_refused():
    with pytest.raises(ValueError, match="output_mode='count'"):
        score(text_vectorization(output_mode="count"), "at once")
