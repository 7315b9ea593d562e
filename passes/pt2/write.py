"""Turns a program's ``forward`` into an ``ExportedProgram``."""

import contextlib
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim, ExportedProgram, _patches
from torch.export.graph_signature import InputKind
from torch.fx.experimental import _config as shape_config
from torch.utils import _pytree as pytree

from ..analysis.aliasing import Aliases
from ..errors import JitquantError, ModelError, last_line
from ..export.for_onnx import fold_for_inference
from ..lowering.layout import relax_views
from ..notices import quiet
from ..program import Program
from ..targets.turbo.exporting import prepare_for_export
from .group_loops import always_split, make_storable
from .interpreter import OTHER_WAY, PATH
from .module import as_module
from .size_guards import note_limits, require_at_least

# For each tensor of the example, its free axes, each with its greatest size or None.
FreeAxes = Mapping[Tensor, Mapping[int, int | None]]

_PLAIN_MODULE = "torch.nn.modules.module.Module"


def prepare_for_inference(program: Program) -> None:
    """Make a frozen program ask nothing about autograd, and take input with any strides."""
    always_split(program)
    fold_for_inference(program)
    prepare_for_export(program)
    relax_views(program, Aliases(program))


def export(
    program: Program,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    free: FreeAxes,
    keeps_branches: bool = False,
) -> ExportedProgram:
    """Export a prepared program, to be called as the example is. A free axis has a size of 2 or more there.

    An axis stays free only as far as the program lets it. With ``keeps_branches``, a branch on sizes becomes
    a ``torch.cond``, where it would otherwise be resolved.
    """
    arguments = program.methods["forward"].signature.arguments
    names = [*(argument.name for argument in arguments[: len(args)]), *kwargs]
    module, shapes = as_module(program, names, keeps_branches), torch.export.ShapesCollection()
    for tensor, axes in free.items():
        shapes[tensor] = {axis: Dim.AUTO(max=most) for axis, most in axes.items()}
    try:
        with _tracing():
            exported = torch.export.export(
                module, args, kwargs, dynamic_shapes=shapes.dynamic_shapes(module, args, kwargs), strict=False
            )
    except JitquantError:
        raise
    except Exception as error:
        raise ModelError(f"torch.export cannot take this model: {last_line(error)}") from error
    make_storable(exported)
    _remove_unused(exported)
    note_limits(exported)
    require_at_least(exported, 1)
    _guard_structure(exported, dict(zip(names, [*args, *kwargs.values()], strict=True)))
    _note_paths(exported, program.module_classes)
    set_example(exported, args, kwargs)
    return exported


def set_example(exported: ExportedProgram, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Torch saves an example with the file, and guards nothing without one. Its values may be private."""
    exported.example_inputs = pytree.tree_map_only(Tensor, torch.ones_like, (args, kwargs))


@contextlib.contextmanager
def _tracing() -> Iterator[None]:
    # By default torch assumes that sizes are at least 2, and leaves no guard where it has relied on that.
    any_size = shape_config.patch(backed_size_oblivious=True)  # type: ignore[attr-defined]
    # To find the size of its result, torch would unroll a recurrent layer, and so fix the input's length.
    lstm, gru = (
        _patches.register_lstm_while_loop_decomposition(),
        _patches.register_gru_while_loop_decomposition(),
    )
    with quiet(), torch.no_grad(), any_size, lstm, gru:
        warnings.filterwarnings("ignore", "_check_is_size", FutureWarning)
        yield


def resolves_branches(exported: ExportedProgram) -> bool:
    """Whether the program holds only one side of a branch on sizes."""
    asserts = exported.graph.find_nodes(op="call_function", target=torch.ops.aten._assert_scalar.default)
    return any(node.args[1].startswith(OTHER_WAY) for node in asserts)


def _guard_structure(exported: ExportedProgram, example: dict[str, Any]) -> None:
    """Torch would take a tensor with more axes than the example's, and ignore one given in place of None."""
    for path, leaf in pytree.tree_flatten_with_path(example)[0]:
        if leaf is None or isinstance(leaf, Tensor):
            test = " is None" if leaf is None else f".dim() == {leaf.dim()}"
            exported._guards_code.insert(0, f"L{pytree.keystr(path)}{test}")


def graph_modules(exported: ExportedProgram) -> list[torch.fx.GraphModule]:
    return [m for m in exported.graph_module.modules() if isinstance(m, torch.fx.GraphModule)]


def _remove_unused(exported: ExportedProgram) -> None:
    """Remove dead ops, and the weights of the branches that were not taken."""
    for module in reversed(graph_modules(exported)):
        module.graph.eliminate_dead_code()
    specs = exported.graph_signature.input_specs
    for node, spec in list(zip(exported.graph.find_nodes(op="placeholder"), specs, strict=True)):
        if spec.kind in (InputKind.PARAMETER, InputKind.BUFFER) and not node.users:
            exported.graph.erase_node(node)
            specs.remove(spec)
            del exported.state_dict[spec.target]
    for module in graph_modules(exported):
        module.recompile()


def _note_paths(exported: ExportedProgram, classes: Mapping[str, str]) -> None:
    """Give each op the stack of modules that it came from, in place of the interpreter's call stack."""
    for node in (node for module in graph_modules(exported) for node in module.graph.nodes):
        node.meta.pop("stack_trace", None)
        parts = node.meta.pop("custom", {}).get(PATH, "").split(".")
        if "nn_module_stack" in node.meta:
            paths = dict.fromkeys(".".join(parts[:count]) for count in range(len(parts) + 1))
            node.meta["nn_module_stack"] = {
                f"L__self__{path}": (path, classes.get(path, _PLAIN_MODULE)) for path in paths
            }
