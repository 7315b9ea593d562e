"""Replaces each planned group of the reference graph by the target's kernel.

    %1 = dequantize(%qx)
    %2 = aten::conv2d(%1, dequantize(W8), b, ...)
    %qy = quantize(aten::relu(%2), s, z)          %qy = quantized::conv2d_relu(%qx, <packed>, s, z)

Quantize and dequantize ops that no kernel absorbs are left at the edges of each region.
"""

from ..analysis import effects
from ..analysis.aliasing import Aliases
from ..analysis.features import prove_features
from ..analysis.tensors import TensorFacts
from ..backend import input_checks
from ..backend.library import Library
from ..backend.match import BatchAxes, Match, Operand
from ..backend.packing import Packer, using_engine
from ..backend.target import Conversion
from ..bridge import holders
from ..errors import ConfigError
from ..ir import Builder, Node, Role, Value, namespaces
from ..ops import channel_axes, composite_table, table
from ..ops.definition import results
from ..planning.float_kernels import float_kernel
from ..planning.matcher import is_unary
from ..planning.passes import target_of
from ..program import Program
from ..quant.plan import Decision, Group
from ..quant.precision import Precision, Scheme
from ..quant.qparams import QParams
from ..quant.request import IN_FLOAT
from ..quant.statistics import op_of
from ..simplify.dead_code import remove_dead_code
from . import fallbacks
from .rotations import Rotations


def emit_kernels(program: Program) -> bool:
    """Replace each planned group by its kernel, with weights packed ahead of time."""
    target = target_of(program)
    if not target.lowers or not (program.plan.quantized() or program.plan.with_float_kernels()):
        return False
    if target.library is not None:
        _require(program, target.library)
    with using_engine(target.engine):
        lowering = _Lowering(program)
        groups = {name: group for group in program.plan.groups for name in group.members}
        for decision in (*program.plan.quantized(), *program.plan.with_float_kernels()):
            if group := groups.get(decision.name):
                lowering.replace_group(group)
            elif decision.has_float_kernel:
                lowering.replace_float(decision)
            else:
                lowering.replace(decision)
        for multiply in [node for node in program.walk() if node.role is Role.SMOOTHING]:
            input_checks.guard_smoothing(multiply)
        composite_table.decompose(program.walk())
        _read_sizes_from_quantized(program)
        remove_dead_code(program)
        lowering.packer.finish(program)
        if target.conversions:
            lowering.convert(*target.conversions)
    return True


def _require(program: Program, library: Library) -> None:
    library.load()
    program.plan.libraries = {library.name: library.version}
    if library.version_check is not None:
        # State is restored in order, so this comes before any pack.
        path = program.unused_path("_library")
        check = holders.packed_on_load(library.version_check, [library.version])
        program.state = {path: check, **program.state}
        program.carried.add(path)


