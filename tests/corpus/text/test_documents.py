"""Documents as users hold them: the clean form's report, or an error that says what to do."""

import glob
import io
import itertools

import numpy as np
import pandas as pd
import pytest
from support.corpora import IDS, bigram, causal, digits, evaluate
from support.helpers import framework, only

from keras_perplexity import compare

TEXTS = ["31 4", "", "15 92 65"]
ROWS = [[3, 1, 4, 1, 5], [9, 2, 6]]
PADDED = {"input_ids": [ROWS[0], [0, 0, *ROWS[1]]], "attention_mask": [[1] * 5, [0, 0, 1, 1, 1]]}
plain = only("numpy")


def score(documents, **options):
    return evaluate(documents, **{"tokenizer": digits, "bos_token_id": 12} | options)


@plain
@pytest.mark.parametrize(
    "form",
    [
        lambda texts: pd.Series(texts, index=[7, 8, 9]),
        lambda texts: [{"text": text, "labels": 1} for text in texts],
        lambda texts: [io.StringIO(text) for text in texts],
        lambda texts: [io.BytesIO(text.encode("utf-8-sig")) for text in texts],
    ],
)
def test_forms_of_text(form):
    assert score(form(TEXTS)) == score(TEXTS)


@plain
def test_paths_and_files(tmp_path):
    paths = [tmp_path / f"{i}.txt" for i in range(3)]
    for path, text, encoding in zip(paths, TEXTS, ["utf-8-sig", "utf-8-sig", "utf-8"], strict=True):
        path.write_text(text, encoding)
    assert score(paths) == score(TEXTS)
    assert score(paths[0]) == score(TEXTS[0])
    with paths[0].open(encoding="utf-8") as file:
        assert score([file]) == score(TEXTS[0])
        assert file.seek(0) == 0
    for names in (str(paths[0]), glob.glob(f"{tmp_path}/*"), str(tmp_path)):
        with pytest.raises(ValueError, match=r"pathlib\.Path"):
            score(names)
    assert score([{"text": str(paths[0])}]).words == 1
    assert len(score([str(paths[0]), "12"]).documents) == 2
    with pytest.raises(ValueError, match="is a folder"):
        score(tmp_path)


@plain
@pytest.mark.parametrize(
    "given",
    [
        {"input_ids": ROWS},
        PADDED,
        [{name: np.array(x) for name, x in PADDED.items()}],
        {
            "token_ids": np.array(PADDED["input_ids"]),
            "padding_mask": np.bool(PADDED["attention_mask"]),
        },
        [{"input_ids": row, "labels": row, "text": "1"} for row in ROWS],
        pd.Series(ROWS),
    ],
)
def test_forms_of_ids(given):
    assert score(given) == score(ROWS)


@plain
def test_a_reader_may_reuse_its_buffer():
    def documents(buffer):
        for row in (IDS[:3], IDS[3:6]):
            buffer[:] = row
            yield buffer

    assert evaluate(documents(np.zeros(3, "int32"))) == evaluate([IDS[:3], IDS[3:6]])


@only("tensorflow", "jax")
def test_tensorflows_containers():
    import tensorflow as tf

    lines = tf.data.Dataset.from_tensor_slices(TEXTS)
    assert score(lines) == score(lines.batch(2)) == score(tf.constant(TEXTS)) == score(TEXTS)
    assert score(lines.map(lambda text: {"text": text})) == score(TEXTS)
    assert score(tf.ragged.constant(ROWS)) == score(ROWS)
    assert score(tf.data.Dataset.from_tensor_slices(PADDED).batch(2)) == score(ROWS)
    assert score(tf.data.Dataset.from_tensor_slices(IDS)) == score(IDS)
    with pytest.raises(ValueError, match="unbatch"):
        score(tf.data.Dataset.from_tensor_slices(PADDED["input_ids"]).batch(2))


