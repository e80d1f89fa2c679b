"""`evaluate_corpus`, against a loop that scores one token at a time."""

import math
import tracemalloc

import keras
import numpy as np
import pytest
from support import oracle
from support.checks import CHECK_LENGTH
from support.corpora import IDS, V, causal, digits, evaluate
from support.helpers import BACKEND, array, framework, language_model, only, softmax, tensor

from keras_perplexity import evaluate_corpus

# The package computes in float32 and the oracle in float64.
FLOAT32_RELATIVE = 1e-5
FLOAT32_ABSOLUTE = 1e-6  # This matters for a loss near 0.

BOS = 12


def token_by_token(
    ids, *, context_length, stride, bos_token_id=None, repeat_bos=True, full_last_window=False
):
    """Return each token's loss, from a call of the model on just that token's context."""
    ids = list(ids)
    if bos_token_id is not None and ids[:1] != [bos_token_id]:
        ids = [bos_token_id, *ids]
    last_full_start = max(0, len(ids) - 1 - context_length)

    losses = []
    for target in range(1, len(ids)):
        # The first window that reaches a token scores it.
        start = 0
        while target - start > context_length:
            start += stride
        if full_last_window:
            start = min(start, last_full_start)
        context = ids[start:target]
        if bos_token_id is not None and repeat_bos:
            context[0] = bos_token_id
        logits = array(causal(np.array([context])))
        losses.append(oracle.nll(ids[target], logits[0, -1]))
    return losses


def identity(rows):
    return rows


def uniform_over_two_tokens(ids):
    return np.ones((*ids.shape, 2), "float32")


# Figures.


@pytest.mark.parametrize("full_last_window", [False, True], ids=["short end", "full end"])
@pytest.mark.parametrize("head", [None, identity], ids=["whole model", "separate head"])
@pytest.mark.parametrize(
    "bos_options",
    [
        pytest.param({}, id="no BOS"),
        pytest.param({"bos_token_id": 0, "repeat_bos": True}, id="repeated BOS"),
        pytest.param({"bos_token_id": 5, "repeat_bos": False}, id="one BOS"),
    ],
)
@pytest.mark.parametrize("batch_size", [None, 1, 3])
def test_each_token_is_scored_once_with_the_right_context(
    batch_size, bos_options, head, full_last_window, request
):
    rng = np.random.default_rng(list(request.node.name.encode()))  # Each case has its own seed.
    context_length = int(rng.integers(1, 22))
    protocol = {
        "context_length": context_length,
        "stride": int(rng.integers(1, context_length + 1)),
        "full_last_window": full_last_window,
        **bos_options,
    }
    edge_lengths = [0, 1, 2, context_length, context_length + 1, context_length + 2]
    random_lengths = rng.integers(50, size=3)
    lengths = rng.permutation([*edge_lengths, *random_lengths])
    documents = [rng.integers(V, size=length) for length in lengths]
    expected = [token_by_token(ids, **protocol) for ids in documents]

    report = evaluate(
        iter(documents), head=head, batch_size=batch_size, keep_tokens=True, **protocol
    )

    for document, ids, losses in zip(report.documents, documents, expected, strict=True):
        first_scored = len(ids) - len(losses)
        assert document.token_ids.tolist() == ids[first_scored:].tolist()
        assert document.token_nll == pytest.approx(
            np.array(losses), rel=FLOAT32_RELATIVE, abs=FLOAT32_ABSOLUTE
        )
        assert document.tokens == len(losses)
        assert document.nll == pytest.approx(sum(losses), rel=FLOAT32_RELATIVE)
    mean_loss = np.concatenate(expected).mean()
    assert report.perplexity == pytest.approx(np.exp(mean_loss), rel=FLOAT32_RELATIVE)
    assert report.columns["position_tokens"].sum() == report.tokens


@pytest.mark.parametrize(
    "form",
    [
        list,
        tuple,
        iter,
        bytes,
        np.uint8,
        np.float32,
        tensor,
        pytest.param(lambda ids: tensor([ids]), id="tensor of one row"),
        pytest.param(lambda ids: [ids], id="list of one list"),
    ],
)
def test_every_form_of_one_document_gives_the_same_report(form):
    expected = evaluate([np.array(IDS)])

    assert evaluate(form(IDS)) == expected


@pytest.mark.parametrize(
    "tokenizer",
    [
        pytest.param(digits, id="returns ids"),
        pytest.param(lambda text: {"input_ids": tensor([digits(text)])}, id="returns a mapping"),
        pytest.param(lambda text: [BOS, *digits(text)], id="adds the BOS"),
    ],
)
@pytest.mark.parametrize(
    "text",
    [
        pytest.param("31 4é\n159", id="string"),
        pytest.param([b"31 4\xc3\xa9\n159"], id="bytes"),
        pytest.param(np.array(["31 4é\n159"]), id="array"),
    ],
)
def test_text_has_figures_per_word_character_and_byte(tokenizer, text):
    losses = token_by_token([3, 1, 4, 1, 5, 9], context_length=4, stride=4, bos_token_id=BOS)
    bits = sum(losses) / math.log(2)

    report = evaluate(text, tokenizer=tokenizer, bos_token_id=BOS)

    assert report.tokens == 6
    assert report.words == 3
    assert report.characters == 9
    assert report.bytes == 10
    assert report.bits_per_word == pytest.approx(bits / 3)
    assert report.bits_per_character == pytest.approx(bits / 9)
    assert report.bits_per_byte == pytest.approx(bits / 10)
    assert report.word_perplexity == pytest.approx(2 ** (bits / 3), rel=FLOAT32_RELATIVE)


