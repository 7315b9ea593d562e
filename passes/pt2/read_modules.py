"""Finds the module that each node of an exported graph came from."""

from collections.abc import Mapping
from typing import Any

from torch import fx, nn

from ..ir import Value
from ..ir.graph import GET_STATE

_LAYERS = {name.lower(): cls for name, cls in vars(nn).items() if isinstance(cls, type)}


def call_of(node: fx.Node) -> str:
    """The call of a torch function that the node is a part of, such as ``linear_2``, if that is recorded."""
    return str(node.meta.get("torch_fn", ("",))[0])


def function_of(node: fx.Node) -> str:
    return call_of(node).rpartition("_")[0]


class Modules:
    """Collects each module's class, as TorchScript names it. It is empty for one that is never called."""

    def __init__(self, root: nn.Module) -> None:
        self.classes = {"": ""}
        for name in root.state_dict():
            self._note(name.rpartition(".")[0], "")

    def paths(self, graph: fx.Graph, operands: Mapping[fx.Node, Any], caller: str) -> dict[fx.Node, str]:
        """Each node's module path. ``operands`` are the graph's inputs, and ``caller`` its own path."""
        owners = {
            call_of(user): owner
            for placeholder, operand in operands.items()
            for user in placeholder.users
            if call_of(user) and (owner := self._owner(operand, user, caller))
        }
        return {node: self._recorded(node) or owners.get(call_of(node), caller) for node in graph.nodes}

    def _recorded(self, node: fx.Node) -> str:
        path = ""
        for each, cls in (node.meta.get("nn_module_stack") or {}).values():
            if not each.startswith("_empty_nn_module_stack"):
                path = each
                self._note(path, cls)
        return path

    def _owner(self, operand: Any, user: fx.Node, caller: str) -> str:
        """Torch records no modules inside a branch or a loop. There, a layer is known by its weight."""
        read = operand.made_by(GET_STATE) if isinstance(operand, Value) else None
        path, _, name = read.attrs["path"].rpartition(".") if read else ("", "", "")
        if name != "weight" or path == caller or user.meta.get("nn_module_stack"):
            return ""
        self._note(path, _LAYERS.get(function_of(user).replace("_", ""), ""))
        return path

    def _note(self, path: str, cls: type | str) -> None:
        name = cls if isinstance(cls, str) else f"{cls.__module__}.{cls.__qualname__}"
        if not self.classes.get(path):
            self.classes[path] = name.removeprefix("__main__.")
        while path := path.rpartition(".")[0]:
            self.classes.setdefault(path, "")
