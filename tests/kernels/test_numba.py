"""The Numba kernel's own arithmetic and addressing, and life without it."""

import numpy as np
import pytest
from support import oracle
from support.helpers import assert_close, batch, only, python

from keras_perplexity import token_nll
from keras_perplexity._kernels import numba
from keras_perplexity._kernels import routes as _routes


def totals(scores, from_logits, scored=True):
    shape = scores.shape[:-1]
    scored = np.broadcast_to(scored, shape)
    return numba.totals(scores, np.zeros(shape, "float32"), scored, from_logits)


@only("numpy")
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("width", [1, 128])  # The scalar code, and the vector code.
def test_every_16_bit_value_is_widened_exactly(dtype, width):
    scores = np.zeros((2**16, width), dtype)
    scores[:, 0] = np.arange(2**16, dtype="uint16").view(dtype)
    with np.errstate(invalid="ignore"):
        values = scores[:, 0].astype("float32")
        expected = np.where(values < 0, -np.inf, values)
    np.testing.assert_array_equal(totals(scores, False), expected)


@only("numpy")
@pytest.mark.parametrize("width", [1, 128])
def test_exp_over_its_whole_range(width):
    x = np.float32([*np.linspace(-87, 87, 100_001), 0, -89, -3e38, -np.inf, 89, 3e38, np.inf])
    scores = np.pad(x[:, None], [(0, 0), (0, width - 1)], constant_values=-np.inf)
    result, inside = totals(scores, True), np.float64(x[:-7])
    assert (abs(result[:-7] / np.exp(inside) - 1) < 2.5e-7 + 8e-8 * abs(inside)).all()
    np.testing.assert_array_equal(result[-7:-3], [1, 0, 0, 0])
    assert_close(result[-3:], [np.exp(88.0)] * 3)


@pytest.mark.parametrize("bits", [0x7FC00000, 0xFFC00000, 0x7F800001, 0xFFFFFFFF])
def test_a_nan_of_either_sign_gives_nan(bits):
    logits = np.zeros((2, 128), "float32")
    logits.view("uint32")[0, 5] = bits
    with _routes.using("numba"):
        assert_close(token_nll([0, 0], logits, True), [np.nan, np.log(128)])


@only("numpy")
@pytest.mark.parametrize("seed", range(30))
def test_any_view_of_whole_rows(seed):
    rng = np.random.default_rng(seed)
    shape = rng.integers(2, 6, size=rng.integers(1, 4))
    scores = batch(shape, rng.integers(3, 5000), seed)[1]
    scores = scores[*(slice(rng.integers(2), None, rng.integers(1, 3)) for _ in shape), 1:-1]
    scores = scores.transpose(*rng.permutation(len(shape)), -1)
    scores = np.broadcast_to(scores, (rng.integers(1, 3), *scores.shape))
    scored = rng.random(scores.shape[:-1]) < rng.random()
    assert_close(totals(scores, True, scored), np.exp(np.float64(scores)).sum(-1)[scored])


def unaligned(x):
    return np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape)


@pytest.mark.parametrize(
    "form", [lambda x: x[::-1], lambda x: x[..., ::-1], np.asfortranarray, np.float64, unaligned]
)
def test_other_layouts_are_left_to_numpy(form, routes):
    labels, logits = batch((6, 7), 50_257)
    assert_close(token_nll(labels, form(logits), True), oracle.nll(labels, form(logits)))
    assert routes() == ["numpy_blocks"]


WITHOUT_NUMBA = """
import sys, warnings, numpy as np, keras_perplexity as kp
sys.modules["numba"] = None
with warnings.catch_warnings(record=True, action="always") as caught:
    for _ in range(2):
        print(round(float(kp.Perplexity(True)([0] * 64, np.zeros((64, 50_000), "float32")))))
print(*[(warning.filename, "slower path" in str(warning.message)) for warning in caught])
"""


@only("numpy")
def test_a_numba_that_does_not_import_warns_once():
    assert python("-c", WITHOUT_NUMBA).splitlines() == ["50000", "50000", "('<string>', True)"]


@only("numpy")
def test_one_failed_call_does_not_turn_a_library_off(monkeypatch, routes):
    labels, logits = batch((6, 7), 50_257)
    with monkeypatch.context() as patch:
        totals = numba.totals
        patch.setattr(numba, "totals", lambda x, *rest: totals(x, *rest) if x.size == 1 else 1 / 0)
        with pytest.raises(ZeroDivisionError):
            token_nll(labels, logits, True)
    assert_close(token_nll(labels, logits, True), oracle.nll(labels, logits))
    assert routes() == ["numba", "numba"]
