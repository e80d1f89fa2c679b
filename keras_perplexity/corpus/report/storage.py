"""The file format of reports, for `Report.save` and `Report.load`.

A file is one JSON object with a checksum, as docs/formats.md describes. Every released version
must stay readable.
"""

import dataclasses
import hashlib
import json
import math
import os
import pathlib
import shutil
import uuid
from typing import Any

import numpy as np

from keras_perplexity.corpus.report.columns import Contents, dtype_of
from keras_perplexity.corpus.report.protocol import Protocol

FORMAT = "keras-perplexity-report"
VERSION = 3


def save(path: str | os.PathLike[str], contents: Contents) -> None:
    """Write a report. If that fails, an earlier file at `path` stays as it was."""
    stored: dict[str, Any] = {
        "format": FORMAT,
        "version": VERSION,
        "protocol": dataclasses.asdict(contents.protocol),
        "columns": {name: _to_json(values) for name, values in contents.columns.items()},
    }
    stored["sha256"] = _checksum(stored)
    _write_atomically(pathlib.Path(path), json.dumps(stored) + "\n")


def load(path: str | os.PathLike[str]) -> Contents:
    """Read a report of any released version, or raise a `ValueError` that says what is wrong."""
    try:
        stored = json.loads(pathlib.Path(path).read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is damaged or not a report: invalid JSON ({error}).") from error
    if not isinstance(stored, dict) or stored.get("format") != FORMAT:
        raise ValueError(f"{path} is not a report: its `format` is not {FORMAT!r}.")
    version = stored.get("version")
    if version not in range(1, VERSION + 1):
        raise ValueError(
            f"{path} has format version {version!r}, but this release reads "
            f"versions up to {VERSION}. If a later release wrote it, upgrade keras-perplexity."
        )
    if not _matches_checksum(stored):
        raise ValueError(f"{path} is damaged: its content does not match its checksum.")

    # The fields that version 1 lacks have defaults, and `Report` adds the later columns.
    protocol = Protocol(**stored["protocol"])
    columns = {name: np.array(values, dtype_of(name)) for name, values in stored["columns"].items()}
    return Contents(protocol, columns)


def _to_json(values: np.ndarray) -> list[float | str]:
    """JSON has no infinity or NaN, so those become the strings `"inf"` and `"nan"`."""
    return [value if math.isfinite(value) else str(value) for value in values.tolist()]


def _write_atomically(path: pathlib.Path, text: str) -> None:
    """Write a draft beside the file and rename it, so that a failure leaves what was there."""
    if path.exists() and not path.is_file():
        # Renaming would replace a pipe or a device by a plain file.
        path.write_text(text, encoding="utf-8")
        return
    # Follow a symbolic link, so that its target is replaced and not the link.
    path = path.resolve()
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("x", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _matches_checksum(stored: dict[str, Any]) -> bool:
    """Whether a file's content is what `save` wrote. One of another structure is not."""
    content = dict(stored)
    try:
        checksum = content.pop("sha256")
        content["columns"] = {
            name: _as_written(name, values) for name, values in stored["columns"].items()
        }
        return checksum == _checksum(content)
    except AttributeError, KeyError, OverflowError, RecursionError, TypeError:
        return False


def _as_written(name: str, values: list[Any]) -> list[Any]:
    """Give a column's numbers the types that `save` wrote, on which the checksum depends.

    Other JSON writers, such as jq and JavaScript, turn 0.0 into 0 and large ints into 1e14.
    """
    if dtype_of(name) == "float64":
        return [float(x) if isinstance(x, int) else x for x in values]
    return [int(x) if isinstance(x, float) and x.is_integer() else x for x in values]


def _checksum(content: dict[str, Any]) -> str:
    canonical_text = json.dumps(content, sort_keys=True)
    return hashlib.sha256(canonical_text.encode()).hexdigest()
