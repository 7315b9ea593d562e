"""Translates one call of an operator. TorchScript has the same ops, but is stricter about their arguments.

aten.add.Tensor(x, 3)                       aten::add.Scalar(%x, 3, 1)
aten.sym_size.int(x, 0)                     aten::size.int(%x, 0)
aten._to_copy(x, dtype=bool, device=cuda)   aten::to.dtype(%x, bool)
"""

from collections.abc import Sequence
from typing import Any

import torch

from ..bridge.devices import CPU
from ..ir import Builder, Constant, Value, signatures, types
from ..ir.signatures import Signature
from ..ops import kinds
from ..program.structures import require
from .read_notes import Notes
from .read_numbers import cast


class Unreadable(Exception):
    """The rest of a sentence that starts with an op and its place."""


_RENAMED = {
    "aten::sym_size.int": "aten::size.int",
    "aten::sym_stride.int": "aten::stride.int",
    "aten::sym_numel.": "aten::numel",
    "aten::sym_storage_offset.": "aten::storage_offset",
    "aten::lift_fresh_copy.": "aten::clone",
    "aten::_unsafe_view.": "aten::view",
}
# The guards on the inputs imply the first, and an assertion of their own follows the others.
_IMPLIED = kinds.aten("_assert_tensor_metadata sym_constrain_range sym_constrain_range_for_size")
# TorchScript spells these as their indices in C++.
_ENUMS = {torch.strided: 0, torch.contiguous_format: types.CONTIGUOUS, torch.preserve_format: 1}
_ENUMS |= {torch.channels_last: types.CHANNELS_LAST[4], torch.channels_last_3d: types.CHANNELS_LAST[5]}
_NUMBER_TYPES = {torch.SymInt: types.INT, torch.SymFloat: types.FLOAT, torch.SymBool: types.BOOL}
_NUMBER_TYPES |= {int: types.INT, float: types.FLOAT, bool: types.BOOL}


def read_op(build: Builder, schema: Any, given: dict[str, Any], example: Any, notes: Notes) -> Any:
    """The op's result, or a list of them, for the arguments ``given``. ``example`` is a fake result."""
    kind, first = schema.name, next(iter(given.values()), None)
    if _trains(kind, given):
        raise Unreadable(
            "runs in training mode, which an exported program cannot leave. Call model.eval(), and export "
            "the model again."
        )
    if kind in _IMPLIED:
        return None
    if kind in ("aten::alias", "aten::lift_fresh"):
        return first
    if kind == "aten::_assert_scalar":
        return build.inline(require, cast(build, build.value(first), types.BOOL), given["assert_msg"])
    if kind in ("aten::item", "aten::_local_scalar_dense") and type(example) in _NUMBER_TYPES:
        return cast(build, given["self"], _NUMBER_TYPES[type(example)])
    if kind in ("aten::to", "aten::_to_copy") and example.layout == torch.strided:
        return _conversion(build, given, example.dtype, notes, kind == "aten::_to_copy")
    name = f"{kind}.{schema.overload_name}"
    if kind in kinds.CONVOLUTIONS and not schema.overload_name and example.dim() == int(kind[-2]) + 2:
        # This spelling takes only batches. Like a trace's, it tells later passes the rank.
        name, given = "aten::convolution", _convolution_defaults(example.dim() - 2) | given
    signature = signatures.find(_RENAMED.get(name, name))
    if signature is None:
        raise Unreadable("has no counterpart in TorchScript.")
    lengths = {argument.name: argument.N for argument in schema.arguments}
    return _call(build, _for_numbers(signature, given), given, lengths, example)


def _convolution_defaults(axes: int) -> dict[str, Any]:
    sizes = {"stride": 1, "padding": 0, "dilation": 1, "output_padding": 0}
    return {"bias": None, "transposed": False, "groups": 1} | {name: [n] * axes for name, n in sizes.items()}


def _trains(kind: str, given: dict[str, Any]) -> bool:
    """Whether the op drops values at random, or updates running statistics."""
    if "dropout" in kind or given.get("dropout"):
        return given.get("train") is not False and given.get("p") != 0
    updates = given.get("training") or given.get("use_input_stats") or kind.endswith("_with_update")
    return bool(given.get("dropout_p") or (updates and given.get("running_mean") is not None))


