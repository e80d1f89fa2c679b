"""Real tokenizers, with their truncation, padding and added tokens; prompts; `token_bytes`."""

import functools

import keras
import numpy as np
import pytest
from support.corpora import SCRIPTS, TEXT, bigram, bpe, evaluate, sentencepiece_proto
from support.helpers import only

from keras_perplexity import token_bytes

plain = only("numpy")
TEXTS = ["", "An assignment, at once!", TEXT[:90], "语言"]
MODEL = bigram()


def score(tokenizer, texts=TEXTS, **options):
    return evaluate(texts, MODEL, tokenizer=tokenizer, **{"bos_token_id": 0} | options)


def clean(texts=TEXTS):
    tokenizer = bpe()
    return score(lambda text: tokenizer.encode(text).ids, texts)


def fast(template=None, **options):
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast(tokenizer_object=bpe(template), pad_token="</s>", **options)


@plain
@pytest.mark.parametrize("template", [None, "<s> $A", "$A </s>", "<s> $A </s>"])
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("masked", [True, False])
@pytest.mark.parametrize(
    "padding",
    [{}, {"padding": "max_length", "max_length": 99}, {"padding": True, "pad_to_multiple_of": 8}],
)
def test_padding_and_added_tokens(template, side, masked, padding):
    call = functools.partial(fast(template, padding_side=side), **padding)
    tokenizer = call if masked else lambda text: call(text)["input_ids"]
    starts = template and template.startswith("<s>")
    assert score(tokenizer, bos_token_id=None if starts else 0) == clean()


@plain
def test_other_forms_of_tokenizer():
    import sentencepiece
    from transformers import ByT5Tokenizer

    padding = bpe()
    padding.enable_padding(length=99, pad_id=7)
    saved_truncating = fast()
    saved_truncating.backend_tokenizer.enable_truncation(8)
    assert score(saved_truncating) == clean()
    assert score(bpe()) == score(padding.encode) == score(fast(model_max_length=8)) == clean()
    pieces = sentencepiece.SentencePieceProcessor(model_proto=sentencepiece_proto())
    assert score(pieces).tokens == sum(len(pieces.encode(text)) for text in TEXTS)
    options = {"tokenizer": ByT5Tokenizer(), "bos_token_id": 1}
    uniform = evaluate(TEXTS[:3], lambda ids: np.zeros((*ids.shape, 256)), **options)
    assert uniform.bits_per_byte == pytest.approx(8)
    batches = (
        fast()(TEXTS),
        fast()(TEXTS, padding=True, return_tensors="np"),
        bpe().encode_batch(TEXTS),
    )
    assert [score(None, batch).nll for batch in batches] == [clean().nll] * 3


@plain
@pytest.mark.parametrize("side", [1, -1])
@pytest.mark.parametrize("pad", " !")
def test_a_padding_id_that_is_also_a_real_token(side, pad):
    texts = ["plain", "!! both ends !", " spaces  ", "!"]
    padded = score(lambda text: (text.ljust if side == 1 else text.rjust)(64, pad).encode(), texts)
    assert padded == score(str.encode, texts)


@plain
def test_tokenizers_that_know_only_their_corpus():
    bases, words = {base: i + 1 for i, base in enumerate("ACGT")}, {"one": 1, "fish": 2}
    assert score(lambda text: [bases[x] for x in text], ["", "GATTACA"]).tokens == 7
    assert score(lambda text: [words[x] for x in text.split(" ")], "one fish fish").tokens == 3


@plain
@pytest.mark.parametrize(
    "make",
    [
        lambda: functools.partial(fast(), truncation=True, max_length=32),
        lambda: functools.partial(
            fast("<s> $A </s>", truncation_side="left"), truncation=True, max_length=32
        ),
        lambda: (
            lambda text: fast().encode(text, truncation=True, padding="max_length", max_length=32)
        ),
        lambda: lambda text: text[:80].encode(),
    ],
)
def test_truncation_is_refused_once_it_happens(make):
    assert score(make(), TEXTS[:2]).words == 4
    with pytest.raises(ValueError, match=r"Document 2: The tokenizer truncates"):
        score(make(), [*TEXTS[:2], "word " * 300])


