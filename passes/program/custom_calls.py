"""A call of a user's custom module, as an op that the planner can quantize.

    %y = CallMethod["forward"](%observed, %x, 3)     %y = custom_module([%x], %observed, %quantized, None, 3)

The op exists only in the IR. It is written out as a call again: of the quantized module between a
dequantize and a quantize, and of the observed one anywhere else.
"""

from collections.abc import Iterable, Sequence

from ..ir import Builder, Node, Value, types
from ..ir.signatures import Argument, Signature
from ..ops import table
from ..ops.definition import Op, Worth

KIND = "quantized::custom_module"
OP_DEF = Op("custom_module", frozenset({KIND}), worth=Worth.ALWAYS)
table.register(OP_DEF)

_LEADING = ("operands", "observed", "quantized")


def from_call(call: Node) -> Node:
    """Replace a call of an observed module by the op."""
    observed, *arguments = call.inputs
    positions = [index for index, value in enumerate(arguments) if value.is_tensor]
    settings = [None if value.is_tensor else value for value in arguments]
    inputs = [[arguments[index] for index in positions], observed, None, *settings]
    node = Builder(call).node(KIND, inputs, [types.TENSOR], positions=positions)
    names = [*_LEADING, *(f"setting{index}" for index in range(len(settings)))]
    declared = tuple(Argument(name, value.type) for name, value in zip(names, node.inputs, strict=True))
    node.signature = Signature(KIND, "", declared, (Argument("", types.TENSOR),))
    node.inherit(call)
    call.replace_with(node.output)
    return node


def argument_types(node: Node) -> list[types.Type]:
    """What the module is called with, for the op or for a plain call."""
    if node.kind != KIND:
        return [value.type for value in node.inputs[1:]]
    return [types.TENSOR if i in node.attrs["positions"] else v.type for i, v in enumerate(node.inputs[3:])]


def write_as_calls(nodes: Iterable[Node]) -> None:
    for node in nodes:
        build, listed = Builder(node), node.inputs[0].node
        observed, quantized = node.arg("observed"), node.arg("quantized")
        if quantized.type != types.NONE and all(x.made_by("aten::dequantize") for x in listed.inputs):
            qvalues = _call(build, node, quantized, [x.node.inputs[0] for x in listed.inputs])
            node.replace_with(build.op("aten::dequantize.self", qvalues))
        else:
            node.replace_with(_call(build, node, observed, listed.inputs))
        for producer in (listed, observed.node, quantized.node):
            if not producer.erased and not producer.output.users:
                producer.erase()


def _call(build: Builder, node: Node, module: Value, operands: Sequence[Value]) -> Value:
    arguments = list(node.inputs[3:])
    for position, operand in zip(node.attrs["positions"], operands, strict=True):
        arguments[position] = operand
    return build.call_method(module, "forward", arguments, types.TENSOR)
