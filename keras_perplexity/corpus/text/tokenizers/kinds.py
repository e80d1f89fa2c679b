"""Picks the adapter for what the user gave as a tokenizer."""

import functools
import inspect
from typing import Any

import keras

from keras_perplexity.corpus.text.tokenizers import keras_hub
from keras_perplexity.corpus.text.tokenizers.adapter import Adapter, Utf8Adapter, is_a
from keras_perplexity.corpus.text.tokenizers.function import FunctionAdapter
from keras_perplexity.corpus.text.tokenizers.sentencepiece import SentencePieceAdapter
from keras_perplexity.corpus.text.tokenizers.text_vectorization import TextVectorizationAdapter
from keras_perplexity.corpus.text.tokenizers.tokenizers_library import TokenizersAdapter
from keras_perplexity.corpus.text.tokenizers.transformers import TransformersAdapter

_LIBRARIES = ("keras", "keras_hub", "sentencepiece", "tokenizers", "transformers")
# With its defaults, each of these methods does what its tokenizer does.
_ENCODING_METHODS = ("__call__", "encode", "Encode", "encode_as_ids", "EncodeAsIds")
# These options leave a text's own tokens as they are.
_HARMLESS_OPTIONS = {"add_special_tokens", "return_tensors", "verbose"}


def carried_by(model: Any) -> Any:
    """Return the preprocessor of a KerasHub model, or None if it has none."""
    preprocessor = getattr(model, "preprocessor", None)
    if hasattr(preprocessor, "tokenizer"):
        return preprocessor
    return None


def adapter_for(given: Any, sample_text: str) -> Adapter:
    """Return the adapter of a known library, or else one that tests a function on the sample."""
    given = carried_by(given) or given
    is_preprocessor = hasattr(given, "tokenizer") and hasattr(given, "generate_preprocess")
    if is_preprocessor:
        return _adapter_for_preprocessor(given, sample_text)
    adapter = _known_adapter_for(given)
    if adapter is not None:
        return adapter
    if callable(given):
        return FunctionAdapter(given, sample_text)
    if hasattr(given, "encode") and not isinstance(given, str):
        return FunctionAdapter(given.encode, sample_text)
    raise ValueError(f"`tokenizer` must turn a string into ids. Received: {given!r}")


def library_adapter_for(tokenizer: Any) -> Adapter | None:
    """Return the adapter for a tokenizer of a library that we know, and None for anything else."""
    if _is_of_transformers(tokenizer):
        return TransformersAdapter(tokenizer)
    if is_a(tokenizer, "tokenizers", "Tokenizer") or is_a(tokenizer, "tokenizers", "BaseTokenizer"):
        return TokenizersAdapter(tokenizer)
    if is_a(tokenizer, "sentencepiece", "SentencePieceProcessor"):
        return SentencePieceAdapter(tokenizer)
    if isinstance(tokenizer, keras.layers.TextVectorization):
        return TextVectorizationAdapter(tokenizer)
    return keras_hub.adapter_for(tokenizer)


def _known_adapter_for(given: Any) -> Adapter | None:
    """Return the adapter of a known tokenizer, or of its method or `functools.partial`."""
    if given is str.encode:
        return Utf8Adapter()
    if isinstance(given, functools.partial):
        return _adapter_for_partial(given)
    is_method = inspect.ismethod(given) or inspect.isbuiltin(given)
    if is_method and given.__name__ in _ENCODING_METHODS:
        return _known_adapter_for(given.__self__)
    if _tokenizes_in_its_own_way(given):
        return None
    return library_adapter_for(given)


def _adapter_for_preprocessor(preprocessor: Any, sample_text: str) -> Adapter:
    """A KerasHub preprocessor cuts to one length what its tokenizer gives whole."""
    adapter = adapter_for(preprocessor.tokenizer, sample_text)
    start_id = getattr(preprocessor.tokenizer, "start_token_id", None)
    if getattr(preprocessor, "add_start_token", False):
        adapter.preprocessor_start_id = start_id
    return adapter


def _adapter_for_partial(partial: functools.partial[Any]) -> Adapter | None:
    if partial.args or not _HARMLESS_OPTIONS.issuperset(partial.keywords):
        return None
    adapter = _known_adapter_for(partial.func)
    if adapter is not None and not partial.keywords.get("add_special_tokens", True):
        adapter.prefix = []
    return adapter


def _is_of_transformers(tokenizer: Any) -> bool:
    # The two backends have one name in transformers 4, and another in 5.
    names = ("PreTrainedTokenizer", "PreTrainedTokenizerFast", "PythonBackend", "TokenizersBackend")
    return any(is_a(tokenizer, "transformers", name) for name in names)


def _tokenizes_in_its_own_way(tokenizer: Any) -> bool:
    """A user's subclass that overrides the call may add anything, so its parent cannot answer."""
    method_names = {"__call__", "encode"}
    if isinstance(tokenizer, keras.layers.Layer):
        method_names = {"__call__", "call", "tokenize"}
    for cls in type(tokenizer).__mro__:
        top_module, _, _ = cls.__module__.partition(".")
        if top_module in _LIBRARIES:
            return False
        if method_names & vars(cls).keys():
            return True
    return False
