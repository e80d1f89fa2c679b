"""Refuses a transformers model, or any other torch module, when Keras's backend is not torch."""

import contextlib
import sys
import traceback
from collections.abc import Iterator

import keras

from keras_perplexity._backends import backend


def wrong_backend_error(subject: str) -> ValueError:
    return ValueError(
        f"{subject}, which runs on torch, but Keras's backend is {backend.name}. "
        "Set `KERAS_BACKEND=torch` before Keras is imported."
    )


@contextlib.contextmanager
def explaining_wrong_backend() -> Iterator[None]:
    """Name the fix if a torch module fails on the tensors of another backend.

    A function hides the model that it calls, so this shows only once the call has failed. A
    function that converts the ids to torch itself is sound, and its errors stay as they are.
    """
    try:
        yield
    except Exception as error:
        if _torch_module_got_another_backends_tensor(error):
            raise wrong_backend_error("The ids went to a transformers or torch model") from error
        raise


def _torch_module_got_another_backends_tensor(error: Exception) -> bool:
    # If torch was never imported, there is no torch module.
    torch = sys.modules.get("torch")
    if torch is None or backend.name == "torch":
        return False
    # The innermost module is the one that failed. An outer one may have converted its input.
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        variables = frame.f_locals
        if isinstance(variables.get("self"), torch.nn.Module):
            return any(keras.ops.is_tensor(value) for value in variables.values())
    return False
