"""Using the package imports no framework but the active backend, and no plotting library."""

from support.helpers import BACKEND, only, python

# This runs in a new process, because other tests import all kinds of libraries.
PRINT_HEAVY_IMPORTS = """
import sys

import keras

imported_by_keras = set(sys.modules)

import keras_perplexity

keras_perplexity.Perplexity()([0], keras.ops.ones((1, 2)))

imported_by_us = set(sys.modules) - imported_by_keras
print(sorted(imported_by_us & {"jax", "tensorflow", "torch", "matplotlib"}))
"""


@only("jax", "tensorflow", "torch")
def test_no_other_framework_is_imported():
    output = python("-c", PRINT_HEAVY_IMPORTS, KERAS_BACKEND=BACKEND)

    assert output.strip() == "[]"
