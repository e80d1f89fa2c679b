"""Print the speed tables of docs/performance.md for this machine.

python benchmarks/run.py [--backends jax torch] [--sections update] [--save rows.jsonl]
python benchmarks/run.py --load rows.jsonl --brief --chart speed.svg
"""

import argparse
import json
import os
import pathlib
import subprocess
import sys

import tables

HERE = pathlib.Path(__file__).resolve().parent
BACKENDS = ["jax", "tensorflow", "torch"]


def measure(backend, section):
    """Yield rows from a fresh process, since a process can have only one backend."""
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(HERE.parent)]))
    environment = {**os.environ, "KERAS_BACKEND": backend, "PYTHONPATH": path}
    command = [sys.executable, HERE / "sections.py", section]
    print(f"Measuring {section} on {backend}", file=sys.stderr, flush=True)
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        yield from (line for line in process.stdout if line.startswith("{"))
    if process.returncode:
        sys.exit(f"{section} failed on {backend}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backends", nargs="+", choices=BACKENDS, default=BACKENDS)
    parser.add_argument("--sections", nargs="+", choices=tables.TABLES, default=tables.TABLES)
    parser.add_argument("--save", default=os.devnull, help="append the measurements to this file")
    parser.add_argument("--load", type=pathlib.Path, help="print saved measurements")
    parser.add_argument("--brief", action="store_true", help="omit the table of every contestant")
    parser.add_argument("--chart", help="draw the CPU update times into this file")
    args = parser.parse_args()
    lines = args.load.read_text().splitlines() if args.load else []
    with open(args.save, "a", buffering=1) as saved:
        for section in [] if args.load else args.sections:
            for backend in args.backends:
                for line in measure(backend, section):
                    lines.append(line)
                    saved.write(line)
    rows = [row for row in map(json.loads, lines) if row["backend"] in args.backends]
    for section in args.sections:
        if chosen := [row for row in rows if row["section"] == section]:
            print(f"\n## {section}\n\n{tables.markdown(map(tables.TABLES[section], chosen))}")
    updates = [row for row in rows if row["section"] == "update"]
    if updates and not args.brief:
        print(f"\n## every contestant\n\n{tables.markdown(tables.contestants(updates))}")
    if args.chart:
        tables.chart(updates, args.chart)


if __name__ == "__main__":
    main()
