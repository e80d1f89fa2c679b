"""Keras has one backend in a process, so each backend is measured in a process of its own."""

import os
import pathlib

BENCHMARKS = pathlib.Path(__file__).resolve().parent
CHECKOUT = BENCHMARKS.parent


def environment_for(backend: str) -> dict[str, str]:
    """Return the variables of a process that runs this checkout on that backend."""
    import_paths = [str(CHECKOUT)]
    if os.environ.get("PYTHONPATH"):
        import_paths.append(os.environ["PYTHONPATH"])
    return {**os.environ, "KERAS_BACKEND": backend, "PYTHONPATH": os.pathsep.join(import_paths)}
