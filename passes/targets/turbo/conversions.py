"""Removes the conversions that lowering leaves beside kernels, each of which is a pass over memory.

%y = add(%qx, %r, "relu", None, 0)
%qy = quantize(%y, s, z)                    %qy = add(%qx, %r, "relu", s, z)
"""

from ...analysis.aliasing import Aliases
from ...ir import Builder, Constant, Node, Value
from ...program import Program
from . import depthwise, schemas

_QUANTIZE, _DEQUANTIZE = map(schemas.op, ("quantize", "dequantize"))
# These give floats or quantized values, as their arguments say.
_QUANTIZING = (
    *map(schemas.op, ("convolution", "linear", "add", "multiply", "activate", "affine")),
    *map(schemas.op, ("preactivated_convolution", "winograd_convolution", "group_norm")),
    depthwise.FLOAT_DEPTHWISE,
    depthwise.EXPAND_DEPTHWISE,
)


def absorb_conversions(program: Program) -> bool:
    """Have a kernel quantize its own result, and requantize without going through float."""
    aliases, changed = Aliases(program), False
    for node in program.walk():
        if node.kind == _QUANTIZE and (result := _without_conversion(node, aliases)) is not None:
            node.replace_with(result)
            changed = True
    return changed


def _without_conversion(quantize: Node, aliases: Aliases) -> Value | None:
    x, qparams = quantize.inputs[0], (quantize.const("scale"), quantize.const("zero_point"))
    if (source := x.made_by(_DEQUANTIZE)) and not aliases.is_written(x):
        if (source.const("scale"), source.const("zero_point")) == qparams:
            return source.inputs[0]
        return Builder(quantize).op(schemas.op("activate"), *source.inputs, *schemas.Activation(), *qparams)
    kernel = x.made_by(*_QUANTIZING)
    if kernel is None or x.users != [quantize] or kernel.block is not quantize.block:
        return None
    if kernel.has_arg("with_mean") and kernel.const("with_mean"):
        return None
    kernel.set_arg("scale", Constant(qparams[0]))
    kernel.set_arg("zero_point", Constant(qparams[1]))
    return x
