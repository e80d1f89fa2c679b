"""`LazyLogits` as the predictions of the metrics and functions: values, masks and bad input.

The loss and its gradients are tested in test_gradients.py, and memory and work in test_cost.py.
"""

import keras
import numpy as np
import pytest
from fused.common import exact_logits, head_inputs, taking_route
from support import oracle
from support.helpers import BACKEND, array, assert_close, every_mode, tensor, update

from keras_perplexity import BitsPerByte, LazyLogits, Perplexity, perplexity, token_nll

MASK_ID = -1
SEQUENCE_WEIGHTS = np.float32([2, 1, 3])

# Perplexity is `exp(loss)`, so a float32 matmul's error in a loss near 10 grows tenfold.
PERPLEXITY_RTOL = 5e-6
# A confident prediction has a loss near zero, which is held to one float32 rounding of 1.
NEAR_ZERO_LOSS_ATOL = 1e-7

# In these modes the size of a batch is not fixed when the code is traced.
MODES_OF_ANY_SIZE = ["eager"]
if BACKEND == "tensorflow":
    MODES_OF_ANY_SIZE.append("unknown sizes")


@pytest.fixture
def inputs():
    """Inputs with a masked sequence, and a token that a bias of -inf rules out."""
    inputs = head_inputs()
    ruled_out_token = (inputs.labels[0, 0] + 1) % len(inputs.bias)
    inputs.bias[ruled_out_token] = -np.inf
    inputs.labels[2] = MASK_ID
    return inputs


def exact_weighted_perplexity(inputs):
    logits = exact_logits(inputs.hidden, inputs.kernel, inputs.bias)
    token_weights = np.where(inputs.labels == MASK_ID, 0, SEQUENCE_WEIGHTS[:, None])
    return oracle.perplexity(inputs.labels, logits, weights=token_weights)


def perplexity_of_hidden_states(inputs, **options):
    """Return a metric that takes hidden states, as `update` can pass only arrays to a step."""
    kernel = tensor(inputs.kernel)
    bias = tensor(inputs.bias)

    class PerplexityOfHiddenStates(Perplexity):
        def update_state(self, y_true, y_pred, sample_weight=None):
            super().update_state(y_true, LazyLogits(y_pred, kernel, bias), sample_weight)

    return PerplexityOfHiddenStates(**options)


def lazy_logits_of_mixed_types(inputs):
    """Return `LazyLogits` of a list, a Keras variable and a NumPy array."""
    return LazyLogits(inputs.hidden.tolist(), keras.Variable(inputs.kernel), inputs.bias)


@every_mode
def test_the_metric_honours_masked_labels_and_sequence_weights(mode, inputs):
    metric = perplexity_of_hidden_states(inputs, mask_token_id=MASK_ID)

    with taking_route("blocks", mode):
        update(mode, metric, inputs.labels, inputs.hidden, SEQUENCE_WEIGHTS)

    assert_close(metric.result(), exact_weighted_perplexity(inputs), rtol=PERPLEXITY_RTOL)


@every_mode
def test_weights_of_zero_leave_the_metric_empty(mode, inputs):
    metric = perplexity_of_hidden_states(inputs)
    zero_weights = np.zeros_like(SEQUENCE_WEIGHTS)

    with taking_route("blocks", mode):
        update(mode, metric, inputs.labels, inputs.hidden, zero_weights)

    assert array(metric.result()) == 0


@pytest.mark.parametrize("mode", MODES_OF_ANY_SIZE)
def test_an_empty_batch_leaves_the_metric_empty(mode, inputs):
    metric = perplexity_of_hidden_states(inputs)

    with taking_route("blocks", mode):
        update(mode, metric, inputs.labels[:0], inputs.hidden[:0])

    assert array(metric.result()) == 0


def test_token_nll_takes_lazy_logits(inputs):
    lazy_logits = lazy_logits_of_mixed_types(inputs)

    losses = token_nll(inputs.labels, lazy_logits, mask_token_id=MASK_ID)

    logits = exact_logits(inputs.hidden, inputs.kernel, inputs.bias)
    scored = inputs.labels != MASK_ID
    assert_close(losses, oracle.nll(inputs.labels, logits, scored=scored))


