"""Models that return `LazyLogits`, each against its plain twin, which returns logits."""

import functools

import keras
import numpy as np
import pytest
from fused.common import taking_route
from keras import layers, ops
from support import oracle
from support.helpers import (
    BACKEND,
    EAGER_OPTIONS,
    QUICKEST_OPTIONS,
    STEPS,
    array,
    assert_close,
    keras_loss,
    only,
    padded_text,
    trains,
)
from support.tiny_keras import assert_same_updates, evaluate_logs, fit_logs

from keras_perplexity import LazyLogits, Perplexity, TokenCrossentropy, evaluate_corpus
from keras_perplexity._core import shared_pass

pytestmark = trains

VOCAB_SIZE = 13
HIDDEN_SIZE = 8
PADDING_ID = 0
MASK_ID = 1  # The losses leave out this label.
OTHER_MASK_ID = 2  # Only a metric leaves out this one.
INPUTS, LABELS = padded_text(vocabulary=VOCAB_SIZE)
LABELS[:, 0] = INPUTS[:, 0]  # A tied head predicts its input, so its accuracy is above zero.
WEIGHTS = np.resize(np.float32([0, 0.5, 1, 1.5, 2]), LABELS.shape)

# The twins add the same terms in another order, over two steps of training.
FLOAT32_TOLERANCE = 1e-5
# The plain twin rounds its logits to 16 bits.
MIXED_PRECISION_TOLERANCE = 3e-2

register = keras.saving.register_keras_serializable(package="test_lazy_models")


def embedding(**options):
    initializer = keras.initializers.RandomNormal(stddev=1.0, seed=1)
    return layers.Embedding(VOCAB_SIZE, HIDDEN_SIZE, embeddings_initializer=initializer, **options)


def dense(units):
    return layers.Dense(units, kernel_initializer=keras.initializers.GlorotUniform(seed=2))


@register
class TiedByHand(keras.Model):
    def __init__(self, is_lazy, **kwargs):
        super().__init__(**kwargs)
        self.is_lazy = is_lazy
        self.embedding = embedding()
        self.block = dense(HIDDEN_SIZE)

    def call(self, ids):
        embedded = self.embedding(ids)
        # The block's part is small, so that each hidden state points nearly as its embedding does.
        hidden = (embedded + self.block(embedded) / 4) / 2
        if self.is_lazy:
            return LazyLogits(hidden, self.embedding.embeddings, transposed=True)
        return ops.matmul(hidden, ops.transpose(self.embedding.embeddings))

    def get_config(self):
        return {**super().get_config(), "is_lazy": self.is_lazy}


@register
class WithDenseHead(keras.Model):
    """It masks its padding, and leaves its output layer to be built by `LazyLogits`."""

    def __init__(self, is_lazy, **kwargs):
        super().__init__(**kwargs)
        self.is_lazy = is_lazy
        self.embedding = embedding(mask_zero=True)
        self.head = dense(VOCAB_SIZE)

    def call(self, ids):
        hidden = self.embedding(ids)
        return LazyLogits(hidden, self.head) if self.is_lazy else self.head(hidden)

    def get_config(self):
        return {**super().get_config(), "is_lazy": self.is_lazy}


@register
class ScaledHead(layers.Layer):
    """Its product drops the mask, and Keras then puts that on the layer's output."""

    def __init__(self, is_lazy, **kwargs):
        super().__init__(**kwargs)
        self.is_lazy = is_lazy
        self.supports_masking = True

    def build(self, input_shape):
        initializer = keras.initializers.RandomNormal(stddev=1.0, seed=3)
        self.kernel = self.add_weight(shape=(HIDDEN_SIZE, VOCAB_SIZE), initializer=initializer)

    def call(self, hidden):
        if self.is_lazy:
            return LazyLogits(hidden / 2, self.kernel)
        return ops.matmul(hidden / 2, self.kernel)


def functional_with_own_head(is_lazy):
    ids = keras.Input((None,), dtype="int32")
    return keras.Model(ids, ScaledHead(is_lazy)(embedding(mask_zero=True)(ids)))


def sequential_with_own_head(is_lazy):
    return keras.Sequential([embedding(mask_zero=True), ScaledHead(is_lazy)])


STYLES = [TiedByHand, WithDenseHead, functional_with_own_head, sequential_with_own_head]
every_style = pytest.mark.parametrize("style", STYLES)


def our_loss():
    return TokenCrossentropy(mask_token_id=MASK_ID)


def usual_metrics():
    """The first counts tokens that the loss masks, and the last tokens of weight 0 too."""
    return [Perplexity(from_logits=True), "accuracy"]


def run(model, make_loss=our_loss, make_metrics=usual_metrics, weights=WEIGHTS, **step_options):
    """Return the logs of two steps of training."""
    model.compile(
        keras.optimizers.SGD(learning_rate=0.5),
        make_loss(),
        metrics=make_metrics(),
        weighted_metrics=[Perplexity(from_logits=True, name="weighted"), "acc"],
        **step_options,
    )
    is_torch_compiled = BACKEND == "torch" and step_options.get("jit_compile")
    with taking_route("blocks", "compile" if is_torch_compiled else "eager"):
        return fit_logs(model, INPUTS, LABELS, sample_weight=weights, batch_size=4, shuffle=False)


