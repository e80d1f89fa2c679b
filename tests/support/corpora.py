"""A small causal model, and real tokenizers that are trained on the spot."""

import functools
import io
from pydoc_data.topics import topics

import numpy as np

from keras_perplexity import evaluate_corpus
from support.helpers import array, tensor

V = 13
IDS = [3, 1, 4, 1, 5, 9, 2, 6]
TABLE = np.random.default_rng(0).standard_normal((V, V)).astype("float32")
TEXT = topics["assignment"]
SCRIPTS = ["Plain  text,\n\twith spaces.", "naïve façade", "语言模型", "Привет", "नमस्ते", "👩‍🔬 🇫🇷"]


def causal(ids):
    """Logits that depend on each earlier token of the window, and on where it stands."""
    ids = array(ids).astype(int)
    steps = np.arange(1, ids.shape[1] + 1, dtype="float32")[:, None]
    return tensor(np.cumsum(TABLE[ids] * np.cos(steps), axis=1))


def bigram(size=600, seed=0):
    table = np.random.default_rng(seed).standard_normal((size, size), "float32")
    return lambda ids: table[array(ids).astype(int)]


def evaluate(documents, model=causal, **options):
    defaults = {"context_length": 4, "from_logits": True, "verbose": 0}
    return evaluate_corpus(model, documents, **defaults | options)


def digits(text):
    return [int(c) for c in text if c.isdigit()]


@functools.cache
def _trained_bpe():
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    options = {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet(), "show_progress": False}
    trainer = trainers.BpeTrainer(vocab_size=600, special_tokens=["<s>", "</s>"], **options)
    tokenizer.train_from_iterator([TEXT, *SCRIPTS * 9], trainer)
    return tokenizer.to_str()


def bpe(template=None):
    """A byte-level tokenizer of the library `tokenizers`, with `<s>` as 0 and `</s>` as 1."""
    from tokenizers import Tokenizer, processors

    tokenizer = Tokenizer.from_str(_trained_bpe())
    if template:
        special = [("<s>", 0), ("</s>", 1)]
        tokenizer.post_processor = processors.TemplateProcessing(template, special_tokens=special)
    return tokenizer


@functools.cache
def sentencepiece_proto():
    import sentencepiece

    proto = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*TEXT.splitlines(), *SCRIPTS[1:3] * 9]),
        model_writer=proto,
        vocab_size=600,
        model_type="bpe",
        byte_fallback=True,
        normalization_rule_name="identity",
        add_dummy_prefix=False,
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    return proto.getvalue()
