"""`evaluate_corpus`, against a loop that scores one token at a time."""

import itertools
import math
import tracemalloc

import keras
import numpy as np
import pytest
from support import oracle
from support.corpora import IDS, V, causal, digits, evaluate
from support.helpers import array, framework, language_model, only, softmax, tensor

from keras_perplexity import evaluate_corpus


def token_by_token(ids, context_length, stride, bos=None, repeat=True, full=False):
    ids = list(ids) if bos is None or list(ids[:1]) == [bos] else [bos, *ids]
    losses = []
    for target in range(1, len(ids)):
        start = next(s for s in itertools.count(0, stride) if target - s <= context_length)
        start = min(start, max(0, len(ids) - 1 - context_length)) if full else start
        context = ids[start:target]
        if bos is not None and repeat:
            context[0] = bos
        losses.append(oracle.nll(ids[target], array(causal(np.array([context])))[0, -1]))
    return losses


@pytest.mark.parametrize("seed", range(24))
def test_each_token_is_scored_once_with_the_right_context(seed):
    rng = np.random.default_rng(seed)
    context = int(rng.integers(1, 22))
    stride, bos, repeat = int(rng.integers(1, context + 1)), [None, 0, 5][seed % 3], seed % 2
    lengths = [0, 1, 2, context, context + 1, context + 2, *rng.integers(50, size=3)]
    documents = [rng.integers(V, size=n) for n in rng.permutation(lengths)]
    head = (lambda rows: rows) if seed % 4 == 0 else None
    report = evaluate(
        iter(documents),
        context_length=context,
        stride=stride,
        bos_token_id=bos,
        repeat_bos=repeat,
        head=head,
        full_last_window=seed % 7 < 3,
        keep_tokens=True,
        batch_size=[None, 1, 2, 3, 7][seed % 5],
    )
    expected = [
        token_by_token(ids, context, stride, bos, repeat, seed % 7 < 3) for ids in documents
    ]
    for document, ids, losses in zip(report.documents, documents, expected, strict=True):
        assert document.token_ids.tolist() == ids[len(ids) - len(losses) :].tolist()
        assert document.token_nll == pytest.approx(np.array(losses), rel=1e-5, abs=1e-6)
    assert [d.tokens for d in report.documents] == [len(losses) for losses in expected]
    assert [d.nll for d in report.documents] == pytest.approx(list(map(sum, expected)), rel=1e-5)
    assert report.perplexity == pytest.approx(np.exp(np.concatenate(expected).mean()), rel=1e-5)
    assert report.columns["position_tokens"].sum() == report.tokens


@pytest.mark.parametrize(
    "form",
    [list, tuple, iter, bytes, np.uint8, np.float32, tensor, lambda x: tensor([x]), lambda x: [x]],
)
def test_forms_of_one_document(form):
    assert evaluate(form(IDS)) == evaluate([np.array(IDS)])


@pytest.mark.parametrize(
    "tokenizer", [digits, lambda t: {"input_ids": tensor([digits(t)])}, lambda t: [12, *digits(t)]]
)
@pytest.mark.parametrize("text", ["31 4é\n159", [b"31 4\xc3\xa9\n159"], np.array(["31 4é\n159"])])
def test_figures_of_text(tokenizer, text):
    report = evaluate(text, tokenizer=tokenizer, bos_token_id=12)
    bits = sum(token_by_token(IDS[:6], 4, 4, 12)) / math.log(2)
    assert (report.tokens, report.words, report.characters, report.bytes) == (6, 3, 9, 10)
    figures = [report.bits_per_word, report.bits_per_character, report.bits_per_byte]
    assert figures == pytest.approx([bits / 3, bits / 9, bits / 10])
    assert report.word_perplexity == pytest.approx(2 ** (bits / 3), rel=1e-5)


def test_probabilities_are_the_default():
    report = evaluate_corpus(lambda x: softmax(array(causal(x))), IDS, context_length=4, verbose=0)
    assert report.nll == pytest.approx(evaluate(IDS).nll)


@pytest.mark.parametrize("jit_compile", [False, True])
@pytest.mark.keras
def test_keras_model_runs_in_inference_mode_and_its_mask_hides_nothing(jit_compile):
    base = language_model(V, mask_zero=True)
    model = keras.Model(base.input, keras.layers.Dropout(0.5)(base.output))
    model.jit_compile = jit_compile
    ids = np.array([1, 0, 2, 0, 0, 3, 4])
    expected = oracle.nll(ids[None, 1:], array(base(ids[None, :-1]))).sum()
    assert evaluate(ids, model).nll == pytest.approx(expected)
    assert evaluate(ids, lambda x: base(x)).nll == pytest.approx(expected)
    hidden, head = keras.Model(base.input, base.layers[1].output), base.layers[2]
    assert evaluate(ids, hidden, head=head).nll == pytest.approx(expected)


