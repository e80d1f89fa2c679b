"""The package keeps to the layers that docs/internals.md draws."""

import ast

from support.helpers import ROOT, only

pytestmark = only("numpy")  # The source is the same on every backend.

PACKAGE = ROOT / "keras_perplexity"
MODULES = sorted(PACKAGE.rglob("*.py"))

# From the bottom up. Any other module belongs to the public face, which lies below the corpus.
# `byte_lengths` lies above it, because it asks the tokenizers through the corpus's adapters.
LAYERS = [
    "_backends",
    "_keras",
    "_kernels",
    "_fused",
    "_core",
    "face",
    "corpus",
    "byte_lengths",
]


def height(name):
    """Return the place in `LAYERS` of a module or folder directly under the package."""
    return LAYERS.index(name if name in LAYERS else "face")


def imported_modules(path):
    names = []
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        if isinstance(node, ast.ImportFrom):
            names += [f"{node.module}.{alias.name}" for alias in node.names]
    return names


def test_imports_run_only_downward():
    upward = []
    for path in MODULES:
        if path == PACKAGE / "__init__.py":  # It exports the public names of every layer.
            continue
        own_layer = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for name in imported_modules(path):
            package, *inner = name.split(".")
            if package == "keras_perplexity" and height(inner[0]) > height(own_layer):
                upward.append(f"{path.name} imports {name}")
    assert upward == []


def test_nothing_is_imported_from_keras_src():
    imported = [name for path in MODULES for name in imported_modules(path)]
    assert "keras" in imported
    assert [name for name in imported if name.startswith("keras.src")] == []
