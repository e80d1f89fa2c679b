"""Measures one section on the active backend, and prints each row as a line of JSON.

`run.py` starts this in a fresh process for each section and backend. A section is a module of the
same name, whose function `rows` yields its measurements.
"""

import json
import sys

import corpus
import fused
import small
import steps
import stream
import update
from backend import BACKEND, ON_GPU

SECTIONS = {
    "update": update.rows,
    "small": small.rows,
    "steps": steps.rows,
    "fused": fused.rows,
    "stream": stream.rows,
    "corpus": corpus.rows,
}


def main() -> None:
    section = sys.argv[1]
    measure_rows = SECTIONS[section]
    for measurements in measure_rows():
        row = {"section": section, "backend": BACKEND, "gpu": ON_GPU, **measurements}
        print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
