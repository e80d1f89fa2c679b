"""KerasHub's tokenizers and preprocessors, in `evaluate_corpus` and in `token_bytes`."""

import pytest
from support.corpora import EOS_ID, SCRIPTS, bigram, evaluate, sentencepiece_proto
from support.helpers import array, only
from support.tiny_keras_hub import IGNORE_DROPPED_MASKS, TEXTS, gpt2_preprocessor, gpt2_tokenizer

from keras_perplexity import token_bytes
from keras_perplexity.corpus.text.tokenizers import Tokenizer

pytestmark = [pytest.mark.hub, only("torch"), pytest.mark.filterwarnings(IGNORE_DROPPED_MASKS)]

LONG_TEXT = "word " * 300


def score(tokenizer, texts=TEXTS, **options):
    return evaluate(texts, bigram(), tokenizer=tokenizer, **options)


@pytest.fixture(scope="module")
def plain_tokenizer():
    return gpt2_tokenizer()


@pytest.fixture(scope="module")
def fixed_length_tokenizer():
    return gpt2_tokenizer(sequence_length=32)


@pytest.fixture(scope="module")
def preprocessor():
    """A preprocessor whose length is less than that of the texts."""
    return gpt2_preprocessor(sequence_length=4)


@pytest.fixture(scope="module")
def sentencepiece_tokenizer():
    import keras_hub

    return keras_hub.tokenizers.SentencePieceTokenizer(sentencepiece_proto())


@pytest.fixture(scope="module")
def clean_report(plain_tokenizer):
    """The report of the texts' own tokens. GPT-2 begins a text with its EOS."""
    return score(lambda text: array(plain_tokenizer(text)), bos_token_id=EOS_ID)


def test_the_padding_of_a_tokenizer_is_not_scored(fixed_length_tokenizer, clean_report):
    assert score(fixed_length_tokenizer, bos_token_id=EOS_ID) == clean_report


def test_a_preprocessor_gives_its_start_token_and_cuts_nothing(preprocessor, clean_report):
    assert score(preprocessor) == clean_report


def test_real_tokens_with_the_id_of_the_padding_are_scored(fixed_length_tokenizer, plain_tokenizer):
    texts = ["!", "A name!"]

    report = score(fixed_length_tokenizer, texts, bos_token_id=EOS_ID)

    assert report == score(plain_tokenizer, texts, bos_token_id=EOS_ID)
    assert fixed_length_tokenizer.sequence_length == 32


def test_a_marker_is_no_text_and_no_second_bos(preprocessor):
    report = score(preprocessor, "<|endoftext|>A name.")
    plain = score(preprocessor, "A name.")

    assert report.tokens == plain.tokens
    assert report.bits_per_byte == plain.bits_per_byte


def test_the_bos_and_eos_that_sentencepiece_adds_are_not_scored(sentencepiece_tokenizer):
    import keras_hub

    adding = keras_hub.tokenizers.SentencePieceTokenizer(
        sentencepiece_proto(), add_bos=True, add_eos=True, sequence_length=32
    )
    bos_id = adding.token_to_id("<s>")

    assert score(adding) == score(sentencepiece_tokenizer, bos_token_id=bos_id)


def test_the_separator_of_gpt2_is_its_start_token(plain_tokenizer):
    assert Tokenizer(plain_tokenizer, "text").document_separator == EOS_ID


def test_truncation_by_a_tokenizer_is_refused(fixed_length_tokenizer):
    with pytest.raises(ValueError, match="sequence_length=None"):
        score(fixed_length_tokenizer, LONG_TEXT)


def test_truncation_by_a_preprocessor_inside_a_function_is_refused(preprocessor):
    def tokenizer(text):
        return preprocessor(text)

    with pytest.raises(ValueError, match="sequence_length=None"):
        score(tokenizer, LONG_TEXT)


@pytest.mark.parametrize("fixture_name", ["plain_tokenizer", "sentencepiece_tokenizer"])
def test_the_bytes_of_the_tokens_add_up_to_those_of_the_text(fixture_name, request):
    tokenizer = request.getfixturevalue(fixture_name)

    byte_lengths = token_bytes(tokenizer)

    for text in SCRIPTS:
        ids = array(tokenizer(text)).astype(int)
        assert byte_lengths[ids].sum() == len(text.encode()), text


def test_the_end_token_of_a_preprocessor_has_no_bytes(preprocessor):
    assert token_bytes(preprocessor)[EOS_ID] == 0
