"""Stands in for an exported program's assertions, all of which ExecuTorch drops."""

import functools

import torch
from torch.export import ExportedProgram
from torch.fx import Graph, Node

from ..passes.errors import ModelError
from ..passes.pt2.interpreter import OTHER_WAY
from ..passes.pt2.write import graph_modules

aten = torch.ops.aten


def check_size_guards(exported: ExportedProgram) -> None:
    """Raise unless each assertion on sizes holds within the bounds of the free axes.

    The runtime refuses no size for being too small, so a branch must go the same way below the bounds too.
    """
    # At the top, this would add SymPy's import to jitquant's.
    from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

    stated = exported.range_constraints
    from_one = {size: ValueRanges(1, bounds.upper) for size, bounds in stated.items()}
    for module in graph_modules(exported):
        for guard in module.graph.find_nodes(op="call_function", target=aten._assert_scalar.default):
            condition, message = guard.args[0], str(guard.args[1])
            test = condition.meta["val"] if isinstance(condition, Node) else condition
            ranges = from_one if message.startswith(OTHER_WAY) else stated
            if isinstance(test, torch.SymBool) and not bound_sympy(test.node.expr, ranges).lower:
                raise ModelError(
                    "A .pte file cannot check its inputs' sizes, so give samples of one size. This model "
                    f"needs the check: {message}"
                )


def keep_value_guards(exported: ExportedProgram) -> None:
    """Make the first result depend on each assertion on values, by a lookup that fails if one does."""
    for module in graph_modules(exported):
        if guards := module.graph.find_nodes(op="call_function", target=aten._assert_async.msg):
            result, checked = _look_up(module.graph, guards)
            module.recompile()
            for spec in exported.graph_signature.output_specs if module is exported.graph_module else ():
                if spec.arg.name == result.name:
                    spec.arg = type(spec.arg)(checked.name)


def _look_up(graph: Graph, guards: list[Node]) -> tuple[Node, Node]:
    """The first result, and the copy that replaces it: row 1 of a single row if a guard fails, or row 0."""
    output, call = graph.output_node(), graph.call_function
    result = next(x for x in output.all_input_nodes if isinstance(x.meta.get("val"), torch.Tensor))
    with graph.inserting_before(output):
        conditions = (call(aten.reshape.default, (guard.args[0], [1])) for guard in guards)
        all_hold = functools.reduce(lambda *pair: call(aten.logical_and.default, pair), conditions)
        fails = call(aten.logical_not.default, (all_hold,))
        row = call(aten._to_copy.default, (fails,), {"dtype": torch.int64})
        rows = call(aten.index_select.default, (call(aten.unsqueeze.default, (result, 0)), 0, row))
        checked = call(aten.squeeze.dim, (rows, 0))
    checked.meta = dict(result.meta)
    output.replace_input_with(result, checked)
    for guard in guards:
        graph.erase_node(guard)
    return result, checked
