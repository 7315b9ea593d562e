"""Python's operators on sizes and other numbers, as TorchScript's ops."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

from ..ir import Builder, Value, constant, types

# Each has an overload for integers and one for floats.
_OVERLOADED = {name: f"aten::{name}" for name in "add sub mul neg floordiv eq ne lt le gt ge".split()}
_OVERLOADED |= {"mod": "aten::remainder", "min": "prim::min", "max": "prim::max", "abs": "prim::abs"}
_ON_FLOATS = {"truediv": "div", "pow": "pow", "sqrt": "sqrt", "log2": "log2", "round": "round"}
_ON_FLOATS |= {"floor": "floor", "ceil": "ceil", "trunc": "Int", "int": "Int"}
_ON_BITS = ("and", "or", "xor", "lshift", "rshift")
_CASTS = {"int": "aten::Int", "float": "aten::Float", "bool": "aten::Bool"}


def on_numbers(build: Builder, function: str, operands: Sequence[Any]) -> Value | None:
    """The result of ``operator.add``, ``torch.sym_max`` or the like, by its name. None if it is unknown."""
    name = function.strip("_").removeprefix("sym_").lower()
    if name == "sum":
        terms = operands[0] if isinstance(operands[0], list | tuple) else operands
        return _folded(build, "add", terms)
    values = [build.value(operand) for operand in operands]
    if any(str(value.type) not in _CASTS for value in values):
        return None
    if name in ("min", "max", "and", "or") and len(values) > 2:
        return _folded(build, name, values)
    kind = types.FLOAT if any(value.type == types.FLOAT for value in values) else types.INT
    if name == "mod" and kind == types.INT and not constant(values[1], 0):
        # TorchScript's remainder kills the process if the divisor is 0, where its division raises.
        whole = on_numbers(build, "mul", [on_numbers(build, "floordiv", values), values[1]])
        return on_numbers(build, "sub", [values[0], whole])
    if name in _OVERLOADED:
        return build.op(f"{_OVERLOADED[name]}.{kind}", *(cast(build, value, kind) for value in values))
    if name in _ON_BITS:
        kind = types.BOOL if all(value.type == types.BOOL for value in values) else types.INT
        return build.op(f"aten::__{name}__.{kind}", *(cast(build, value, kind) for value in values))
    if name in _ON_FLOATS and len(values) == (2 if name in ("truediv", "pow") else 1):
        floats = [cast(build, value, types.FLOAT) for value in values]
        if name == "log2":
            return build.op("aten::log.float_float", *floats, 2.0)
        result = build.op(f"aten::{_ON_FLOATS[name]}.float", *floats)
        is_whole = name == "round" or (name == "pow" and kind == types.INT)
        return cast(build, result, types.INT) if is_whole else result
    if name == "not":
        return build.op("aten::__not__", cast(build, values[0], types.BOOL))
    if name == "ite":
        then, otherwise = (cast(build, value, kind) for value in values[1:])
        return build.choose(values[0], lambda _: then, lambda _: otherwise)
    return {"float": cast(build, values[0], types.FLOAT), "pos": values[0]}.get(name)


def _folded(build: Builder, name: str, operands: Sequence[Any]) -> Value | None:
    first: Value | None = build.value(operands[0])
    return reduce(lambda total, item: on_numbers(build, name, [total, item]), operands[1:], first)


def cast(build: Builder, value: Value, wanted: types.Type) -> Value:
    """A number, or a tensor with one element, as an int, a float or a bool."""
    if value.type == wanted:
        return value
    return build.op(f"{_CASTS[str(wanted)]}.{value.type}", value)
