"""KerasHub's tokenizers and preprocessors, in `evaluate_corpus` and in `token_bytes`."""

import pytest
from support.corpora import (
    EOS_ID,
    SCRIPTS,
    bigram,
    evaluate,
    sentencepiece_proto,
    small_sentencepiece,
)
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
def renumbering_tokenizer():
    import keras_hub

    return keras_hub.models.XLMRobertaTokenizer(sentencepiece_proto())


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


@pytest.mark.parametrize(
    "fixture_name", ["plain_tokenizer", "sentencepiece_tokenizer", "renumbering_tokenizer"]
)
def test_the_bytes_of_the_tokens_add_up_to_those_of_the_text(fixture_name, request):
    tokenizer = request.getfixturevalue(fixture_name)

    byte_lengths = token_bytes(tokenizer)

    for text in SCRIPTS:
        ids = array(tokenizer(text)).astype(int)
        assert byte_lengths[ids].sum() == len(text.encode()), text


def test_the_end_token_of_a_preprocessor_has_no_bytes(preprocessor):
    assert token_bytes(preprocessor)[EOS_ID] == 0


def test_unknown_text_is_lost_where_the_pieces_are_renumbered():
    import keras_hub

    proto = small_sentencepiece(["one fish"], model_type="char").serialized_model_proto()
    tokenizer = keras_hub.models.XLMRobertaTokenizer(proto)

    assert score(tokenizer, "one 语言 fish").lost_bytes == 6


# WordPiece, bytes and code points.

WORD_PIECES = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "one", "fish", "##es", "cafe"]
CLS_ID = WORD_PIECES.index("[CLS]")


def word_piece(**options):
    import keras_hub

    return keras_hub.tokenizers.WordPieceTokenizer(WORD_PIECES, **options)


def bert(**options):
    import keras_hub

    return keras_hub.models.BertTokenizer(WORD_PIECES, **options)


def byte(**options):
    import keras_hub

    return keras_hub.tokenizers.ByteTokenizer(**options)


def code_point(**options):
    import keras_hub

    return keras_hub.tokenizers.UnicodeCodepointTokenizer(**options)


@pytest.mark.parametrize("sequence_length", [None, 16])
@pytest.mark.parametrize(
    ("make_tokenizer", "text", "ids"),
    [
        (word_piece, "one fishes", [5, 6, 7]),
        (bert, "one fishes", [5, 6, 7]),
        (byte, "aé\0", [97, 195, 169, 0]),
        (code_point, "aé\0", [97, 233, 0]),
    ],
)
def test_a_text_is_scored_as_its_own_ids(make_tokenizer, text, ids, sequence_length):
    tokenizer = make_tokenizer(sequence_length=sequence_length)

    report = score(tokenizer, [text, " "], bos_token_id=CLS_ID).documents[0]

    expected = evaluate([ids], bigram(), bos_token_id=CLS_ID)
    assert report.tokens == len(ids)
    assert report.perplexity == pytest.approx(expected.perplexity)
    assert report.lost_bytes == 0


@pytest.mark.parametrize("make_tokenizer", [word_piece, byte, code_point])
def test_truncation_by_each_kind_is_refused(make_tokenizer):
    with pytest.raises(ValueError, match="sequence_length=None"):
        score(make_tokenizer(sequence_length=8), LONG_TEXT)


@pytest.mark.parametrize(
    ("make_tokenizer", "options", "text", "lost_text"),
    [
        (word_piece, {}, "one 语言 fishes", "语言"),
        (word_piece, {"lowercase": True}, "One fish", "O"),
        (word_piece, {"strip_accents": True}, "one café", "é"),
        (byte, {}, "One Éel", "OÉ"),
        (byte, {}, "straße", "ß"),
        (byte, {"lowercase": False}, "One Straße 语言", ""),
        (byte, {"normalization_form": "NFD"}, "café", ""),
        (code_point, {}, "One straße", "Oß"),
        (code_point, {"vocabulary_size": 128}, "one 语言", "语言"),
    ],
)
def test_the_text_that_is_lost(make_tokenizer, options, text, lost_text):
    report = score(make_tokenizer(**options), text, bos_token_id=CLS_ID)

    assert report.lost_bytes == len(lost_text.encode())


@pytest.mark.parametrize(
    ("make_tokenizer", "options"), [(bert, {}), (word_piece, {"special_tokens": ["[SEP]"]})]
)
def test_a_special_token_of_word_piece_is_no_text(make_tokenizer, options):
    tokenizer = make_tokenizer(special_tokens_in_strings=True, **options)

    report = score(tokenizer, "one[SEP]fish", bos_token_id=CLS_ID)

    assert report.tokens == 3
    assert report.bytes == len("onefish")
    assert report.lost_bytes == 0


def test_a_completion_may_continue_a_word_of_word_piece():
    report = score(word_piece(), ["es one"], prompts="one fish")

    assert report.tokens == 2
    assert report.lost_bytes == 0


def test_word_piece_that_does_not_split_takes_a_word_but_no_sentence():
    tokenizer = word_piece(split=False)

    assert score(tokenizer, "fishes", bos_token_id=CLS_ID).tokens == 2
    with pytest.raises(ValueError, match="split=False"):
        score(tokenizer, "one fish", bos_token_id=CLS_ID)


def test_each_token_of_a_byte_tokenizer_is_one_byte():
    assert token_bytes(byte(lowercase=False)).tolist() == [1] * 256


@pytest.mark.parametrize("make_tokenizer", [word_piece, byte, code_point])
def test_tokens_that_do_not_add_up_to_the_text_are_not_measured(make_tokenizer):
    with pytest.raises(ValueError, match="Cannot measure"):
        token_bytes(make_tokenizer())
