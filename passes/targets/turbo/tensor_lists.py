"""Keeps TorchScript's optimizer from sharing a list of tensors between kernels.

Torch's stable ABI moves the tensors out of a list that it passes to a kernel, so a list serves only one call.
The optimizer would merge two lists of the same tensors, and it would fold a list of constants. No schema has
a list that may hold only constants.
"""

from collections import Counter

from ...ir import Builder, Value, namespaces, types
from ...program import Program
from . import schemas

_TENSORS = types.list_of(types.TENSOR)


def keep_lists_apart(program: Program) -> bool:
    """Give each kernel a list that differs from all others, by aliases of its first tensor."""
    seen, changed = Counter[tuple[Value, ...]](), False
    for node in program.walk():
        if namespaces.of(node.kind) != schemas.NAMESPACE:
            continue
        for index, given in enumerate(node.inputs):
            if given.type != _TENSORS or not given.made_by("prim::ListConstruct"):
                continue
            items = given.node.inputs
            if seen[items]:
                build, first = Builder(node), items[0]
                for _ in range(seen[items]):
                    first = build.op("aten::alias", first)
                node.set_input(index, build.value([first, *items[1:]]))
                changed = True
            seen[items] += 1
    return changed
