"""Models written as source text, and a check of their kernels against the reference graph."""

import textwrap
import warnings  # noqa: F401 (the compiled sources use it)

import pytest
import torch
import torch.nn.functional as F  # noqa: F401 (the compiled sources use it)
from rounding import SOURCE_FILE
from torch import nn

from jitquant.driver import diagnosis
from jitquant.passes import torchscript
from jitquant.passes.backend.packing import using_engine
from jitquant.passes.targets import registry
from jitquant.passes.targets.engines import ENGINES

# Each target that lowers, with the engine to run it under. The portable one must suit them all.
_SUPPORTED = [name for name in ENGINES if name in torch.backends.quantized.supported_engines]
TARGETS = [
    name
    for name in registry.names()
    if name in _SUPPORTED or name not in ("auto", "reference", "xnnpack", *ENGINES)
]
REFUSALS = (RuntimeError, IndexError, ValueError, torch.jit.Error)
ENGINE_TARGETS = [name for name in TARGETS if name == "portable" or name in ENGINES]
every_target = pytest.mark.parametrize("target", TARGETS)


def define(source, **members):
    """A scripted model with these methods, and these submodules and tensors as attributes."""
    model = type("Defined", (nn.Module,), {})()
    for name, member in members.items():
        setattr(model, name, member)
    scripted = torchscript.script(model.eval())
    scripted.define(textwrap.dedent(source).strip() + "\n")
    return torchscript.wrap_cpp_module(scripted._c)


def eager(source, **members):
    """The model of ``define`` in plain Python."""
    methods = {}
    exec(compile(textwrap.dedent(source), SOURCE_FILE, "exec"), globals(), methods)
    model = type("Defined", (nn.Module,), methods)()
    for name, member in members.items():
        setattr(model, name, member)
    return model.eval()


def listed(text):
    """The items of a table of source text, which bars and line breaks keep apart."""
    return [part.strip() for line in text.strip().splitlines() for part in line.split("|")]


def engines_for(target):
    return _SUPPORTED if target == "portable" else [registry.find(target).engine]


def faults(planned, calls):
    """The ops that stray by more than a step, under any engine that the plan's target promises to suit."""
    found = []
    for engine in engines_for(planned.target.name):
        with using_engine(engine):
            found += [f"{name} under {engine}" for name in diagnosis.kernel_faults(planned, calls)]
    return found


def linears():
    return {name: nn.Linear(8, 8) for name in "ab"}


def convs(channels):
    """Two that keep the size of an image."""
    return {name: nn.Conv2d(channels, channels, 3, padding=1) for name in "ab"}
