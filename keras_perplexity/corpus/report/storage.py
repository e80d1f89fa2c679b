"""The file format of reports. Every released version must stay readable."""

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

from keras_perplexity.corpus.windows import Protocol

FORMAT = "keras-perplexity-report"
VERSION = 2

Columns = dict[str, np.ndarray]


def dtype(column: str) -> str:
    return "float64" if column.endswith(("nll", "divergence")) else "int64"


def save(path: str | os.PathLike[str], protocol: Protocol, columns: Columns) -> None:
    content: dict[str, Any] = {
        "format": FORMAT,
        "version": VERSION,
        "protocol": dataclasses.asdict(protocol),
        "columns": {
            name: [x if math.isfinite(x) else str(x) for x in values.tolist()]
            for name, values in columns.items()
        },
    }
    content["sha256"] = _checksum(content)
    _replace(pathlib.Path(path), json.dumps(content) + "\n")


def _replace(path: pathlib.Path, text: str) -> None:
    """Write beside the file and rename, so that a failure leaves what was there."""
    if path.exists() and not path.is_file():  # A pipe or a device must stay what it is.
        path.write_text(text, encoding="utf-8")
        return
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


def load(path: str | os.PathLike[str]) -> tuple[Protocol, Columns]:
    try:
        content = json.loads(pathlib.Path(path).read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is damaged or not a report: invalid JSON ({error}).") from error
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise ValueError(f"{path} is not a report: its `format` is not {FORMAT!r}.")
    if content.get("version") not in range(1, VERSION + 1):
        raise ValueError(
            f"{path} has format version {content.get('version')!r}, but this release reads "
            f"versions up to {VERSION}. If a later release wrote it, upgrade keras-perplexity."
        )
    try:
        content["columns"] = {k: _as_written(k, v) for k, v in content["columns"].items()}
        intact = content.pop("sha256") == _checksum(content)
    except (AttributeError, KeyError, OverflowError, RecursionError, TypeError):
        intact = False
    if not intact:
        raise ValueError(f"{path} is damaged: its content does not match its checksum.")
    columns = {name: np.array(values, dtype(name)) for name, values in content["columns"].items()}
    return Protocol(**content["protocol"]), columns  # What version 1 lacks has a default.


def _as_written(column: str, values: list[Any]) -> list[Any]:
    """Other JSON writers, such as jq and JavaScript, turn 0.0 into 0 and large ints into 1e14."""
    if dtype(column) == "float64":
        return [float(x) if isinstance(x, int) else x for x in values]
    return [int(x) if isinstance(x, float) and x.is_integer() else x for x in values]


def _checksum(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
