"""Why a model cannot be split. Each error ends in the line of code that gets round it."""

import keras

from keras_perplexity._fused.output_layers import SUPPORTED, OutputLayer


class CannotSplitError(ValueError):
    """The model's logits are not known to be a plain matmul of its hidden states."""


def _refusal(reason: str, advice: str, line: str) -> CannotSplitError:
    return CannotSplitError(f"Cannot split the model exactly: {reason}. {advice}:\n\n    {line}")


_RETURN_LAZY_LOGITS = "return LazyLogits(hidden, self.head)"
_OR_TIED = "Tied weights are `LazyLogits(hidden, self.embedding.embeddings, transposed=True)`."


def own_call(model: keras.Model) -> CannotSplitError:
    advice = f"{_OR_TIED} It needs no `FusedHead` if, where it calls its output layer, it says"
    return _refusal(f"`{model.name}` has its own `call`", advice, _RETURN_LAZY_LOGITS)


def own_step(model: keras.Model, method_name: str) -> CannotSplitError:
    reason = f"it has its own `{method_name}`, which `FusedHead` would not run"
    line = "model = keras.Model(model.input, model.output)"
    return _refusal(reason, "To do without that method, first take its layers alone", line)


def unknown_head(layer: keras.Operation) -> CannotSplitError:
    reason = f"it ends in `{layer.name}`, of class {type(layer).__name__}, and not in {SUPPORTED}"
    advice = f"{_OR_TIED} It needs no `FusedHead` if it ends in a layer whose `call` says"
    return _refusal(reason, advice, _RETURN_LAZY_LOGITS)


def activation(head: OutputLayer, inner_models: list[keras.Model]) -> CannotSplitError:
    path = "".join(f".get_layer({x.name!r})" for x in (*inner_models, head.layer))
    if head.owner is not head.layer:
        path += ".layer"
    line = f"model{path}.activation = keras.activations.linear"
    return _refusal(f"`{head.layer.name}` has an activation", _USE_LOGITS, line)


def final_softmax_layer(layer: keras.Operation) -> CannotSplitError:
    logits = (
        "model.layers[-1].input" if isinstance(layer, keras.Layer) else "model.layers[-1].output"
    )
    line = f"model = keras.Model(model.inputs, {logits})"
    return _refusal(f"it ends in the softmax `{layer.name}`", _USE_LOGITS, line)


_USE_LOGITS = "Make it give logits, and pass `from_logits=True` to the loss and the metrics"


def needs_logits(reason: str) -> CannotSplitError:
    line = 'model.compile("adam", TokenCrossentropy(), metrics=[Perplexity(from_logits=True)])'
    return _refusal(reason, "Use the model itself, which builds its logits", line)
