"""Gives a flat trace the arguments and the result of the method that it was made from.

forward(%0, %1):                     forward(%ids, %mask, %scale):
  ...                                  raise unless %scale == 2.0
  return (%logits, %read)              ...
                                       raise unless %read
                                       return {"logits": %logits}
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor

from ..passes import Program
from ..passes.ir import Block, Builder, Constant, Value, types
from ..passes.ir.data import Method
from ..passes.ir.signatures import REQUIRED, Argument
from ..passes.program.structures import packed, require
from .entry_points import EntryPoint
from .recording import Recording, tensors_of

_EQUALS = {bool: "aten::eq.bool", int: "aten::eq.int", float: "aten::eq.float", str: "aten::eq.str"}


class ReadGuard(NamedTuple):
    """A run-time test that read ``number`` has the value that it had in tracing, or one in ``limits``."""

    number: int
    message: str
    limits: tuple[float, float] | None = None


def flat_results(program: Program) -> Sequence[Value]:
    (result,) = program.methods["forward"].body.results
    return list(map(Constant, result.data)) if isinstance(result, Constant) else result.node.inputs


def set_result(program: Program, result: Value) -> None:
    method = program.methods["forward"]
    method.body.end.set_inputs([result])
    method.signature = replace(method.signature, returns=(Argument("", result.type),))


def method_of(
    program: Program, recording: Recording, guards: Sequence[ReadGuard], entry: EntryPoint
) -> Method:
    """The method that users call. ``program`` is the recording's, and is used up."""
    flat, results = program.methods["forward"], flat_results(program)
    seen = results[len(tensors_of(recording.result)) :]
    for number, message, limits in guards:
        read, copy = recording.reads[number], seen[number].node
        if limits is None:
            Builder.after(copy).inline(_require_truth, copy.inputs[0], read.value, message)
        else:
            Builder.after(copy).inline(_require_within, copy.inputs[0], *map(float, limits), message)
    set_result(program, packed(Builder(flat.body.end), recording.result, iter(results)))

    arguments = tuple(
        Argument(name, _type_of(value), entry.defaults.get(name, REQUIRED))
        for name, value in recording.example.items()
    )
    body = Block(argument.type for argument in arguments)
    tensors = [
        tensor
        for (name, value), parameter in zip(recording.example.items(), body.parameters, strict=True)
        for tensor in _unpacked(Builder(body.end), name, value, parameter, not entry.is_lenient)
    ]
    body.end.set_inputs(flat.body.copy_before(body.end, tensors))
    return Method(replace(flat.signature, arguments=arguments), body)


def _type_of(data: Any) -> types.Type:
    if isinstance(data, tuple):
        return types.tuple_of([_type_of(item) for item in data])
    if isinstance(data, list):
        return types.list_of(_type_of(data[0]))
    if isinstance(data, dict):
        key, item = next(iter(data.items()))
        return types.dict_of(_type_of(key), _type_of(item))
    return types.of_data(data)


def _unpacked(build: Builder, name: str, data: Any, value: Value, is_strict: bool) -> Iterator[Value]:
    """The tensors in a parameter. Whatever else it holds must be what the example held."""
    if isinstance(data, Tensor):
        if is_strict:
            kind = "floats" if data.is_floating_point() else "integers"
            message = f"This model was traced with {data.dim()}-d {kind} in {name}, and takes only those."
            rank = build.op("aten::dim", value)
            build.inline(require, build.op("aten::eq.int", rank, data.dim()), message)
            is_float = build.op("aten::is_floating_point", value)
            build.inline(require, build.op("aten::eq.bool", is_float, data.is_floating_point()), message)
        yield value
    elif isinstance(data, tuple | list):
        kind = "prim::TupleUnpack" if isinstance(data, tuple) else "prim::ListUnpack"
        for item, part in zip(data, build.node(kind, [value], map(_type_of, data)).outputs, strict=True):
            yield from _unpacked(build, name, item, part, is_strict)
    elif isinstance(data, dict):
        message = f"This model was traced with the keys {list(data)} in {name}, and takes no others."
        length = build.node("aten::len", [value], [types.INT]).output
        build.inline(require, build.op("aten::eq.int", length, len(data)), message)
        for key, item in data.items():
            part = build.node("aten::__getitem__", [value, key], [_type_of(item)]).output
            yield from _unpacked(build, name, item, part, is_strict)
    elif data is not None:
        message = f"This model was traced with {data!r} in {name}, and takes no other value there."
        build.inline(require, build.op(_EQUALS[type(data)], value, data), message)


def _require_truth(condition: Tensor, truth: bool, message: str) -> None:
    if bool(condition) != truth:
        raise ValueError(message)


def _require_within(number: Tensor, low: float, high: float, message: str) -> None:
    if bool((number.float() < low) | (number.float() > high)):
        raise ValueError(message)
