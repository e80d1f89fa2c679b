"""A row's masks and labels say which of its tokens are scored, as chat templates write them."""

import numpy as np
import pandas as pd
import pytest
from support.corpora import (
    IDS,
    TOKENIZER_VOCAB_SIZE,
    evaluate,
    lookup_model,
    transformers_tokenizer,
)
from support.helpers import ROOT, only

pytestmark = only("numpy")

UNLABELLED = -100
LOGITS = np.random.default_rng(0).standard_normal((TOKENIZER_VOCAB_SIZE, TOKENIZER_VOCAB_SIZE))
RECIPE = "How do I score the assistant's turns of chats"

TEMPLATE = (
    "{% for message in messages %}<s>{{ message.role }}:"
    "{% if message.role == 'assistant' %}"
    "{% generation %}{{ message.content }}</s>{% endgeneration %}"
    "{% else %}{{ message.content }}</s>{% endif %}{% endfor %}"
)
TEMPLATE_WITHOUT_MARKER = "{% for message in messages %}<s>{{ message.content }}</s>{% endfor %}"


def chat(*contents):
    """The user and the assistant speak in turn."""
    roles = ["user", "assistant"] * len(contents)
    pairs = zip(roles, contents, strict=False)
    return [{"role": role, "content": content} for role, content in pairs]


CHATS = [chat("What is a name", "A target", "And a list", "An object"), chat("Hi", "Hello")]


def score(documents, **options):
    return evaluate(documents, lookup_model(LOGITS), keep_tokens=True, **options)


def expected_nll(ids, mask):
    log_probabilities = LOGITS - np.log(np.exp(LOGITS).sum(axis=1, keepdims=True))
    losses = -log_probabilities[ids[:-1], ids[1:]]
    return losses[np.array(mask[1:], bool)].sum()


@pytest.fixture
def tokenizer():
    return transformers_tokenizer(chat_template=TEMPLATE)


def apply_template(tokenizer, chats, **options):
    return tokenizer.apply_chat_template(
        chats, return_dict=True, return_assistant_tokens_mask=True, **options
    )


def test_only_the_turns_of_the_assistant_are_scored(tokenizer):
    row = apply_template(tokenizer, CHATS[0])

    report = score(row)

    assert tokenizer.decode(report.documents[0].token_ids) == "A target</s>An object</s>"
    assert report.nll == pytest.approx(expected_nll(row["input_ids"], row["assistant_masks"]))


@pytest.mark.parametrize("padding_side", ["left", "right"])
@pytest.mark.parametrize("in_a_data_set", [False, True], ids=["alone", "in a data set"])
def test_a_padded_batch_of_chats_gives_the_report_of_its_rows(
    tokenizer, padding_side, in_a_data_set
):
    rows = [apply_template(tokenizer, messages) for messages in CHATS]
    tokenizer.padding_side = padding_side
    batch = apply_template(tokenizer, CHATS, padding=True, return_tensors="np")
    documents = [batch] if in_a_data_set else batch

    assert score(documents) == score(rows)


def test_a_batch_of_one_row_may_hold_its_mask_flat():
    mask = [0, 0, 1, 1, 0, 0, 1, 1]

    report = score({"input_ids": np.array([IDS]), "assistant_masks": mask})

    assert report.nll == pytest.approx(expected_nll(IDS, mask))


@pytest.mark.parametrize("dtype", ["bool", "int64", "float32"])
def test_a_completion_mask_scores_what_follows_a_prompt(dtype):
    mask = np.array([0, 0, 0, 1, 1, 1, 1, 1], dtype)

    report = score([{"input_ids": IDS, "completion_mask": mask}])

    assert report.documents[0].token_ids.tolist() == IDS[3:]
    assert report.nll == pytest.approx(expected_nll(IDS, mask))


def test_a_token_is_scored_only_if_its_label_and_every_mask_allow_it():
    row = {
        "input_ids": [0, 1, 2, 3, 4, 5, 6],
        "labels": [0, UNLABELLED, 2, 3, 4, 5, 6],
        "assistant_masks": [1, 1, 0, 1, 1, 1, 1],
        "completion_mask": [1, 1, 1, 0, 1, 1, 1],
        "attention_mask": [1, 1, 1, 1, 1, 1, 0],
    }

    assert score([row]).documents[0].token_ids.tolist() == [4, 5]


