"""Clips each activation where that loses less than rounding its whole range would."""

from ..planning.evidence import Observation, op_of
from ..program import Program


def start_from_extremes(program: Program) -> None:
    """Give the tensors that no qconfig watches the range from their least to their greatest value."""
    observations = program.evidence.observations
    owners: dict[Observation, str] = {}
    for key, seen in observations.items():
        owners.setdefault(seen, op_of(key))
    plain = {
        seen: seen.with_range(min(float(seen.observer.min_val), 0), max(float(seen.observer.max_val), 0))
        for seen, owner in owners.items()
        if (request := program.requests.get(owner))
        and not request.literal
        and hasattr(seen.observer, "counts")
    }
    observations.update({key: plain[seen] for key, seen in observations.items() if seen in plain})


def search_ranges(program: Program) -> bool:
    """Narrow automatic ranges from the extremes to those with the least squared error."""
    observations = program.evidence.observations
    # The histogram observer holds the search, so dropping the extremes hands the choice to it.
    searched = {seen: seen.with_own_range() for seen in observations.values() if seen.limits is not None}
    observations.update({key: searched[seen] for key, seen in observations.items() if seen in searched})
    return bool(searched)
