"""`token_bytes` measures the vocabulary of a real tokenizer, or says that it cannot."""

import pytest
from support.corpora import (
    SCRIPTS,
    TOKENIZER_VOCAB_SIZE,
    bpe,
    sentencepiece_processor,
    small_sentencepiece,
    transformers_tokenizer,
)
from support.helpers import only

from keras_perplexity import token_bytes

pytestmark = only("numpy")

# Models often round their vocabulary up, past the last token of the tokenizer.
MODEL_VOCAB_SIZE = 640


def byte_level_bpe_with_an_added_token():
    tokenizer = transformers_tokenizer("<s> $A </s>")
    tokenizer.add_tokens(["façade"])
    return tokenizer


def sentencepiece_converted_to_transformers():
    from tokenizers import Tokenizer, decoders, models, normalizers
    from transformers import PreTrainedTokenizerFast

    processor = sentencepiece_processor()
    pieces = [processor.id_to_piece(token_id) for token_id in range(TOKENIZER_VOCAB_SIZE)]
    log_probability = -1.0
    vocabulary = [(piece, log_probability) for piece in pieces]
    tokenizer = Tokenizer(models.Unigram(vocabulary, unk_id=0, byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer)


@pytest.fixture(
    scope="module",
    params=[
        byte_level_bpe_with_an_added_token,
        sentencepiece_processor,
        sentencepiece_converted_to_transformers,
    ],
)
def tokenizer(request):
    make_tokenizer = request.param
    return make_tokenizer()


def test_the_bytes_of_the_tokens_add_up_to_those_of_the_text(tokenizer):
    byte_lengths = token_bytes(tokenizer, vocabulary_size=MODEL_VOCAB_SIZE)

    for text in SCRIPTS:
        ids = tokenizer.encode(text)
        assert byte_lengths[ids].sum() == len(text.encode()), text


def test_a_special_token_has_no_bytes(tokenizer):
    special_id = 0  # It is `<s>` in the BPE vocabulary, and `<unk>` in SentencePiece's.

    byte_lengths = token_bytes(tokenizer, vocabulary_size=MODEL_VOCAB_SIZE)

    assert byte_lengths[special_id] == 0


def test_the_table_is_filled_with_zeros_up_to_the_vocabulary_size_of_the_model(tokenizer):
    first_unused_id = TOKENIZER_VOCAB_SIZE + 1  # One of the tokenizers has an added token.

    byte_lengths = token_bytes(tokenizer, vocabulary_size=MODEL_VOCAB_SIZE)

    assert len(byte_lengths) == MODEL_VOCAB_SIZE
    assert not byte_lengths[first_unused_id:].any()


def test_wordpiece_is_refused_because_it_drops_spaces():
    from tokenizers import Tokenizer, models

    wordpiece = Tokenizer(models.WordPiece({"a": 0, "##a": 1}))

    with pytest.raises(ValueError, match="Cannot measure"):
        token_bytes(wordpiece)


def test_sentencepiece_whose_spaces_fall_back_to_bytes_is_refused():
    # A space would be the three bytes of "▁", which are also those of other characters.
    tokenizer = small_sentencepiece(["one two three"], model_type="word", byte_fallback=True)

    with pytest.raises(ValueError, match="a piece for a space"):
        token_bytes(tokenizer)


def test_its_conversion_to_the_library_tokenizers_is_refused_too():
    from tokenizers import Tokenizer, models, pre_tokenizers

    byte_pieces = {f"<0x{byte:02X}>": byte for byte in range(256)}
    tokenizer = Tokenizer(models.BPE(byte_pieces, merges=[], byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()

    with pytest.raises(ValueError, match="a piece for a space"):
        token_bytes(tokenizer)


def test_a_function_is_refused_because_it_shows_no_vocabulary():
    with pytest.raises(ValueError, match="Cannot measure"):
        token_bytes(str.encode)


def test_a_vocabulary_size_below_the_tokenizers_is_refused():
    with pytest.raises(ValueError, match="vocabulary_size"):
        token_bytes(bpe(), vocabulary_size=TOKENIZER_VOCAB_SIZE - 1)


def test_the_mark_for_a_space_is_a_plain_character_in_a_byte_level_added_token():
    text = "<tool▁call>"
    tokenizer = bpe()
    tokenizer.add_tokens([text])

    ids = tokenizer.encode(text).ids

    assert token_bytes(tokenizer)[ids].tolist() == [len(text.encode())]


def test_a_tokenizer_that_renumbers_the_pieces_of_sentencepiece_is_measured_by_its_own_ids():
    from transformers import PreTrainedTokenizer

    processor = sentencepiece_processor()
    # As in the models that come from fairseq, one more token shifts the id of each piece.
    pieces = ["<pad>", *map(processor.id_to_piece, range(TOKENIZER_VOCAB_SIZE))]

    class ShiftedTokenizer(PreTrainedTokenizer):
        sp_model = processor
        vocab_size = len(pieces)

        def get_vocab(self):
            return {piece: token_id for token_id, piece in enumerate(pieces)}

    byte_lengths = token_bytes(ShiftedTokenizer(pad_token="<pad>"))

    for text in SCRIPTS:
        ids = [piece_id + 1 for piece_id in processor.encode(text)]
        assert byte_lengths[ids].sum() == len(text.encode()), text
