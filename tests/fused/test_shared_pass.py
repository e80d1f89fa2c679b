"""A loss and the metrics after it, in a hand-written loop that steps the optimizer between them.

tests/public/test_lazy_models.py tests the same inside `fit` and `evaluate`.
"""

import functools

import keras
import numpy as np
import pytest
from fused.common import exact_logits, head_inputs
from support import oracle
from support.helpers import array, assert_close, framework, only, run, tensor

from keras_perplexity import LazyLogits, Perplexity, TokenCrossentropy, perplexity

MASK_ID = 0
INPUTS = head_inputs(vocab_size=7)
LABELS = INPUTS.labels.copy()
LABELS[0, :2] = MASK_ID
LOGITS = exact_logits(INPUTS.hidden, INPUTS.kernel, INPUTS.bias)
PERPLEXITY_OF_UNMASKED = oracle.perplexity(LABELS, LOGITS, weights=LABELS != MASK_ID)
PERPLEXITY_OF_ALL = oracle.perplexity(LABELS, LOGITS)

LOSS = TokenCrossentropy(mask_token_id=MASK_ID)
CHANGED = "has changed since it was made"


def new_lazy_logits():
    return LazyLogits(tensor(INPUTS.hidden), tensor(INPUTS.kernel), tensor(INPUTS.bias))


def test_a_metric_takes_its_losses_from_the_loss(routes):
    lazy_logits = new_lazy_logits()
    LOSS(LABELS, lazy_logits)

    result = Perplexity(mask_token_id=MASK_ID)(LABELS.tolist(), lazy_logits)

    assert_close(result, PERPLEXITY_OF_UNMASKED)
    # Logits this few are built, and each pass logs that route.
    assert routes().count("built_logits") == 1


def test_a_metric_of_more_tokens_than_the_loss_computes_its_own():
    lazy_logits = new_lazy_logits()
    LOSS(LABELS, lazy_logits)

    assert_close(Perplexity()(LABELS, lazy_logits), PERPLEXITY_OF_ALL)


def test_a_metric_computes_its_own_losses_for_labels_that_were_overwritten():
    labels = LABELS.copy()
    lazy_logits = new_lazy_logits()
    LOSS(labels, lazy_logits)
    is_unmasked = labels != MASK_ID
    labels[is_unmasked] = 1

    result = Perplexity(mask_token_id=MASK_ID)(labels, lazy_logits)

    assert_close(result, oracle.perplexity(labels, LOGITS, weights=is_unmasked))


# On TensorFlow, a `LazyLogits` holds the values that its variables had.


@only("tensorflow")
@pytest.mark.parametrize("mode", ["eager", "graph", "xla"])
@pytest.mark.parametrize("is_sparse_update", [False, True])
def test_tensorflow_metrics_see_the_weights_from_before_the_step(mode, is_sparse_update):
    kernel = keras.Variable(INPUTS.kernel)
    bias = framework.Variable(INPUTS.bias)
    optimizer = keras.optimizers.SGD(learning_rate=1.0)
    optimizer.build([kernel, bias])
    of_unmasked = Perplexity(mask_token_id=MASK_ID)
    of_all = Perplexity()

    def step(labels, hidden):
        with framework.GradientTape() as tape:
            lazy_logits = LazyLogits(hidden, kernel, bias)
            loss = LOSS(labels, lazy_logits)
        kernel_grad, bias_grad = tape.gradient(loss, [kernel, bias])
        if is_sparse_update:
            kernel_grad = framework.IndexedSlices(kernel_grad, framework.range(kernel.shape[0]))
        optimizer.apply([kernel_grad, bias_grad], [kernel, bias])
        of_unmasked.update_state(labels, lazy_logits)
        of_all.update_state(labels, lazy_logits)

    run(mode, step, LABELS, INPUTS.hidden)

    assert not np.allclose(array(kernel), INPUTS.kernel)
    assert_close(of_unmasked.result(), PERPLEXITY_OF_UNMASKED)
    assert_close(of_all.result(), PERPLEXITY_OF_ALL)


# On torch, the optimizer overwrites the kernel that a `LazyLogits` holds.


def keras_step(kernel):
    keras.optimizers.Adam(learning_rate=0.1).apply([kernel.value.grad], [kernel])


def torch_step(kernel, **options):
    framework.optim.AdamW([kernel.value], lr=0.1, **options).step()


def step_through_data(kernel):
    kernel.value.data -= kernel.value.grad


def lazy_logits_after(optimizer_step=keras_step):
    kernel = keras.Variable(INPUTS.kernel.copy())
    lazy_logits = LazyLogits(tensor(INPUTS.hidden), kernel, tensor(INPUTS.bias))
    LOSS(LABELS, lazy_logits).backward()
    optimizer_step(kernel)
    return lazy_logits


