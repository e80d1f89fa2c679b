"""Stops a transformers model from building its logits, and learns what it would do with them.

After its output layer a model may cap, scale or mask the logits, in its own code or in a hook.
Comparing outputs cannot prove that it does not. So the layer returns a stand-in without values,
which records each operation that is applied to it. If all of them act on each logit alone, the
same operations on the logits of any rows give exactly the model's own, rounding included. Any
other use of the stand-in means that the model must run whole.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from keras_perplexity._fused.logit_factors import LogitFactors
from keras_perplexity.corpus.models.adapters.base import SplitFailedError
from keras_perplexity.corpus.models.heads import Head, LazyHead

# The names of the operations that may be recorded, if their other arguments are constants.
_CONVERSIONS = {"float", "to", "contiguous"}
_ELEMENTWISE = {"mul", "rmul", "imul", "div", "truediv", "itruediv", "tanh", *_CONVERSIONS}
_CONSTANT_TYPES = int | float | torch.dtype
# These tell nothing of the values, so they need no record.
_QUESTIONS = (
    *(torch.Tensor.shape.__get__, torch.Tensor.size),
    *(torch.Tensor.ndim.__get__, torch.Tensor.dim),
    torch.Tensor.dtype.__get__,
)


class Step(NamedTuple):
    """The call `function(logits, *constants)`."""

    function: Callable[..., torch.Tensor]
    constants: tuple[Any, ...]

    @property
    def is_conversion(self) -> bool:
        return self.function.__name__ in _CONVERSIONS

    @property
    def changes_nothing(self) -> bool:
        """Whether it at most rounds. Some models scale their logits by a setting that is 1."""
        return self.is_conversion or self.constants == (1,)


class Recipe(NamedTuple):
    """How a model gets from the input of its output layer to the logits that it returns."""

    matmul_dtype: torch.dtype
    steps: tuple[Step, ...]


class Recording(NamedTuple):
    hidden: torch.Tensor
    recipe: Recipe


class _StandIn(torch.Tensor):
    """A tensor of the logits' shape and dtype, on the meta device, which has no values."""

    recording: Recording

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        logits, *constants = args or [None]
        if not isinstance(logits, _StandIn):  # It is some later argument, or inside a list.
            raise SplitFailedError
        with torch._C.DisableTorchFunctionSubclass():
            if function in _QUESTIONS:
                return function(*args, **(kwargs or {}))
            is_elementwise = function.__name__.strip("_") in _ELEMENTWISE
            are_constants = all(isinstance(x, _CONSTANT_TYPES) for x in constants)
            if kwargs or not is_elementwise or not are_constants:
                raise SplitFailedError
            return logits._after(Step(function, tuple(constants)))

    def _after(self, step: Step) -> _StandIn:
        result = step.function(self, *step.constants)
        if result is self and step.is_conversion:  # There was nothing to convert.
            return self
        if result is not self:  # Otherwise the operation was in place.
            result = result.as_subclass(_StandIn)
        recipe = self.recording.recipe
        recipe = recipe._replace(steps=(*recipe.steps, step))
        result.recording = self.recording._replace(recipe=recipe)
        return result


def plain_output_layer(model: Any) -> torch.nn.Linear | None:
    """Return the output layer, if it is a plain matmul with a weight that is at hand."""
    layer = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    if layer is None or type(layer) is not torch.nn.Linear:
        return None
    is_wrapped = "forward" in vars(layer)  # accelerate does this to a layer that it offloads.
    is_plain_weight = type(layer.weight) is torch.nn.Parameter and not layer.weight.is_meta
    return layer if is_plain_weight and not is_wrapped else None


def record(layer: torch.nn.Linear, run_model: Callable[[], Any]) -> Recording:
    """Run the model with a stand-in for the output of `layer`.

    Raises:
        SplitFailedError: If it uses the stand-in otherwise, or returns other logits.
    """

    def forward(hidden: torch.Tensor) -> _StandIn:
        # Under autocast, the matmul has another dtype than its operands.
        device_type = hidden.device.type
        dtype = hidden.dtype
        if torch.is_autocast_enabled(device_type):
            dtype = torch.get_autocast_dtype(device_type)
        shape = (*hidden.shape[:-1], len(layer.weight))
        stand_in = torch.empty(shape, dtype=dtype, device="meta").as_subclass(_StandIn)
        stand_in.recording = Recording(hidden, Recipe(dtype, steps=()))
        return stand_in

    # Hooks on the layer run around its `forward`, so they too meet the stand-in.
    layer.forward = forward
    try:
        output = run_model()
    finally:
        del layer.forward
    logits = output.get("logits") if isinstance(output, Mapping) else output
    if not isinstance(logits, _StandIn):
        raise SplitFailedError
    return logits.recording


def make_head(layer: torch.nn.Linear, recipe: Recipe) -> Head:
    dtype = recipe.matmul_dtype
    weight = layer.weight.to(dtype)
    bias = None if layer.bias is None else layer.bias.to(dtype)
    rounds_to_16_bits = torch.finfo(dtype).bits < 32
    if not recipe.steps and not rounds_to_16_bits:
        return LazyHead(LogitFactors(hidden=None, kernel=weight, bias=bias, transposed=True))

    def build_logits(hidden: torch.Tensor) -> torch.Tensor:
        logits = torch.nn.functional.linear(hidden.to(dtype), weight, bias)
        for step in recipe.steps:
            logits = step.function(logits, *step.constants)
        return logits

    return Head(build_logits)
