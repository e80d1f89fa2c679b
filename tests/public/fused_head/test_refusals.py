"""What `FusedHead` refuses. Each test of a way round runs the very line that the error shows."""

import keras
import pytest
from keras import layers
from public.fused_head import styles
from public.fused_head.styles import HIDDEN_SIZE, TOKEN_IDS, VALID_LABELS, VOCAB_SIZE
from support import oracle
from support.helpers import (
    EAGER_OPTIONS,
    array,
    assert_close,
    keras_loss,
    language_model,
    only,
    softmax,
)

from keras_perplexity import FusedHead, LazyLogits, Perplexity, TokenCrossentropy

pytestmark = pytest.mark.keras

# Several float32 layers lie between the weights and a figure.
MODEL_RTOL = 1e-5
IMPORTS = {
    "keras": keras,
    "LazyLogits": LazyLogits,
    "Perplexity": Perplexity,
    "TokenCrossentropy": TokenCrossentropy,
}


def line_in_refusal(model, reason):
    with pytest.raises(ValueError, match=f"Cannot split .*{reason}") as refusal:
        FusedHead(model)
    return str(refusal.value).splitlines()[-1].strip()


def model_after(line, model):
    namespace = {**IMPORTS, "model": model}
    exec(line, namespace)
    return namespace["model"]


def function_of(line):
    """Return the function of `self` and `hidden` whose body is `line`."""
    namespace = dict(IMPORTS)
    exec(f"def function(self, hidden): {line}", namespace)
    return namespace["function"]


def perplexity_of(model):
    model.compile(loss=keras_loss(), metrics=[Perplexity(from_logits=True)], **EAGER_OPTIONS)
    return model.evaluate(TOKEN_IDS, VALID_LABELS, return_dict=True, verbose=0)["perplexity"]


def oracle_perplexity(logits):
    return oracle.perplexity(VALID_LABELS, array(logits))


def plain_model():
    return language_model(VOCAB_SIZE)


def followed_by(transform):
    model = plain_model()
    return keras.Model(model.input, transform(model.output))


# A softmax.


def softmax_in_dense():
    return language_model(VOCAB_SIZE, activation="softmax")


def softmax_in_a_nested_model():
    token_ids = styles.token_input()
    return keras.Model(token_ids, softmax_in_dense()(token_ids))


def softmax_in_time_distributed():
    head = layers.TimeDistributed(layers.Dense(VOCAB_SIZE, activation="softmax"))
    token_ids = keras.Input((styles.LENGTH,), dtype="int32")
    return keras.Sequential([token_ids, styles.embedding(), head])


def softmax_layer_in_sequential():
    model = styles.sequential_with_input()
    model.add(layers.Activation("softmax"))
    return model


def softmax_layer():
    return followed_by(layers.Softmax())


def softmax_operation():
    return followed_by(keras.ops.softmax)


@pytest.mark.parametrize(
    "build_model",
    [
        softmax_in_dense,
        softmax_in_a_nested_model,
        softmax_in_time_distributed,
        softmax_layer_in_sequential,
        softmax_layer,
        softmax_operation,
    ],
)
def test_the_line_for_a_softmax_leaves_the_logits_of_the_same_model(build_model):
    model = build_model()
    probabilities = array(model(TOKEN_IDS))

    fused = FusedHead(model_after(line_in_refusal(model, "softmax"), model))

    assert_close(softmax(array(fused(TOKEN_IDS))), probabilities, rtol=MODEL_RTOL)


def test_a_softmax_is_refused_even_if_a_narrower_output_could_be_fused():
    model = softmax_in_dense()
    hidden = model.layers[-1].input
    with_value_head = keras.Model(model.input, [model.output, layers.Dense(1)(hidden)])

    assert "activations.linear" in line_in_refusal(with_value_head, "softmax")


# A model that needs its logits.


def quantized_head():
    model = plain_model()
    model.layers[-1].quantize("int8")
    return model


def regularized_logits():
    head = layers.Dense(VOCAB_SIZE, activity_regularizer="l2")
    return keras.Sequential([styles.embedding(), head])


def other_activation():
    return language_model(VOCAB_SIZE, activation="tanh")


