"""The package works on devices without float64, such as Apple's MPS.

PyTorch's meta device stands in for such a device. Its tensors have a shape and a dtype but no
values, and a fixture makes it refuse float64 as MPS does.
"""

import keras
import numpy as np
import pytest
from support.helpers import batch, framework, only

from keras_perplexity import BitsPerByte, Perplexity, TokenCrossentropy, perplexity

pytestmark = [only("torch"), pytest.mark.usefixtures("device_without_float64")]


@pytest.fixture
def device_without_float64():
    from torch.utils._python_dispatch import TorchDispatchMode

    class RefuseFloat64(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            kwargs = kwargs or {}
            result = function(*args, **kwargs)
            is_on_device = getattr(result, "is_meta", False)
            if is_on_device and result.dtype == framework.float64:
                raise TypeError("Cannot convert a MPS Tensor to float64 dtype")
            return result

    with RefuseFloat64(), keras.device("meta"):
        yield


def as_cpu_tensor(values):
    return framework.tensor(values)


@pytest.mark.parametrize("weights_dtype", ["bool", "int64", "float64"])
@pytest.mark.parametrize(
    "convert", [np.asarray, np.ndarray.tolist, as_cpu_tensor], ids=["array", "list", "tensor"]
)
def test_no_float64_reaches_the_device(weights_dtype, convert):
    label_values, logit_values = batch(vocabulary=11)
    labels = convert(label_values.astype("float64"))
    logits = framework.tensor(logit_values, device="meta")
    weights = convert(np.ones(label_values.shape, weights_dtype))

    results = [
        Perplexity(from_logits=True)(labels, logits, weights),
        BitsPerByte(token_bytes=[1] * 11, from_logits=True)(labels, logits, weights),
        TokenCrossentropy()(labels, logits, weights),
        perplexity(labels, logits, weights, from_logits=True),
    ]

    for result in results:
        assert result.dtype == framework.float32
        assert result.device.type == "meta"


def test_asking_for_float64_gives_float32_and_a_warning_at_the_callers_line():
    with pytest.warns(UserWarning, match="not available") as caught:
        metric = Perplexity(dtype="float64")

    (state,) = metric.variables
    assert state.dtype == "float32"
    assert caught[0].filename == __file__
