"""Translates torch's graphs into the IR."""

import functools
from collections.abc import Callable, Container
from typing import Any

import torch

from .. import torchscript
from . import namespaces, signatures, types
from .graph import Block, Constant, Node, Value, constant

_C: Any = torch._C

CALL_MODULE = f"{namespaces.PLACEHOLDERS}::call_module"
ARITHMETIC = ("aten::add", "aten::sub", "aten::mul", "aten::div")


def read_method(graph: Any, module_classes: Container[str]) -> Block:
    """A copy of ``graph`` with functions inlined, and calls on modules left as ``CALL_MODULE``.

    Torch's inliner would flatten those too, and lose the module paths.
    """
    graph = graph.copy()
    inline_functions(graph, module_classes)
    _C._jit_pass_erase_shape_information(graph)
    block = Block(map(_type, graph.inputs()))
    _read_block(graph, block, {})
    return block


def inline_functions(graph: Any, module_classes: Container[str]) -> None:
    """Edit torch's graph, whose calls on modules become ``CALL_MODULE``."""
    for call in graph.findAllNodes("prim::CallMethod"):
        if call.inputsAt(0).type().annotation_str in module_classes:
            respell_call(graph, call, CALL_MODULE)
    # One round is not enough for a function that first ran with torch's optimizer off.
    remaining = None
    while remaining != (remaining := _calls(graph)):
        _C._jit_pass_inline(graph)


def respell_call(graph: Any, call: Any, kind: str) -> None:
    new = graph.create(kind, list(call.inputs()), 1).insertBefore(call)
    new.s_("name", call.s("name")).output().setType(call.output().type())
    call.replaceAllUsesWith(new)
    call.destroy()


def _calls(graph: Any) -> list[int]:
    kinds = ("prim::CallFunction", "prim::CallMethod")
    return [call.output().unique() for kind in kinds for call in graph.findAllNodes(kind)]


@functools.cache
def read_function(function: Callable[..., Any]) -> Block:
    return read_method(torchscript.script(function).graph, ())


def _read_block(source: Any, block: Block, values: dict[int, Value]) -> None:
    values.update(zip((value.unique() for value in source.inputs()), block.parameters, strict=True))
    for original in source.nodes():
        if original.kind() == "prim::Constant":
            output = original.output()
            if types.holds_objects(output.type()):
                values[output.unique()] = _opaque_constant(original, block)
            elif output.type().kind() != "FunctionType":
                values[output.unique()] = Constant(output.toIValue(), output.type())
            continue
        node = Node(
            original.kind(),
            [values[value.unique()] for value in original.inputs()],
            map(_type, original.outputs()),
            signatures.find(original.schema()),
            {name: getattr(original, original.kindOf(name))(name) for name in original.attributeNames()},
        )
        _restore_numbers(node, original)
        node.move_before(block.end)
        for inner in original.blocks():
            _read_block(inner, node.add_block(map(_type, inner.inputs())), values)
        values.update(zip((value.unique() for value in original.outputs()), node.outputs, strict=True))
    block.end.set_inputs([values[value.unique()] for value in source.outputs()])


def _opaque_constant(original: Any, block: Block) -> Value:
    """Python cannot hold an enum or object whose class has no source, so it stays in a graph of its own."""
    graph = _C.Graph()
    graph.registerOutput(graph.appendNode(graph.createClone(original, lambda value: value)).output())
    node = Node("prim::Constant", [], [original.output().type()], attrs={"graph": graph})
    node.move_before(block.end)
    return node.output


def would_be_number(node: Node, index: int) -> bool:
    """Whether torch's executor turns this operand into a number, if it is a constant of the graph."""
    if index != 1 or node.kind not in ARITHMETIC or node.overload != "Tensor":
        return False
    data = constant(node.inputs[index])
    return isinstance(data, torch.Tensor) and data.dim() == 0 and not data.is_complex()


def _restore_numbers(node: Node, original: Any) -> None:
    """A trace holds the 2 of ``x * 2`` as a tensor that promotes like a number, and reaches Python
    as one. The op's overload for numbers keeps that meaning; without one it must be a tensor again.

    Once saved it is a plain tensor, which torch's executor takes for a number where it can.
    """
    if would_be_number(node, 1):
        node.set_input(1, Constant(constant(node.inputs[1]).item()))
    for index, value in enumerate(node.inputs):
        if value.is_tensor or not types.is_tensor(original.inputsAt(index).type()):
            continue
        scalar_op = signatures.find(f"{node.kind}.{node.overload.replace('Tensor', 'Scalar') or 'Scalar'}")
        fits = scalar_op and node.signature and list(scalar_op.positions) == list(node.signature.positions)
        if scalar_op and fits and index == 1 and not types.is_tensor(scalar_op.arguments[1].type):
            node.signature = scalar_op
        else:
            node.set_input(index, Constant(original.inputsAt(index).node().t("value").clone()))


def _type(value: Any) -> types.Type:
    type_ = value.type()
    return types.TENSOR if types.is_tensor(type_) else type_
