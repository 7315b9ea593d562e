"""Reads a ``.pt2`` file, which holds a program of ``torch.export`` or a package that AOTInductor compiled.

Torch's own loader unpickles any Python object, needs the device that the program was exported on, and
logs its errors in place of raising them. So the file is examined first.
"""

import importlib
import io
import json
import pickle
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from ..passes.backend import turbo_library
from ..passes.errors import ModelError, last_line
from ..passes.notices import quiet
from . import archives, libraries, text_files
from .archive_formats import File, members_of

_GRAPH, _INPUTS = "models/model.json", "data/sample_inputs/model.pt"
_PAYLOADS = ("data/weights/model_weights_config.json", "data/constants/model_constants_config.json")
_OP = re.compile(rb'"torch\.ops\.(\w+)\.(\w+)\.(\w+)"')
_EXTERNAL_OP = re.compile(rb'"target": ?"(\w+)::')
# A device is a record, or a string if ``move_to_device_pass`` put it there.
_ACCELERATOR = re.compile(rb'\{"type": "(?!cpu"|meta")\w+", "index": (?:\d+|null)\}')
_ACCELERATORS_NAME = re.compile(rb'(?<="name": "device", "arg": \{"as_string": ")(?!cpu|meta)[\w:]+')
# Importing runs code, so a file may ask only for the result classes of this package.
_TRUSTED_CLASS = re.compile(r"transformers(\.[A-Za-z]\w*)+")
_IF_TRUSTED = "If you trust its author, open it with torch.export.load, and give jitquant the program."


def is_package(file: File) -> bool:
    """Whether a ``.pt2`` holds code that AOTInductor compiled."""
    return any(member.startswith("data/aotinductor/") for member in members_of(file))


class _ContiguousLoader:
    """A package reads its inputs with the strides of the export's samples, which jitquant made contiguous."""

    def __init__(self, loader: Any) -> None:
        self.loader = loader

    def boxed_run(self, inputs: list[torch.Tensor]) -> Any:
        return self.loader.boxed_run([x.contiguous() for x in inputs])

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)


def load_package(file: File) -> Any:
    """The runner of an AOTInductor package. This loads the machine code that is in it."""
    name, members = archives.checked_name(file), members_of(file)
    _load_libraries(file, name)
    with zipfile.ZipFile(file) as archive:
        texts = [archive.read(member) for member in members.values() if member.endswith(".json")]
    namespaces = {namespace.decode() for text in texts for namespace in _EXTERNAL_OP.findall(text)}
    for namespace in namespaces:
        _load_own_ops(namespace)
    try:
        runner: Any = torch._inductor.aoti_load_package(
            str(file) if isinstance(file, Path) else _rewound(file)
        )
    except Exception as error:
        raise ModelError(
            f"{name} is an AOTInductor package that cannot be loaded: {last_line(error)}. A package needs "
            "the torch, the kind of machine and the custom ops that it was compiled with."
        ) from error
    # Any other package may have been compiled for other strides.
    if turbo_library.NAMESPACE in namespaces:
        runner.loader = _ContiguousLoader(runner.loader)
    return runner


def load_program(file: File) -> ExportedProgram:
    """The file's program on the CPU, with the ops that it needs loaded."""
    name, members = archives.checked_name(file), members_of(file)
    if _GRAPH not in members and is_package(file):
        raise ModelError(
            f"{name} is an AOTInductor package, which holds machine code and no graph. Give the file that "
            "torch.export.save wrote."
        )
    if not members.keys() >= {_GRAPH, _INPUTS, *_PAYLOADS, "archive_version"}:
        raise ModelError(
            f"{name} is not laid out as torch.export.save of torch {torch.__version__} lays out one program. "
            f"{_IF_TRUSTED}"
        )
    try:
        with zipfile.ZipFile(file) as archive, quiet():
            parts = {member: archive.read(members[member]) for member in (_GRAPH, _INPUTS, *_PAYLOADS)}
            graph = json.loads(parts[_GRAPH])
            _check_version(name, graph, archive.read(members["archive_version"]).decode())
            inputs = _without_python_objects(name, parts, members)
            _load_libraries(file, name)
            _load_ops(name, parts[_GRAPH], graph)
            _import_classes(name, graph)
            return _deserialized(_on_cpu(archive, members, parts, inputs) or file)
    except ModelError:
        raise
    except Exception as error:
        # Each part of a file that torch did not write fails with a type of its own.
        cause = error.__cause__ if isinstance(error.__cause__, Exception) else error
        raise ModelError(f"{name} cannot be loaded by this torch: {last_line(cause)}") from error


def _rewound(file: io.BytesIO) -> io.BytesIO:
    return io.BytesIO(file.getvalue())


def _deserialized(file: File) -> ExportedProgram:
    from torch.export.pt2_archive._package import load_pt2

    # Torch would take a path only if it ended in .pt2.
    with file.open("rb") if isinstance(file, Path) else _rewound(file) as stream:
        program: ExportedProgram = load_pt2(stream).exported_programs["model"]
    return program


