"""What is asked of every kind of model, and the answers for a bare callable, which has none."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

from keras_perplexity.corpus.models.heads import Head
from keras_perplexity.corpus.models.runtimes import runtime

MAX_DEFAULT_CONTEXT_LENGTH = 2048


class Call(Protocol):
    def __call__(self, ids: np.ndarray, padding_mask: np.ndarray, **options: Any) -> Any:
        """Run a model on `(rows, length)` ids, which are padded on the right.

        Only a transformers model takes `options`: those for its cache.
        """


class SplitModel(NamedTuple):
    """A model in two parts, which together give exactly its own logits."""

    body: Call
    """Returns hidden states. It may raise `SplitFailedError`."""
    head: Head


class SplitFailedError(BaseException):
    """In this call, the model did something after its output layer that the head does not do.

    It is raised inside the model, whose own handlers must not catch it. So it is no `Exception`.
    """


class PrefixRunner(Protocol):
    def __call__(self, call: Call, ids: np.ndarray, shared_length: int) -> Any:
        """Return the output for `ids[:, shared_length:]`, running each distinct prefix once."""


class ModelAdapter(abc.ABC):
    """What a model says of itself. None stands for no limit, or for no answer.

    Attributes:
        model: The user's object.
        name: What errors call it.
        fixed_rows, fixed_length: The shape of input that it demands.
        positions: The longest input that it is made for.
        max_padded_length: The length beyond which padding an input changes its output.
        input_vocab_size: The number of ids that it accepts.
        default_context_length: The context to use if the user names none.
        document_separator: The id of its BOS, or else of its EOS.
        gives_logits: Whether it is known to return logits.
        gives_hidden_states: Whether it is known to lack an output layer.
        computes_in_16_bits: Whether any part of it is known to.
        soft_caps, logit_scales: The settings, by name, with which the whole language model caps
            or scales the logits of its output layer.
        run_after_prefix: A way to run a prompt that several rows share only once.
    """

    fixed_rows: int | None = None
    fixed_length: int | None = None
    positions: int | None = None
    max_padded_length: int | None = None
    input_vocab_size: int | None = None
    default_context_length: int | None = None
    document_separator: int | None = None
    gives_logits = False
    gives_hidden_states = False
    computes_in_16_bits = False
    run_after_prefix: PrefixRunner | None = None

    def __init__(self, model: Any, name: str) -> None:
        self.model = model
        self.name = name
        self.soft_caps: dict[str, float] = {}
        self.logit_scales: dict[str, float] = {}

    @abc.abstractmethod
    def call(self, ids: np.ndarray, padding_mask: np.ndarray, **options: Any) -> Any:
        """Run the whole model, as a `Call`."""

    def split(self, ids: np.ndarray) -> SplitModel | None:
        """Split the model before its output layer, if that is provably exact.

        Args:
            ids: A few valid ids, on which the model may be run.
        """
        return None

    def needs_more_than_a_linear_head(self, ids: np.ndarray) -> bool:
        """Whether this is the base of a language model that does more than one matmul after it.

        Args:
            ids: A few valid ids, on which the model may be run.
        """
        return False


class CallableAdapter(ModelAdapter):
    """A function, or an object of a kind that cannot be asked."""

    def __init__(self, model: Callable[..., Any], name: str) -> None:
        super().__init__(model, name)
        self._call = runtime.with_index_checks(model)

    def call(self, ids: np.ndarray, padding_mask: np.ndarray, **options: Any) -> Any:
        return self._call(runtime.to_model_input(ids, self.model))


def encoder_decoder_error(name: str) -> ValueError:
    return ValueError(
        f"`{name}` has an encoder and a decoder, but a corpus is scored by a causal model. Give "
        "its logits for each pair of source and target to `Perplexity`, as docs/recipes.md shows."
    )
