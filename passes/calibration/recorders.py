"""How passes put scripted modules that record something into a program."""

from typing import Any

import torch

from .. import torchscript
from ..bridge.assembler import Slot
from ..ir import Builder
from ..program import Program

SCOPE = "_jitquant"


def install(program: Program, path: str, recorder: torch.nn.Module) -> None:
    """Give the program a recorder that its module will have at ``path``."""
    program.state[path] = Slot.of_module(torchscript.script(recorder))
    program.preserved.add(path)


def call_module(program: Program, build: Builder, path: str, *arguments: Any) -> None:
    build.call_method(build.state(path, program.state[path].type), "forward", arguments)
