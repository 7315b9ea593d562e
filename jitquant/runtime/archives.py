"""Reads and writes TorchScript archives, with the extra files that they carry."""

import io
import os
import zipfile
from pathlib import Path
from typing import BinaryIO

from torch.jit import ScriptModule

from ..passes import torchscript
from ..passes.backend.packing import using_engine
from ..passes.bridge import devices, process
from ..passes.errors import ModelError
from ..passes.notices import acknowledge_quantized_dtypes, quiet
from ..passes.program import manifest
from . import libraries, text_files
from .archive_formats import File, damage_in, describe_format, is_archive, is_pt2, stored_plans
from .engines import engine_of_plans
from .optimizer import bypass_optimizer


def as_file(source: str | os.PathLike[str] | BinaryIO) -> File:
    """A path, or the rest of a stream in a form that can be read many times."""
    if isinstance(source, str | os.PathLike):
        return Path(source)
    content = source.read() if hasattr(source, "read") else None
    if not isinstance(content, bytes):
        raise ModelError(
            f"An archive is given by its path or as a binary file, not as {type(source).__name__}."
        )
    return io.BytesIO(content)


def checked_name(file: File) -> str:
    """What messages call the file. It raises if the file is missing or damaged."""
    if isinstance(file, Path) and not file.is_file():
        raise ModelError(f"There is no model file at {file}. Check the path.")
    name = str(file) if isinstance(file, Path) else "The file"
    if damage := damage_in(file):
        raise ModelError(f"{name} {damage}")
    return name


def load(file: File) -> ScriptModule:
    """Load an archive on the CPU, with the kernel libraries and the quantized engine that it needs."""
    name = checked_name(file)
    if not is_archive(file):
        raise ModelError(f"{name} {describe_format(file)}")
    plans = stored_plans(file)
    unknown = libraries.load_required(plans, name)
    try:
        model = _load(file, name, engine_of_plans(plans))
    except ModelError as error:
        if unknown:
            target, library = unknown[0]
            raise ModelError(
                f"{name} cannot be loaded without the kernel library {library!r}. Register the target "
                f"{target!r} with jitquant.extend.register_target first."
            ) from error
        raise
    devices.name_only_the_cpu(model)
    if manifest.kind_of(model) is manifest.ModelKind.QUANTIZED:
        bypass_optimizer(model)
    # A server that forks from C skips Python's fork handlers, so stop the thread pool now.
    process.release_threads()
    process.release_heap()
    return model


def _load(file: File, name: str, engine: str | None) -> ScriptModule:
    acknowledge_quantized_dtypes()
    with using_engine(engine):
        try:
            return torchscript.load(file if isinstance(file, Path) else io.BytesIO(file.getvalue()), "cpu")
        except (RuntimeError, ValueError, OSError, MemoryError, IndexError) as error:
            if not libraries.import_for(error, name):
                raise ModelError(f"{name} cannot be loaded: {str(error).strip()}") from error
    return _load(file, name, engine)


def archive_of(model: ScriptModule, extra: dict[str, bytes] | None = None) -> bytes:
    with quiet():
        archive: bytes = model.save_to_buffer(_extra_files=extra or {})
    return archive


def extra_files(file: File) -> dict[str, bytes]:
    """What was saved beside the model with ``_extra_files``."""
    if not zipfile.is_zipfile(file):
        return {}
    with zipfile.ZipFile(file) as archive:
        parts = {name: name.split("/", 2) for name in archive.namelist()}
        files = {
            p[2]: archive.read(name) for name, p in parts.items() if len(p) == 3 and p[1] == "extra" and p[2]
        }
    if not is_pt2(file):
        return files
    files.pop(text_files.MANIFEST, None)
    return text_files.decode({name: content.decode(errors="replace") for name, content in files.items()})
