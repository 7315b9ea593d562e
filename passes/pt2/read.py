"""The front end for ``torch.export``: the module of an exported program becomes a Program.

``read_interface`` builds the arguments and the result, ``read_guards`` the tests of their sizes, and
``read_graph`` everything between. ``read_decomposed`` then puts together the ops that were decomposed.
"""

import inspect
import re

from torch import fx

from ..errors import ModelError
from ..ir import Builder
from ..ir.data import Method
from ..ir.signatures import Argument, Signature
from ..program import Program
from ..simplify.dead_code import remove_dead_code
from . import read_interface
from .read_decomposed import recompose
from .read_graph import GraphReader
from .read_guards import guard_sizes


def is_exported(model: object) -> bool:
    """Whether this is a module from ``ExportedProgram.module``."""
    # Importing that class would import torch's compiler, which takes seconds.
    return any(cls.__name__ == "_StatefulGraphModule" for cls in type(model).__mro__)


def read(module: fx.GraphModule) -> Program:
    """A float program on the CPU. It shares the tensors of ``module`` that are there, and changes none."""
    hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    if not all(getattr(hook, "__module__", "").startswith("torch.") for hook in hooks):
        raise ModelError(
            "The exported module has a hook, which its graph lacks. Export the model with the hook."
        )
    names = list(inspect.signature(module.forward).parameters)
    arguments, body, leaves = read_interface.read_arguments(module, names)
    guard_sizes(Builder(body.end), module, leaves)
    reader = GraphReader(module)
    outputs = reader.read(module, [leaf.operand for leaf in leaves], body.end)
    result = read_interface.read_result(Builder(body.end), module, outputs)
    body.end.set_inputs([result])

    classes = reader.modules.classes
    name = re.sub(r"\W", "_", classes[""].rpartition(".")[2], flags=re.ASCII) or "Exported"
    signature = Signature("forward", "", arguments, (Argument("", result.type),))
    program = Program(name, {"forward": Method(signature, body)}, reader.state, classes)
    remove_dead_code(program)
    recompose(program, reader.notes)
    buffers = {path for path, _ in module.named_buffers()}
    program.for_host = (buffers & program.state.keys()) - program.used_state()
    program.name_nodes()
    return program
