"""Turns a program's ``forward`` into an ``ExportedProgram``."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim, ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx.experimental import _config as shape_config
from torch.utils import _pytree as pytree

from ..analysis.aliasing import Aliases
from ..errors import JitquantError, ModelError, last_line
from ..export.for_onnx import ALWAYS
from ..ir import Constant
from ..lowering.layout import relax_views
from ..notices import quiet
from ..program import Program
from ..simplify.freeze import fold_constants
from ..targets.turbo.exporting import prepare_for_export
from .interpreter import PATH
from .module import as_module
from .size_guards import note_limits

# For each tensor of the example, its free axes, each with its greatest size or None.
FreeAxes = Mapping[Tensor, Mapping[int, int | None]]

_PLAIN_MODULE = "torch.nn.modules.module.Module"


def export(
    program: Program, args: tuple[Any, ...], kwargs: dict[str, Any], free: FreeAxes
) -> ExportedProgram:
    """Export a frozen program, to be called as the example is. A free axis has a size of 2 or more there.

    An axis stays free only as far as the program lets it.
    """
    program = _for_inference(program)
    arguments = program.methods["forward"].signature.arguments
    names = [*(argument.name for argument in arguments[: len(args)]), *kwargs]
    module, shapes = as_module(program, names), torch.export.ShapesCollection()
    for tensor, axes in free.items():
        shapes[tensor] = {axis: Dim.AUTO(max=most) for axis, most in axes.items()}
    try:
        # By default torch takes sizes to be at least 2, and lets a file run on 0 and 1 all the same.
        with quiet(), torch.no_grad(), shape_config.patch(backed_size_oblivious=True):
            exported = torch.export.export(module, args, kwargs, dynamic_shapes=shapes, strict=False)
    except JitquantError:
        raise
    except Exception as error:
        raise ModelError(f"torch.export cannot take this model: {last_line(error)}") from error
    _remove_unused(exported)
    note_limits(exported)
    _note_paths(exported, program.module_classes)
    # The example is saved with the file, and may be private.
    exported.example_inputs = pytree.tree_map_only(Tensor, torch.ones_like, exported.example_inputs)
    return exported


def _for_inference(program: Program) -> Program:
    """A copy that has only ``forward``, asks nothing about autograd, and takes input with any strides."""
    program = program.copy()
    program.methods = {"forward": program.methods["forward"]}
    for node in program.walk():
        if node.kind in ALWAYS:
            node.replace_with(Constant(ALWAYS[node.kind]))
    fold_constants(program)
    prepare_for_export(program)
    relax_views(program, Aliases(program))
    return program


def _graph_modules(exported: ExportedProgram) -> list[torch.fx.GraphModule]:
    return [m for m in exported.graph_module.modules() if isinstance(m, torch.fx.GraphModule)]


def _remove_unused(exported: ExportedProgram) -> None:
    """Remove dead ops, and the weights of the branches that were not taken."""
    for module in reversed(_graph_modules(exported)):
        module.graph.eliminate_dead_code()
    specs = exported.graph_signature.input_specs
    for node, spec in list(zip(exported.graph.find_nodes(op="placeholder"), specs, strict=True)):
        if spec.kind in (InputKind.PARAMETER, InputKind.BUFFER) and not node.users:
            exported.graph.erase_node(node)
            specs.remove(spec)
            del exported.state_dict[spec.target]
    for module in _graph_modules(exported):
        module.recompile()


def _note_paths(exported: ExportedProgram, classes: Mapping[str, str]) -> None:
    """Give each op the stack of modules that it came from, in place of the interpreter's call stack."""
    for node in (node for module in _graph_modules(exported) for node in module.graph.nodes):
        node.meta.pop("stack_trace", None)
        parts = node.meta.pop("custom", {}).get(PATH, "").split(".")
        if "nn_module_stack" in node.meta:
            paths = dict.fromkeys(".".join(parts[:count]) for count in range(len(parts) + 1))
            node.meta["nn_module_stack"] = {
                f"L__self__{path}": (path, classes.get(path, _PLAIN_MODULE)) for path in paths
            }
