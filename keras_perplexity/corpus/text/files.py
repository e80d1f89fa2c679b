"""Reads files as text, in one way, whether they are given as paths or open in either mode.

A file is read as Python's `open(path, encoding="utf-8-sig")` reads it. A byte order mark at its
start is dropped, and each line end, be it CRLF, CR or LF, becomes LF. A file that is open in text
mode keeps the encoding that it was opened with.
"""

import io
import os
import pathlib
from collections.abc import Iterator
from typing import IO, Any

_BYTE_ORDER_MARK = "\ufeff"


def read_path(path: os.PathLike[str]) -> str:
    if os.path.isdir(path):
        raise ValueError(f"{path} is a folder. Pass its files: `sorted(path.glob('*.txt'))`.")
    return pathlib.Path(path).read_text(encoding="utf-8-sig")


def read_whole(file: IO[Any]) -> str:
    """Return the text of an open file, and leave it open."""
    return _as_text(file.read(), starts_file=True).read()


def read_lines(file: IO[Any]) -> Iterator[str]:
    """Yield the lines of an open file with their line ends, and leave it open."""
    for index, content in enumerate(file):
        # A binary file is cut only at LF, so what it takes for one line may be several.
        yield from _as_text(content, starts_file=index == 0)


def _as_text(content: str | bytes, *, starts_file: bool) -> io.StringIO:
    if not isinstance(content, str):
        content = content.decode("utf-8")
    if starts_file:
        content = content.removeprefix(_BYTE_ORDER_MARK)
    return io.StringIO(content, newline=None)
