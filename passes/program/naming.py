"""Passes that name the ops which other passes have made. Naming does not count as changing the graph."""

from .program import Program


def rename_ops(program: Program) -> bool:
    """Name every op after its present spelling, unless requests refer to the old names."""
    program.name_nodes(afresh=not program.requests)
    return False


def name_new_ops(program: Program) -> bool:
    """Name the ops that have no name, so that the plan can refer to them."""
    program.name_nodes()
    return False