def test_predictions_are_probabilities_by_default():
    def model(ids):
        return softmax(array(causal(ids)))

    report = evaluate_corpus(model, IDS, context_length=4, verbose=0)

    assert report.nll == pytest.approx(evaluate(IDS).nll)


# Kinds of model.

IDS_WITH_ZEROS = np.array([1, 0, 2, 0, 0, 3, 4])


def nll_in_one_call(model, ids):
    logits = array(model(ids[None, :-1]))
    return oracle.nll(ids[None, 1:], logits).sum()


@pytest.mark.keras
@pytest.mark.parametrize("jit_compile", [False, True])
def test_a_keras_model_runs_without_dropout_and_its_mask_hides_nothing(jit_compile):
    base = language_model(V, mask_zero=True)
    model = keras.Model(base.input, keras.layers.Dropout(0.5)(base.output))
    model.jit_compile = jit_compile

    report = evaluate(IDS_WITH_ZEROS, model)

    assert report.nll == pytest.approx(nll_in_one_call(base, IDS_WITH_ZEROS))


@pytest.mark.keras
def test_the_mask_of_a_keras_model_inside_a_function_hides_nothing():
    model = language_model(V, mask_zero=True)

    report = evaluate(IDS_WITH_ZEROS, lambda ids: model(ids))

    assert report.nll == pytest.approx(nll_in_one_call(model, IDS_WITH_ZEROS))


@pytest.mark.keras
def test_the_mask_of_a_keras_model_with_a_separate_head_hides_nothing():
    model = language_model(V, mask_zero=True)
    _, embedding, head = model.layers
    backbone = keras.Model(model.input, embedding.output)

    report = evaluate(IDS_WITH_ZEROS, backbone, head=head)

    assert report.nll == pytest.approx(nll_in_one_call(model, IDS_WITH_ZEROS))


def with_padding_mask_and_length_6(model):
    token_ids = keras.Input((6,), dtype="int32", name="token_ids")
    padding_mask = keras.Input((6,), dtype="int32", name="padding_mask")
    logits = model(token_ids) * keras.ops.cast(padding_mask, "float32")[..., None]
    return keras.Model({"token_ids": token_ids, "padding_mask": padding_mask}, logits)


def test_a_model_with_a_padding_mask_and_a_fixed_length_takes_shorter_windows():
    base = language_model(V)
    model = with_padding_mask_and_length_6(base)

    report = evaluate(IDS, model, context_length=4)

    assert report.nll == pytest.approx(evaluate(IDS, base, context_length=4).nll)


def test_a_context_past_a_fixed_length_is_refused():
    model = with_padding_mask_and_length_6(language_model(V))

    with pytest.raises(ValueError, match="input has length 6"):
        evaluate(IDS, model, context_length=7)


@only("torch")
def test_a_torch_module_runs_without_dropout_or_gradients_and_keeps_its_mode():
    class Model(framework.nn.Sequential):
        def forward(self, ids):
            assert not framework.is_grad_enabled()
            return {"logits": super().forward(ids)}

    embedding = framework.nn.Embedding(V, V)
    dropout = framework.nn.Dropout(0.5)
    logits = array(embedding.weight)[IDS[:-1]]

    report = evaluate(IDS, Model(embedding, dropout))

    assert report.nll == pytest.approx(oracle.nll(IDS[1:], logits).sum())
    assert dropout.training


# Cost.


def test_documents_of_every_length_make_batches_of_few_lengths():
    lengths = set()

    class RecordLength(keras.Model):
        def call(self, ids):
            lengths.add(ids.shape[1])
            return keras.ops.full((*ids.shape, 2), 0.1)

    model = RecordLength()
    model.jit_compile = False
    documents = [np.ones(length, int) for length in range(600)]
    # A compiler gets the powers of two from 16 to 512. Eager code gets every length up to 8,
    # and four for each further doubling. The checks add a length of their own.
    compiles_each_shape = BACKEND in ("jax", "tensorflow")
    max_lengths = 6 + 1 if compiles_each_shape else 8 + 4 * 6

    evaluate(documents, model, context_length=512)

    assert len(lengths) <= max_lengths


