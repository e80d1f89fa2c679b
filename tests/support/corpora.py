"""What the tests of `evaluate_corpus` share: toy models, texts and real tokenizers.

The tokenizers are trained on the spot, on a page of Python's own help, so nothing is downloaded.
"""

import functools
import io
from pydoc_data.topics import topics

import numpy as np

from keras_perplexity import evaluate_corpus
from support.helpers import array, tensor

V = 13
"""The vocabulary size of the toy model `causal`."""
IDS = [3, 1, 4, 1, 5, 9, 2, 6]
"""A short document in that vocabulary."""
TABLE = np.random.default_rng(0).standard_normal((V, V)).astype("float32")
"""What each token adds to the logits of `causal`."""

TEXT = topics["assignment"]
"""A few pages of English."""
SCRIPTS = ["Plain  text,\n\twith spaces.", "naïve façade", "语言模型", "Привет", "नमस्ते", "👩‍🔬 🇫🇷"]
"""Short texts whose characters take from one to four bytes of UTF-8."""

TOKENIZER_VOCAB_SIZE = 600
BOS_ID = 0
"""The id of `<s>` in `bpe`."""
EOS_ID = 1
"""The id of `</s>` in `bpe`."""

CHECK_CALLS = 4
"""How often `evaluate_corpus` calls a function to check it, before the first window."""

# The short texts are repeated in training, so that their characters get tokens of their own.
_SCRIPT_REPEATS = 9


def causal(ids):
    """Return logits that depend on each earlier token of the window, and on where it stands."""
    ids = array(ids).astype(int)
    length = ids.shape[1]
    positions = np.arange(1, length + 1, dtype="float32")
    contributions = TABLE[ids] * np.cos(positions)[:, None]
    return tensor(np.cumsum(contributions, axis=1))


def lookup_model(table):
    """Return a model whose prediction after a token is that token's row of `table`."""

    def model(ids):
        return table[array(ids).astype(int)]

    return model


def bigram(size=TOKENIZER_VOCAB_SIZE, seed=0):
    """Return a model of vocabulary `size`, whose random logits depend only on the last token."""
    rng = np.random.default_rng(seed)
    return lookup_model(rng.standard_normal((size, size), dtype="float32"))


def uniform(vocab_size):
    """Return a model that gives every token the same logit."""
    logits = np.zeros(vocab_size, "float32")

    def model(ids):
        return np.broadcast_to(logits, (*ids.shape, vocab_size))

    return model


def evaluate(documents, model=causal, **options):
    """Call `evaluate_corpus` quietly, by default on logits and in windows of four tokens."""
    defaults = {"context_length": 4, "from_logits": True, "verbose": 0}
    return evaluate_corpus(model, documents, **(defaults | options))


def digits(text):
    """Tokenize a text into its digits, each of which is its own id."""
    return [int(character) for character in text if character.isdigit()]


@functools.cache
def _trained_bpe_as_json():
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=TOKENIZER_VOCAB_SIZE,
        special_tokens=["<s>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    texts = [TEXT] + SCRIPTS * _SCRIPT_REPEATS
    tokenizer.train_from_iterator(texts, trainer)
    return tokenizer.to_str()


def bpe(template=None):
    """Return a new byte-level BPE tokenizer of the library `tokenizers`.

    Args:
        template: The tokens to add around each text `$A`, as in `"<s> $A </s>"`.
    """
    from tokenizers import Tokenizer, processors

    tokenizer = Tokenizer.from_str(_trained_bpe_as_json())
    if template:
        tokenizer.post_processor = processors.TemplateProcessing(
            template, special_tokens=[("<s>", BOS_ID), ("</s>", EOS_ID)]
        )
    return tokenizer


@functools.cache
def sentencepiece_proto():
    """Return a serialized SentencePiece model that keeps every byte of a text."""
    import sentencepiece

    # The other scripts are left out, so that they have to fall back to single bytes.
    french_and_chinese = SCRIPTS[1:3]
    sentences = TEXT.splitlines() + french_and_chinese * _SCRIPT_REPEATS
    proto = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(sentences),
        model_writer=proto,
        vocab_size=TOKENIZER_VOCAB_SIZE,
        model_type="bpe",
        byte_fallback=True,
        normalization_rule_name="identity",
        add_dummy_prefix=False,
        remove_extra_whitespaces=False,
        minloglevel=2,  # Log only errors.
    )
    return proto.getvalue()


def sentencepiece_processor():
    """Return that model as a tokenizer of the library `sentencepiece`."""
    import sentencepiece

    return sentencepiece.SentencePieceProcessor(model_proto=sentencepiece_proto())


def small_sentencepiece(sentences, **options):
    """Return a SentencePiece tokenizer that knows only the characters or words of `sentences`."""
    import sentencepiece

    proto = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(sentences),
        model_writer=proto,
        vocab_size=TOKENIZER_VOCAB_SIZE,
        hard_vocab_limit=False,
        minloglevel=2,  # Log only errors.
        **options,
    )
    return sentencepiece.SentencePieceProcessor(model_proto=proto.getvalue())


def transformers_tokenizer(template=None, **options):
    """Return `bpe(template)` as a tokenizer of transformers, which pads with the EOS."""
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast(tokenizer_object=bpe(template), pad_token="</s>", **options)
