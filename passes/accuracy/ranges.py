"""Clips each activation where that loses less than rounding its whole range would."""

from ..program import Program


def search_ranges(program: Program) -> bool:
    """Narrow automatic ranges from the extremes to those with the least squared error."""
    observations = program.evidence.observations
    # The histogram observer holds the search, so dropping the extremes hands the choice to it.
    searched = {seen: seen.with_own_range() for seen in observations.values() if seen.limits is not None}
    observations.update({key: searched[seen] for key, seen in observations.items() if seen in searched})
    return bool(searched)
