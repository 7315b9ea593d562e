"""Picks the ops that a short listing must show. Views, copies and other minor ops are left out."""

from collections.abc import Sequence

from ..passes.ops import kinds, table
from ..passes.ops.traits import Trait
from ..passes.quant.plan import Decision
from ..passes.quant.precision import Scheme
from .braces import family

# These may hold weights that the plan does not count, as no scheme applies to them.
_OTHER_LAYERS = kinds.aten(
    "matmul mm bmm addmm baddbmm mv addmv einsum tensordot bilinear prelu rnn_tanh rnn_relu rms_norm "
    "convolution _convolution _convolution_mode conv_tbc scaled_dot_product_attention "
    "_native_multi_head_attention _transformer_encoder_layer_fwd"
) | {"prim::CallMethod", "prim::PythonOp"}


def notable_ops(ops: Sequence[Decision]) -> list[Decision]:
    """The layers, the ops that have a kernel, and the float ops that have a kernel in another block."""
    op_defs = table.op_defs()
    moves = {kind for op_def in op_defs if op_def.name == "shape" for kind in op_def.kinds}
    layers = _OTHER_LAYERS.union(
        *(op_def.kinds for op_def in op_defs if op_def.weights or op_def.has(Trait.NORM))
    )
    with_kernels = {_position(op) for op in ops if op.kernel or op.scheme is not Scheme.FLOAT}

    def matters(op: Decision) -> bool:
        if op.weight_bytes or op.macs or op.kind in layers or op.merged_into:
            return True
        # Nothing is known of an op that is not torch's own, so it may be a layer.
        if not op.kind.startswith(("aten::", "prim::")):
            return True
        return op.kind not in moves and _position(op) in with_kernels

    return list(filter(matters, ops))


def _position(op: Decision) -> str:
    """A key that is equal for the same op in every block. Without module paths, only its kind is known."""
    return family(op.name) if op.path else op.kind