def assert_trains_as_its_twin(style, step_options=None, **options):
    plain = style(is_lazy=False)
    lazy = style(is_lazy=True)

    plain_logs = run(plain, **options, **QUICKEST_OPTIONS)
    lazy_logs = run(lazy, **options, **(step_options or {}))

    assert lazy_logs == pytest.approx(plain_logs, rel=FLOAT32_TOLERANCE)
    for lazy_weight, plain_weight in zip(lazy.weights, plain.weights, strict=True):
        assert_close(
            lazy_weight, array(plain_weight), rtol=FLOAT32_TOLERANCE, atol=FLOAT32_TOLERANCE
        )


@pytest.fixture
def counts(monkeypatch):
    """Count the losses of `LazyLogits`, and the passes over them, run or traced."""
    counts = {"losses": 0, "passes": 0}

    def count(function_name, key):
        function = getattr(shared_pass, function_name)

        def counting(*args, **kwargs):
            counts[key] += 1
            return function(*args, **kwargs)

        monkeypatch.setattr(shared_pass, function_name, counting)

    count("_losses_with_gradient", "losses")
    count("_compute", "passes")
    return counts


# Training.


@every_style
def test_each_style_of_model_trains_as_its_twin_in_one_pass_a_step(style, counts):
    assert_trains_as_its_twin(style)

    assert counts["passes"] == counts["losses"] > 0


@pytest.mark.parametrize("step_options", STEPS, ids=str)
def test_each_kind_of_step_trains_as_the_twin_with_the_keras_loss(step_options, counts):
    make_loss = functools.partial(keras_loss, ignore_class=MASK_ID)

    assert_trains_as_its_twin(TiedByHand, step_options=step_options, make_loss=make_loss)

    assert counts["passes"] == counts["losses"] > 0


def test_weights_for_each_sequence_train_as_in_the_twin(counts):
    assert_trains_as_its_twin(TiedByHand, weights=np.float32([0, 1, 2, 3] * 2))

    assert counts["passes"] == counts["losses"] > 0


@pytest.mark.parametrize("step_options", STEPS, ids=str)
def test_one_pass_serves_an_evaluation_that_skips_tokens(step_options, counts):
    model = WithDenseHead(is_lazy=True)
    metrics = [Perplexity(from_logits=True, mask_token_id=[MASK_ID, OTHER_MASK_ID])]
    model.compile(loss=our_loss(), metrics=metrics, weighted_metrics=["accuracy"], **step_options)
    logits = array(WithDenseHead(is_lazy=False)(INPUTS))

    logs = evaluate_logs(model, INPUTS, LABELS, sample_weight=WEIGHTS)

    is_masked = np.isin(LABELS, [MASK_ID, OTHER_MASK_ID])
    is_scored = (INPUTS != PADDING_ID) & ~is_masked & (WEIGHTS != 0)
    assert_close(logs["perplexity"], oracle.perplexity(LABELS, logits, weights=is_scored))
    assert counts["passes"] == counts["losses"] > 0


def test_a_loss_that_needs_logits_trains_as_in_the_twin():
    def make_loss():
        def squared_label_logit(labels, logits):
            label_logits = ops.take_along_axis(logits, ops.cast(labels[..., None], "int32"), -1)
            # The division keeps the gradient small, so that training does not diverge.
            return ops.square(label_logits[..., 0] - 1) / 9

        return squared_label_logit

    def make_metrics():
        return [Perplexity(from_logits=True)]

    assert_trains_as_its_twin(TiedByHand, make_loss=make_loss, make_metrics=make_metrics)


class MeanLargestLogit(keras.metrics.Mean):
    def update_state(self, y_true, y_pred, sample_weight=None):
        super().update_state(ops.max(ops.convert_to_tensor(y_pred), axis=-1))


def test_metrics_that_need_logits_see_those_from_before_the_update():
    def make_metrics():
        return [keras.metrics.SparseTopKCategoricalAccuracy(k=3), MeanLargestLogit(name="largest")]

    assert_trains_as_its_twin(WithDenseHead, make_metrics=make_metrics)


@pytest.fixture
def mixed_precision():
    keras.config.set_dtype_policy("mixed_bfloat16")
    yield
    keras.config.set_dtype_policy("float32")


@pytest.mark.usefixtures("mixed_precision")
@pytest.mark.parametrize("style", [TiedByHand, WithDenseHead])
def test_mixed_precision_trains_as_in_the_twin(style):
    untrained = style(is_lazy=False)
    untrained(INPUTS)  # This builds its weights.
    plain = style(is_lazy=False)
    lazy = style(is_lazy=True)

    plain_logs = run(plain, **QUICKEST_OPTIONS)
    lazy_logs = run(lazy)

    assert lazy_logs == pytest.approx(plain_logs, rel=MIXED_PRECISION_TOLERANCE)
    assert_same_updates(
        lazy.weights, plain.weights, start=untrained.weights, tolerance=MIXED_PRECISION_TOLERANCE
    )


