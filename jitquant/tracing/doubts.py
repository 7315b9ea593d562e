"""Decides about the peeks that the checks have left in doubt, by giving the module other answers to them."""

from collections.abc import Hashable, Sequence
from typing import Literal

from torch import nn

from ..passes.errors import ModelError
from ..passes.notices import notify
from .checking import REMEDY, History, difference
from .entry import Entry
from .peeks import Diverged, Lie, Peeks
from .recording import Recording, record

_FAR_INTEGER, _FAR_FLOAT = 2**24, 1e30


def guards_for(
    module: nn.Module, entry: Entry, recording: Recording, histories: Sequence[History]
) -> list[int]:
    """The numbers of the branches to test at run time. Raise for a peek that no test would make safe."""
    needs_guard: dict[str, bool] = {}
    guards: dict[Hashable, int] = {}
    for number, (peek, history) in enumerate(zip(recording.peeks, histories, strict=True)):
        # A branch that went both ways and gave the right results is harmless.
        if not history.may_vary or history.went_both_ways or not isinstance(peek.answer, int | float):
            continue
        if peek.site not in needs_guard:
            judge = _branch_needs_guard if peek.is_branch else _refuse_if_number_matters
            needs_guard[peek.site] = judge(module, entry, recording, number)
        if needs_guard[peek.site]:
            # Each layer of a stack asks the same of its sizes.
            key = number if history.sources.has_data else (peek.site, peek.answer, *history.sizes)
            guards.setdefault(key, number)
    # The others compare sizes that go together, which is no news to anybody.
    limits = [n for n in guards.values() if histories[n].sources.has_data or histories[n].sources.has_limit]
    for site in dict.fromkeys(recording.peeks[number].site for number in limits):
        notify(f"The result raises on input for which {site} goes another way than in tracing.")
    return list(guards.values())


def _branch_needs_guard(module: nn.Module, entry: Entry, recording: Recording, number: int) -> bool:
    peek = recording.peeks[number]
    peeks = Peeks(Lie(number, not peek.answer))
    try:
        other = record(module, entry, recording.example, peeks)
    except Exception as error:
        return not _only_validates(peeks, number, error)
    if entry.is_lenient or not difference(recording.result, other.result):
        return True
    raise ModelError(
        f"The trace of this {type(module).__name__} has baked in a branch: {peek.site} depends on the "
        f"input, and the other way gives other results. {REMEDY}"
    )


def _refuse_if_number_matters(
    module: nn.Module, entry: Entry, recording: Recording, number: int
) -> Literal[False]:
    """Near numbers made no difference, but a far one may pass a limit, or take a loop round again."""
    peek = recording.peeks[number]
    for answer in (_FAR_FLOAT, -_FAR_FLOAT) if isinstance(peek.answer, float) else (_FAR_INTEGER, 1):
        peeks = Peeks(Lie(number, answer, recording.steps))
        try:
            record(module, entry, recording.example, peeks)
            is_harmless = peeks.steps == recording.steps
        except (Exception, Diverged) as error:
            is_harmless = _only_validates(peeks, number, error)
        if not is_harmless:
            raise ModelError(
                f"The trace of this {type(module).__name__} has baked in a size or a number: {peek.site} "
                f"depends on the input, and the module does other things where it is {answer}. {REMEDY}"
            )
    return False


def _only_validates(peeks: Peeks, number: int, error: BaseException) -> bool:
    """Whether the function that was told the lie raised, and asked no other question first."""
    frames = error.__traceback__
    while frames and frames.tb_next:
        frames = frames.tb_next
    if frames is None or len(peeks.found) <= number or any(p.is_branch for p in peeks.found[number + 1 :]):
        return False
    return frames.tb_frame.f_code is peeks.found[number].code
