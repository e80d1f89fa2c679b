"""Text that a tokenizer loses is never predicted, so it must not lower a figure per byte."""

import pytest
from support.corpora import (
    BOS_ID,
    SCRIPTS,
    TEXT,
    bigram,
    bpe,
    evaluate,
    sentencepiece_processor,
    small_sentencepiece,
    transformers_tokenizer,
    uniform,
)
from support.helpers import only

from keras_perplexity import compare

pytestmark = only("numpy")

MODEL = bigram()
KNOWN_TEXT = "one fish two fish"
CHINESE = "语言模型"


def score(texts, tokenizer, **options):
    return evaluate(texts, MODEL, tokenizer=tokenizer, bos_token_id=BOS_ID, **options)


def with_normalizer(name, *arguments):
    from tokenizers import normalizers

    tokenizer = bpe()
    tokenizer.normalizer = getattr(normalizers, name)(*arguments)
    return tokenizer


# Each of these tokenizers knows only the letters or the words of `KNOWN_TEXT`.


def word_level():
    from tokenizers import Tokenizer, models, pre_tokenizers

    vocabulary = {"<s>": 0, "<unk>": 1, "one": 2, "two": 3, "fish": 4}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(["<s>", "<unk>"])
    return tokenizer


def word_level_that_pads_on_the_left():
    tokenizer = word_level()
    tokenizer.enable_padding(direction="left", length=16)
    return tokenizer


def unigram():
    from tokenizers import Tokenizer, models

    pieces = ["<s>", "<unk>", *sorted(set(KNOWN_TEXT))]
    return Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=1))


def unigram_in_transformers():
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast(tokenizer_object=unigram())


def bpe_without_an_unknown_token():
    from tokenizers import Tokenizer, models

    pieces = ["<s>", *sorted(set(KNOWN_TEXT))]
    vocabulary = {piece: token_id for token_id, piece in enumerate(pieces)}
    return Tokenizer(models.BPE(vocabulary, merges=[]))


def sentencepiece():
    return small_sentencepiece([KNOWN_TEXT], model_type="char")


def transformers_in_python():
    from transformers import PreTrainedTokenizer

    words = ["<s>", "<unk>", "one", "two", "fish"]

    class WordTokenizer(PreTrainedTokenizer):
        vocab_size = len(words)

        def get_vocab(self):
            return {word: token_id for token_id, word in enumerate(words)}

        def _tokenize(self, text):
            return text.split()

        def _convert_token_to_id(self, token):
            return self.get_vocab().get(token, 1)

        def _convert_id_to_token(self, token_id):
            return words[token_id]

    return WordTokenizer(unk_token="<unk>")


@pytest.mark.parametrize(
    "make_tokenizer",
    [
        word_level,
        word_level_that_pads_on_the_left,
        unigram,
        unigram_in_transformers,
        bpe_without_an_unknown_token,
        sentencepiece,
        transformers_in_python,
    ],
)
def test_the_bytes_of_unknown_text_are_lost(make_tokenizer):
    report = score([KNOWN_TEXT, f"one {CHINESE} fish"], make_tokenizer())

    assert [document.lost_bytes for document in report.documents] == [0, 12]


def test_capitals_that_are_lower_cased_are_lost():
    assert score("One FISH, É", with_normalizer("Lowercase")).lost_bytes == 7


def test_capitals_that_sentencepiece_folds_are_lost():
    tokenizer = small_sentencepiece(
        [KNOWN_TEXT], model_type="char", normalization_rule_name="nmt_nfkc_cf"
    )

    assert score("One FISH", tokenizer).lost_bytes == 5


@pytest.mark.parametrize("make_tokenizer", [bpe, transformers_tokenizer, sentencepiece_processor])
def test_a_tokenizer_with_a_token_for_each_byte_loses_nothing(make_tokenizer):
    assert score(SCRIPTS, make_tokenizer()).lost_bytes == 0


@pytest.mark.parametrize("make_tokenizer", [word_level, sentencepiece])
def test_tidied_spaces_are_not_lost(make_tokenizer):
    assert score("  one \n\n fish\t", make_tokenizer()).lost_bytes == 0


@pytest.mark.parametrize("normalizer", ["NFC", "NFD", "NFKC", "ByteLevel"])
def test_another_spelling_of_the_same_characters_is_not_lost(normalizer):
    assert score([*SCRIPTS, "e\u0301…"], with_normalizer(normalizer)).lost_bytes == 0


def test_a_spelled_unknown_token_is_a_marker_and_not_lost():
    report = score("one <unk>", word_level())

    assert report.lost_bytes == 0
    assert report.bytes == 4


def test_only_what_is_lost_of_the_completion_counts():
    report = score([" fish", " red fish"], word_level(), prompts=CHINESE)

    assert [document.lost_bytes for document in report.documents] == [0, 3]


def test_a_trace_of_lost_text_is_no_reason_to_refuse():
    report = score(TEXT.lower() + "A", with_normalizer("Lowercase"), context_length=512)

    assert report.lost_bytes == 1
    assert report.bits_per_byte > 0


# A report with lost text.

TEXTS = [KNOWN_TEXT, f"one {CHINESE}"]


@pytest.fixture(scope="module")
def lossy_report():
    return evaluate(TEXTS, uniform(8), tokenizer=word_level(), bos_token_id=BOS_ID)


@pytest.mark.parametrize("figure", ["bits_per_byte", "bits_per_character"])
def test_figures_per_byte_and_character_raise_and_say_why(lossy_report, figure):
    with pytest.raises(ValueError, match=r"lost 36\.4% of the text"):
        getattr(lossy_report, figure)
    with pytest.raises(ValueError, match=r"lost 75\.0% of the text"):
        getattr(lossy_report.documents[1], figure)


def test_figures_per_token_and_word_stay(lossy_report):
    assert lossy_report.perplexity == pytest.approx(8)
    assert lossy_report.word_perplexity == pytest.approx(8)


def test_the_documents_that_lost_nothing_keep_their_figures(lossy_report):
    four_tokens_of_three_bits = 12

    expected = four_tokens_of_three_bits / len(KNOWN_TEXT)

    assert lossy_report[0].bits_per_byte == pytest.approx(expected)


def test_the_printed_report_says_why_it_has_no_bits_per_byte(lossy_report):
    assert "bits per byte       none, as the tokenizer lost 36.4%" in str(lossy_report)


def test_a_comparison_by_bytes_is_refused(lossy_report):
    with pytest.raises(ValueError, match="in the second the tokenizer lost"):
        compare(score(TEXTS, str.encode), lossy_report)


def test_a_comparison_by_tokens_stays(lossy_report):
    assert compare(score(TEXTS, word_level()), lossy_report).unit == "token"


@pytest.mark.download
@pytest.mark.parametrize(
    ("name", "text", "lost_bytes"),
    [
        pytest.param("google-t5/t5-small", CHINESE * 50, 600, id="T5 on Chinese"),
        pytest.param("google-t5/t5-small", "Plain  text,\n\ttidied.", 0, id="T5 on English"),
        pytest.param("google-bert/bert-base-uncased", "In Paris", 2, id="uncased BERT"),
        pytest.param("FacebookAI/xlm-roberta-base", CHINESE, 0, id="XLM-R on Chinese"),
    ],
)
def test_what_a_real_tokenizer_loses(name, text, lost_bytes):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name)

    report = evaluate(text, uniform(len(tokenizer)), tokenizer=tokenizer)

    assert report.lost_bytes == lost_bytes