class _Lowering:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.nodes = program.named_nodes()
        self.packer, self.batches = Packer(), BatchAxes()
        aliases = Aliases(program)
        facts, self.rotations = TensorFacts(aliases, program.walk()), Rotations(aliases)
        firsts = {name: (node.inputs[0], node) for name, node in self.nodes.items() if node.inputs}
        self.ranks = {name: facts.rank(*first) for name, first in firsts.items()}
        self.least_ranks = {name: facts.least_rank(*first) for name, first in firsts.items()}
        self.features = prove_features(program.walk())
        self.dynamic_quantizes = {n.serves: n for n in program.walk() if n.role is Role.DYNAMIC_QUANTIZE}
        self.biases = {
            weights[0]: self.nodes[name].const("bias")
            for name, weights in program.weights.items()
            if name in self.nodes and channel_axes.is_linear(self.nodes[name])
        }
        self.conversions = {
            each: QParams(node.const("scale"), node.const("zero_point"))
            for node in program.walk()
            if node.role is Role.QUANTIZE
            for each in (node, *node.output.users)
        }

    def replace(self, decision: Decision) -> None:
        match = self.match(decision)
        kernel = target_of(self.program).kernels[table.describe(match.node).name, decision.scheme]
        anchor, ops = match.build.anchor, [match.node, *match.tail]
        before = anchor.prev
        if decision.precision.is_rotated and not kernel.takes_rows:
            match = self.rotations.applied(match)
        emitted = kernel.emit(match)
        values = [emitted] if isinstance(emitted, Value) else list(emitted)
        decision.kernel = _main_kernel(before, anchor, kernel.label)
        self.rewire(ops, values, decision)
        if decision.output is not None and decision.precision is Precision.STATIC_WITH_FALLBACK:
            fallbacks.sink_conversions(values[0])

    def replace_float(self, decision: Decision) -> None:
        match = self.match(decision)
        kernel, last = float_kernel(target_of(self.program), match.node), self.nodes[decision.last]
        assert kernel is not None
        before = match.build.anchor.prev
        values = composite_table.unpacked(match.build, kernel.emit(match))
        if len(values) != len(last.outputs):
            raise ConfigError(
                f"{last.name} has {len(last.outputs)} result(s), but its kernel gives {len(values)}."
            )
        is_op = namespaces.is_declared(kernel.label)
        decision.kernel = _main_kernel(before, match.build.anchor, kernel.label) if is_op else kernel.label
        if match.tail:
            self.rewire([match.node, *match.tail], values, decision)
        else:
            last.replace_with(*values)

    def replace_group(self, group: Group) -> None:
        """Emit a block's kernel, once. Members that give no result are left for dead code removal."""
        decisions = [self.program.plan.decisions[name] for name in group.members]
        if decisions[0].kernel:
            return
        (block,) = (block for block in target_of(self.program).blocks if block.name == group.block)
        first_inputs = [self.nodes[name].inputs[0] for name in group.members]
        matches = list(map(self.match, decisions))
        operands = {
            name: self.nodes[op_of(key)].inputs[int(key.rpartition("<")[2])]
            for name, key in group.operands.items()
        }
        values = block.emit(matches, operands)
        kernel = _kernel_behind(next(value for value in values if value is not None))
        for match, value, x in zip(matches, values, first_inputs, strict=True):
            if value is None:
                # The check of kernels still reads such a member, so it stays as the reference graph has it.
                match.node.set_input(0, x)
        for decision, match, value in zip(decisions, matches, values, strict=True):
            decision.kernel = kernel
            if value is not None:
                self.rewire([match.node, *match.tail], [value], decision)

    def match(self, decision: Decision) -> Match:
        tensors, ops = self.program.plan.tensors, [self.nodes[name] for name in decision.ops]
        head, weights = ops[0], self.program.weights.get(decision.name, [])
        if decision.scheme is Scheme.DYNAMIC and table.describe(head).operands:
            head.set_input(0, self.dynamic_quantizes[head.name].inputs[0])
        # A kernel runs as soon as it has all its operands.
        anchor = next(node for node in reversed(ops) if node is head or not is_unary(node))
        return Match(
            build=Builder(anchor, head),
            node=head,
            tail=ops[1:],
            inputs=[
                Operand(_quantized_source(x), tensors[key].qparams)
                for x, key in zip(_operands(ops), decision.inputs, strict=False)
            ],
            output=tensors[decision.output].qparams if decision.output else None,
            weights=weights,
            rank=self.ranks[head.name],
            shapes=self.program.statistics.shapes.get(head.name),
            request=self.program.requests.get(head.name, IN_FLOAT),
            packer=self.packer,
            batches=self.batches,
            least_rank=self.least_ranks[head.name],
            features=self.features.get(head),
            tied_bias=self.biases.get(weights[0]) if weights else None,
            dequantized=self.conversions,
        )

    def convert(self, quantize: Conversion, dequantize: Conversion) -> None:
        """Replace the reference graph's quantize and dequantize ops that no kernel absorbed."""
        for node, qparams in self.conversions.items():
            if not node.erased:
                conversion = dequantize if node.kind == "aten::dequantize" else quantize
                node.replace_with(conversion(Builder(node), node.inputs[0], qparams))

    def rewire(self, group: list[Node], values: list[Value], decision: Decision) -> None:
        floats = results(group[-1])
        for result, value in zip(floats, values, strict=False):
            if decision.output is not None:
                (quantize,) = result.users
                quantize.replace_with(value)
            result.replace_uses(value)
        for extra, value in zip(group[-1].outputs[1:], values[1:], strict=False):
            extra.replace_uses(value)
        if floats[0].node.kind == "prim::ListUnpack":
            floats[0].node.erase()
        for node in reversed(group):
            # Any remaining user of a fused intermediate reads only its shape.
            node.outputs[0].replace_uses(values[0])
            node.erase()


def _operands(group: list[Node]) -> list[Value]:
    internal = {node.outputs[0] for node in group}
    defined = [(node, op_def) for node in group if (op_def := table.lookup(node))]
    return [value for node, op_def in defined for value in op_def.activations(node) if value not in internal]


def _quantized_source(dequantized: Value) -> Value:
    assert dequantized.node.kind == "aten::dequantize"
    return dequantized.node.inputs[0]


def _kernel_behind(result: Value) -> str:
    """The op that gives a block's result. If a branch gives it, the kernel is on the first path."""
    while result.made_by("prim::If"):
        result = result.node.blocks[0].results[result.node.outputs.index(result)]
    return result.node.kind


def _main_kernel(before: Node, anchor: Node, label: str) -> str:
    """The name of the kernel emitted between two nodes. A label may stand for several kernels.

    If only plain aten ops were emitted, it is the op itself, or the label of what took its place.
    """
    kinds, node = [], before.next
    while node is not anchor:
        kinds += [node.kind, *(inner.kind for block in node.blocks for inner in block.walk())]
        node = node.next
    if label in kinds and namespaces.is_declared(label):
        return label
    ops = [kind for kind in kinds if namespaces.of(kind) not in ("prim", namespaces.PLACEHOLDERS)]
    kernels = (kind for kind in ops if not kind.startswith("aten::") or kind.startswith("aten::quantized_"))
    return next(kernels, label if ops and anchor.kind not in ops else anchor.kind)


def _read_sizes_from_quantized(program: Program) -> None:
    """Rewrite ``size(dequantize(q))`` as ``size(q)``, which spares the dequantize."""
    for node in program.walk():
        if effects.reads_only_metadata(node):
            source = node.inputs[0]
            if cast := source.made_by("aten::to"):
                source = cast.inputs[0]
            if source.made_by("aten::dequantize") and node.kind != "prim::device":
                if not any(map(effects.written_inputs, node.inputs[0].users)):
                    node.set_input(0, _quantized_source(source))