def capped_twice():
    return followed_by(lambda logits: keras.ops.tanh(keras.ops.tanh(logits / 2) * 2 / 3) * 3)


@pytest.mark.filterwarnings("ignore:`custom_gradient` for the numpy backend")
@pytest.mark.parametrize(
    ("build_model", "reason"),
    [
        (quantized_head, "is quantized"),
        (regularized_logits, "activity regularizer"),
        (other_activation, "has an activation"),
        (capped_twice, "caps its logits twice"),
    ],
)
def test_the_line_for_a_model_that_needs_its_logits_measures_it(build_model, reason):
    model = build_model()

    model = model_after(line_in_refusal(model, reason), model)

    logs = model.evaluate(TOKEN_IDS, VALID_LABELS, return_dict=True, verbose=0)
    assert_close(logs["perplexity"], oracle_perplexity(model(TOKEN_IDS)), rtol=MODEL_RTOL)


def test_an_output_that_is_computed_from_the_logits_is_refused():
    model = followed_by(lambda logits: [logits, keras.ops.argmax(logits, axis=-1)])

    assert "model.compile" in line_in_refusal(model, "computed from the logits")


def test_a_head_that_is_quantized_after_wrapping_is_refused_at_the_step():
    fused = FusedHead(plain_model())
    fused.layers[-1].quantize("int8")

    with pytest.raises(ValueError, match="is quantized"):
        perplexity_of(fused)


# Code of the user's own.


def call_head(self, hidden):
    return self.head(hidden)


class OwnCall(keras.Model):
    def __init__(self):
        super().__init__()
        self.embedding = styles.embedding()
        self.head = layers.Dense(VOCAB_SIZE)
        self.last_line = call_head

    def call(self, token_ids):
        return self.last_line(self, self.embedding(token_ids))


def test_the_line_for_an_own_call_gives_the_same_perplexity():
    model = OwnCall()
    expected = oracle_perplexity(model(TOKEN_IDS))

    model.last_line = function_of(line_in_refusal(model, "its own `call`"))

    assert isinstance(model(TOKEN_IDS), LazyLogits)
    assert_close(perplexity_of(model), expected, rtol=MODEL_RTOL)


class OwnHead(layers.Layer):
    def __init__(self, head, last_line):
        super().__init__()
        self.head = head
        self.last_line = last_line
        self.built = True

    def call(self, hidden):
        return self.last_line(self, hidden)


def test_the_line_for_an_unknown_head_gives_the_same_perplexity():
    table, head = styles.sequential_with_input().layers

    def model_ending_in(last_line):
        token_ids = styles.token_input()
        return keras.Model(token_ids, OwnHead(head, last_line)(table(token_ids)))

    refused = model_ending_in(call_head)

    model = model_ending_in(function_of(line_in_refusal(refused, "of class OwnHead")))

    assert isinstance(model(TOKEN_IDS), LazyLogits)
    assert_close(perplexity_of(model), oracle_perplexity(refused(TOKEN_IDS)), rtol=MODEL_RTOL)


class OwnComputeLoss(keras.Sequential):
    def compute_loss(self, *args, **kwargs):
        return 2 * super().compute_loss(*args, **kwargs)


class OwnTrainStep(keras.Model):
    def train_step(self, *args):
        return {}


def sequential_with_own_loss():
    return OwnComputeLoss([styles.embedding(), layers.Dense(VOCAB_SIZE)])


def functional_with_own_step():
    model = plain_model()
    return OwnTrainStep(model.input, model.output)


@pytest.mark.parametrize(
    ("build_model", "method"),
    [(sequential_with_own_loss, "compute_loss"), (functional_with_own_step, "train_step")],
)
def test_the_line_for_an_own_step_keeps_the_layers(build_model, method):
    model = build_model()

    fused = FusedHead(model_after(line_in_refusal(model, f"its own `{method}`"), model))

    assert_close(perplexity_of(fused), oracle_perplexity(model(TOKEN_IDS)), rtol=MODEL_RTOL)


# Endings that only look like an output layer.


class OwnDense(layers.Dense):
    def call(self, inputs):
        return 2 * super().call(inputs)


