"""The interface of an ONNX file: the names of its inputs and outputs, and its metadata."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch.jit import ScriptModule

from ..passes.errors import ModelError
from ..passes.ir.data import tensors_in
from ..runtime import text_files
from ..runtime.calls import Call, signature_of
from .other_shapes import Feed


def feed_of(model: ScriptModule, call: Call) -> Feed:
    """The file's inputs for a call with positional arguments."""
    named = {}
    for name, value in zip(signature_of(model, "forward").positions, call.args, strict=True):
        if isinstance(value, torch.Tensor):
            named[name] = value
        elif isinstance(value, int | float):
            named[name] = torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None)
        elif value is None:
            raise ModelError(f"An ONNX export needs a value for every input, and {name} is None.")
        else:
            named.update((f"{name}_{index}", tensor) for index, tensor in enumerate(tensors_in(value)))
    return named


def numbered_outputs(count: int) -> list[str]:
    return ["output"] if count == 1 else [f"output_{index}" for index in range(count)]


def keyed_outputs(result: Any, inputs: Collection[str]) -> list[str]:
    """A name for each tensor in a result, from the keys and fields that lead to it. Others keep a number."""
    paths = list(_paths(result))
    names: list[str] = []
    for path, numbered in zip(paths, numbered_outputs(len(paths)), strict=True):
        name = ".".join(map(str, path)) if any(isinstance(key, str) and key for key in path) else numbered
        # ONNX has one namespace for all values, in which torch's exporter numbers its own.
        while name in inputs or name in names or not name[0].isalpha():
            name = f"output_{name}"
        names.append(name)
    return names


def _paths(data: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[Any, ...]]:
    if isinstance(data, torch.Tensor):
        yield path
    elif isinstance(data, dict | list | tuple):
        keys = data.keys() if isinstance(data, dict) else getattr(data, "_fields", range(len(data)))
        for key, item in zip(keys, data.values() if isinstance(data, dict) else data, strict=True):
            yield from _paths(item, (*path, key))


def store_files(proto: Any, files: Mapping[str, bytes]) -> None:
    for name, text in text_files.encode(files).items():
        proto.metadata_props.add(key=name, value=text)
