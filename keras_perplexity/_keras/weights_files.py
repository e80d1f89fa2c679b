"""Tells how a file arranges the weights of a model, or of a `FusedHead` around it.

A file has a group for each layer, under a group "layers". The files that 0.3.0 wrote for a
`FusedHead` are nested: they have the model as their only layer.
"""

import enum
import json
import os
import pathlib
import zipfile

import h5py
import keras

LAYOUT_KEY = "nests_model"
"""The key in a `FusedHead`'s config that says whether its file is nested. 0.3.0 wrote none."""


class Layout(enum.Enum):
    MODEL = enum.auto()
    """The wrapped model wrote the file."""
    FUSED_HEAD = enum.auto()
    """A `FusedHead` wrote it, with the model's layers as its own."""
    NESTED = enum.auto()
    """A `FusedHead` wrote it with the model as its only layer, as 0.3.0 did."""


def layout_of(path: str | os.PathLike[str], model: keras.Model) -> Layout:
    path = pathlib.Path(path)
    if not path.is_file():  # Keras fetches it, or says what is wrong.
        return Layout.MODEL
    if path.suffix == ".keras":
        return _layout_of_archive(path)
    if not path.name.endswith((".weights.h5", ".weights.json")):
        return Layout.MODEL
    # The model itself may have a model as its only layer, so the depths are compared.
    is_nested = _depth_of_file(_group_names(path)) > _depth_of_model(model)
    return Layout.NESTED if is_nested else Layout.MODEL


def _layout_of_archive(path: pathlib.Path) -> Layout:
    with zipfile.ZipFile(path) as archive:
        saved = json.loads(archive.read("config.json"))
    if saved["class_name"] != "FusedHead":
        return Layout.MODEL
    is_nested = saved["config"].get(LAYOUT_KEY, True)
    return Layout.NESTED if is_nested else Layout.FUSED_HEAD


def _group_names(path: pathlib.Path) -> list[str]:
    if path.suffix == ".json":  # This is the index of a sharded file.
        return list(json.loads(path.read_bytes())["weight_map"])
    names: list[str] = []
    with h5py.File(path, "r") as file:
        file.visit(names.append)
    return names


def _depth_of_file(names: list[str]) -> int:
    """Count the models that are nested in one another, each as the only layer of the last."""
    layer_names = set()
    names_inside_layers = []
    for name in names:
        group, _, rest = name.strip("/").partition("/")
        if group == "layers" and rest:
            layer_name, _, name_inside = rest.partition("/")
            layer_names.add(layer_name)
            names_inside_layers.append(name_inside)
    holds_layers = any(name.startswith("layers/") for name in names_inside_layers)
    if len(layer_names) == 1 and holds_layers:
        return 1 + _depth_of_file(names_inside_layers)
    return 0


def _depth_of_model(model: keras.Model) -> int:
    layers = model.layers
    if len(layers) == 1 and isinstance(layers[0], keras.Model):
        return 1 + _depth_of_model(layers[0])
    return 0
