"""What a node does besides computing its results."""

from ..ir import Node, Value, constant, namespaces, types
from ..ir.graph import GET_STATE
from ..ops import table

_PURE_PRIMITIVES = {GET_STATE} | {
    f"prim::{name}"
    for name in (
        "If Loop ListConstruct ListUnpack TupleConstruct TupleUnpack TupleIndex TupleSlice "
        "DictConstruct unchecked_cast isinstance Uninitialized ConstantChunk CreateObject GetAttr "
        "Constant EnumName EnumValue tolist"
    ).split()
}
_PURE_WITHOUT_SCHEMA = {"aten::__getitem__", "aten::format", "aten::percentFormat"}
_IMPURE = {"aten::wait", "aten::manual_seed", "aten::backward", "prim::Enter", "prim::Exit", "prim::fork"}

# These can return their input, or a view of it, though their schemas do not say so.
_UNDECLARED_VIEWS = {
    f"aten::{name}"
    for name in (
        "dropout feature_dropout alpha_dropout feature_alpha_dropout type_as einsum meshgrid "
        "broadcast_tensors atleast_1d atleast_2d atleast_3d _unsafe_view unsafe_chunk unsafe_split "
        "unsafe_split_with_sizes dequantize sum_to_size conj_physical cartesian_prod to_dense "
        "_pack_padded_sequence wait"
    ).split()
}
_RESHAPES_IN_PLACE = {
    f"aten::{name}_"
    for name in "resize resize_as set squeeze unsqueeze t transpose swapaxes swapdims as_strided".split()
}
_READS_METADATA = {"aten::size", "aten::dim", "aten::numel", "prim::device", "prim::is_nested", "prim::shape"}


def is_opaque(node: Node) -> bool:
    """Whether the node may do anything to its inputs: a call, a custom op or an unknown primitive."""
    if node.signature is None:
        return node.kind not in _PURE_PRIMITIVES and node.kind not in _PURE_WITHOUT_SCHEMA
    # Registering a definition for a custom op is a promise that its schema is complete.
    return not namespaces.is_trusted(node.kind) and table.describe(node) is table.UNKNOWN


def written_inputs(node: Node) -> list[Value]:
    if node.signature is None:
        return []
    written = [node.inputs[index] for index in node.signature.writes]
    if node.kind in ("quantized::conv2d_add", "quantized::conv2d_add_relu"):
        written.append(node.arg("qaccum"))
    elif node.has_arg("running_mean"):
        flags = [node.arg(name) for name in ("training", "use_input_stats") if node.has_arg(name)]
        if any(constant(flag) is not False for flag in flags):
            written += [x for x in map(node.arg, ("running_mean", "running_var")) if constant(x) is not None]
    return written


def may_reshape(write: Node) -> bool:
    """Whether an op that writes to a tensor may change its sizes or strides too."""
    return write.kind in _RESHAPES_IN_PLACE or write.has_arg("out")


def has_effects(node: Node) -> bool:
    if node.blocks:
        return any(has_effects(inner) for block in node.blocks for inner in block)
    if is_opaque(node) or node.kind in _IMPURE or bool(written_inputs(node)):
        return True
    return all(value.type == types.NONE for value in node.outputs) and node.kind not in _PURE_PRIMITIVES


def returns_fresh_tensors(node: Node) -> bool:
    """Whether the node is a tensor op whose results share no memory with anything older."""
    if node.signature is None or node.signature.returns_alias or is_opaque(node):
        return False
    # A target's kernel gives None for a call that it declines.
    fresh = types.OPTIONAL_TENSOR if namespaces.is_declared(node.kind) else types.TENSOR
    gives_tensors = all(result.type in (types.TENSOR, fresh) for result in node.signature.returns)
    return gives_tensors and node.kind not in _UNDECLARED_VIEWS


def reads_only_metadata(node: Node) -> bool:
    return node.kind in _READS_METADATA or (node.kind == "aten::len" and node.inputs[0].is_tensor)


def only_data_user(value: Value) -> Node | None:
    """The user that needs the tensor's elements, if there is exactly one."""
    users = data_users(value)
    return users[0] if len(users) == 1 else None


def data_users(value: Value) -> list[Node]:
    """The users that need the tensor's elements, not just its shape."""
    return [user for user in value.users if not reads_only_metadata(user)]
