"""Clips each activation where that loses less than quantizing its whole range would."""

from ..program import Program


def search_ranges(program: Program) -> bool:
    """Narrow automatic ranges from the extremes to those with the least squared error."""
    # The histogram observer holds the search, so dropping the extremes hands the choice to it.
    searched = {key: seen.searched for key, seen in program.ranges.items() if seen.limits is not None}
    program.ranges.update(searched)
    return bool(searched)
