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
from keras_perplexity._keras import graph, internals, own_methods, pipeline, weights_files
from keras_perplexity._keras.patches import patch_keras
from keras_perplexity._keras.weights_files import Layout
from keras_perplexity.lazy_logits import LazyLogits
from keras_perplexity.losses import TokenCrossentropy
from keras_perplexity.metrics import NatsPerUnit

_STEP_METHODS = ("train_step", "test_step", "compute_loss", "compute_metrics")
# A direct call gives logits. For `LazyLogits`, `_as_step_data` puts the inputs under this key.
_STEP_INPUTS = "fused_head_step_inputs"
# KerasHub's `generate` reads these from the model, where they are plain attributes.
_GENERATION_SETTINGS = ("sampler", "generate_function")


def _with_preprocessing(name: str) -> Function:
    """Return Keras's method `name`, after whatever the model's class does first with the data."""

    @functools.wraps(getattr(keras.Model, name))
    def method(self: FusedHead, x: Any = None, *args: Any, **kwargs: Any) -> Any:
        if not name.startswith("predict"):
            self._update_split()
            self._adopt_compile()
        keras_method = getattr(super(FusedHead, self), name)
        has_own_method = own_methods.is_overridden(self.model, name)
        if not has_own_method or pipeline.skips_preprocessing(self.model, x, kwargs):
            return keras_method(x, *args, **kwargs)
        models_method = own_methods.with_super_replaced(keras_method, self.model, name)
        return models_method(x, *args, **kwargs)

    return method


