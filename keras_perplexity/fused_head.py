"""`FusedHead`: stands in for a language model, and trains and evaluates it without its logits.

`_fused/split.py` finds the model's output layer. A step then runs the model up to that layer, and
gives the loss and the metrics a `LazyLogits`. Everything else is passed on to the model.
"""

import contextlib
import functools
import inspect
from collections.abc import Iterator
from typing import Any

import keras

from keras_perplexity._backends import Function
from keras_perplexity._fused import refusals
from keras_perplexity._fused.split import Split
from keras_perplexity._keras import internals, pipeline, weights_files
from keras_perplexity._keras.patches import patch_keras
from keras_perplexity.lazy_logits import LazyLogits
from keras_perplexity.losses import TokenCrossentropy
from keras_perplexity.metrics import NatsPerUnit

_STEP_METHODS = ("train_step", "test_step", "compute_loss", "compute_metrics")
# A direct call gives logits. A step asks for `LazyLogits` by putting its inputs under this key.
_STEP_INPUTS = "fused_head_step_inputs"


def _taking_text(name: str) -> Function:
    """Return Keras's method `name`, with the model's preprocessor and perhaps its `compile`."""

    @functools.wraps(getattr(keras.Model, name))
    def method(self: "FusedHead", x: Any = None, *args: Any, **kwargs: Any) -> Any:
        if not name.startswith("predict"):
            self._adopt_compile()
        if pipeline.needs_preprocessing(self.model, x):
            return pipeline.preprocessing_method(self.model, self, name)(x, *args, **kwargs)
        return getattr(keras.Model, name)(self, x, *args, **kwargs)

    return method


def _of_the_model(name: str) -> Function:
    """Return a method that calls the model's, in place of one that every Keras model has."""

    @functools.wraps(getattr(keras.Model, name))
    def method(self: "FusedHead", *args: Any, **kwargs: Any) -> Any:
        return getattr(self.model, name)(*args, **kwargs)

    return method


