"""A file is read as text in one way, whether it is a path, or open in binary or in text mode."""

import functools
import gzip

import pytest
from support.corpora import bigram, evaluate
from support.helpers import only

pytestmark = only("numpy")

# Only the first byte order mark is dropped, and a form feed does not end a line.
CONTENT = "\ufeffone\r\nnaïve\rthree\n\r\n\ufefffour\x0cfive".encode()
LINES = ["one\n", "naïve\n", "three\n", "\n", "\ufefffour\x0cfive"]
TEXT = "".join(LINES)

MODES = {
    "binary": {"mode": "rb"},
    "text": {"encoding": "utf-8"},
    "text with its line ends untouched": {"encoding": "utf-8", "newline": ""},
    "text that is cut only at LF": {"encoding": "utf-8", "newline": "\n"},
}

score = functools.partial(evaluate, model=bigram(256), tokenizer=str.encode, bos_token_id=0)


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "mixed.txt"
    path.write_bytes(CONTENT)
    return path


@pytest.fixture(params=MODES)
def file(request, path):
    with path.open(**MODES[request.param]) as file:
        yield file


def test_each_line_end_of_a_path_becomes_lf(path):
    assert score(path) == score(TEXT)


def test_an_open_file_among_the_documents_is_read_as_its_path_is(file):
    assert score([file]) == score(TEXT)


def test_an_open_file_in_place_of_the_documents_gives_the_lines_of_that_text(file):
    assert score(file) == score(LINES)
    assert not file.closed


def test_the_lines_of_a_file_of_prompts_are_read_in_the_same_way(file):
    completions = ["a"] * len(LINES)

    assert score(completions, prompts=file) == score(completions, prompts=LINES)


def test_a_compressed_file_is_read_in_the_same_way(tmp_path):
    path = tmp_path / "mixed.txt.gz"
    path.write_bytes(gzip.compress(CONTENT))

    with gzip.open(path) as file:
        assert score(file) == score(LINES)


def test_a_file_in_text_mode_keeps_its_encoding(path):
    path.write_bytes("naïve\r\n".encode("latin-1"))

    with path.open(encoding="latin-1") as file:
        assert score(file) == score("naïve\n")


def test_a_binary_file_that_is_not_utf_8_is_refused(path):
    path.write_bytes("naïve".encode("latin-1"))

    with path.open("rb") as file, pytest.raises(ValueError, match="utf-8"):
        score(file)


def test_the_lines_of_a_file_are_never_taken_for_ids(file):
    with pytest.raises(ValueError, match="Text needs `tokenizer`"):
        score(file, tokenizer=None)


@pytest.mark.parametrize("document", ["a\r\n", b"a\r\n"])
def test_text_in_memory_keeps_its_line_ends(document):
    assert score([document]).bytes == 3
