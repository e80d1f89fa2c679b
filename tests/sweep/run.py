"""Sweeps `evaluate_corpus` over every causal model of a library, each built tiny.

    python tests/sweep/run.py transformers
    python tests/sweep/run.py keras_hub --models GPT2CausalLM Phi3CausalLM --dtypes float32

It prints a line for each model and then the counts. The exit status is 1 if any figure is wrong
or any sound model is refused.
"""

import argparse
import collections
import importlib
import os
import sys
import warnings
from pathlib import Path

TESTS = Path(__file__).resolve().parents[1]
LIBRARIES = ["transformers", "keras_hub"]
DTYPES = ["float32", "bfloat16"]


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("library", choices=LIBRARIES)
    parser.add_argument("--models", nargs="+", help="by default, all of them")
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=DTYPES)
    arguments = parser.parse_args()

    prepare_process()
    known_names = importlib.import_module(f"sweep.{arguments.library}_models").names()
    names = arguments.models or known_names
    unknown_names = sorted(set(names) - set(known_names))
    if unknown_names:
        parser.error(f"Unknown models: {unknown_names}. Choose from: {' '.join(known_names)}")
    return sweep(arguments.library, names, arguments.dtypes)


def prepare_process():
    """Set what the libraries read when they are imported, and keep to one quiet core."""
    os.environ["KERAS_BACKEND"] = "torch"
    # Some configurations and kernels would otherwise be looked up on the Hugging Face Hub.
    os.environ["HF_HUB_OFFLINE"] = "1"
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    warnings.simplefilter("ignore")
    # The package that is swept is the one in this checkout.
    sys.path[:0] = [str(TESTS.parent), str(TESTS)]

    import torch

    torch.set_num_threads(1)


def sweep(library, names, dtypes):
    """Print the verdict on each model and the counts, and return the exit status."""
    # Import late, because Keras must not be imported before `KERAS_BACKEND` is set.
    from sweep.verdicts import FAILURES, Outcome, judge_model

    name_width = max(len(name) for name in names)
    counts = collections.Counter()
    for name in names:
        verdict = judge_model(library, name, dtypes)
        counts[verdict.outcome] += 1
        line = f"{name:{name_width}}  {verdict.outcome.value}  {verdict.reason}"
        print(line.rstrip(), flush=True)

    print(f"\n{len(names)} models of {library}, in {' and '.join(dtypes)}:")
    for outcome in Outcome:
        print(f"{counts[outcome]:5} {outcome.value}")
    if any(counts[outcome] for outcome in FAILURES):
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
