"""Rewrites a write through a view as a write of the whole tensor, since ONNX has no views.

    %v = slice(%x, ...)        %new = add_(clone(slice(%x, ...)), 1)
    add_(%v, 1)                %indices = slice(reshape_as(arange(numel(%x)), %x), ...)
                               copy_(%x, scatter(%x, %indices, %new))

Torch's exporter loses most such writes. It finds the view of a ``copy_`` or an ``index_put_`` by comparing
source code, and crashes on a graph that has none.
"""

import torch
from torch import Tensor

from ..analysis import effects
from ..ir import Builder, Node, Value
from ..ops import kinds
from ..program import Program
from ..simplify.dead_code import remove_dead_code

# These are views whatever their operand's strides are.
_VIEWS = kinds.aten(
    "slice select narrow view view_as unflatten squeeze unsqueeze transpose t permute movedim diagonal detach"
)


def write_whole_tensors(program: Program) -> None:
    writes = list(filter(_is_write, program.walk()))
    for write in writes:
        write.output.replace_uses(write.inputs[0])
    written = {_base(write.inputs[0]) for write in writes}
    for node in program.walk():
        if not _is_view(node):
            for user in (node, *(block.end for block in node.blocks)):
                _recreate_views(user, written)
    _recreate_views(program.methods["forward"].body.end, written)
    for write in writes:
        if _is_view(write.inputs[0].node):
            _write_to_base(write)
    remove_dead_code(program)


def _is_write(node: Node) -> bool:
    is_in_place = kinds.functional(node.kind) != node.kind and len(node.outputs) == 1
    if not is_in_place or effects.written_inputs(node) != list(node.inputs[:1]):
        return False
    return node.output.is_tensor and not effects.may_reshape(node)


def _is_view(node: Node) -> bool:
    return node.kind in _VIEWS and node.inputs[0].is_tensor and node.overload != "dtype"


def _base(value: Value) -> Value:
    while _is_view(value.node):
        value = value.node.inputs[0]
    return value


def _recreate_views(user: Node, written: set[Value]) -> None:
    """In ONNX a view is a copy, which would miss each write between it and its user."""
    user.set_inputs([_same_view(x, _base(x), user) if _base(x) in written else x for x in user.inputs])


def _same_view(view: Value, tensor: Value, anchor: Node) -> Value:
    """The part of ``tensor`` that ``view`` is of its own base."""
    if not _is_view(view.node):
        return tensor
    source, *arguments = view.node.inputs
    twin = view.node.copy([_same_view(source, tensor, anchor), *arguments])
    twin.name = ""
    twin.move_before(anchor)
    return twin.output


def _write_to_base(write: Node) -> None:
    view, build = write.inputs[0], Builder.after(write)
    base = _base(view)
    indices = _same_view(view, build.inline(_numbered, base), build.anchor)
    if write.kind == "aten::index_put_" and write.const("accumulate") == 0:
        indices = build.op("aten::index.Tensor", indices, write.arg("indices"))
        new = build.op("aten::expand_as", write.arg("values"), indices)
        write.erase()
    elif write.kind == "aten::copy_":
        new = build.op("aten::expand_as", write.inputs[1], indices)
        write.erase()
    else:
        new = write.output
        write.set_input(0, Builder(write).op("aten::clone", view))
    build.op("aten::copy_", base, build.inline(_scattered, base, indices, new))


def _numbered(x: Tensor) -> Tensor:
    return torch.arange(x.numel(), dtype=torch.long).reshape_as(x)


def _scattered(x: Tensor, places: Tensor, new: Tensor) -> Tensor:
    return x.reshape([-1]).scatter(0, places.reshape([-1]), new.type_as(x).reshape([-1])).reshape_as(x)