@only("tensorflow")
def test_text_vectorization():
    def make(**options):
        return keras.layers.TextVectorization(vocabulary=["an", "at", "once"], **options)

    assert score(make(output_sequence_length=32), TEXTS[:2]) == score(make(), TEXTS[:2])
    with pytest.raises(ValueError, match="output_sequence_length=None"):
        score(make(output_sequence_length=32), "once " * 300)


@plain
def test_start_tokens_that_are_refused():
    with pytest.raises(ValueError, match="starts each text with 0, but `bos_token_id` is 1"):
        score(bpe("<s> $A"), bos_token_id=1)
    with pytest.raises(ValueError, match="puts 2 tokens before"):
        score(bpe("<s> </s> $A"))
    with pytest.raises(ValueError, match="pass its EOS"):
        score(bpe(), bos_token_id=None).bits_per_byte  # noqa: B018


def assert_completions_match_offsets(tokenizer, model, count):
    """The tokenizer's own offsets say which tokens hold part of the completion."""
    text, rng = TEXT + " ".join(SCRIPTS * 9), np.random.default_rng(0)
    cuts = rng.integers(40, len(text) - 20, size=count)
    prompts, completions = [text[i - 40 : i] for i in cuts], [text[i : i + 20] for i in cuts]
    options = {
        "tokenizer": tokenizer,
        "keep_tokens": True,
        "context_length": 128,
        "bos_token_id": 0,
    }
    report = evaluate(completions, model, prompts=prompts, **options)
    for prompt, completion, document in zip(prompts, completions, report.documents, strict=True):
        both = tokenizer.encode(prompt + completion)
        expected = [i for i, (_, end) in zip(both.ids, both.offsets, strict=True) if end > 40]
        assert document.token_ids.tolist() == expected, (prompt, completion)
        assert document.bytes == len(completion.encode())


@plain
def test_each_token_that_holds_part_of_a_completion_is_scored():
    assert_completions_match_offsets(bpe(), MODEL, 1000)
    report = score(bpe(), ["the", "a"], prompts="Answer: ", bos_token_id=None)
    assert (report.tokens, report.words, report.bits_per_byte > 0) == (2, 2, True)


@plain
def test_token_bytes_add_up_to_the_text():
    import sentencepiece
    from tokenizers import Tokenizer, decoders, models, normalizers
    from transformers import PreTrainedTokenizerFast

    pieces = sentencepiece.SentencePieceProcessor(model_proto=sentencepiece_proto())
    scores = [(pieces.id_to_piece(i), -1.0) for i in range(600)]
    converted = Tokenizer(models.Unigram(scores, 0, byte_fallback=True))
    converted.normalizer = normalizers.Replace(" ", "▁")
    converted.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    added = fast("<s> $A </s>")
    added.add_tokens(["façade"])
    for tokenizer in (added, pieces, PreTrainedTokenizerFast(tokenizer_object=converted)):
        table = token_bytes(tokenizer, vocabulary_size=640)
        assert [table[tokenizer.encode(x)].sum() for x in SCRIPTS] == [
            len(x.encode()) for x in SCRIPTS
        ]
        assert (len(table), table[0], table[601:].any()) == (640, 0, False)


@plain
def test_token_bytes_refuses():
    from tokenizers import Tokenizer, models

    for tokenizer in (Tokenizer(models.WordPiece({"a": 0, "##a": 1})), str.encode):
        with pytest.raises(ValueError, match="Cannot measure"):
            token_bytes(tokenizer)
    with pytest.raises(ValueError, match="vocabulary_size"):
        token_bytes(bpe(), 599)