@only("torch")
def test_data_loaders():
    loader = framework.utils.data.DataLoader
    assert score(loader(TEXTS, batch_size=None)) == score(TEXTS)
    rows = [{"input_ids": IDS, "attention_mask": [1] * 8}] * 2
    for given in (TEXTS, [IDS, IDS], rows, [{"text": text} for text in TEXTS]):
        with pytest.raises(ValueError, match="batch_size=None"):
            score(loader(given, batch_size=2))


@plain
@pytest.mark.parametrize(
    ("given", "message"),
    [
        (pd.DataFrame({"text 1": TEXTS}), "Pick a column"),
        (pd.Series([None, "12"]), "Document 0: .*dropna"),
        (pd.Series(["12", None], dtype="string"), "Document 1: .*dropna"),
        ([{"content": "12"}], r"Pick the right field.*\['content'\]"),
        ([{"input_ids": IDS, "labels": [*IDS[1:], -100]}], "its own position"),
        ([{"input_ids": IDS, "attention_mask": [1]}], "has 1 entries"),
    ],
)
def test_what_is_refused(given, message):
    with pytest.raises(ValueError, match=message):
        score(given)


@plain
@pytest.mark.parametrize("bos", [None, 12])
def test_only_labelled_positions_are_scored(bos):
    options = {"bos_token_id": bos, "keep_tokens": True}
    labels = np.where(np.isin(np.arange(8), [2, 6, 7]), IDS, -100)
    report, whole = (score([x], **options) for x in ({"input_ids": IDS, "labels": labels}, IDS))
    assert report.documents[0].token_ids.tolist() == [4, 2, 6]
    assert report.nll == pytest.approx(whole.documents[0].token_nll[[-6, -2, -1]].sum())
    with pytest.raises(ValueError, match="different documents"):
        compare(report, whole)


@plain
def test_completions_of_ids_cost_no_idle_window():
    fed = []
    prompt, options = [1, 2, 3] * 20, {"keep_tokens": True, "stride": 2}
    report = evaluate(
        [[4, 5], []], lambda x: fed.append(len(x)) or causal(x), prompts=prompt, **options
    )
    whole = evaluate([*prompt, 4, 5], **options).documents[0]
    assert report.documents[0].token_nll == pytest.approx(whole.token_nll[-2:])
    assert (report.tokens, sum(fed[3:])) == (2, 2)  # The first calls are the checks.


@plain
@pytest.mark.parametrize(
    ("prompts", "message"),
    [
        (["1"], "one for each document"),
        (iter(["1"] * 3), "one for each document"),
        (["1", ""], "Document 1: .*bos_token_id"),
        ([[1], [2]], "all text or all ids"),
    ],
)
def test_prompts_that_are_refused(prompts, message):
    with pytest.raises(ValueError, match=message):
        evaluate(["2", "3"], prompts=prompts, tokenizer=digits)


@pytest.mark.parametrize("kind", [KeyboardInterrupt, RuntimeError])
def test_an_interrupted_run_keeps_its_work(kind):
    rng, calls, model = np.random.default_rng(0), itertools.count(), bigram(13)
    documents = [IDS[:3], *(rng.integers(13, size=rng.integers(20, 90)) for _ in range(150))]
    options, fed = {"context_length": 32, "batch_size": 4, "keep_tokens": True}, []

    def failing(ids):
        if next(calls) >= 60:
            raise kind
        fed.append(len(ids))
        return model(ids)

    with pytest.raises(kind, match="partial_report") as caught:
        evaluate(documents, failing, **options)
    partial = caught.value.partial_report
    assert len(partial.columns["window_nll"]) >= sum(fed[3:]) - 4 * 12
    merged = partial.merge(evaluate(documents[len(partial.documents) :], model, **options))
    for name, values in evaluate(documents, model, **options).columns.items():
        np.testing.assert_allclose(merged.columns[name], values, rtol=1e-6)


@plain
def test_a_bad_document_loses_none_before_it():
    with pytest.raises(ValueError, match="Document 2") as caught:
        evaluate([*ROWS, [99], IDS])
    assert caught.value.partial_report == evaluate(ROWS)
    with pytest.raises(ValueError, match="Document 0") as caught:
        evaluate([[99]])
    assert caught.value.partial_report is None