def _of_the_model(name: str) -> Function:
    """Return a method that calls the model's, in place of one that every Keras model has."""

    @functools.wraps(getattr(keras.Model, name))
    def method(self: FusedHead, *args: Any, **kwargs: Any) -> Any:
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
            `TimeDistributed`, an `EinsumDense` or a reversed `ReversibleEmbedding`. It stays
            available as the attribute `model`.
        **kwargs: Those of `keras.Model`, such as `name`.

    Raises:
        ValueError: For any other model, with the line of code that gets round it.

    >>> import keras
    >>> import numpy as np
    >>> model = keras.Sequential([keras.layers.Embedding(9, 4), keras.layers.Dense(9)])
    >>> fused = FusedHead(model)
    >>> fused.compile("adam", TokenCrossentropy(), metrics=[Perplexity(from_logits=True)])
    >>> round(fused.evaluate(np.array([[1, 2]]), np.array([[2, 3]]), verbose=0)[1])
    9
    """

    def __init__(self, model: keras.Model, **kwargs: Any) -> None:
        if not isinstance(model, keras.Model):
            raise ValueError(f"`model` must be a Keras model. Received: {type(model).__name__}")
        if isinstance(model, FusedHead):
            raise ValueError("`model` is a `FusedHead` already. Use it as it is.")
        patch_keras()
        kwargs.setdefault("dtype", model.dtype_policy)
        kwargs["autocast"] = False  # The model's own layers cast the inputs.
        super().__init__(**kwargs)
        self._has_own_compile = False
        # This is true while a weights file of 0.3.0 is read, and after its `.keras` file was.
        self._has_nested_layout = False
        self._split: Split | None = None
        self.supports_masking = True
        self.built = True
        self.model = model  # From here on, unknown attributes are the model's.

        if graph.is_being_loaded(model):  # It has no graph yet, so it is split at its first use.
            return
        if isinstance(model, keras.Sequential) and not model.built:
            _build_for_token_ids(model)
        self._update_split()

    def _update_split(self) -> Split:
        """Split the model, unless that is done. A `Sequential` may have gained or lost a layer."""
        if self._split is not None and self._split.is_of(self.model):
            return self._split
        split = Split(self.model)
        for name in _STEP_METHODS:
            if own_methods.is_overridden(self.model, name):
                raise refusals.own_step(self.model, name)
        self._split = split
        return split

    # The step.

    def call(self, inputs: Any, training: bool | None = None) -> Any:
        is_from_a_step = isinstance(inputs, dict) and _STEP_INPUTS in inputs
        if not is_from_a_step:
            return self.model(inputs, training=training)
        split = self._split
        assert split is not None  # A step follows a `compile`, which splits the model.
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

    fit = _with_preprocessing("fit")
    evaluate = _with_preprocessing("evaluate")
    predict = _with_preprocessing("predict")
    train_on_batch = _with_preprocessing("train_on_batch")
    test_on_batch = _with_preprocessing("test_on_batch")
    predict_on_batch = _with_preprocessing("predict_on_batch")

    # Compiling.

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """As the model's `compile`, but refuses a loss or a metric that needs the logits."""
        if not own_methods.is_overridden(self.model, "compile"):
            self._compile_checked(*args, **kwargs)
        else:
            # The class has defaults and further arguments, such as KerasHub's `sampler`.
            models_compile = own_methods.with_super_replaced(
                self._compile_checked, self.model, "compile"
            )
            models_compile(**_by_name(args, kwargs))
            # KerasHub's `generate` obeys these two as well.
            self.model.run_eagerly = self.run_eagerly
            self.model.jit_compile = self.jit_compile
        self._has_own_compile = True

    def _adopt_compile(self) -> None:
        """Without a `compile` of its own, use the model's latest."""
        wanted = internals.compile_arguments(self.model)
        if self._has_own_compile or wanted is None:
            return
        adopted = internals.compile_arguments(self)
        if adopted is not None and all(adopted[name] is wanted[name] for name in wanted):
            return
        # `fit` may be called outside the scope of TensorFlow's strategy, but `compile` may not.
        strategy = getattr(self, "distribute_strategy", None)
        with contextlib.nullcontext() if strategy is None else strategy.scope():
            # The model's optimizer already scales the loss, if it is meant to.
            self._compile_checked(**wanted, auto_scale_loss=False)

    def _compile_checked(self, *args: Any, **kwargs: Any) -> None:
        arguments = _by_name(args, kwargs)
        logits_index = self._update_split().logits_index
        for_logits = {
            name: graph.part_for_output(arguments.get(name), self.model, logits_index)
            for name in ("loss", "metrics", "weighted_metrics")
        }
        _refuse_what_needs_logits(internals.listed_in(for_logits))
        super().compile(**arguments)

    # What comes from the model.

    def __getattr__(self, name: str) -> Any:
        with contextlib.suppress(AttributeError):
            return super().__getattr__(name)  # On torch, this finds the attributes that are layers.
        is_the_models = name != "model" and not name.startswith("_") and hasattr(self, "model")
        if not is_the_models:
            raise AttributeError(f"'FusedHead' object has no attribute {name!r}")
        return getattr(self.model, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if self._is_setting_of_the_model(name):
            setattr(self.model, name, value)
        else:
            super().__setattr__(name, value)

    def _is_setting_of_the_model(self, name: str) -> bool:
        """Whether the model's own class adds this setting, as KerasHub's adds `preprocessor`."""
        if hasattr(type(self), name) or not hasattr(self, "model"):
            return False
        is_property = isinstance(getattr(type(self.model), name, None), property)
        return is_property or name in _GENERATION_SETTINGS

    @property
    def layers(self) -> list[keras.Layer]:
        # Keras arranges a file by this list, and in the files of 0.3.0 it is the model alone.
        return [self.model] if self._has_nested_layout else self.model.layers

    compute_output_shape = _of_the_model("compute_output_shape")
    export = _of_the_model("export")
    get_layer = _of_the_model("get_layer")
    summary = _of_the_model("summary")

    # Files.

    def save_weights(self, *args: Any, **kwargs: Any) -> Any:
        """Write the file that the model would write, with the optimizer that trains it here."""
        with self._optimizer_lent():
            return self.model.save_weights(*args, **kwargs)

    def load_weights(self, filepath: Any, *args: Any, **kwargs: Any) -> Any:
        """Read a file of the model's, or one of a `FusedHead`'s own."""
        layout = weights_files.layout_of(filepath, self.model)
        if layout is Layout.MODEL:
            with self._optimizer_lent():
                return self.model.load_weights(filepath, *args, **kwargs)
        nested_before = self._has_nested_layout
        self._has_nested_layout = layout is Layout.NESTED
        try:
            return super().load_weights(filepath, *args, **kwargs)
        finally:
            self._has_nested_layout = nested_before

    @contextlib.contextmanager
    def _optimizer_lent(self) -> Iterator[None]:
        """A weights file holds the state of the optimizer that the model has."""
        if not self._has_own_compile:
            yield
            return
        models_own = getattr(self.model, "optimizer", None)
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
        self._compile_checked(**keras.saving.deserialize_keras_object(config))
        self._has_own_compile = True
        if self.optimizer is not None:
            self.optimizer.build(self.trainable_variables)

    def get_config(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "trainable": self.trainable,
            "dtype": keras.dtype_policies.serialize(self.dtype_policy),
            "model": keras.saving.serialize_keras_object(self.model),
            weights_files.LAYOUT_KEY: self._has_nested_layout,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> FusedHead:
        options = dict(config)
        nests_model = options.pop(weights_files.LAYOUT_KEY, True)
        model = keras.saving.deserialize_keras_object(options.pop("model"))
        fused = cls(model, **options)
        fused._has_nested_layout = nests_model
        return fused


def _build_for_token_ids(model: keras.Sequential) -> None:
    try:
        model.build((None, None))
    except ValueError as error:
        raise ValueError(
            f"`{model.name}` is not built, and does not take token ids of any length. Begin it "
            "with a `keras.Input` of the shape that it takes."
        ) from error


def _as_step_data(data: Any) -> tuple[Any, ...]:
    x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
    if y is None:
        raise ValueError("`FusedHead` needs labels: pass `y`, or batches of `(x, y)`.")
    return {_STEP_INPUTS: x}, y, sample_weight


def _by_name(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return arguments of Keras's `compile` as keywords."""
    _self, *names = inspect.signature(keras.Model.compile).parameters
    return dict(**dict(zip(names, args, strict=False)), **kwargs)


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
