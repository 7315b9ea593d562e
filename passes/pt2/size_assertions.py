"""Repeats an exported program's guards on sizes as ops of its graph.

Only ``ExportedProgram.module`` tests guards and ranges. A compiler such as AOTInductor reads the graph alone,
and would run a model past the end of its table of positions.
"""

import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from .size_guards import guards_of, shape_env_of


def assert_in_graph(exported: ExportedProgram) -> None:
    # At the top, these would add SymPy's import to jitquant's.
    from torch.utils._sympy.interp import sympy_interp
    from torch.utils._sympy.reference import PythonReferenceAnalysis

    graph, before = exported.graph, set(exported.graph.nodes)
    inputs, tracer = graph.find_nodes(op="placeholder"), fx.proxy.GraphAppendingTracer(graph)
    stacks = [node.meta["nn_module_stack"] for node in graph.nodes if "nn_module_stack" in node.meta]
    stack = stacks[0] if stacks else {}
    with graph.inserting_before(inputs[-1].next):
        sizes = {
            symbol: fx.Proxy(graph.call_function(torch.ops.aten.sym_size.int, place), tracer)
            for symbol, place in dict(_free_axes(inputs)).items()
        }
        for condition in _conditions(exported, list(sizes)):
            holds = sympy_interp(PythonReferenceAnalysis, sizes, condition)
            graph.call_function(
                torch.ops.aten._assert_scalar.default, (holds.node, _message(exported, condition))
            )
    for node in (node for node in graph.nodes if node not in before):
        arguments = fx.map_arg(node.args, lambda operand: operand.meta["val"])
        is_assertion = node.target is torch.ops.aten._assert_scalar.default
        node.meta["val"] = None if is_assertion else node.target(*arguments)
        node.meta["nn_module_stack"] = dict(list(stack.items())[:1])
    graph.eliminate_dead_code()
    exported.graph_module.recompile()


def _free_axes(inputs: list[fx.Node]) -> Iterator[tuple[Any, tuple[fx.Node, int]]]:
    for node in inputs:
        for axis, size in enumerate(getattr(node.meta.get("val"), "shape", ())):
            if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol:
                yield size.node.expr, (node, axis)


def _conditions(exported: ExportedProgram, symbols: list[Any]) -> list[Any]:
    conditions = []
    for symbol in symbols:
        bounds = exported.range_constraints[symbol]
        conditions += [symbol >= bounds.lower] if bounds.lower > 1 else []
        conditions += [symbol <= bounds.upper] if bounds.upper.is_Integer else []
    for guard in guards_of(exported):
        # Torch cannot save all arithmetic on floats.
        is_on_integers = not any(part in str(guard) for part in ("Float", "TrueDiv"))
        if is_on_integers and guard.free_symbols and guard.free_symbols <= set(symbols):
            conditions.append(guard)
    return list(dict.fromkeys(conditions))


def _message(exported: ExportedProgram, condition: Any) -> str:
    sources = shape_env_of(exported).var_to_sources
    names = {str(symbol): sources[symbol][0].name for symbol in condition.free_symbols}
    text = re.sub(r"\w+", lambda word: names.get(word[0], word[0]), str(condition))
    return f"This file takes only sizes with {text}."