def _check_version(name: str, graph: dict[str, Any], archive_version: str) -> None:
    from torch._export.serde.schema import SCHEMA_VERSION
    from torch.export.pt2_archive.constants import ARCHIVE_VERSION_VALUE

    if graph["schema_version"]["major"] != SCHEMA_VERSION[0] or archive_version != ARCHIVE_VERSION_VALUE:
        raise ModelError(
            f"{name} was saved by torch {graph.get('torch_version')}, in a format that this torch "
            f"{torch.__version__} cannot read. Use that torch, or export the model again with this one."
        )


def _without_python_objects(name: str, parts: dict[str, bytes], members: dict[str, str]) -> Any:
    """The example inputs. It raises if torch would unpickle more than tensors and plain data."""
    payloads = [item for member in _PAYLOADS for item in json.loads(parts[member])["config"].items()]
    pickled = [
        path
        for path, payload in payloads
        if payload["use_pickle"] or not payload["path_name"].startswith(("weight_", "tensor_"))
    ]
    pickled += members.keys() & {"data/weights/model.pt", "data/constants/model.pt"}
    pickled += [member for member in members if member.startswith("models/") and member != _GRAPH]
    if not pickled:
        try:
            return parts[_INPUTS] and torch.load(io.BytesIO(parts[_INPUTS]), "cpu", weights_only=True)
        except pickle.UnpicklingError:
            pickled = ["its example inputs"]
    raise ModelError(
        f"{name} holds pickled Python objects ({pickled[0]}), which can run any code when they are loaded. "
        f"{_IF_TRUSTED}"
    )


def stored_manifest(file: File) -> str | None:
    """The manifest of the module that a result was written from."""
    if (member := members_of(file).get(f"extra/{text_files.MANIFEST}")) is None:
        return None
    with zipfile.ZipFile(file) as archive:
        return archive.read(member).decode()


def _load_libraries(file: File, name: str) -> None:
    plan = json.loads(stored_manifest(file) or "{}").get("plan")
    libraries.load_required([plan] if plan else [], name)


def _load_own_ops(namespace: str) -> None:
    if namespace == turbo_library.NAMESPACE:
        turbo_library.LIBRARY.load()
    elif namespace == "quantized_decomposed":
        importlib.import_module("torch.ao.quantization.fx._decomposed")


def _load_ops(name: str, text: bytes, graph: dict[str, Any]) -> None:
    for namespace, op, overload in sorted({tuple(map(bytes.decode, each)) for each in _OP.findall(text)}):
        _load_own_ops(namespace)
        while not hasattr(getattr(getattr(torch.ops, namespace), op, None), overload):
            saver = f"torch {graph.get('torch_version')}"
            libraries.import_op(namespace, op if overload == "default" else f"{op}.{overload}", name, saver)


def _import_classes(name: str, graph: dict[str, Any]) -> None:
    """Make known the classes that hold the program's arguments and results."""
    known = torch.utils._pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE
    signature = graph["graph_module"]["module_call_graph"][0]["signature"]
    specs = [json.loads(signature[key])[1] for key in ("in_spec", "out_spec")]
    for wanted in (cls for spec in specs for cls in _classes_in(spec)):
        if wanted not in known and _TRUSTED_CLASS.fullmatch(wanted):
            try:
                importlib.import_module(wanted.rpartition(".")[0])
            except ImportError as error:
                raise ModelError(f"{name} needs {wanted}, which cannot be imported ({error}).") from error
        if wanted not in known:
            raise ModelError(
                f"{name} takes or returns a {wanted}, which torch does not know. Import the module that "
                "registers that class first, or name it with --op-library MODULE."
            )


def _classes_in(spec: dict[str, Any]) -> Iterator[str]:
    if spec["type"] is not None:
        yield spec["context"] if spec["type"] == "collections.namedtuple" else spec["type"]
    for child in spec["children_spec"]:
        yield from _classes_in(child)


def _naming_cpu(text: bytes) -> bytes:
    return _ACCELERATOR.sub(b'{"type": "cpu", "index": null}', _ACCELERATORS_NAME.sub(b"cpu", text))


def _on_cpu(
    archive: zipfile.ZipFile, members: dict[str, str], parts: dict[str, bytes], inputs: Any
) -> io.BytesIO | None:
    """A copy of the file that names only the CPU, if it names another device."""
    changed = {members[member]: _naming_cpu(parts[member]) for member in (_GRAPH, *_PAYLOADS)}
    if all(changed[members[member]] == parts[member] for member in (_GRAPH, *_PAYLOADS)):
        return None
    if inputs:
        torch.save(inputs, stream := io.BytesIO())
        changed[members[_INPUTS]] = stream.getvalue()
    with zipfile.ZipFile(copy := io.BytesIO(), "w") as rewritten:
        for member in archive.namelist():
            rewritten.writestr(member, changed.get(member) or archive.read(member))
    return copy
