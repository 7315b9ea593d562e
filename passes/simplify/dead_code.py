from ..analysis import effects
from ..ir import Block, Node
from ..program import Program


def remove_dead_code(program: Program) -> bool:
    """Erase nodes whose results nobody uses and that have no effects."""
    changed = False
    for method in program.methods.values():
        changed |= _sweep(method.body)
    return changed


def _sweep(block: Block) -> bool:
    changed = False
    for node in reversed(list(block)):
        if node.kind == "prim::If":
            changed |= _drop_unused_results(node)
        if not any(value.users for value in node.outputs) and not effects.has_effects(node):
            node.erase()
            changed = True
        else:
            for inner in node.blocks:
                changed |= _sweep(inner)
    return changed


def _drop_unused_results(branch: Node) -> bool:
    kept = [index for index, value in enumerate(branch.outputs) if value.users]
    if len(kept) == len(branch.outputs):
        return False
    branch.outputs = [branch.outputs[index] for index in kept]
    for block in branch.blocks:
        block.end.set_inputs([block.results[index] for index in kept])
    return True
