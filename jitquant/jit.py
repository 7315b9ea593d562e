"""``script``, ``trace`` and ``load``, which ``torch.jit`` no longer has from torch 2.16 on."""

import os
from typing import Any, BinaryIO

from .passes import torchscript
from .runtime import archives, models
from .runtime.dynamo import eagerly, uncompiled


def script(model: Any) -> Any:
    """Compile a module, a function or a class from its source. A ScriptModule is returned as it is."""
    return models.scripted(model, frames_up=1)


def trace(model: Any, example_inputs: Any = None, **options: Any) -> Any:
    """Record the ops that a module or a function runs on one example, with torch's tracer and its options.

    The trace keeps the branches that the example took. ``quantize``, when it is given a module that does not
    script, also checks its trace on other inputs.
    """
    with eagerly():
        return torchscript.trace(uncompiled(model), example_inputs, **options)


def load(path: str | os.PathLike[str] | BinaryIO, *, extra_files: dict[str, bytes] | None = None) -> Any:
    """Any TorchScript archive or ``.pt2`` file, float or quantized, on the CPU.

    An archive gives a ScriptModule. An exported program gives its ``module()``, and an AOTInductor package
    gives its runner.

    A quantized model gets its kernel library, which is built first if need be, and is packed for its
    own engine. A file that is damaged or is no archive gets a ``ModelError``.

    Args:
        path: The archive's path, or a binary file that holds it.
        extra_files: A dict to fill with the files that were stored beside the model, such as a tokenizer.
    """
    file = archives.as_file(path)
    model = models.load(file)
    if extra_files is not None:
        extra_files.update(archives.extra_files(file))
    return model
