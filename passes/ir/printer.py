"""Prints the IR. The text holds no addresses, mangled names or weight values."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch

from . import types
from .graph import Block, Constant, Node, Value


def show_block(title: str, block: Block) -> str:
    printer = _Printer()
    header = f"{title}({printer.define(block.parameters)}):"
    return "\n".join([header, *printer.body(block, "  ", "return")])


def show_data(data: Any) -> str:
    if isinstance(data, torch.Tensor):
        return f"{str(data.dtype).removeprefix('torch.')}{list(data.shape)}"
    if isinstance(data, float):
        return repr(float(f"{data:.4g}"))
    if isinstance(data, list | tuple):
        brackets = "[]" if isinstance(data, list) else "()"
        return brackets[0] + ", ".join(map(show_data, data)) + brackets[1]
    if isinstance(data, dict):
        return "{" + ", ".join(f"{key!r}: {show_data(item)}" for key, item in data.items()) + "}"
    if data is None or isinstance(data, int | complex | str | torch.device):
        return repr(data)
    return "<packed>" if isinstance(data, torch.ScriptObject) else "<opaque>"


class _Printer:
    def __init__(self) -> None:
        self.names: dict[Value, str] = {}

    def define(self, values: Iterable[Value]) -> str:
        texts = []
        for value in values:
            name = self.names[value] = f"%{len(self.names)}"
            texts.append(name if value.is_tensor else f"{name}: {types.show(value.type)}")
        return ", ".join(texts)

    def use(self, values: Iterable[Value]) -> str:
        return ", ".join(
            show_data(value.data) if isinstance(value, Constant) else self.names.get(value, "%?")
            for value in values
        )

    def body(self, block: Block, indent: str, keyword: str) -> Iterator[str]:
        for node in block:
            yield indent + self.statement(node)
            labels = ("then", "else") if node.kind == "prim::If" else ("body",) * len(node.blocks)
            for label, inner in zip(labels, node.blocks, strict=True):
                lines = [f"{indent}  {label}({self.define(inner.parameters)}):".replace("()", "")]
                lines += self.body(inner, indent + "    ", "yield")
                yield from lines if len(lines) > 1 else ()
        if block.results:
            yield f"{indent}{keyword} {self.use(block.results)}"

    def statement(self, node: Node) -> str:
        attrs = ", ".join(show_data(data) for data in node.attrs.values())
        call = f"{node.kind}{f'[{attrs}]' if attrs else ''}({self.use(node.inputs)})"
        text = f"{self.define(node.outputs)} = {call}" if node.outputs else call
        return f"{text}  # {node.path}" if node.path and (node.name or node.serves) else text
