"""A metric refuses a bad option when it is created, with an error that names the option."""

import pytest

from keras_perplexity import Perplexity


@pytest.mark.parametrize(
    "mask_token_id",
    [
        pytest.param(1.5, id="fraction"),
        pytest.param("0", id="string"),
        pytest.param(True, id="boolean"),
        pytest.param([0, None], id="list with None"),
        pytest.param(2**40, id="too large"),
        pytest.param([[1]], id="nested list"),
    ],
)
def test_a_mask_token_id_that_is_no_token_id_is_refused(mask_token_id):
    with pytest.raises(ValueError, match="mask_token_id"):
        Perplexity(mask_token_id=mask_token_id)


def test_an_integer_dtype_is_refused():
    with pytest.raises(ValueError, match="floating point"):
        Perplexity(dtype="int32")
