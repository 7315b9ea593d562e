"""Translates the nodes of an exported FX graph, with the graphs of its branches and loops.

%w = get_attr conv.weight                   %w = state::get["conv.weight"]
%y = cond(%p, true_graph, false_graph, …)   %y = prim::If(aten::Bool(%p))
"""

import operator
from collections.abc import Hashable, Sequence
from functools import reduce
from typing import Any

import torch
from torch import fx, nn
from torch._subclasses import FakeTensor

from ..bridge.assembler import Slot, SlotRole
from ..errors import ModelError
from ..ir import Builder, Constant, Node, Value, types
from ..ir.data import identity
from ..ops.geometry import NO_END
from .read_guards import GUARDS
from .read_modules import Modules, function_of
from .read_notes import Notes
from .read_numbers import cast, on_numbers
from .read_ops import Unreadable, read_op


class GraphReader:
    """Fills ``state`` with the tensors that the graphs read, and ``notes`` with what they say of nodes."""

    def __init__(self, root: fx.GraphModule) -> None:
        self.root = root
        self.state: dict[str, Slot] = {}
        self.notes, self.modules = Notes(), Modules(root)
        self._buffers = {path for path, _ in root.named_buffers(remove_duplicate=False)}
        self._on_cpu: dict[Hashable, torch.Tensor] = {}

    def read(self, module: fx.GraphModule, operands: Sequence[Any], end: Node, path: str = "") -> list[Any]:
        """Write the module's graph before ``end``, and return its results. ``path`` is its caller's."""
        scope = dict(zip(module.graph.find_nodes(op="placeholder"), operands, strict=True))
        paths = self.modules.paths(module.graph, scope, path)
        for node in module.graph.nodes:
            if node.op == "output":
                results = fx.node.map_arg(node.args[0], scope.__getitem__)
                return list(results) if isinstance(results, list | tuple) else [results]
            if node.op != "placeholder":
                build = Builder(end)
                build.path = paths[node]
                scope[node] = self._node(build, module, node, scope)
            self._note_example(scope[node], node.meta.get("val"))
        return []

    def _node(self, build: Builder, module: fx.GraphModule, node: fx.Node, scope: dict[fx.Node, Any]) -> Any:
        if node.op == "get_attr":
            return self._attribute(build, module, str(node.target))
        if (node.op, node.target) == ("call_module", GUARDS):
            return None
        args: Any = fx.node.map_arg(node.args, scope.__getitem__)
        kwargs: Any = fx.node.map_arg(node.kwargs, scope.__getitem__)
        try:
            return self._call(build, node, args, kwargs)
        except Unreadable as error:
            op = getattr(node.target, "_name", None) or getattr(node.target, "__name__", node.target)
            raise ModelError(f"In the exported program, {op} in {build.path or 'forward'} {error}") from None

    def _note_example(self, result: Any, example: Any) -> None:
        if isinstance(result, Value) and isinstance(example, torch.Tensor):
            self.notes.examples.setdefault(result, example)
        elif isinstance(result, list) and isinstance(example, list | tuple):
            for pair in zip(result, example, strict=False):
                self._note_example(*pair)

    def _attribute(self, build: Builder, module: fx.GraphModule, path: str) -> Any:
        data: Any = reduce(getattr, path.split("."), module)
        if not isinstance(data, torch.Tensor):
            return data
        if data.is_meta or isinstance(data, FakeTensor):
            raise ModelError(f"The exported program has no values for {path}. Export it with its weights.")
        if type(data) not in (torch.Tensor, nn.Parameter):
            raise ModelError(f"The exported program's {path} is a {type(data).__name__}, not a plain tensor.")
        tensor = self._on_cpu.setdefault(identity(data), data.detach().cpu())
        if module is not self.root:
            return Constant(tensor)
        role = SlotRole.BUFFER if path in self._buffers else SlotRole.ATTRIBUTE
        if isinstance(data, nn.Parameter):
            role, tensor = SlotRole.PARAMETER, tensor.requires_grad_(data.requires_grad)
        self.state[path] = Slot(tensor, types.TENSOR, role)
        return build.state(path, types.TENSOR)

    def _call(self, build: Builder, node: fx.Node, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        target: Any = node.target
        if node.op != "call_function":
            raise Unreadable("is not an op of torch.export.")
        if target is operator.getitem:
            return args[0][args[1]]
        if isinstance(target, torch._ops.HigherOrderOperator):
            return self._higher_order(build, target.name(), args)
        if not isinstance(target, torch._ops.OpOverload):
            if (number := on_numbers(build, target.__name__, args)) is None:
                raise Unreadable("has no counterpart in TorchScript.")
            return number
        names = [argument.name for argument in target._schema.arguments]
        given = dict(zip(names, args, strict=False)) | kwargs
        result = read_op(build, target._schema, given, node.meta.get("val"), self.notes)
        is_new = isinstance(result, Value) and result not in self.notes.examples
        if is_new and f"aten::{function_of(node)}" == result.node.kind:
            self.notes.as_written.add(result.node)
        return result

    def _higher_order(self, build: Builder, name: str, args: Sequence[Any]) -> list[Any]:
        if name == "cond":
            return self._branch(build, *args)
        if name == "while_loop":
            return self._loop(build, *args)
        if name == "wrap_with_set_grad_enabled":
            return self.read(args[1], args[2:], build.anchor, build.path)
        if name == "wrap_with_autocast" and not args[2]:
            return self.read(args[4], args[5:], build.anchor, build.path)
        if name == "wrap_with_autocast":
            raise Unreadable("computes in a narrower dtype. Export the model without torch.autocast.")
        raise Unreadable("cannot be read. Of torch's control flow, jitquant reads cond and while_loop.")

    def _values(self, module: fx.GraphModule, operands: Sequence[Any], build: Builder) -> list[Value]:
        return [build.value(result) for result in self.read(module, operands, build.anchor, build.path)]

    def _branch(
        self, build: Builder, test: Any, then: fx.GraphModule, otherwise: fx.GraphModule, operands: list[Any]
    ) -> list[Value]:
        branch = build.node("prim::If", [cast(build, build.value(test), types.BOOL)], [])
        for module in (then, otherwise):
            block = branch.add_block()
            block.end.set_inputs(self._values(module, operands, Builder(block.end, branch)))
        branch.outputs = [Value(result.type, branch) for result in branch.blocks[0].results]
        return list(branch.outputs)

    def _loop(
        self, build: Builder, test: fx.GraphModule, step: fx.GraphModule, start: list[Any], others: list[Any]
    ) -> list[Value]:
        def goes_on(at: Builder, carried: Sequence[Value]) -> Value:
            return cast(at, self._values(test, [*carried, *others], at)[0], types.BOOL)

        initial = [build.value(operand) for operand in start]
        carried_types = [value.type for value in initial]
        loop = build.node("prim::Loop", [NO_END, goes_on(build, initial), *initial], carried_types)
        body = loop.add_block([types.INT, *carried_types])
        inside = Builder(body.end, loop)
        carried = self._values(step, [*body.parameters[1:], *others], inside)
        body.end.set_inputs([goes_on(inside, carried), *carried])
        return list(loop.outputs)