@pytest.mark.parametrize(
    "field",
    [
        pytest.param({"completion_mask": None}, id="a missing value"),
        pytest.param({"assistant_masks": [1] * len(IDS)}, id="a full mask"),
        pytest.param({"loss_mask": [1] * len(IDS)}, id="a full loss mask"),
    ],
)
def test_a_mask_that_leaves_out_nothing_changes_nothing(field):
    assert score([{"input_ids": IDS, **field}]) == score([IDS])


def test_a_template_without_a_generation_marker_is_refused(tokenizer):
    rows = apply_template(tokenizer, CHATS, chat_template=TEMPLATE_WITHOUT_MARKER)

    with pytest.raises(ValueError, match=f"no `{{% generation %}}` marker.*{RECIPE}"):
        score(rows)


def test_one_chat_among_others_may_lack_a_turn_of_the_assistant(tokenizer):
    report = score(apply_template(tokenizer, [chat("Hi"), *CHATS]))

    assert report.documents[0].tokens == 0
    assert report.nll == score(apply_template(tokenizer, CHATS)).nll


def test_sample_weights_that_only_mask_the_padding_are_accepted():
    inputs = {"token_ids": [3, 1, 4, 0], "padding_mask": [1, 1, 1, 0]}
    example = (inputs, [1, 4, 0, 0], [1, 1, 0, 0])

    assert score([example]) == score([[3, 1, 4]])


@pytest.mark.parametrize(
    ("row", "message"),
    [
        pytest.param(
            {"input_ids": IDS, "completion_mask": [1]}, "has 1 entries", id="another length"
        ),
        pytest.param(
            {"input_ids": [1, 2], "completion_mask": [1, 0.5]}, "only 0 and 1", id="weights"
        ),
        pytest.param(
            {"input_ids": [1, 2, 3, 4], "attention_mask": [1, 1, 2, 2]},
            "as `seq_idx`",
            id="an attention mask that numbers documents",
        ),
        pytest.param(
            {"input_ids": [1, 2, 3], "loss_mask": [0, 1, 0]},
            "as `completion_mask`",
            id="a loss mask",
        ),
        pytest.param(
            ({"token_ids": [1, 2, 3]}, [2, 3, 4], [0, 1, 1]),
            "sample weights",
            id="sample weights that leave out a prompt",
        ),
        pytest.param(
            {"text": "ab", "completion_mask": [0, 1]}, "Pass the ids too", id="a mask beside text"
        ),
    ],
)
def test_a_mask_that_cannot_be_honoured_is_refused(row, message):
    with pytest.raises(ValueError, match=message):
        score([row], tokenizer=str.encode)


def test_a_tokenizer_that_returns_a_mask_is_refused(tokenizer):
    def as_answer(text):
        return apply_template(tokenizer, chat("Hi", text))

    with pytest.raises(ValueError, match="Pass what it returns as the documents"):
        score(["Hello"], tokenizer=as_answer)


FORMS_OF_MESSAGES = {
    "one chat": CHATS[0],
    "a list of chats": CHATS,
    "tuples": [tuple(messages) for messages in CHATS],
    "one row": {"messages": CHATS[0]},
    "rows": [{"messages": messages} for messages in CHATS],
    "a column of arrays": pd.Series([np.array(messages) for messages in CHATS]),
    "ShareGPT": [{"conversations": [{"from": "human", "value": "Hi"}]}],
}


@pytest.mark.parametrize("form", FORMS_OF_MESSAGES)
def test_chat_messages_are_refused_with_a_pointer_to_the_recipe(tokenizer, form):
    with pytest.raises(ValueError, match=f"chat messages.*{RECIPE}"):
        score(FORMS_OF_MESSAGES[form], tokenizer=tokenizer)


def test_the_recipe_that_the_errors_name_exists():
    assert f"## {RECIPE}?" in (ROOT / "docs" / "recipes.md").read_text("utf-8")
