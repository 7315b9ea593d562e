"""Hides from the rest of the program that quantized kernels change a tensor's memory layout.

Quantized convolutions give channels-last results whatever they are given. Mostly that cannot be
seen, and it is the faster layout. ``view`` can see it, so it becomes ``reshape`` where nothing
writes through it. So can callers, and ops that look at strides: for those, the float program's
layout is restored where the quantized region ends.
"""

import torch

from ..analysis import effects
from ..analysis.aliasing import Aliases
from ..analysis.flow import bases
from ..analysis.tensors import TensorFacts
from ..ir import Block, Builder, Constant, Node, Role, Value, constant, signatures
from ..ir.types import CHANNELS_LAST, CONTIGUOUS
from ..ops import kinds, table
from ..ops.definition import results
from ..ops.traits import Trait
from ..program import Program
from ..quant.precision import Scheme
from ..quant.request import IN_FLOAT

_NEAREST = kinds.aten("upsample_nearest2d upsample_nearest3d")
# A float kernel for one of these gives a channels-last result too.
_ON_IMAGES = kinds.CONVOLUTIONS | kinds.MAX_POOLS | kinds.aten("group_norm instance_norm")
_RELAXED = {("aten::view", ""): "aten::reshape", ("aten::view_as", ""): "aten::reshape_as"}


def preserve_layout(program: Program) -> bool:
    """Keep ``view`` working, and give results the memory format that they had in float."""
    static = {
        name
        for decision in (*program.plan.quantized(), *program.plan.with_float_kernels())
        if decision.scheme is Scheme.STATIC or decision.kind in _ON_IMAGES
        for name in (decision.name, *decision.fused)
    }
    if not static and not any(node.role is Role.ROWS_AS_PIXELS for node in program.walk()):
        return False
    # The shuffle after a rewritten convolution decides its layout, even if the convolution gives floats.
    static |= {node.name for node in program.walk() if node.role is Role.SHUFFLE and node.serves in static}
    aliases = Aliases(program)
    relax_views(program, aliases)
    # A qconfig asks for views to be taken of the quantized tensor, where the caller can do with that.
    from_qconfig = any(program.requests.get(name, IN_FLOAT).from_qconfig for name in static)
    in_blocks = {name for group in program.plan.groups for name in group.members}
    for method in program.methods.values():
        _Restorer(method.body, static, in_blocks, aliases).run(exact_results=not from_qconfig)
    return True


def relax_views(program: Program, aliases: Aliases) -> None:
    """Make a ``reshape``, which takes any strides, of each ``view`` that nothing writes through."""
    for node in program.walk():
        relaxed = _RELAXED.get((node.kind, node.overload))
        if relaxed and not aliases.is_written(node.output):
            node.kind, node.signature = relaxed, signatures.find(relaxed)


class _Restorer:
    """Walks back from each place that sees a layout, to the quantized ops that decide it."""

    def __init__(self, body: Block, static: set[str], in_blocks: set[str], aliases: Aliases) -> None:
        self.facts = TensorFacts(aliases, body.walk())
        self.static, self.aliases = static | in_blocks, aliases
        self.quantized: set[Value] = set()
        self.rearranged: set[Value] = set()
        self.results = list(body.results)
        self.pending: list[Value] = []
        self.seen: set[Value] = set()
        for node in body.walk():
            if node.role is Role.ROWS_AS_PIXELS:
                self.rearranged.add(node.output)
            elif node.name in static:
                self.quantized.update(results(node))
                resets = table.has(node, Trait.RESETS_LAYOUT)
                inherits = not resets and self.rearranged.intersection(_operands(node))
                if inherits or table.has(node, Trait.CHANGES_LAYOUT):
                    self.rearranged.update(results(node))
            elif _sees_layout(node, aliases):
                self.pending += node.inputs

    def run(self, exact_results: bool) -> None:
        """Restore the strides for ops. Callers get them if ``exact_results``, or else the memory format."""
        self.walk_back(exact=True)
        self.pending = self.results
        self.walk_back(exact_results)

    def walk_back(self, exact: bool) -> None:
        while self.pending:
            value = self.pending.pop()
            if value not in self.seen and not isinstance(value, Constant):
                self.seen.add(value)
                if exact and value in self.quantized and _is_view(value.node):
                    self.view_in_float(value)
                elif value in self.rearranged:
                    self.restore(value)
                elif value not in self.quantized:
                    self.pending += _layout_inputs(value)

    def float_users(self, value: Value) -> list[Node]:
        """The users that need the float layout: all of them if it is written, as they must share a tensor."""
        if self.aliases.is_written(value):
            return value.users
        return [user for user in effects.data_users(value) if not self.is_static(user)]

    def view_in_float(self, value: Value) -> None:
        """Dequantizing a view gives a dense tensor, so take the view anew from the dequantized base."""
        twin = value.node.copy(value.node.inputs)
        twin.name = ""
        twin.move_before(value.node)
        value.replace_uses(twin.output, self.float_users(value))
        self.seen.discard(twin.inputs[0])
        self.pending.append(twin.inputs[0])

    def restore(self, value: Value) -> None:
        users = self.float_users(value)
        build, source = Builder.after(value.node), self.source(value)
        if isinstance(source, Value):
            self.pending.append(source)
            restored = build.inline(_in_layout_of, value, source)
        else:
            restored = build.op("aten::contiguous", value, memory_format=source)
        value.replace_uses(restored, users)

    def is_static(self, user: Node) -> bool:
        if user.kind == "prim::ListConstruct":
            return all(map(self.is_static, user.output.users))
        return user.name in self.static

    def source(self, value: Value) -> Value | int:
        """The memory format that the value had in float, or the tensor that it took it from."""
        if self.facts.rank(value, value.node) not in (None, *CHANNELS_LAST):
            return CONTIGUOUS
        while _keeps_layout(value.node) and (operands := _operands(value.node)):
            node = value.node
            if node.role is Role.ROWS_AS_PIXELS:
                operands = [_image_before(node)]
            elif table.has(node, Trait.WEIGHTED) and isinstance(weight := node.const("weight"), torch.Tensor):
                if weight.dim() not in CHANNELS_LAST:
                    return CONTIGUOUS
                if not weight.is_contiguous() and weight.stride(1) == 1:
                    return CHANNELS_LAST[weight.dim()]
            value = operands[0]
        return CONTIGUOUS if value in self.quantized or _is_contiguous(value) else value