def test_model_with_a_padding_mask_and_a_fixed_length():
    base = language_model(V)
    inputs = {n: keras.Input((6,), dtype="int32", name=n) for n in ("token_ids", "padding_mask")}
    mask = keras.ops.cast(inputs["padding_mask"], "float32")[..., None]
    model = keras.Model(inputs, base(inputs["token_ids"]) * mask)
    assert evaluate(IDS, model).nll == pytest.approx(evaluate(IDS, base).nll)
    with pytest.raises(ValueError, match="input has length 6"):
        evaluate(IDS, model, context_length=7)


@only("torch")
def test_torch_module_is_evaluated_without_dropout_or_gradients():
    class Model(framework.nn.Sequential):
        def forward(self, ids):
            assert not framework.is_grad_enabled()
            return {"logits": super().forward(ids)}

    model = Model(framework.nn.Embedding(V, V), framework.nn.Dropout(0.5))
    expected = oracle.nll(IDS[1:], array(model[0].weight)[IDS[:-1]]).sum()
    assert evaluate(IDS, model).nll == pytest.approx(expected)
    assert model[1].training


def test_shapes_are_few():
    shapes = set()

    def model(ids):
        shapes.add(tuple(ids.shape))
        return np.zeros((*ids.shape, 2), "float32")

    evaluate([np.ones(n, int) for n in range(600)], model, context_length=512)
    assert len(shapes) <= (57 if keras.backend.backend() in ("torch", "numpy") else 15)


def test_head_gets_only_scored_positions_in_blocks(monkeypatch):
    monkeypatch.setattr("keras_perplexity.corpus.scorer._BLOCK_VALUES", 16 * V)
    rows = []
    ids = np.arange(129) % V
    options = {"context_length": 32, "stride": 16}
    report = evaluate(ids, head=lambda x: rows.append(len(x)) or x, **options)
    assert rows[3:] == [16] * 8  # The first calls are the checks.
    assert report.nll == pytest.approx(evaluate(ids, **options).nll)


def test_memory_does_not_grow_with_tokens():
    def peak(count):
        documents = (np.ones(20_000, "int32") for _ in range(count))
        tracemalloc.start()
        evaluate(documents, lambda x: np.ones((*x.shape, 2), "float32"), context_length=2048)
        return (tracemalloc.get_traced_memory()[1], tracemalloc.stop())[0]

    assert peak(43) - peak(3) < 40 * 20_000  # Under a byte for each further token.


def test_progress_bar_shows_the_running_figure(capsys):
    evaluate(IDS)
    assert capsys.readouterr().out == ""
    report = evaluate(IDS, verbose="auto")
    assert f"perplexity: {report.perplexity:.4f}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("documents", "options", "message"),
    [
        (IDS, {"stride": 0}, "`stride` must be an integer from 1 to 4"),
        (IDS, {"stride": 5}, "`stride` must be an integer from 1 to 4"),
        (IDS, {"context_length": 2.5}, "context_length"),
        (IDS, {"batch_size": 0}, "batch_size"),
        (IDS, {"bos_token_id": V}, "bos_token_id"),
        (IDS, {"verbose": "yes"}, "verbose"),
        ("text", {}, "Document 0: Text needs `tokenizer`"),
        (["12", IDS], {"tokenizer": digits}, "Document 1: .*all text or all ids"),
        (["12", "\ud800"], {"tokenizer": digits}, "Document 1: .*encode"),
        (["1 2"], {"tokenizer": str.split}, "Document 0: Expected numbers"),
        ({"text": ["12"]}, {"tokenizer": digits}, "Received: dict with keys"),
        ([IDS, None], {}, "Document 1"),
        ([IDS, [IDS, IDS]], {}, r"Document 1: .*shape \(2, 8\)"),
        ([], {}, "Nothing to score in 0"),
        ([[], [1]], {}, "Nothing to score in 2"),
        ([IDS, [], [V, 1]], {}, "Document 2: 13 at position 0 .* vocabulary of 13"),
        ([IDS, [1, -100]], {}, "Document 1: -100 at position 1"),
        ([[1, 2**32 + 1]], {}, "Document 0: 4294967297"),
        ([[1, 1.5]], {}, "Document 0: 1.5"),
        ([[], IDS], {"from_logits": False}, "Document 1: .*from_logits=True"),
        ([[], IDS], {"from_logits": False, "head": lambda x: x}, "Document 1: .*from_logits"),
        (IDS, {"model": lambda x: causal(x)[:, -1]}, r"`model` must return.*\([14], 13\)"),
        (IDS, {"model": lambda x: (causal(x),)}, "Received: a tuple"),
        (
            IDS,
            {"model": lambda x: np.ones((*x.shape, 10 + (x.shape[1] > 6))), "context_length": 8},
            "had 10 classes",
        ),
        (IDS, {"head": lambda x: x[None]}, "`head` must return"),
    ],
)
def test_bad_input(documents, options, message):
    with pytest.raises(ValueError, match=message):
        evaluate(documents, **options)