def test_the_perplexity_function_takes_lazy_logits(inputs):
    lazy_logits = lazy_logits_of_mixed_types(inputs)

    result = perplexity(inputs.labels, lazy_logits, SEQUENCE_WEIGHTS, mask_token_id=MASK_ID)

    assert_close(result, exact_weighted_perplexity(inputs), rtol=PERPLEXITY_RTOL)


def test_bits_per_byte_takes_lazy_logits_whatever_from_logits_says(inputs):
    bytes_per_token = 2
    token_bytes = [bytes_per_token] * len(inputs.bias)
    metric = BitsPerByte(token_bytes, from_logits=False, mask_token_id=MASK_ID)

    result = metric(inputs.labels, lazy_logits_of_mixed_types(inputs), SEQUENCE_WEIGHTS)

    bits_per_token = np.log2(exact_weighted_perplexity(inputs))
    assert_close(result, bits_per_token / bytes_per_token)


def test_the_keras_mask_of_the_hidden_states_applies():
    inputs = head_inputs()
    token_ids = inputs.labels % 3
    embedding = keras.layers.Embedding(input_dim=3, output_dim=6, mask_zero=True)
    hidden = embedding(token_ids)

    result = Perplexity()(inputs.labels, LazyLogits(hidden, inputs.kernel))

    logits = exact_logits(array(hidden), inputs.kernel)
    assert_close(result, oracle.perplexity(inputs.labels, logits, weights=token_ids != 0))


def test_extreme_logits_give_the_oracles_losses():
    labels = np.array([0, 1, 2099])
    logits = head_inputs(hidden_size=3).kernel
    # One row lies far from zero, one has a most unlikely label, and one a most likely label.
    logits[0] += 1e6
    logits[1, labels[1]] = -1e9
    logits[2, labels[2]] = 40
    # One-hot hidden states pick the rows of the kernel, so the kernel holds the logits.
    lazy_logits = LazyLogits(hidden=np.eye(3, dtype="float32"), kernel=logits)

    with taking_route("blocks"):
        losses = token_nll(labels, lazy_logits)

    assert_close(losses, oracle.nll(labels, logits), atol=NEAR_ZERO_LOSS_ATOL)


def score(inputs, **options):
    lazy_logits = LazyLogits(inputs.hidden, inputs.kernel, inputs.bias, **options)
    return Perplexity()(inputs.labels, lazy_logits)


def test_a_kernel_with_its_axes_swapped_is_refused():
    inputs = head_inputs()
    inputs.kernel = inputs.kernel.T

    with pytest.raises(ValueError, match=r"\(hidden_size, vocab_size\).*\(2100, 6\)"):
        score(inputs)


def test_a_bias_of_another_size_than_the_vocabulary_is_refused():
    inputs = head_inputs()
    inputs.bias = inputs.bias[1:]

    with pytest.raises(ValueError, match=r"`bias` of \(vocab_size,\)"):
        score(inputs)


def test_a_kernel_of_integers_is_refused():
    inputs = head_inputs()
    inputs.kernel = inputs.kernel.astype("int8")

    with pytest.raises(ValueError, match="needs floats"):
        score(inputs)


def test_a_soft_cap_of_zero_is_refused():
    inputs = head_inputs()

    with pytest.raises(ValueError, match="soft_cap"):
        score(inputs, soft_cap=0)


def test_labels_that_were_shifted_without_the_hidden_states_are_refused():
    inputs = head_inputs()
    inputs.labels = inputs.labels[:, 1:]

    with pytest.raises(ValueError, match="shift both"):
        score(inputs)


def test_a_label_outside_the_vocabulary_is_refused():
    inputs = head_inputs(vocab_size=2100)
    inputs.labels[:] = 2100

    with pytest.raises(ValueError, match=r"Received: 2100 at position \(0, 0\)"):
        score(inputs)
