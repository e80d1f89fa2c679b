"""Names the cause when our loss meets bad input in a compiled step, where it can only give NaN.

A metric notes the cause in its state, but a loss has none. So a softmax that the model's graph
shows is refused before the first step, and any other NaN gets a warning when it is read.
"""

import math
from typing import Any

import keras

from keras_perplexity._backends import Function, backend
from keras_perplexity._backends.arrays import to_numpy
from keras_perplexity._backends.warnings import warn
from keras_perplexity._keras import graph, internals
from keras_perplexity._keras.patches.running import now
from keras_perplexity._keras.patches.wrapping import Ours, before_steps, has_our_loss, wrap_method


def install() -> None:
    before_steps(_refuse_softmax, kinds=("train", "test"))
    wrap_method(keras.Model, "get_metrics_result", _warning_of_nan)


def _refuse_softmax(model: keras.Model) -> None:
    losses = internals.compiled_with(model).losses
    has_only_our_losses = bool(losses) and all(isinstance(loss, Ours) for loss in losses)
    if not has_only_our_losses or not graph.is_graph(model) or len(model.outputs) != 1:
        return
    if graph.ends_in_softmax(model.outputs[0]):
        raise ValueError(
            "`TokenCrossentropy` expects logits, but the model's output is that of a softmax. "
            "Remove that activation, and pass `from_logits=True` to the metrics."
        )


def _warning_of_nan(method: Function) -> Function:
    def get_metrics_result(self: keras.Model) -> dict[str, Any]:
        logs = method(self)
        # Each step calls this too, and must not wait for the device. Keras calls it once more at
        # the end of an epoch or an evaluation.
        is_inside_step = now.metrics_call is not None
        if not is_inside_step and has_our_loss(self) and _is_nan(logs.get("loss")):
            warn(
                "The loss is NaN. Either the model has diverged, or a compiled step gave "
                "`TokenCrossentropy` bad input: the output of a softmax in place of logits, a "
                "label outside the vocabulary that is not in `mask_token_id`, or a negative "
                "weight. Compile with `run_eagerly=True` to get an error that says which."
            )
        return logs

    return get_metrics_result


def _is_nan(loss: Any) -> bool:
    if loss is None or not backend.is_concrete(loss) or internals.is_building():
        return False
    return math.isnan(to_numpy(loss))