def test_a_head_gets_only_scored_positions_in_blocks(monkeypatch):
    block_size = 16
    monkeypatch.setattr("keras_perplexity.corpus.scorer._BLOCK_VALUES", block_size * V)
    rows_in_each_call = []

    def head(rows):
        rows_in_each_call.append(len(rows))
        return rows

    ids = np.arange(8 * block_size + 1) % V
    overlapping = {"context_length": 32, "stride": 16}

    report = evaluate(ids, head=head, **overlapping)

    rows_in_calls_that_check = (4 * CHECK_LENGTH, 2)
    rows_after_checks = [rows for rows in rows_in_each_call if rows not in rows_in_calls_that_check]
    assert rows_after_checks == [block_size] * 8
    assert report.nll == pytest.approx(evaluate(ids, **overlapping).nll)


def test_memory_grows_by_less_than_a_byte_for_each_token():
    document_length = 20_000

    def peak_bytes(document_count):
        documents = (np.ones(document_length, "int32") for _ in range(document_count))
        tracemalloc.start()
        evaluate(documents, uniform_over_two_tokens, context_length=2048)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return peak

    further_bytes = peak_bytes(43) - peak_bytes(3)

    further_tokens = 40 * document_length
    assert further_bytes < further_tokens


# The progress bar.


def test_verbose_0_prints_nothing(capsys):
    evaluate(IDS, verbose=0)

    assert capsys.readouterr().out == ""


def test_the_progress_bar_shows_the_running_perplexity(capsys):
    report = evaluate(IDS, verbose="auto")

    assert f"perplexity: {report.perplexity:.4f}" in capsys.readouterr().out


# Bad input.


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("stride", 0, "`stride` must be an integer from 1 to 4"),
        ("stride", 5, "`stride` must be an integer from 1 to 4"),
        ("context_length", 2.5, "context_length"),
        ("batch_size", 0, "batch_size"),
        ("bos_token_id", V, "bos_token_id"),
        ("verbose", "yes", "verbose"),
    ],
)
def test_a_bad_option_is_refused_by_name(name, value, message):
    with pytest.raises(ValueError, match=message):
        evaluate(IDS, **{name: value})


@pytest.mark.parametrize(
    ("documents", "tokenizer", "message"),
    [
        pytest.param("text", None, "Document 0: Text needs `tokenizer`", id="no tokenizer"),
        pytest.param(["12", IDS], digits, "Document 1: .*all text or all ids", id="text and ids"),
        pytest.param(["12", "\ud800"], digits, "Document 1: .*encode", id="lone surrogate"),
        pytest.param(["1 2"], str.split, "Document 0: Expected numbers", id="string tokens"),
        pytest.param({"text": ["12"]}, digits, "Received: dict with keys", id="whole table"),
    ],
)
def test_bad_text_is_refused(documents, tokenizer, message):
    with pytest.raises(ValueError, match=message):
        evaluate(documents, tokenizer=tokenizer)


@pytest.mark.parametrize(
    ("documents", "message"),
    [
        pytest.param([IDS, None], "Document 1", id="missing document"),
        pytest.param([IDS, [IDS, IDS]], r"Document 1: .*shape \(2, 8\)", id="batch as a document"),
        pytest.param([], "Nothing to score in 0", id="no documents"),
        pytest.param([[], [1]], "Nothing to score in 2", id="too short"),
        pytest.param(
            [IDS, [], [V, 1]],
            "Document 2: 13 at position 0 .* vocabulary of 13",
            id="past the vocabulary",
        ),
        pytest.param([IDS, [1, -100]], "Document 1: -100 at position 1", id="negative"),
        pytest.param([[1, 2**32 + 1]], "Document 0: 4294967297", id="past 32 bits"),
        pytest.param([[1, 1.5]], "Document 0: 1.5", id="fraction"),
    ],
)
def test_bad_ids_are_refused(documents, message):
    with pytest.raises(ValueError, match=message):
        evaluate(documents)


@pytest.mark.parametrize(
    ("head", "message"),
    [
        pytest.param(None, "Document 1: .*from_logits=True", id="whole model"),
        pytest.param(identity, "Document 1: .*from_logits", id="separate head"),
    ],
)
def test_logits_that_are_given_as_probabilities_are_refused(head, message):
    with pytest.raises(ValueError, match=message):
        evaluate([[], IDS], head=head, from_logits=False)


def last_position_only(ids):
    return causal(ids)[:, -1]


def logits_in_a_tuple(ids):
    return (causal(ids),)


def vocabulary_grows_with_length(ids):
    _, length = ids.shape
    vocabulary_size = 11 if length > 6 else 10
    return np.ones((*ids.shape, vocabulary_size))


def head_with_a_further_axis(rows):
    return rows[None]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        pytest.param(
            {"model": last_position_only},
            r"`model` must return.*\([14], 13\)",
            id="last position only",
        ),
        pytest.param({"model": logits_in_a_tuple}, "Received: a tuple", id="tuple"),
        pytest.param(
            {"model": vocabulary_grows_with_length, "context_length": 8},
            "had 10 classes",
            id="changing vocabulary",
        ),
        pytest.param({"head": head_with_a_further_axis}, "`head` must return", id="further axis"),
    ],
)
def test_output_of_the_wrong_form_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        evaluate(IDS, **options)
