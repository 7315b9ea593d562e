"""TorchScript types. The IR uses torch's type objects, and this module has the queries on them."""

from collections.abc import Iterator
from typing import Any, TypeAlias

import torch

from . import namespaces

_C: Any = torch._C

Type: TypeAlias = Any

TENSOR: Type = _C.TensorType.get()
INT: Type = _C.IntType.get()
FLOAT: Type = _C.FloatType.get()
BOOL: Type = _C.BoolType.get()
STR: Type = _C.StringType.get()
NONE: Type = _C.NoneType.get()
DEVICE: Type = _C.DeviceObjType.get()
OPTIONAL_TENSOR: Type = _C.OptionalType(TENSOR)
OPTIONAL_NUMBERS: Type = _C.ListType(_C.OptionalType(_C.NumberType.get()))

_SCALARS = {bool: BOOL, int: INT, float: FLOAT, str: STR, type(None): NONE, torch.device: DEVICE}
_OBJECT_KINDS = frozenset({"ClassType", "InterfaceType"})
_CONTAINER_KINDS = _OBJECT_KINDS | {"ListType", "DictType", "FutureType", "AwaitType", "AnyType"}
_PLAIN_KINDS = frozenset(
    {"TensorType", "IntType", "FloatType", "BoolType", "StringType", "NoneType", "NumberType"}
    | {"DeviceObjType", "ListType", "TupleType", "DictType", "OptionalType"}
)

# TorchScript spells a dtype as its index in c10::ScalarType.
_DTYPE_NAMES = (
    "uint8 int8 int16 int32 int64 float16 float32 float64 complex32 complex64 complex128 bool "
    "qint8 quint8 qint32 bfloat16 quint4x2"
).split()
_DTYPES = {code: getattr(torch, name) for code, name in enumerate(_DTYPE_NAMES) if hasattr(torch, name)}
_DTYPE_CODES = {dtype: code for code, dtype in _DTYPES.items()}

# And torch.per_channel_affine_float_qparams as its index in c10::QScheme.
FLOAT_QPARAMS = 4
# And torch.contiguous_format as its index in c10::MemoryFormat.
CONTIGUOUS = 0

# The code of the channels-last format for each rank that has one.
CHANNELS_LAST = {4: 2, 5: 3}


def dtype_code(dtype: torch.dtype) -> int:
    return _DTYPE_CODES[dtype]


def dtype_of_code(code: int) -> torch.dtype | None:
    return _DTYPES.get(code)


def list_of(element: Type) -> Type:
    return _C.ListType(element)


def tuple_of(elements: list[Type]) -> Type:
    return _C.TupleType(elements)


def dict_of(key: Type, item: Type) -> Type:
    return _C.DictType(key, item)


def of_named_tuple(cls: type) -> Type:
    return torch.jit.annotations.ann_to_type(cls, torch._sources.fake_range())


def of_data(data: Any, declared: Type = None) -> Type:
    """The narrowest type of a Python value. A container keeps its ``declared`` type."""
    if isinstance(data, torch.Tensor):
        return TENSOR
    if type(data) in _SCALARS:
        return _SCALARS[type(data)]
    if declared is not None:
        return declared.getElementType() if declared.kind() == "OptionalType" else declared
    if isinstance(data, list):
        return list_of(of_data(data[0]) if data else INT)
    return _C._jit_try_infer_type(data).type()


def parts(type_: Type) -> Iterator[Type]:
    """The type and those nested in it, without looking inside objects."""
    yield type_
    if type_.kind() not in _OBJECT_KINDS:
        for part in type_.containedTypes():
            yield from parts(part)


def is_tensor(type_: Type) -> bool:
    return bool(type_.kind() == "TensorType")


def is_number(type_: Type) -> bool:
    return type_.kind() in ("IntType", "FloatType")


def may_promote(type_: Type) -> bool:
    """Whether an operand of this type may be a tensor or a complex number, and so widen a float."""
    return any(part.kind() in ("TensorType", "ComplexType", "NumberType") for part in parts(type_))


def is_object(type_: Type) -> bool:
    """Whether this is a module, an interface or an instance of a TorchScript class."""
    kind = type_.kind()
    if kind == "ClassType":
        return not type_.qualified_name().startswith("__torch__.torch.classes.")
    return bool(kind == "InterfaceType")


def is_packed_weight(type_: Type) -> bool:
    """Whether this is an immutable packed weight: a C++ class of torch's kernels, or of a target's."""
    if type_.kind() != "ClassType" or is_object(type_):
        return False
    namespace = type_.qualified_name().split(".")[-2]
    return namespace == "rnn" or namespaces.is_kernel(namespace)


def is_data(type_: Type) -> bool:
    """Whether a value of this type can be a constant."""
    return all(part.kind() in _PLAIN_KINDS or is_packed_weight(part) for part in parts(type_))


def holds_objects(type_: Type) -> bool:
    """Whether a value of this type may need a class that Python has no source for."""
    return any(is_object(part) or part.kind() == "EnumType" for part in parts(type_))


def holds_container(type_: Type) -> bool:
    return any(p.kind() in _CONTAINER_KINDS and not is_packed_weight(p) for p in parts(type_))


def holds_tensor(type_: Type) -> bool:
    return any(map(is_tensor, parts(type_)))


def is_mutable(type_: Type) -> bool:
    """Whether a write through one value of this type can show through another."""
    if type_ is TENSOR:
        return True
    return holds_container(type_) or holds_tensor(type_)


def show(type_: Type) -> str:
    """A short spelling that is the same in every process."""
    if type_.kind() in _OBJECT_KINDS:
        return str(type_.annotation_str.rsplit(".", 1)[-1])
    if type_.kind() == "ListType":
        return show(type_.getElementType()) + "[]"
    return str(type_)
