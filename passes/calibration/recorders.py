"""How passes put scripted modules that record something into a program."""

from typing import Any

import torch

from ..ir import Builder
from ..notices import quiet
from ..program import Program

SCOPE = "_jitquant"


def script(module: torch.nn.Module) -> torch.jit.ScriptModule:
    with quiet():
        scripted: torch.jit.ScriptModule = torch.jit.script(module)
    return scripted


def call_module(program: Program, build: Builder, path: str, *arguments: Any) -> None:
    build.call_method(build.state(path, program.state[path].type), "forward", arguments)
