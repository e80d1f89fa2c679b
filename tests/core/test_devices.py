"""Devices without float64, such as Apple's MPS. torch's meta device stands in for one."""

import keras
import numpy as np
import pytest
from support.helpers import batch, framework, only

from keras_perplexity import BitsPerByte, Perplexity, TokenCrossentropy, perplexity

pytestmark = only("torch")


@pytest.fixture
def no_float64():
    from torch.utils._python_dispatch import TorchDispatchMode

    class Refuse(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if getattr(result, "is_meta", False) and result.dtype == framework.float64:
                raise TypeError("Cannot convert a MPS Tensor to float64 dtype")
            return result

    with Refuse(), keras.device("meta"):
        yield


@pytest.mark.usefixtures("no_float64")
@pytest.mark.parametrize("kind", ["bool", "int64", "float64"])
@pytest.mark.parametrize("form", [np.asarray, np.ndarray.tolist, lambda x: framework.tensor(x)])
def test_no_float64_reaches_the_device(kind, form):
    labels, logits = batch()
    logits = framework.tensor(logits, device="meta")
    arguments = form(labels.astype("float64")), logits, form(np.ones(labels.shape, kind))
    results = [Perplexity(True), BitsPerByte([1] * 11, True), TokenCrossentropy()]
    results = [f(*arguments) for f in results] + [perplexity(*arguments, from_logits=True)]
    assert {(x.dtype, x.device.type) for x in results} == {(framework.float32, "meta")}


@pytest.mark.usefixtures("no_float64")
def test_asking_for_float64_warns():
    with pytest.warns(UserWarning, match="not available") as caught:
        assert Perplexity(dtype="float64").variables[0].dtype == "float32"
    assert caught[0].filename == __file__
