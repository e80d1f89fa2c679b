"""A special token that a text spells, as chat templates do, is a token but not text."""

import pytest
from support.corpora import BOS_ID, EOS_ID, bigram, bpe, evaluate, transformers_tokenizer, uniform
from support.helpers import only

from keras_perplexity import compare, token_bytes

pytestmark = only("numpy")

MODEL = bigram()


def score(texts, tokenizer, bos_token_id=BOS_ID, **options):
    return evaluate(
        texts, MODEL, tokenizer=tokenizer, bos_token_id=bos_token_id, keep_tokens=True, **options
    )


def inside_a_function(tokenizer):
    return lambda text: tokenizer.encode(text).ids


@pytest.mark.parametrize("template", [None, "<s> $A </s>"], ids=["adds nothing", "adds both"])
@pytest.mark.parametrize("kind", ["tokenizers", "transformers", "function"])
def test_a_leading_bos_marker_changes_no_figure(kind, template):
    tokenizer = {
        "tokenizers": bpe(template),
        "transformers": transformers_tokenizer(template),
        "function": inside_a_function(bpe(template)),
    }[kind]

    marked = score("<s>Hi there", tokenizer)

    assert marked.documents == score("Hi there", tokenizer).documents


@pytest.mark.parametrize("make_tokenizer", [bpe, transformers_tokenizer])
def test_a_marker_in_a_completion_is_scored_but_has_no_size(make_tokenizer):
    report = score("Oui, très</s>", make_tokenizer(), prompts="<s>Well?</s>")

    assert report.documents[0].token_ids[-1] == EOS_ID
    assert report.bytes == 10
    assert report.characters == 9
    assert report.words == 2


def test_a_marker_separates_words_and_is_none_itself():
    assert score("one</s>two </s> three", bpe()).words == 3


def test_a_marker_that_a_prompt_cuts_in_two_has_no_size():
    assert score("s>one", bpe(), prompts="Well?</").bytes == 3


def test_a_marker_that_the_tokenizer_spells_out_is_text():
    tokenizer = transformers_tokenizer(split_special_tokens=True)

    assert score("<s>Hi</s>", tokenizer).bytes == 9


def test_the_bytes_of_a_text_are_those_that_token_bytes_gives():
    tokenizer = transformers_tokenizer()
    tokenizer.add_tokens(["<think>"])  # An added token that is not special is text.
    text = "<think>naïve</s>\n<s>façade"
    expected = token_bytes(tokenizer)[tokenizer.encode(text)].sum()

    report = evaluate(text, uniform(len(tokenizer)), tokenizer=tokenizer, bos_token_id=BOS_ID)

    assert report.bytes == expected == 21


@pytest.mark.parametrize("kind", ["tokenizers", "function"])
@pytest.mark.parametrize("text", ["\nHello", " the name"], ids=repr)
def test_a_first_token_of_plain_text_is_scored_though_it_has_the_id_of_the_bos(kind, text):
    tokenizer = {"tokenizers": bpe(), "function": inside_a_function(bpe())}[kind]
    ids = bpe().encode(text).ids

    report = score(text, tokenizer, bos_token_id=ids[0])

    assert report.documents[0].token_ids.tolist() == ids
    assert report.bytes == len(text)


def test_reports_of_which_only_one_counts_a_marker_as_text_are_not_compared():
    with_markers = score(["one", "two</s>"], bpe())
    without_markers = score(["one", "two</s>"], str.encode)

    with pytest.raises(ValueError, match="document 1 has 3 bytes in the first and 7"):
        compare(with_markers, without_markers)


@pytest.mark.download
def test_the_markers_of_a_real_chat_template_have_no_bytes():
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    question = [{"role": "user", "content": "Hi"}]
    prompt = tokenizer.apply_chat_template(question, tokenize=False, add_generation_prompt=True)
    model = uniform(len(tokenizer))

    report = evaluate("Hello<|im_end|>", model, tokenizer=tokenizer, prompts=prompt)

    assert report.tokens == 2
    assert report.bytes == 5
