"""Why a model cannot be split. Each error ends in the line of code that gets round it."""

import keras

from keras_perplexity._fused.output_layers import SUPPORTED, OutputLayer

_RETURN_LAZY_LOGITS = "return LazyLogits(hidden, self.head)"
_IF_TIED = "for tied weights, `LazyLogits(hidden, self.embedding.embeddings, transposed=True)`"
_USE_LOGITS = "Make it give logits, and pass `from_logits=True` to the loss and the metrics"


class CannotSplitError(ValueError):
    """The model's logits are not known to be a plain matmul of its hidden states."""


class UnknownHeadError(CannotSplitError):
    """An output does not come from an output layer that we know."""


def own_call(model: keras.Model) -> CannotSplitError:
    reason = f"`{model.name}` has its own `call`"
    advice = f"Leave out `FusedHead`, and end that `call` with this line ({_IF_TIED})"
    return CannotSplitError(_message(reason, advice, _RETURN_LAZY_LOGITS))


def unknown_head(layer: keras.Operation) -> UnknownHeadError:
    reason = f"it ends in `{layer.name}`, of class {type(layer).__name__}, and not in {SUPPORTED}"
    advice = (
        "Leave out `FusedHead`, and end the model in a layer whose `call` ends with this line "
        f"({_IF_TIED})"
    )
    return UnknownHeadError(_message(reason, advice, _RETURN_LAZY_LOGITS))


def own_step(model: keras.Model, method_name: str) -> CannotSplitError:
    reason = f"it has its own `{method_name}`, which `FusedHead` would not run"
    advice = (
        "To keep that method, have the model return `LazyLogits`. To do without it, first take "
        "the layers alone"
    )
    if isinstance(model, keras.Sequential):
        line = "model = keras.Model(model.inputs[0], model.outputs[0])"
    else:
        line = "model = keras.Model(model.input, model.output)"
    return CannotSplitError(_message(reason, advice, line))


def softmax_activation(head: OutputLayer, inner_models: list[keras.Model]) -> CannotSplitError:
    reason = f"`{head.layer.name}` has a softmax as its activation"
    path = "".join(f".get_layer({layer.name!r})" for layer in (*inner_models, head.layer))
    if head.owner is not head.layer:
        path += ".layer"
    line = f"model{path}.activation = keras.activations.linear"
    return CannotSplitError(_message(reason, _USE_LOGITS, line))


def final_softmax(model: keras.Model) -> CannotSplitError:
    if isinstance(model, keras.Sequential):
        line = "model.pop()"
    else:
        line = "model = keras.Model(model.input, model.operations[-1].input)"
    return CannotSplitError(_message("it ends in a softmax", _USE_LOGITS, line))


def needs_logits(reason: str) -> CannotSplitError:
    advice = "Leave out `FusedHead`, and use the model itself, which builds its logits"
    line = 'model.compile("adam", TokenCrossentropy(), metrics=[Perplexity(from_logits=True)])'
    return CannotSplitError(_message(reason, advice, line))


def _message(reason: str, advice: str, line: str) -> str:
    return f"Cannot split the model exactly: {reason}. {advice}:\n\n    {line}"
