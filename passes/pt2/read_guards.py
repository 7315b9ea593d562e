"""Makes a program refuse the sizes that its exported form refuses, as its graph is wrong for those.

Torch keeps guards as Python expressions, such as ``x.size()[1] <= 512``. They are parsed, and never run.
"""

import ast
from collections.abc import Iterator, Sequence
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, fx

from ..errors import ModelError
from ..ir import Builder, Value, types
from ..program.structures import is_plain, require
from .read_interface import Leaf
from .read_notes import expression_of
from .read_numbers import cast, on_numbers

# The submodule that tests an exported module's inputs, and how its messages start.
GUARDS, _FAILED = "_guards_fn", "Guard failed: "

_OPERATORS = {"Mult": "mul", "Div": "truediv", "USub": "neg", "UAdd": "pos", "BitAnd": "and", "BitOr": "or"}
_OPERATORS |= {"BitXor": "xor", "NotEq": "ne", "LtE": "le", "GtE": "ge"}


def guard_sizes(build: Builder, module: fx.GraphModule, leaves: Sequence[Leaf]) -> None:
    """Test the shapes that the inputs were exported with, and whatever else tracing assumed of them."""
    constants = tuple(f"{x.path} {test} " for x in leaves if is_plain(x.example) for test in ("==", "is"))
    recorded = _recorded(getattr(getattr(module, GUARDS, None), "forward", None), set())
    translator, ranges = _Translator(build, leaves), dict(getattr(module, "range_constraints", {}))
    for guard in dict.fromkeys([*_of_shapes(leaves, ranges), *recorded]):
        if guard.startswith(constants):
            continue
        try:
            holds = translator.value(ast.parse(guard, mode="eval").body)
        except (SyntaxError, RecursionError, LookupError):
            raise ModelError(f"The exported program has a guard that jitquant cannot read: {guard}") from None
        message = (
            f"This model was exported for inputs with {guard}, and takes no others. To free an axis, export "
            "it with dynamic_shapes."
        )
        build.inline(require, cast(build, holds, types.BOOL), message)


def _recorded(function: Any, seen: set[int]) -> Iterator[str]:
    """The guards of a module, which keeps their text only in the messages of a function that it wraps."""
    if not isinstance(function, FunctionType) or id(function) in seen:
        return
    seen.add(id(function))
    texts = [text for text in function.__code__.co_consts if isinstance(text, str)]
    yield from (text.removeprefix(_FAILED) for text in texts if text.startswith(_FAILED))
    for cell in function.__closure__ or ():
        yield from _recorded(cell.cell_contents, seen)


def _sizes(leaves: Sequence[Leaf]) -> Iterator[tuple[str, Any]]:
    for path, example, _ in leaves:
        if isinstance(example, Tensor):
            yield from ((f"{path}.size()[{axis}]", expression_of(n)) for axis, n in enumerate(example.shape))
        elif isinstance(example, torch.SymInt):
            yield path, expression_of(example)


def _of_shapes(leaves: Sequence[Leaf], ranges: dict[Any, Any]) -> Iterator[str]:
    """Fixed sizes, ranges, and sizes that follow from others. A module has these even with no guards."""
    sources: dict[Any, str] = {}
    for source, size in _sizes(leaves):
        if isinstance(size, int) or size in sources:
            yield f"{source} == {sources.get(size, size)}"
            continue
        sources[size] = source
        # Torch takes a free size to be at least 2, and runs its graph on 0 and 1 all the same.
        if size in ranges and ranges[size].lower > 2:
            yield f"{source} >= {ranges[size].lower}"
        if size in ranges and ranges[size].upper.is_Integer:
            yield f"{source} <= {ranges[size].upper}"
    symbols = {str(size): source for size, source in sources.items() if size.is_Symbol}
    for size, source in sources.items():
        if size.is_Symbol or len(size.free_symbols) != 1:
            continue
        (symbol,) = size.free_symbols
        factor, offset = size.coeff(symbol), size.subs(symbol, 0)
        if factor.is_Integer and size == factor * symbol + offset:
            shifted = f"({source} - {offset})" if offset else source
            root = symbols.setdefault(str(symbol), f"({shifted} // {factor})")
            yield f"{shifted} == {root}" if factor == 1 else f"{shifted} == {factor} * {root}"


class _Translator:
    """Writes expressions into the graph, each once. It raises a LookupError for what it does not know."""

    def __init__(self, build: Builder, leaves: Sequence[Leaf]) -> None:
        self.build = build
        self.known: dict[str, Value] = {leaf.path: build.value(leaf.operand) for leaf in leaves}

    def value(self, node: ast.expr) -> Value:
        if (text := ast.unparse(node)) not in self.known:
            self.known[text] = self._translated(node)
        return self.known[text]

    def _translated(self, node: ast.expr) -> Value:
        match node:
            case ast.Constant(int() | float() as number):
                return self.build.value(number)
            case ast.Subscript(ast.Call(ast.Attribute(x, "size" | "stride" as query), []), axis):
                return self.build.op(f"aten::{query}.int", self.value(x), self.value(axis))
            case ast.Call(ast.Attribute(x, "storage_offset" | "dim" as query), []):
                return self.build.op(f"aten::{query}", self.value(x))
            case ast.Call(ast.Name(name) | ast.Attribute(_, name), operands):
                return self._apply(name, operands)
            case ast.IfExp(test, then, otherwise):
                return self._apply("ite", [test, then, otherwise])
            case ast.UnaryOp(op, operand):
                return self._apply(type(op).__name__, [operand])
            case ast.BinOp(left, op, right):
                return self._apply(type(op).__name__, [left, right])
            case ast.BoolOp(op, operands):
                return self._apply(type(op).__name__, operands)
            case ast.Compare(left, [op], [right]):
                return self._apply(type(op).__name__, [left, right])
            case ast.Compare(left, [op, *ops], [middle, *rest]):
                return self._apply("and", [ast.Compare(left, [op], [middle]), ast.Compare(middle, ops, rest)])
        raise LookupError

    def _apply(self, name: str, operands: Sequence[ast.expr]) -> Value:
        result = on_numbers(self.build, _OPERATORS.get(name, name), [self.value(x) for x in operands])
        if result is None:
            raise LookupError
        return result
