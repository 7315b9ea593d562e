"""How passes put scripted modules that record something into a program."""

from typing import Any

import torch

from .. import torchscript
from ..ir import Builder
from ..program import Program

SCOPE = "_jitquant"


def script(module: torch.nn.Module) -> torch.jit.ScriptModule:
    scripted: torch.jit.ScriptModule = torchscript.script(module)
    return scripted


def call_module(program: Program, build: Builder, path: str, *arguments: Any) -> None:
    build.call_method(build.state(path, program.state[path].type), "forward", arguments)