def _conversion(build: Builder, given: dict[str, Any], dtype: torch.dtype, notes: Notes, copies: bool) -> Any:
    """Every tensor is on the CPU, so only the dtype and the memory format can change."""
    x, layout = given["self"], given.get("memory_format")
    layout = None if layout == torch.preserve_format else layout
    is_same, copies = notes.dtype(x) == dtype, copies or given.get("copy", False)
    if is_same and layout is None:
        return build.op("aten::clone", x) if copies else x
    return build.op("aten::to.dtype", x, _data(dtype), False, copies and is_same, _data(layout))


def _for_numbers(signature: Signature, given: dict[str, Any]) -> Signature:
    """The overload that takes a number as its second argument, if the call has one there for a tensor."""
    second = signature.arguments[1:2]
    if not (second and types.is_tensor(second[0].type) and _is_number(given.get(second[0].name))):
        return signature
    scalar = signatures.find(f"{signature.kind}.{signature.overload.replace('Tensor', 'Scalar') or 'Scalar'}")
    return scalar if scalar and list(scalar.positions) == list(signature.positions) else signature


def _is_number(operand: Any) -> bool:
    if isinstance(operand, Value):
        return operand.type in _NUMBER_TYPES.values()
    return isinstance(operand, int | float)


def _call(
    build: Builder, signature: Signature, given: dict[str, Any], lengths: dict[str, int | None], example: Any
) -> Any:
    operands, has_bool = {}, False
    for argument in signature.arguments:
        if argument.name not in given:
            continue
        operand, wanted = given[argument.name], _without_none(argument.type)
        if _is_number(operand) and wanted.kind() == "ListType":
            operand = [operand] * (lengths[argument.name] or 1)
        if _is_number(operand) and wanted.kind() in ("NumberType", "TensorType"):
            # TorchScript takes no bool for a Scalar.
            operand = build.value(operand)
            if operand.type == types.BOOL:
                operand, has_bool = _converted(build, operand, types.INT), True
            if wanted.kind() == "TensorType":
                operand = build.op("aten::scalar_tensor", operand, dtype=_dtype_beside(example, operand))
        operands[argument.name] = _converted(build, operand, wanted)
    node = build.invoke(f"{signature.kind}.{signature.overload}", **operands)
    if len(node.outputs) != 1:
        return list(node.outputs)
    if isinstance(example, list | tuple) and node.output.type.kind() == "ListType":
        item = node.output.type.getElementType()
        return list(build.node("prim::ListUnpack", [node.output], [item] * len(example)).outputs)
    if has_bool and getattr(example, "dtype", None) == torch.bool and not signature.writes:
        return build.op("aten::to.dtype", node.output, torch.bool)
    return node.output


def _dtype_beside(example: Any, number: Value) -> torch.dtype:
    """The dtype of a tensor that stands for a number, and promotes as little as a number does."""
    if isinstance(example, torch.Tensor) and example.dtype != torch.bool:
        return example.dtype
    return torch.float32 if number.type == types.FLOAT else torch.int64


def _without_none(type_: types.Type) -> types.Type:
    return type_.getElementType() if type_.kind() == "OptionalType" else type_


def _converted(build: Builder, operand: Any, wanted: types.Type) -> Value:
    if isinstance(operand, list | tuple):
        return _list(build, operand, wanted)
    if wanted == types.DEVICE and operand is not None:
        return Constant(CPU)
    value = operand if isinstance(operand, Value) else Constant(_data(operand))
    if not _is_number(value) or wanted not in _NUMBER_TYPES.values():
        return value
    if isinstance(value, Constant):
        return Constant({"int": int, "float": float, "bool": bool}[str(wanted)](value.data))
    return cast(build, value, wanted)


def _list(build: Builder, operands: Sequence[Any], type_: types.Type) -> Value:
    item_type = type_.getElementType()
    items = [_converted(build, operand, item_type) for operand in operands]
    if item_type in _NUMBER_TYPES.values() and all(isinstance(item, Constant) for item in items):
        return Constant([item.data for item in items if isinstance(item, Constant)], type_)
    return build.node("prim::ListConstruct", items, [type_]).output


def _data(operand: Any) -> Any:
    if operand is None or isinstance(operand, int | float | str):
        return operand
    try:
        return types.dtype_code(operand) if isinstance(operand, torch.dtype) else _ENUMS[operand]
    except (KeyError, TypeError):
        raise Unreadable(f"takes {operand}, which jitquant cannot hold.") from None
