"""Lets kernels read and write levels for the float ops that stand beside conversions.

The kernels compute in float32, so the ops stay float as planned. Only passes over memory go::

    %1 = dequantize(%qx)
    %2 = aten::add(%1, %y)
    %3 = aten::relu(%2)
    %qz = quantize(%3, s, z)          %qz = add(%qx, %y, "relu", s, z)
"""

import torch

from ...analysis import gradients
from ...analysis.aliasing import Aliases
from ...analysis.tensors import TensorFacts
from ...backend.match import Operand
from ...ir import Builder, Constant, Node, Value, namespaces
from ...ops import table
from ...program import Program
from ...quant.qparams import QParams
from . import calls, spatial

_QUANTIZE, _DEQUANTIZE, _CONVOLUTION = map(calls.op, ("quantize", "dequantize", "convolution"))
_BINARY = {"add": calls.op("add"), "mul": calls.op("multiply")}
# The ops that end in an activation, and give floats or levels.
_FINISHING = (_CONVOLUTION, *_BINARY.values(), *map(calls.op, ("linear", "activate", "affine")))


def absorb_conversions(program: Program) -> bool:
    """Run a float op as a kernel where that spares a conversion, and fold it into the kernel before."""
    absorber, changed = _Absorber(program), False
    for node in program.walk():
        absorber.facts.visit(node)
        absorber.learn(node)
        changed |= absorber.absorb(node)
    return changed


class _Absorber:
    def __init__(self, program: Program) -> None:
        aliases = Aliases(program)
        self.facts = TensorFacts(aliases)
        self.differentiated = gradients.differentiated(program)
        self.written = {x for node in program.walk() for x in node.inputs if aliases.is_written(x)}

    def learn(self, node: Node) -> None:
        """Note the tensors that a kernel proves to be float32. Levels never reach a float op."""
        if node.kind == _QUANTIZE:
            self.facts.learn_dtype(node.inputs[0], node, torch.float32)
        elif namespaces.of(node.kind) == calls.NAMESPACE:
            for value in node.outputs:
                self.facts.learn_dtype(value, node, torch.float32)

    def absorb(self, node: Node) -> bool:
        if node.kind == _QUANTIZE:
            return self.replace(node, self.quantized(node))
        # An op with no name is a copy that kernels are measured against.
        entry = table.lookup(node) if node.name and node not in self.differentiated else None
        if entry is None or entry.refusal(node) or self.written.intersection(node.inputs):
            return False
        if not all(self.facts.dtype(x, node) == torch.float32 for x in entry.activations(node)):
            return False
        if entry.name in _BINARY:
            return self.replace(node, self.residual(node) or self.binary(node, _BINARY[entry.name]))
        if entry.name in calls.ACTIVATIONS and not calls.is_scaled_elu(node):
            return self.replace(node, self.activated(node))
        return self.replace(node, self.averaged(node))

    def replace(self, node: Node, result: Value | None) -> bool:
        if result is None:
            return False
        if node.output in self.written:
            self.written.add(result)
        self.facts.learn_dtype(result, node, torch.float32)
        node.replace_with(result)
        return True

    def quantized(self, node: Node) -> Value | None:
        x, grid = node.inputs[0], (node.const("scale"), node.const("zero_point"))
        if (levels := _levels_of(x)) and x not in self.written:
            if calls.output(levels.qparams) == grid:
                return levels.value
            return Builder(node).op(calls.op("activate"), *calls.operand(levels), *calls.Activation(), *grid)
        if (kernel := _private_kernel(x, node)) is None:
            return None
        kernel.set_arg("scale", Constant(grid[0]))
        kernel.set_arg("zero_point", Constant(grid[1]))
        return x

    def activated(self, node: Node) -> Value | None:
        x, activation = node.inputs[0], calls.activation(node)
        kernel = _private_kernel(x, node)
        if kernel is not None and kernel.const("activation") == "none":
            for name, setting in zip(("activation", "alpha", "beta"), activation, strict=True):
                kernel.set_arg(name, Constant(setting))
            return x
        if not _is_beside_conversion(node):
            return None
        return Builder(node).op(calls.op("activate"), *_operand(x), *activation, *calls.output(None))

    def residual(self, node: Node) -> Value | None:
        """The convolution that can add the other operand of a sum, if it runs in the sum's place."""
        for x, other in (node.inputs[:2], node.inputs[1::-1]) if node.kind == "aten::add" else ():
            conv = _private_kernel(x, node)
            if conv and conv.kind == _CONVOLUTION and conv.const("residual") is None and other is not x:
                conv.move_before(node)
                names = ("residual", "residual_scale", "residual_zero_point", "residual_last")
                settings = (*_operand(other), conv.const("activation") != "none")
                for name, setting in zip(names, settings, strict=True):
                    conv.set_arg(name, Builder(conv).value(setting))
                return x
        return None

    def binary(self, node: Node, op: str) -> Value | None:
        if not _is_beside_conversion(node):
            return None
        first, second = map(_operand, node.inputs[:2])
        return Builder(node).op(op, *first, *second, *calls.Activation(), *calls.output(None))

    def averaged(self, node: Node) -> Value | None:
        levels = _levels_of(node.inputs[0]) if spatial.is_global_average(node) else None
        return spatial.average(Builder(node), node, levels, None) if levels else None


def _levels_of(x: Value) -> Operand | None:
    node = x.made_by(_DEQUANTIZE)
    return Operand(node.inputs[0], QParams(node.const("scale"), node.const("zero_point"))) if node else None


def _operand(x: Value) -> tuple[Value, float, int]:
    return calls.operand(_levels_of(x) or x)


def _private_kernel(x: Value, user: Node) -> Node | None:
    """The kernel that gives these floats to this user alone."""
    kernel = x.made_by(*_FINISHING)
    return kernel if kernel and x.users == [user] and kernel.block is user.block else None


def _is_beside_conversion(node: Node) -> bool:
    if any(x.made_by(_DEQUANTIZE) for x in node.inputs):
        return True
    users = node.output.users
    if len(users) == 1 and calls.activation(users[0]) != calls.Activation():
        users = users[0].output.users
    return [user.kind for user in users] == [_QUANTIZE]
