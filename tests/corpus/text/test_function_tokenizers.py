"""A bare function cannot be asked what it adds, so it is tested with the user's own texts."""

import numpy as np
import pytest
from support.corpora import bigram, evaluate
from support.helpers import only

from keras_perplexity.corpus.text.tokenizers import Tokenizer

pytestmark = only("numpy")

PAD = 0
BOS = 5
EOS = 6
UNKNOWN = 7
NOTES = {"C4": 1, "E4": 2, "G4": 3}
MODEL = bigram(size=8)


def splitting_at(separator, *, before=(), after=(), knows_every_word=False):
    def tokenizer(text):
        words = text.split(separator)
        if knows_every_word:
            ids = [NOTES[word] for word in words]
        else:
            ids = [NOTES.get(word, UNKNOWN) for word in words]
        return [*before, *ids, *after]

    return tokenizer


def scored_ids(tokenizer, texts, bos_token_id=BOS):
    report = evaluate(
        texts, MODEL, tokenizer=tokenizer, bos_token_id=bos_token_id, keep_tokens=True
    )
    return [document.token_ids.tolist() for document in report.documents]


def test_an_unknown_last_word_is_not_taken_for_an_eos():
    assert scored_ids(splitting_at(","), "C4,E4,G4,X") == [[1, 2, 3, UNKNOWN]]


def test_empty_words_at_the_start_are_not_taken_for_padding():
    assert scored_ids(splitting_at(","), ",C4,X") == [[UNKNOWN, 1, UNKNOWN]]


def test_an_unknown_first_word_is_not_taken_for_a_bos():
    assert Tokenizer(splitting_at(","), "X,C4,X").start is None


@pytest.mark.parametrize("separator", [",", "\n", " ", " | "], ids=repr)
@pytest.mark.parametrize("before", [[], [BOS]], ids=["no BOS", "BOS"])
@pytest.mark.parametrize("after", [[], [EOS]], ids=["no EOS", "EOS"])
@pytest.mark.parametrize("knows_every_word", [False, True], ids=["open", "closed vocabulary"])
def test_each_word_and_nothing_else_is_scored(separator, before, after, knows_every_word):
    tokenizer = splitting_at(
        separator, before=before, after=after, knows_every_word=knows_every_word
    )
    words = list(NOTES) if knows_every_word else [*NOTES, "X", "Y"]
    rng = np.random.default_rng(0)

    for _ in range(10):
        first = rng.permutation(words).tolist()
        others = [rng.choice(words, size=length).tolist() for length in (1, 2, 30)]
        documents = [first, *others]
        texts = [separator.join(document) for document in documents]
        expected = [[NOTES.get(word, UNKNOWN) for word in document] for document in documents]

        assert scored_ids(tokenizer, texts) == expected, texts


def test_a_function_gets_only_characters_of_the_users_texts():
    seen = set()

    def tokenizer(text):
        seen.update(text)
        return splitting_at(",", before=[BOS])(text)

    scored_ids(tokenizer, ["C4,E4", "G4,G4,G4"])

    assert seen <= set("CEG4, ")


def test_a_truncating_function_that_splits_at_commas_is_refused():
    def tokenizer(text):
        return splitting_at(",", knows_every_word=True)(text)[:4]

    with pytest.raises(ValueError, match="Document 1: The tokenizer truncates"):
        scored_ids(tokenizer, ["C4,E4", "C4,E4,G4,C4,E4"])


def test_a_first_token_that_proves_not_to_be_added_is_refused():
    def tokenizer(text):
        ids = [NOTES[word] for word in text.split()]
        if "G4" in text:
            return ids
        return [BOS, *ids]

    with pytest.raises(ValueError, match=r"Document 1: .*before some texts"):
        scored_ids(tokenizer, ["C4 E4", "G4 E4"])


# A first document that is too short to show what is added.


@pytest.mark.parametrize("before", [[], [BOS]], ids=["no BOS", "BOS"])
@pytest.mark.parametrize("after", [[], [EOS]], ids=["no EOS", "EOS"])
def test_a_first_document_of_one_unknown_word_is_scored(before, after):
    tokenizer = splitting_at(",", before=before, after=after)

    assert scored_ids(tokenizer, ["X", "C4,X"]) == [[UNKNOWN], [1, UNKNOWN]]


def test_a_first_document_of_one_word_shows_its_bos_and_eos_when_repeated():
    tokenizer = splitting_at(" ", before=[BOS], after=[EOS], knows_every_word=True)

    assert scored_ids(tokenizer, ["C4", "E4 G4"], bos_token_id=None) == [[1], [2, 3]]


@pytest.mark.parametrize("has_fixed_length", [True, False], ids=["to a length", "to a multiple"])
def test_a_first_document_that_gives_only_padding_has_no_tokens(has_fixed_length):
    def tokenizer(text):
        ids = [NOTES[word] for word in text.split() if word in NOTES]
        if has_fixed_length:
            return ids + [PAD] * (8 - len(ids))
        return ids + [PAD] * (-len(ids) % 8)

    assert scored_ids(tokenizer, ["...", "C4 E4"]) == [[], [1, 2]]


def known_words_between_bos_and_eos(text):
    return [BOS, *(NOTES[word] for word in text.split() if word in NOTES), EOS]


def test_a_first_document_that_gives_only_added_tokens_has_no_tokens():
    assert scored_ids(known_words_between_bos_and_eos, ["...", "C4 E4"]) == [[], [1, 2]]


def test_a_bos_that_shows_too_late_must_be_named():
    texts = ["..."] * 20 + ["C4 E4"]

    with pytest.raises(ValueError, match="Pass that as `bos_token_id`"):
        scored_ids(known_words_between_bos_and_eos, texts, bos_token_id=None)


def test_an_unknown_word_that_was_taken_for_an_added_token_is_refused():
    with pytest.raises(ValueError, match="earlier documents were too short"):
        scored_ids(splitting_at("/"), ["X", "C4/X"])