@keras.saving.register_keras_serializable(package="keras_perplexity")
class FusedHead(keras.Model):
    """Stands in for a language model, and trains and evaluates it without building its logits.

    It shares the weights of `model`. Its loss, logs and weight updates are those of `model`, as
    are its weights files, its preprocessor, and whatever else it does not define itself, such as
    `generate`. `predict` and a direct call give logits.

    The loss is `TokenCrossentropy` or Keras's sparse cross-entropy from logits. The metrics are
    `Perplexity`, `BitsPerByte` and sparse categorical accuracy. They all share one pass. Without
    a `compile` of its own, it uses that of `model`.

    Args:
        model: A functional or sequential model whose logits come from a `Dense`, also in
            `TimeDistributed`, an `EinsumDense` or a reversed `ReversibleEmbedding`.

    Raises:
        ValueError: For any other model, with the line of code that gets round it.

    >>> import numpy as np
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
        patch_keras()
        for name in _STEP_METHODS:
            if getattr(type(model), name, None) is not getattr(keras.Model, name, None):
                raise refusals.own_step(model, name)
        if isinstance(model, keras.Sequential) and not model.built:
            model.build((None, None))
        kwargs.setdefault("dtype", model.dtype_policy)
        kwargs["autocast"] = False  # The model's own layers cast the inputs.
        super().__init__(**kwargs)
        self._has_own_compile = False
        self._split = Split(model)
        self.supports_masking = True
        self.built = True
        self.model = model  # From here on, unknown attributes are the model's.

    # The step.

    def call(self, inputs: Any, training: bool | None = None) -> Any:
        if not (isinstance(inputs, dict) and _STEP_INPUTS in inputs):
            return self.model(inputs, training=training)
        split = self._split
        outputs = split.run_body(inputs[_STEP_INPUTS], training)
        factors = split.factors(hidden=outputs[split.logits_index])
        outputs[split.logits_index] = LazyLogits(
            factors.hidden, factors.kernel, factors.bias, factors.soft_cap, factors.transposed
        )
        return split.in_output_structure(outputs)

    def compute_output_spec(self, inputs: Any, training: bool | None = None) -> Any:
        return self.model.compute_output_spec(inputs)

    def train_step(self, *args: Any) -> Any:
        *state, data = args  # On JAX, the model's state comes before the data.
        return super().train_step(*state, _as_step_data(data))

    def test_step(self, *args: Any) -> Any:
        *state, data = args
        return super().test_step(*state, _as_step_data(data))

    fit = _taking_text("fit")
    evaluate = _taking_text("evaluate")
    predict = _taking_text("predict")
    train_on_batch = _taking_text("train_on_batch")
    test_on_batch = _taking_text("test_on_batch")
    predict_on_batch = _taking_text("predict_on_batch")

    # Compiling.

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """As the model's `compile`, but refuses a loss or a metric that needs the logits."""
        self._compile_checked(_keras_compile_arguments(self.model, args, kwargs))
        self._has_own_compile = True

    def _adopt_compile(self) -> None:
        """Without a `compile` of its own, use the model's latest."""
        if self._has_own_compile or not self.model.compiled:
            return
        arguments = internals.compile_arguments(self.model)
        adopted = internals.compile_arguments(self)
        assert arguments is not None
        if adopted is None or any(adopted[name] is not x for name, x in arguments.items()):
            self._compile_checked(arguments)

    def _compile_checked(self, arguments: dict[str, Any]) -> None:
        if len(self.model.outputs) == 1:  # A further output may have any loss and metrics.
            _refuse_what_needs_logits(internals.listed_in(arguments))
        super().compile(**arguments)

    # What comes from the model.

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)  # torch keeps a module's layers out of its `vars`.
        except AttributeError:
            if name == "model" or name.startswith("_") or not hasattr(self, "model"):
                raise AttributeError(f"`FusedHead` has no attribute {name!r}.") from None
        return getattr(self.model, name)

    def __setattr__(self, name: str, value: Any) -> None:
        """A property of the model's own class, such as `preprocessor`, is set on the model."""
        if not hasattr(keras.Model, name) and hasattr(self, "model"):
            model_attribute = getattr(type(self.model), name, None)
            if isinstance(model_attribute, property):
                setattr(self.model, name, value)
                return
        super().__setattr__(name, value)

    export = _of_the_model("export")
    get_layer = _of_the_model("get_layer")
    summary = _of_the_model("summary")

    # Files.

    def save_weights(self, *args: Any, **kwargs: Any) -> Any:
        """Write the file that the model would write, with the optimizer that trains it here."""
        with self._optimizer_lent():
            return self.model.save_weights(*args, **kwargs)

    def load_weights(self, filepath: Any, *args: Any, **kwargs: Any) -> Any:
        """Read a file of the model's, or one of a `FusedHead`'s own, as 0.3.0 wrote them."""
        if weights_files.is_of_a_wrapper(filepath, self.model):
            return super().load_weights(filepath, *args, **kwargs)
        with self._optimizer_lent():
            return self.model.load_weights(filepath, *args, **kwargs)

    @contextlib.contextmanager
    def _optimizer_lent(self) -> Iterator[None]:
        """A weights file holds the state of the optimizer that the model has."""
        models_own = getattr(self.model, "optimizer", None)
        if self._has_own_compile:
            self.model.optimizer = self.optimizer
        try:
            yield
        finally:
            self.model.optimizer = models_own

    def get_compile_config(self) -> dict[str, Any]:
        # A `compile` that was adopted is saved with the model.
        return super().get_compile_config() if self._has_own_compile else {}

    def compile_from_config(self, config: dict[str, Any]) -> None:
        # Keras leaves this to any model that has its own `compile`.
        self._compile_checked(keras.saving.deserialize_keras_object(config))
        self._has_own_compile = True
        if self.optimizer is not None:
            self.optimizer.build(self.trainable_variables)

    def get_config(self) -> dict[str, Any]:
        return {"name": self.name, "model": keras.saving.serialize_keras_object(self.model)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "FusedHead":
        model = keras.saving.deserialize_keras_object(config["model"])
        return cls(**{**config, "model": model})


def _as_step_data(data: Any) -> tuple[Any, ...]:
    x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
    if y is None:
        raise ValueError("`FusedHead` needs labels: pass `y`, or batches of `(x, y)`.")
    return {_STEP_INPUTS: x}, y, sample_weight


def _keras_compile_arguments(
    model: keras.Model, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[str, Any]:
    """Return the keyword arguments that `model.compile` would pass on to Keras's."""
    _, *names = inspect.signature(keras.Model.compile).parameters
    arguments = dict(zip(names, args, strict=False)) | kwargs
    if type(model).compile is keras.Model.compile:
        return arguments
    # The model's class has defaults and further arguments, such as KerasHub's `sampler`. So the
    # model is compiled to learn their effect, and then gets its own loss and optimizer back.
    earlier = internals.compile_arguments(model)
    model.compile(**arguments)
    resolved = internals.compile_arguments(model)
    assert resolved is not None
    keras.Model.compile(model, **(earlier or {"optimizer": None}))
    return resolved


def _refuse_what_needs_logits(compiled: internals.CompiledWith) -> None:
    for loss in compiled.losses:
        keras_settings = internals.sparse_loss_settings(loss)
        is_keras_loss = keras_settings is not None and keras_settings.from_logits
        if not is_keras_loss and not _behaves_as(loss, TokenCrossentropy, ("call", "__call__")):
            raise ValueError(
                "`FusedHead` never builds the logits, so its loss must be `TokenCrossentropy()` or "
                "`keras.losses.SparseCategoricalCrossentropy(from_logits=True)`, with no `call` of "
                f"its own. Received: loss={loss!r}"
            )
    for metric in compiled.metrics + compiled.weighted_metrics:
        is_ours = _behaves_as(metric, NatsPerUnit, methods=("update_state",))
        if not is_ours and not internals.is_sparse_accuracy(metric):
            raise ValueError(
                "`FusedHead` never builds the logits, so it takes only `Perplexity`, "
                "`BitsPerByte` and sparse categorical accuracy. Evaluate other metrics on "
                f"`fused.model`. Received: {metric!r}"
            )


def _behaves_as(given: Any, kind: type, methods: tuple[str, ...]) -> bool:
    """Whether `given` is an instance of `kind` that overrides none of `methods`."""
    if not isinstance(given, kind):
        return False
    return all(getattr(type(given), name) is getattr(kind, name) for name in methods)