@pytest.mark.usefixtures("mixed_precision")
def test_mixed_precision_gives_logits_of_the_layers_dtype():
    logits = TiedByHand(is_lazy=True)(INPUTS).build()

    assert keras.backend.standardize_dtype(logits.dtype) == "bfloat16"


# Predicting, summaries, files and corpora.


@pytest.mark.keras
@every_style
def test_predict_gives_the_twins_logits(style):
    logits = array(style(is_lazy=False)(INPUTS))
    model = style(is_lazy=True)

    assert_close(model.predict(INPUTS, batch_size=4, verbose=0), logits, atol=1e-6)
    assert_close(model.predict_on_batch(INPUTS[:4]), logits[:4], atol=1e-6)


@only("jax", "torch")
def test_predict_keeps_no_lazy_logits_between_its_batches():
    """On JAX, each would hold a copy of the kernel."""
    outputs = []
    record = keras.callbacks.LambdaCallback()
    record.on_predict_batch_end = lambda _, logs: outputs.append(logs["outputs"])

    TiedByHand(is_lazy=True).predict(INPUTS, callbacks=[record], verbose=0)

    (output,) = outputs
    assert isinstance(output, np.ndarray) or ops.is_tensor(output)


@pytest.mark.keras
@every_style
def test_the_summary_counts_the_twins_weights(style, capsys):
    plain = style(is_lazy=False)
    lazy = style(is_lazy=True)
    plain(INPUTS)
    lazy(INPUTS)

    lazy.summary()

    assert f"Total params: {plain.count_params()} " in capsys.readouterr().out


@every_style
def test_a_saved_model_evaluates_the_same_when_loaded(style, tmp_path):
    model = style(is_lazy=True)
    model.compile("sgd", our_loss(), metrics=[Perplexity(from_logits=True)])
    model.train_on_batch(INPUTS, LABELS)

    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")

    assert evaluate_logs(loaded, INPUTS, LABELS) == evaluate_logs(model, INPUTS, LABELS)


@every_style
def test_a_corpus_gets_the_oracles_perplexity(style):
    ids = np.random.default_rng(0).integers(1, VOCAB_SIZE, size=(3, 9))
    logits = array(style(is_lazy=False)(ids[:, :-1]))

    report = evaluate_corpus(style(is_lazy=True), ids.tolist(), context_length=8, from_logits=True)

    assert report.perplexity == pytest.approx(oracle.perplexity(ids[:, 1:], logits), rel=1e-5)


# What is refused.


def test_a_symbolic_tensor_is_refused_with_the_way_round():
    hidden = keras.Input((None, HIDDEN_SIZE))

    with pytest.raises(ValueError, match="Return it from the `call` of a layer"):
        LazyLogits(hidden, dense(VOCAB_SIZE))


def test_a_loss_of_probabilities_is_refused():
    model = TiedByHand(is_lazy=True)
    model.compile(loss="sparse_categorical_crossentropy")

    with pytest.raises(ValueError, match="from_logits=True"):
        evaluate_logs(model, INPUTS, LABELS)


@only("torch")
def test_an_operation_that_would_cut_the_gradient_is_refused():
    lazy_logits = TiedByHand(is_lazy=True)(INPUTS)

    with pytest.raises(ValueError, match=r"Call its `build\(\)`"):
        ops.softmax(lazy_logits)


class TwoHeads(keras.Model):
    """It gives the same hidden states to two kernels, and has the same labels for both."""

    def __init__(self, is_lazy):
        super().__init__()
        self.is_lazy = is_lazy
        self.embedding = embedding()
        initializer = keras.initializers.RandomNormal(stddev=1.0, seed=4)
        self.other = self.add_weight(shape=(VOCAB_SIZE, HIDDEN_SIZE), initializer=initializer)

    def call(self, ids):
        hidden = self.embedding(ids)
        kernels = [self.embedding.embeddings, self.other]
        if self.is_lazy:
            return [LazyLogits(hidden, kernel, transposed=True) for kernel in kernels]
        return [ops.matmul(hidden, ops.transpose(kernel)) for kernel in kernels]


def test_two_heads_on_the_same_hidden_states_each_get_their_own_figure():
    def logs_of(model):
        metrics = [[Perplexity(from_logits=True, name=name)] for name in ("first", "second")]
        model.compile("sgd", [our_loss(), our_loss()], metrics=metrics, **EAGER_OPTIONS)
        return fit_logs(model, INPUTS, [LABELS, LABELS], shuffle=False)

    expected = logs_of(TwoHeads(is_lazy=False))

    assert logs_of(TwoHeads(is_lazy=True)) == pytest.approx(expected, rel=FLOAT32_TOLERANCE)
