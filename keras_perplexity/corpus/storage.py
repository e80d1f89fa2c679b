"""The file format of reports. Every released version must stay readable."""

import dataclasses
import hashlib
import json
import math
import os
import pathlib
from typing import Any

import numpy as np

from keras_perplexity.corpus.windows import Protocol

FORMAT = "keras-perplexity-report"
VERSION = 1

Columns = dict[str, np.ndarray]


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
    pathlib.Path(path).write_text(json.dumps(content) + "\n", encoding="utf-8")


def load(path: str | os.PathLike[str]) -> tuple[Protocol, Columns]:
    try:
        content = json.loads(pathlib.Path(path).read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is damaged or not a report: invalid JSON ({error}).") from error
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise ValueError(f"{path} is not a report: its `format` is not {FORMAT!r}.")
    if content.get("version") != VERSION:
        raise ValueError(
            f"{path} has format version {content.get('version')!r}, but this release reads "
            f"version {VERSION}. If a later release wrote it, upgrade keras-perplexity."
        )
    if content.pop("sha256", None) != _checksum(content):
        raise ValueError(f"{path} is damaged: its content does not match its checksum.")
    columns = {
        name: np.array(values, "float64" if name.endswith("nll") else "int64")
        for name, values in content["columns"].items()
    }
    return Protocol(**content["protocol"]), columns


def _checksum(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
