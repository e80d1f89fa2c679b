"""The Numba kernel's own arithmetic and addressing, and life without it."""

import functools
import sys

import numpy as np
import oracle
import pytest
from helpers import assert_close, batch, only, tensor

from keras_perplexity import Perplexity, token_nll
from keras_perplexity._kernels import numba, portable


def totals(scores, from_logits, wanted=True):
    shape = scores.shape[:-1]
    assert numba.can_read(scores)
    wanted = np.broadcast_to(wanted, shape)
    return numba.totals(scores, np.zeros(shape, "float32"), wanted, from_logits)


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
    x = np.float32([*np.linspace(-87, 87, 100_001), 0, -89, -3e38, -np.inf, 89, np.inf, np.nan])
    scores = np.pad(x[:, None], [(0, 0), (0, width - 1)], constant_values=-np.inf)
    result, inside = totals(scores, True), np.float64(x[:-7])
    assert (abs(result[:-7] / np.exp(inside) - 1) < 2.5e-7 + 8e-8 * abs(inside)).all()
    np.testing.assert_array_equal(result[-7:], [1, 0, 0, 0, 2.0**127, 2.0**127, np.nan])


@only("numpy")
@pytest.mark.parametrize("seed", range(30))
def test_any_view_of_whole_rows(seed):
    rng = np.random.default_rng(seed)
    shape = rng.integers(2, 6, size=rng.integers(1, 4))
    scores = batch(shape, rng.integers(3, 5000), seed)[1]
    scores = scores[*(slice(rng.integers(2), None, rng.integers(1, 3)) for _ in shape), 1:-1]
    scores = scores.transpose(*rng.permutation(len(shape)), -1)
    scores = np.broadcast_to(scores, (rng.integers(1, 3), *scores.shape))
    wanted = rng.random(scores.shape[:-1]) < rng.random()
    assert_close(totals(scores, True, wanted), np.exp(np.float64(scores)).sum(-1)[wanted])


def unaligned(x):
    return np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape)


@pytest.mark.parametrize(
    "form", [lambda x: x[::-1], lambda x: x[..., ::-1], np.asfortranarray, np.float64, unaligned]
)
def test_other_layouts_are_left_to_numpy(form):
    labels, logits = batch((6, 7), 50_257)
    assert not numba.can_read(form(logits))
    assert_close(token_nll(labels, form(logits), True), oracle.nll(labels, form(logits)))


@pytest.mark.cpu
@pytest.mark.parametrize(("length", "calls"), [(1, 0), (21, 1)])
def test_large_tensors_go_to_numba(length, calls, monkeypatch):
    seen, original = [], numba.totals
    monkeypatch.setattr(numba, "totals", lambda *args: seen.append(1) or original(*args))
    labels, logits = batch((2, length), 50_257)
    assert_close(Perplexity(True)(labels, tensor(logits)), oracle.perplexity(labels, logits))
    assert len(seen) == calls


@pytest.mark.cpu
def test_a_numba_that_does_not_import_warns_once(monkeypatch):
    monkeypatch.setitem(sys.modules, numba.__name__, None)
    monkeypatch.setattr(portable, "_numba", functools.cache(portable._numba.__wrapped__))
    labels, logits = batch((6, 7), 50_257)
    metric = Perplexity(True)
    with pytest.warns(UserWarning, match="slower path"):
        metric.update_state(labels, tensor(logits))
    assert_close(metric(labels, tensor(logits)), oracle.perplexity(labels, logits))