def einsum_with_a_bias_for_each_position():
    head = layers.EinsumDense("abc,cd->abd", (styles.LENGTH, VOCAB_SIZE), bias_axes="bd")
    return keras.Sequential([keras.Input((styles.LENGTH, HIDDEN_SIZE)), head])


def einsum_with_a_kernel_for_each_position():
    head = layers.EinsumDense("abc,bcd->abd", (styles.LENGTH, VOCAB_SIZE))
    return keras.Sequential([keras.Input((styles.LENGTH, HIDDEN_SIZE)), head])


@pytest.mark.parametrize(
    "build_model",
    [
        pytest.param(lambda: followed_by(lambda logits: logits / 2), id="scaled logits"),
        pytest.param(
            lambda: followed_by(lambda logits: keras.ops.tanh(logits / 2) * 3),
            id="a tanh that is no soft cap",
        ),
        pytest.param(lambda: followed_by(OwnDense(3)), id="a subclass of Dense"),
        einsum_with_a_bias_for_each_position,
        einsum_with_a_kernel_for_each_position,
    ],
)
def test_an_ending_that_is_no_plain_matmul_is_refused(build_model):
    assert "LazyLogits" in line_in_refusal(build_model(), "it ends in")


def test_a_fused_head_is_not_wrapped_again():
    with pytest.raises(ValueError, match="is a `FusedHead` already"):
        FusedHead(FusedHead(plain_model()))


def test_an_unbuilt_sequential_that_takes_no_ids_is_asked_for_its_input():
    model = keras.Sequential([layers.LSTM(4, return_sequences=True), layers.Dense(VOCAB_SIZE)])

    with pytest.raises(ValueError, match=r"Begin it with a `keras\.Input`"):
        FusedHead(model)


# Losses, metrics and data.


class OwnCrossentropy(TokenCrossentropy):
    def call(self, y_true, y_pred):
        return 0


@pytest.mark.parametrize(
    "compile_options",
    [
        pytest.param({"loss": "sparse_categorical_crossentropy"}, id="a loss of probabilities"),
        pytest.param({"loss": OwnCrossentropy()}, id="a loss with its own call"),
        pytest.param(
            {"weighted_metrics": [keras.metrics.SparseTopKCategoricalAccuracy()]},
            id="top-k accuracy",
        ),
    ],
)
def test_what_needs_logits_is_refused_at_compile(compile_options):
    fused = FusedHead(language_model())

    with pytest.raises(ValueError, match="never builds the logits"):
        fused.compile(**compile_options)


def test_of_several_outputs_the_loss_of_the_logits_is_checked():
    fused = FusedHead(styles.miniature_gpt())

    with pytest.raises(ValueError, match=r"never builds the logits.*loss='mse'"):
        fused.compile(loss=["mse", None])


def test_a_compile_of_the_model_that_needs_logits_is_refused_when_it_is_used():
    model = plain_model()
    model.compile(loss="sparse_categorical_crossentropy")
    fused = FusedHead(model)

    with pytest.raises(ValueError, match="from_logits=True"):
        fused.evaluate(TOKEN_IDS, VALID_LABELS, verbose=0)


def test_a_users_own_class_that_is_named_dense_is_not_taken_for_a_matmul():
    def halved_call(self, hidden):
        return layers.Dense.call(self, hidden) / 2

    halved_call.__qualname__ = "Dense.call"
    own_dense = type("Dense", (layers.Dense,), {"call": halved_call})

    with pytest.raises(ValueError, match="Cannot split"):
        FusedHead(keras.Sequential([layers.Embedding(VOCAB_SIZE, 4), own_dense(VOCAB_SIZE)]))


@only("torch")
def test_a_hook_on_the_output_layer_is_not_skipped():
    model = plain_model()
    head = model.layers[-1]
    head.register_forward_hook(lambda layer, inputs, logits: logits / 2)

    with pytest.raises(ValueError, match="has a hook"):
        FusedHead(model)
    with pytest.raises(ValueError, match="a hook"):
        LazyLogits(keras.ops.ones((1, head.kernel.shape[0])), head)
