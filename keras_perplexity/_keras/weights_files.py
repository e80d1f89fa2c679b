"""Tells whether a file holds the weights of a model, or of a `FusedHead` around it.

A weights file has a group for each layer, under a group "layers". The weights files that 0.3.0
wrote for a `FusedHead`, like its `.keras` files, have the model as their only layer.
"""

import json
import os
import pathlib
import zipfile

import h5py
import keras


def is_of_a_wrapper(path: str | os.PathLike[str], model: keras.Model) -> bool:
    path = pathlib.Path(path)
    if not path.is_file():  # Keras fetches it, or says what is wrong.
        return False
    if path.suffix == ".keras":
        with zipfile.ZipFile(path) as archive:
            return json.loads(archive.read("config.json"))["class_name"] == "FusedHead"
    # The model itself may have a model as its only layer, so the depths are compared.
    return _depth_of_file(_group_names(path)) > _depth_of_model(model)


def _group_names(path: pathlib.Path) -> list[str]:
    if path.suffix == ".json":  # This is the index of a sharded file.
        return list(json.loads(path.read_bytes())["weight_map"])
    names: list[str] = []
    with h5py.File(path, "r") as file:
        file.visit(names.append)
    return names


def _depth_of_file(names: list[str]) -> int:
    """Count how often the only layer is again a model."""
    paths = [name.strip("/").split("/") for name in names]
    in_layers = [path[1:] for path in paths if path[0] == "layers" and len(path) > 1]
    layer_names = {layer_name for layer_name, *_ in in_layers}
    inside_layer = ["/".join(rest) for _, *rest in in_layers if rest]
    is_model = any(name.startswith("layers/") for name in inside_layer)
    if len(layer_names) == 1 and is_model:
        return 1 + _depth_of_file(inside_layer)
    return 0


def _depth_of_model(model: keras.Model) -> int:
    layers = model.layers
    if len(layers) == 1 and isinstance(layers[0], keras.Model):
        return 1 + _depth_of_model(layers[0])
    return 0
