"""`FusedHead`: `fit` and `evaluate` of a language model, without its logits.

`_fused/split.py` finds the model's output layer. A step then runs the model up to that layer,
computes each token's loss once, and hands those losses to the compiled loss and metrics.
"""

from typing import Any, NamedTuple

import keras
import numpy as np

from keras_perplexity._backends import Array, backend
from keras_perplexity._backends.arrays import convert_like, entry_point, holds_text_or_objects
from keras_perplexity._core.inputs import Predictions, read_batch, read_lazy_logits
from keras_perplexity._core.labels import to_ids
from keras_perplexity._core.sources import Losses
from keras_perplexity._core.tokens import Options, Tokens, score_batch
from keras_perplexity._fused.contract import HeadLosses
from keras_perplexity._fused.split import Split, refusal
from keras_perplexity._fused.step_records import StepInputs, StepOutputs, pack, unpack
from keras_perplexity._keras import internals, masks
from keras_perplexity.lazy_logits import LazyLogits
from keras_perplexity.losses import TokenCrossentropy
from keras_perplexity.metrics import NatsPerUnit

_ACCURACY_NAMES = ("acc", "accuracy", "sparse_categorical_accuracy", "SparseCategoricalAccuracy")
_STEP_METHODS = ("train_step", "test_step", "compute_loss", "compute_metrics")


