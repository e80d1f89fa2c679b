"""`FusedHead`: `fit` and `evaluate` of a language model, without its logits."""

import functools
from typing import Any

import keras
import numpy as np

from keras_perplexity._backends import Array, backend
from keras_perplexity._backends.arrays import beside, entry_point
from keras_perplexity._core import tokens as _tokens
from keras_perplexity._core.inputs import read_batch, to_ids
from keras_perplexity._core.sources import Losses
from keras_perplexity._fused.projection import Projection
from keras_perplexity._fused.split import Split, refusal
from keras_perplexity._keras import internals as _keras
from keras_perplexity.losses import TokenCrossentropy
from keras_perplexity.metrics import BitsPerByte, Perplexity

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

    >>> model = keras.Sequential([keras.layers.Embedding(9, 4), keras.layers.Dense(9)])
    >>> fused = FusedHead(model)
    >>> fused.compile("adam", TokenCrossentropy(), metrics=[Perplexity(from_logits=True)])
    >>> round(fused.evaluate(np.array([[1, 2]]), np.array([[2, 3]]), verbose=0)[1])
    9
    """

    # A step passes its labels and weights to `call` with the inputs, and gets back each
    # token's loss. So that travels wherever Keras takes predictions: out of `jax.grad`,
    # through torch's DistributedDataParallel, and to the loss and the metrics.

    def __init__(self, model: keras.Model, **kwargs: Any) -> None:
        if not isinstance(model, keras.Model):
            raise ValueError(f"`model` must be a Keras model. Received: {type(model).__name__}")
        for name in _STEP_METHODS:
            if getattr(type(model), name, None) is not getattr(keras.Model, name, None):
                way_round = f"Wrap `keras.Model(model.input, model.output)` to drop `{name}`."
                raise refusal(type(model), f"it has its own `{name}`", way_round)
        if isinstance(model, keras.Sequential) and not model.built:
            model.build((None, None))
        super().__init__(**{"dtype": model.dtype_policy, **kwargs, "autocast": False})
        self.model, self._split = model, Split(model)
        self.supports_masking = self.built = True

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
        losses, plain, weighted = (
            [x for x in keras.tree.flatten(given) if x is not None]
            for given in (loss, metrics, weighted_metrics)
        )
        for x in losses:
            if not _is_plain(x, (TokenCrossentropy,), "call", "__call__"):
                raise ValueError(
                    "`FusedHead` never builds the logits, so its loss must be "
                    f"`TokenCrossentropy`, with no `call` of its own. Received: loss={x!r}"
                )
        ours = [x for x in plain + weighted if not _is_accuracy(x)]
        for x in ours:
            if not _is_plain(x, (Perplexity, BitsPerByte), "update_state"):
                raise ValueError(
                    "`FusedHead` never builds the logits, so it takes only `Perplexity`, "
                    "`BitsPerByte` and sparse categorical accuracy. Evaluate other metrics on "
                    f"`fused.model`. Received: {x!r}"
                )
        super().compile(optimizer, loss, loss_weights, metrics, weighted_metrics, *args, **kwargs)
        self._needs = _Needs(losses + ours, plain, weighted)

    def call(self, inputs: Any, training: bool | None = None) -> Any:
        if not (isinstance(inputs, dict) and "step_labels" in inputs):
            return self.model(inputs, training=training)
        hidden = self._split.hidden(inputs["step_inputs"], training)
        source = Projection.read(self._split.logits(hidden), self._needs.accuracy)
        return _score(self._needs, inputs["step_labels"], source, inputs.get("step_weights"))

    def compute_output_spec(self, inputs: Any, training: bool | None = None) -> Any:
        return self.model.compute_output_spec(inputs)

    def train_step(self, *args: Any) -> Any:
        return super().train_step(*args[:-1], _with_labels(args[-1]))

    def test_step(self, *args: Any) -> Any:
        return super().test_step(*args[:-1], _with_labels(args[-1]))

    def compute_loss(
        self,
        x: Any = None,
        y: Any = None,
        y_pred: Any = None,
        sample_weight: Any = None,
        training: bool = True,
    ) -> Array:
        y_pred = self._losses_of(y_pred) if _is_scored(y_pred) else y_pred
        return super().compute_loss(x, y, y_pred, sample_weight, training)

    def compute_metrics(self, x: Any, y: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        if not _is_scored(y_pred):
            return super().compute_metrics(x, y, y_pred, sample_weight)
        losses, ops = self._losses_of(y_pred), keras.ops
        nonzero = None if sample_weight is None else ops.not_equal(sample_weight, 0)
        for metric, weighted in _keras.compiled_metrics(self, y, losses):
            if isinstance(metric, Perplexity | BitsPerByte):
                metric.update_state(y, losses, sample_weight if weighted else nonzero)
                continue
            # Accuracy is that of two classes, of which the first wins where the label does.
            two = ops.stack([y_pred["top"], 1 - y_pred["top"]], -1)
            two = two if losses.mask is None else _keras.attach_mask(two, losses.mask)
            weights = sample_weight if weighted else None
            metric.update_state(ops.zeros_like(y_pred["top"]), two, weights)
        return self.get_metrics_result()

    def _losses_of(self, scored: dict[str, Array]) -> Losses:
        return Losses((scored["token_losses"],), scored.get("mask"), self._split.vocabulary_size)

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
        return cls(**config | {"model": keras.saving.deserialize_keras_object(config["model"])})


class _Needs:
    """What the loss and the metrics need between them. A row that none needs is not computed."""

    def __init__(self, ours: list[Any], plain: list[Any], weighted: list[Any]) -> None:
        # Keras's accuracy knows no `mask_token_id`, and under `metrics=` no weights.
        self.weight_zero = any(map(_is_accuracy, plain))
        self.accuracy = self.weight_zero or any(map(_is_accuracy, weighted))
        masked = [set(keras.tree.flatten(x.mask_token_id)) - {None} for x in ours]
        common = () if self.accuracy or not ours else functools.reduce(set.intersection, masked)
        dtype = max((x._precision for x in ours), default="float32")
        self.options = _tokens.Options(tuple(sorted(common)), dtype, differentiable=True)


def _losses_and_top(tokens: _tokens.Tokens) -> tuple[Array, Array | None]:
    return tokens.losses, tokens.top


@entry_point
def _score(needs: _Needs, labels: Array, source: Projection, weights: Array) -> dict[str, Array]:
    """Wrong labels and weights are passed over here. The loss and each metric refuse them."""
    batch = read_batch(labels, source, weights, True)
    ids = to_ids(batch.labels)
    rows = (ids >= 0) & (ids < source.shape[-1])
    if batch.weights is not None and not needs.weight_zero:
        rows = rows & (backend.cast(beside(batch.weights, ids), needs.options.dtype) != 0)
    losses, top = _tokens.summarize(_losses_and_top, needs.options, batch._replace(weights=rows))
    results = {"token_losses": losses, "top": top, "mask": source.mask}
    return {name: x for name, x in results.items() if x is not None}


def _with_labels(data: Any) -> tuple[Any, ...]:
    x, y, weights = keras.utils.unpack_x_y_sample_weight(data)
    if y is None:
        raise ValueError("`FusedHead` needs labels: pass `y`, or batches of `(x, y)`.")
    (y,), (weights,) = keras.tree.flatten(y), keras.tree.flatten(weights)
    inputs = {"step_inputs": x, "step_labels": y}
    return inputs | ({} if weights is None else {"step_weights": weights}), y, weights


def _is_scored(y_pred: Any) -> bool:
    return isinstance(y_pred, dict) and "token_losses" in y_pred


def _is_plain(x: Any, kinds: tuple[type, ...], *methods: str) -> bool:
    """Whether `x` is of one of `kinds`, and overrides none of `methods`."""
    return any(
        isinstance(x, kind) and all(getattr(type(x), m) is getattr(kind, m) for m in methods)
        for kind in kinds
    )


def _is_accuracy(x: Any) -> bool:
    if isinstance(x, str):
        return x in _ACCURACY_NAMES
    metrics = keras.metrics
    return x is metrics.sparse_categorical_accuracy or type(x) is metrics.SparseCategoricalAccuracy


def _refuse_text(*data: Any) -> None:
    leaves = keras.tree.flatten([getattr(x, "element_spec", x) for x in data])
    for x in leaves:
        dtype = getattr(x, "dtype", None)
        is_text = isinstance(dtype, np.dtype) and dtype.kind in "OSU"
        if isinstance(x, str | bytes) or is_text or getattr(dtype, "name", "") in ("str", "string"):
            raise ValueError(
                "`FusedHead` takes token ids, not text. Preprocess it first: "
                "`x, y, sample_weight = lm.preprocessor(texts)`, or for a batched "
                "`tf.data.Dataset`, `dataset.map(lm.preprocessor)`."
            )