def _is_contiguous(value: Value) -> bool:
    """Whether the float program makes it so on every path, as a scripted instance norm's two paths do."""
    node = value.node
    if node.kind == "prim::If":
        return all(_is_contiguous(block.results[node.outputs.index(value)]) for block in node.blocks)
    return (
        _is_contiguous(node.inputs[0])
        if node.kind == "aten::squeeze"
        else table.has(node, Trait.RESETS_LAYOUT)
    )


def _is_view(node: Node) -> bool:
    return table.has(node, Trait.VIEW) and node.role is not Role.SHUFFLE


def _keeps_layout(node: Node) -> bool:
    return table.has(node, Trait.KEEPS_LAYOUT) or node.role in (Role.SHUFFLE, Role.ROWS_AS_PIXELS)


def _image_before(node: Node) -> Value:
    """The input of the 1x1 convolution whose result this op gives."""
    while node.role is not Role.PIXELS_AS_ROWS:
        node = node.inputs[0].node
    return node.inputs[0]


def _operands(node: Node) -> list[Value]:
    op_def = table.lookup(node)
    values = op_def.activations(node) if op_def else node.inputs
    return [value for value in values if value.is_tensor and not isinstance(value, Constant)]


def _sees_layout(node: Node, aliases: Aliases) -> bool:
    if node.kind in ("aten::reshape", "aten::flatten", "aten::contiguous"):
        # Whether these copy depends on the layout, and a write would tell.
        return aliases.is_written(node.output)
    if table.has(node, Trait.STORES):
        return aliases.escapes(node.inputs[0])
    return table.has(node, Trait.SEES_STRIDES) or effects.is_opaque(node) or picks_by_layout(node)


def picks_by_layout(node: Node) -> bool:
    """On channels-last memory, nearest resizing by 1.1 or 2.1 picks as if by 1 or 2 where the sizes agree."""
    if node.kind not in _NEAREST:
        return False
    factors = [factor for value in node.inputs[2:] for factor in _known_factors(value)]
    return any(1 < factor < 1.5 or 2 < factor < 2.5 for factor in factors)


def _known_factors(value: Value) -> list[float]:
    """The constants in a factor or a list of them, which a script fills in a loop if the rank is open."""
    factors = []
    for base in {value, *bases(value)}:
        appended = [user.inputs[1] for user in base.users if user.kind == "aten::append"]
        for data in (constant(item, None) for item in (base, *appended)):
            factors += data if isinstance(data, list) else [data]
    return [factor for factor in factors if isinstance(factor, float)]


def _layout_inputs(value: Value) -> list[Value]:
    """The values whose layout may decide this float value's."""
    node = value.node
    if node.kind == "prim::Param":
        return [*node.block.owner.inputs, *node.block.results] if node.block.owner else []
    if node.kind in kinds.ADAPTIVE_POOLS and node.const("output_size") in ([1], [1, 1], [1, 1, 1]):
        return []
    if table.has(node, Trait.RESETS_LAYOUT | Trait.REDUCES) or effects.reads_only_metadata(node):
        return []
    return [*node.inputs, *(result for block in node.blocks for result in block.results)]


def _in_layout_of(y: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    layout = torch.contiguous_format
    if y.dim() == like.dim() and not like.is_contiguous():
        if like.is_contiguous(memory_format=torch.channels_last):
            layout = torch.channels_last
        elif like.is_contiguous(memory_format=torch.channels_last_3d):
            layout = torch.channels_last_3d
    return y.contiguous(memory_format=layout)