@keras.saving.register_keras_serializable(package="keras_perplexity")
class FusedHead(keras.Model):
    """Shares the weights of a language model, and trains and evaluates it without its logits.

    Loss, logs and weight updates are those of `model`. Compile it with `TokenCrossentropy`,
    and with `Perplexity`, `BitsPerByte` or sparse categorical accuracy, which all share one
    pass. `predict` and a direct call give logits.

    Args:
        model: A functional or sequential model that ends in a `Dense` without activation, or
            in a reversed `ReversibleEmbedding`.

    >>> from keras_perplexity import Perplexity
    >>> model = keras.Sequential([keras.layers.Embedding(9, 4), keras.layers.Dense(9)])
    >>> fused = FusedHead(model)
    >>> fused.compile("adam", TokenCrossentropy(), metrics=[Perplexity(from_logits=True)])
    >>> round(fused.evaluate(np.array([[1, 2]]), np.array([[2, 3]]), verbose=0)[1])
    9
    """

    def __init__(self, model: keras.Model, **kwargs: Any) -> None:
        if not isinstance(model, keras.Model):
            raise ValueError(f"`model` must be a Keras model. Received: {type(model).__name__}")
        for name in _STEP_METHODS:
            if getattr(type(model), name, None) is not getattr(keras.Model, name, None):
                way_round = f"Wrap `keras.Model(model.input, model.output)` to drop `{name}`."
                raise refusal(type(model), f"it has its own `{name}`", way_round)
        if isinstance(model, keras.Sequential) and not model.built:
            model.build((None, None))
        kwargs.setdefault("dtype", model.dtype_policy)
        kwargs["autocast"] = False  # A step's labels and weights must reach `call` as they are.
        super().__init__(**kwargs)
        self.model = model
        self._split = Split(model)
        self.supports_masking = True
        self.built = True

    def compile(
        self,
        optimizer: Any = "rmsprop",
        loss: Any = None,
        loss_weights: Any = None,
        metrics: Any = None,
        weighted_metrics: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        """As `keras.Model.compile`, but refuses a loss or a metric that needs the logits."""
        needs = _find_needs(_listed(loss), _listed(metrics), _listed(weighted_metrics))
        super().compile(optimizer, loss, loss_weights, metrics, weighted_metrics, *args, **kwargs)
        self._needs = needs

    def call(self, inputs: Any, training: bool | None = None) -> Any:
        step = unpack(StepInputs, inputs)
        if step is None:
            return self.model(inputs, training=training)
        hidden = self._split.hidden(step.x, training)
        return pack(_score(self._needs, step, self._split.logits(hidden)))

    def compute_output_spec(self, inputs: Any, training: bool | None = None) -> Any:
        return self.model.compute_output_spec(inputs)

    # On JAX, the two step methods take the model's state before the data.

    def train_step(self, *args: Any) -> Any:
        *state, data = args
        return super().train_step(*state, _with_labels_in_inputs(data))

    def test_step(self, *args: Any) -> Any:
        *state, data = args
        return super().test_step(*state, _with_labels_in_inputs(data))

    def compute_loss(
        self,
        x: Any = None,
        y: Any = None,
        y_pred: Any = None,
        sample_weight: Any = None,
        training: bool = True,
    ) -> Array:
        outputs = unpack(StepOutputs, y_pred)
        if outputs is not None:
            y_pred = self._as_predictions(outputs)
        return super().compute_loss(x, y, y_pred, sample_weight, training)

    def compute_metrics(self, x: Any, y: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        outputs = unpack(StepOutputs, y_pred)
        if outputs is None:
            return super().compute_metrics(x, y, y_pred, sample_weight)
        predictions = self._as_predictions(outputs)
        # Under `metrics=`, our metrics skip tokens of weight 0, as `_keras/patches.py` explains.
        has_weight = None if sample_weight is None else keras.ops.not_equal(sample_weight, 0)
        for metric, is_weighted in internals.compiled_metrics(self, y, predictions):
            if isinstance(metric, NatsPerUnit):
                metric.update_state(y, predictions, sample_weight if is_weighted else has_weight)
            else:
                _update_accuracy(metric, outputs, sample_weight if is_weighted else None)
        return self.get_metrics_result()

    def _as_predictions(self, outputs: StepOutputs) -> Predictions:
        return Predictions(Losses(outputs.losses, self._split.vocabulary_size), outputs.mask)

    def fit(self, x: Any = None, *args: Any, **kwargs: Any) -> Any:
        _refuse_text(x, kwargs.get("validation_data"))
        return super().fit(x, *args, **kwargs)

    def evaluate(self, x: Any = None, *args: Any, **kwargs: Any) -> Any:
        _refuse_text(x)
        return super().evaluate(x, *args, **kwargs)

    def predict(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        _refuse_text(x)
        return super().predict(x, *args, **kwargs)

    def compile_from_config(self, config: dict[str, Any]) -> None:
        # Keras leaves this to any model that has its own `compile`.
        self.compile(**keras.saving.deserialize_keras_object(config))
        if self.optimizer is not None:
            self.optimizer.build(self.trainable_variables)

    def get_config(self) -> dict[str, Any]:
        return {"name": self.name, "model": keras.saving.serialize_keras_object(self.model)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "FusedHead":
        model = keras.saving.deserialize_keras_object(config["model"])
        return cls(**{**config, "model": model})


class _Needs(NamedTuple):
    """What the loss and the metrics need between them. A row that none needs is not computed."""

    options: Options
    top1: bool
    """Whether an accuracy needs to know if each label has the largest logit."""
    zero_weight_rows: bool
    """Whether rows of weight 0 must be computed too."""


def _find_needs(losses: list[Any], unweighted: list[Any], weighted: list[Any]) -> _Needs:
    """Raise for a loss or a metric that needs the logits themselves."""
    for loss in losses:
        if not _behaves_as(loss, TokenCrossentropy, methods=("call", "__call__")):
            raise ValueError(
                "`FusedHead` never builds the logits, so its loss must be "
                f"`TokenCrossentropy`, with no `call` of its own. Received: loss={loss!r}"
            )
    our_metrics = [metric for metric in unweighted + weighted if not _is_accuracy(metric)]
    for metric in our_metrics:
        if not _behaves_as(metric, NatsPerUnit, methods=("update_state",)):
            raise ValueError(
                "`FusedHead` never builds the logits, so it takes only `Perplexity`, "
                "`BitsPerByte` and sparse categorical accuracy. Evaluate other metrics on "
                f"`fused.model`. Received: {metric!r}"
            )

    # Keras's accuracy also counts masked ids and, under `metrics=`, tokens of weight 0. So with it
    # those rows must be computed.
    has_accuracy = any(map(_is_accuracy, unweighted + weighted))
    has_unweighted_accuracy = any(map(_is_accuracy, unweighted))
    all_options = [consumer._options() for consumer in losses + our_metrics]
    masked_by_all: set[int] = set()
    if all_options and not has_accuracy:
        masked_by_all = set.intersection(*(set(options.masked_ids) for options in all_options))
    needs_float64 = any(options.min_dtype == "float64" for options in all_options)
    dtype = "float64" if needs_float64 else "float32"
    options = Options(tuple(sorted(masked_by_all)), dtype, differentiable=True)
    return _Needs(options, top1=has_accuracy, zero_weight_rows=has_unweighted_accuracy)


def _listed(given: Any) -> list[Any]:
    return [x for x in keras.tree.flatten(given) if x is not None]


def _behaves_as(given: Any, kind: type, methods: tuple[str, ...]) -> bool:
    """Whether `given` is an instance of `kind` that overrides none of `methods`."""
    if not isinstance(given, kind):
        return False
    return all(getattr(type(given), name) is getattr(kind, name) for name in methods)


def _is_accuracy(metric: Any) -> bool:
    if isinstance(metric, str):
        return metric in _ACCURACY_NAMES
    is_function = metric is keras.metrics.sparse_categorical_accuracy
    return is_function or type(metric) is keras.metrics.SparseCategoricalAccuracy


def _with_labels_in_inputs(data: Any) -> tuple[Any, ...]:
    x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
    if y is None:
        raise ValueError("`FusedHead` needs labels: pass `y`, or batches of `(x, y)`.")
    labels = _only_array(y, "y")
    weights = None if sample_weight is None else _only_array(sample_weight, "sample_weight")
    return pack(StepInputs(x, labels, weights)), labels, weights


def _only_array(nest: Any, name: str) -> Array:
    """Keras lets the labels or weights of a single output come in a list or a dict."""
    arrays = keras.tree.flatten(nest)
    if len(arrays) != 1:
        raise ValueError(f"The model has one output, but `{name}` holds {len(arrays)} arrays.")
    return arrays[0]


@entry_point
def _score(needs: _Needs, step: StepInputs, logits: LazyLogits) -> StepOutputs:
    """Return each token's loss. Wrong labels and weights raise later, in the loss or a metric."""
    predictions = read_lazy_logits(logits, with_top1=needs.top1)
    batch = read_batch(step.labels, predictions, step.sample_weight, from_logits=True)
    ids = to_ids(batch.labels)
    is_needed = (ids >= 0) & (ids < batch.source.shape[-1])
    if batch.weights is not None and not needs.zero_weight_rows:
        weights = backend.cast(convert_like(batch.weights, ids), needs.options.min_dtype)
        is_needed = is_needed & (weights != 0)
    results = score_batch(batch._replace(weights=is_needed), needs.options, _losses_and_top1)
    return StepOutputs(results.losses, results.is_top1, predictions.mask)


def _losses_and_top1(tokens: Tokens) -> HeadLosses:
    return HeadLosses(tokens.losses, tokens.is_top1)


def _update_accuracy(metric: keras.Metric, outputs: StepOutputs, sample_weight: Any) -> None:
    """Keras's accuracy takes scores. It gets those of two classes, with 0 as every label.

    Class 0 wins where the true label has the largest logit, so the figure is the same.
    """
    assert outputs.is_top1 is not None
    scores = keras.ops.stack([outputs.is_top1, 1 - outputs.is_top1], axis=-1)
    if outputs.mask is not None:
        scores = masks.attach_mask(scores, outputs.mask)
    metric.update_state(keras.ops.zeros_like(outputs.is_top1), scores, sample_weight)


def _refuse_text(*data: Any) -> None:
    specs = [getattr(x, "element_spec", x) for x in data]  # A `tf.data.Dataset` has a spec.
    if any(map(_is_text, keras.tree.flatten(specs))):
        raise ValueError(
            "`FusedHead` takes token ids, not text. Preprocess it first: "
            "`x, y, sample_weight = lm.preprocessor(texts)`, or for a batched "
            "`tf.data.Dataset`, `dataset.map(lm.preprocessor)`."
        )


def _is_text(x: Any) -> bool:
    dtype = getattr(x, "dtype", None)
    if isinstance(dtype, np.dtype):
        return holds_text_or_objects(dtype)
    return isinstance(x, str | bytes) or getattr(dtype, "name", "") in ("str", "string")
