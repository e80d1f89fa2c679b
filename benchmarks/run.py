"""Print the speed tables of docs/performance.md for this machine.

python benchmarks/run.py [--backends jax torch] [--sections update] [--save rows.jsonl]
python benchmarks/run.py --load rows.jsonl --brief --chart speed.svg
"""

# The docstring is also the text of `--help`. This script measures nothing itself: it starts
# `sections.py`, collects the rows of `records.py`, and hands them to `tables.py` and `chart.py`.

import argparse
import json
import os
import pathlib
import subprocess
import sys
from collections.abc import Iterator

import tables
from chart import draw_chart
from processes import BENCHMARKS, environment_for
from records import Row

BACKENDS = ["jax", "tensorflow", "torch"]
SECTIONS = list(tables.CELLS_BY_SECTION)


def main() -> None:
    args = parse_arguments()
    if args.load:
        lines = args.load.read_text().splitlines()
    else:
        lines = measure_all(args.sections, args.backends, save_path=args.save)
    all_rows = [json.loads(line) for line in lines]
    rows = [row for row in all_rows if row["backend"] in args.backends]

    for section in args.sections:
        section_rows = rows_of_section(rows, section)
        if section_rows:
            print_table(section, tables.section_table(section, section_rows))

    update_rows = rows_of_section(rows, "update")
    if update_rows and not args.brief:
        print_table("every contestant", tables.contestant_table(update_rows))
    if args.chart:
        draw_chart(update_rows, args.chart)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backends", nargs="+", choices=BACKENDS, default=BACKENDS)
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, default=SECTIONS)
    parser.add_argument("--save", default=os.devnull, help="append the measurements to this file")
    parser.add_argument("--load", type=pathlib.Path, help="print saved measurements")
    parser.add_argument("--brief", action="store_true", help="omit the table of every contestant")
    parser.add_argument("--chart", help="draw the CPU update times into this file")
    return parser.parse_args()


def measure_all(sections: list[str], backends: list[str], *, save_path: str) -> list[str]:
    """Return each row as a line of JSON. Lines are saved as they come, in case the run fails."""
    lines = []
    with open(save_path, "a") as saved:
        for section in sections:
            for backend in backends:
                for line in measure_section(section, backend):
                    lines.append(line)
                    saved.write(line)
                    saved.flush()
    return lines


def measure_section(section: str, backend: str) -> Iterator[str]:
    """Yield lines of JSON from a fresh process."""
    environment = environment_for(backend)
    command = [sys.executable, BENCHMARKS / "sections.py", section]

    print(f"Measuring {section} on {backend}", file=sys.stderr, flush=True)
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout:
            # The libraries may print too, so keep only the lines that are rows.
            if line.startswith("{"):
                yield line
    if process.returncode != 0:
        sys.exit(f"{section} failed on {backend}")


def rows_of_section(rows: list[Row], section: str) -> list[Row]:
    return [row for row in rows if row["section"] == section]


def print_table(title: str, table: str) -> None:
    print(f"\n## {title}\n\n{table}")


if __name__ == "__main__":
    main()