@only("torch")
@pytest.mark.parametrize(
    "optimizer_step",
    [
        keras_step,
        torch_step,
        pytest.param(functools.partial(torch_step, foreach=True), id="foreach"),
        pytest.param(functools.partial(torch_step, fused=True), id="fused"),
        step_through_data,
    ],
)
def test_after_a_step_only_the_tokens_of_the_loss_can_be_scored(optimizer_step):
    lazy_logits = lazy_logits_after(optimizer_step)
    of_all = Perplexity()

    assert_close(Perplexity(mask_token_id=MASK_ID)(LABELS, lazy_logits), PERPLEXITY_OF_UNMASKED)
    with pytest.raises(ValueError, match=CHANGED):
        of_all.update_state(LABELS, lazy_logits)
    assert array(of_all.result()) == 0


@only("torch")
def test_a_fused_step_is_noticed_by_lazy_logits_that_were_made_without_gradients():
    kernel = keras.Variable(INPUTS.kernel.copy())
    kernel.value.grad = framework.ones_like(kernel.value)
    with framework.no_grad():
        lazy_logits = LazyLogits(tensor(INPUTS.hidden), kernel)

    torch_step(kernel, fused=True)

    with pytest.raises(ValueError, match=CHANGED):
        Perplexity(mask_token_id=MASK_ID)(LABELS, lazy_logits)


@only("torch")
def test_after_a_step_the_logits_cannot_be_built():
    with pytest.raises(ValueError, match=CHANGED):
        lazy_logits_after().build()


@only("torch")
def test_after_a_step_a_function_gives_its_figure_but_no_gradient():
    result = perplexity(LABELS, lazy_logits_after(), mask_token_id=MASK_ID)

    assert_close(result, PERPLEXITY_OF_UNMASKED)
    with pytest.raises(ValueError, match=CHANGED):
        result.backward()


@only("torch")
@pytest.mark.parametrize("dtype", ["bfloat16", "float64"])
def test_a_change_to_one_weight_of_a_transposed_view_is_noticed(dtype):
    weight = tensor(INPUTS.kernel.T.copy()).to(getattr(framework, dtype))
    lazy_logits = LazyLogits(tensor(INPUTS.hidden), weight.T)

    weight[3, 2] += 1

    with pytest.raises(ValueError, match=CHANGED):
        Perplexity()(LABELS, lazy_logits)


def run_compiled_step(metric, *, with_loss=True):
    kernel = tensor(INPUTS.kernel.copy())
    bias = tensor(INPUTS.bias)

    def step(labels, hidden):
        lazy_logits = LazyLogits(hidden, kernel, bias)
        if with_loss:
            LOSS(labels, lazy_logits)
        kernel.mul_(2)
        metric.update_state(labels, lazy_logits)

    framework.compiler.reset()
    framework.compile(step, backend="aot_eager")(tensor(LABELS), tensor(INPUTS.hidden))
    return metric.result()


@only("torch")
def test_a_compiled_metric_gets_the_losses_from_before_the_step():
    assert_close(run_compiled_step(Perplexity(mask_token_id=MASK_ID)), PERPLEXITY_OF_UNMASKED)


@only("torch")
def test_a_compiled_metric_of_other_tokens_raises_after_the_step():
    with pytest.raises(ValueError, match=CHANGED):
        run_compiled_step(Perplexity())


@only("torch")
@pytest.mark.parametrize("make_metric", [Perplexity, keras.metrics.SparseCategoricalAccuracy])
def test_a_compiled_metric_without_a_loss_gives_nan_after_the_step(make_metric):
    assert np.isnan(array(run_compiled_step(make_metric(), with_loss=False)))


# On JAX, a `LazyLogits` holds values, and may leave `jax.grad` as an auxiliary result.


@only("jax")
@pytest.mark.parametrize("mode", ["eager", "jit"])
def test_lazy_logits_that_leave_jax_grad_score_any_tokens(mode):
    def step(labels, kernel):
        def loss_of(kernel):
            lazy_logits = LazyLogits(tensor(INPUTS.hidden), kernel, tensor(INPUTS.bias))
            return LOSS(labels, lazy_logits), lazy_logits

        _, lazy_logits = framework.grad(loss_of, has_aux=True)(kernel)
        return perplexity(labels, lazy_logits)

    with framework.checking_leaks():
        result = run(mode, step, LABELS, INPUTS.kernel)

    assert_close(result, PERPLEXITY_OF_ALL)
