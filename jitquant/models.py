"""Takes a model in whichever form the user has it, and writes results safely."""

import contextlib
import os
import secrets
import zipfile
from collections.abc import Iterator
from pathlib import Path

import torch
from torch.jit import ScriptModule

from .passes.bridge.quiet import quiet
from .passes.errors import ModelError

Model = torch.nn.Module | str | os.PathLike[str]


def compiled(model: Model) -> ScriptModule:
    if isinstance(model, ScriptModule):
        return model
    if isinstance(model, str | os.PathLike):
        return load(Path(model))
    if not isinstance(model, torch.nn.Module):
        raise ModelError(
            f"The model must be a ScriptModule, an nn.Module or the path of a TorchScript archive, "
            f"not a {type(model).__name__}."
        )
    try:
        with quiet():
            scripted: ScriptModule = torch.jit.script(model)
    except Exception as error:
        raise ModelError(
            f"torch.jit.script cannot compile this {type(model).__name__}. Trace it with "
            f"torch.jit.trace(model, example) and pass the result. The compiler said: {error}"
        ) from error
    return scripted


def load(path: Path) -> ScriptModule:
    if not path.is_file():
        raise ModelError(f"There is no model file at {path}. Check the path.")
    try:
        with quiet():
            model: ScriptModule = torch.jit.load(path, map_location="cpu")
    except (RuntimeError, ValueError, OSError, MemoryError, IndexError) as error:
        raise ModelError(f"{path} {_diagnose(path, error)}") from error
    return model


def _diagnose(path: Path, error: Exception) -> str:
    remedy = "Save the model with torch.jit.save(torch.jit.script(model), path)."
    if not zipfile.is_zipfile(path):
        with path.open("rb") as file:
            if file.read(2) == b"PK":
                return "is cut short or damaged. Copy or save it again."
        return f"is not a TorchScript archive. {remedy}"
    with zipfile.ZipFile(path) as archive:
        if not any(name.endswith("/constants.pkl") for name in archive.namelist()):
            return f"is not a TorchScript archive; it may hold a state dict. {remedy}"
    return f"cannot be loaded: {str(error).strip()}"


def extra_files(path: Path) -> dict[str, bytes]:
    """What was saved beside the model with ``_extra_files``."""
    if not zipfile.is_zipfile(path):
        return {}
    with zipfile.ZipFile(path) as archive:
        parts = {name: name.split("/", 2) for name in archive.namelist()}
        return {
            p[2]: archive.read(name) for name, p in parts.items() if len(p) == 3 and p[1] == "extra" and p[2]
        }


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A scratch path that becomes ``path`` if the block succeeds, and vanishes if not."""
    path = path.resolve()
    scratch = path.with_name(f".{secrets.token_hex(6)}.partial{path.suffix}")
    try:
        yield scratch
        with scratch.open("rb") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def save(model: ScriptModule, path: Path, extra: dict[str, bytes] | None = None) -> None:
    """Replace ``path`` whole, or not at all."""
    with quiet():
        archive = model.save_to_buffer(_extra_files=extra or {})
    with replacing(path) as scratch:
        scratch.write_bytes(archive)
