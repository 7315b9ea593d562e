"""Decides about the peeks that the checks have left in doubt, by giving the module other answers to them."""

import functools
import math
from collections.abc import Hashable, Sequence
from enum import Enum, auto

from torch import nn

from ..passes.errors import ModelError
from ..passes.notices import notify
from .accepted_ranges import FAR_FLOAT, FAR_INTEGER, range_of
from .checking import REMEDY, History, difference
from .entry_points import EntryPoint
from .interface import Guard
from .recording import Recording, record
from .value_reads import Diverged, Lie, Peeks, raiser_of


class _Outcome(Enum):
    """What the module does when a peek is given another answer."""

    HARMLESS = auto()
    RAISES = auto()
    DIFFERS = auto()
    # It gives the same results, or fails later. Either may be due to the false answer.
    UNKNOWN = auto()


def guards_for(
    module: nn.Module, entry: EntryPoint, recording: Recording, histories: Sequence[History]
) -> list[Guard]:
    """What to test at run time. Raise for a peek that no test would make safe."""
    outcomes: dict[tuple[str, bool], _Outcome] = {}
    guards: dict[Hashable, Guard] = {}
    for number, (peek, history) in enumerate(zip(recording.peeks, histories, strict=True)):
        # A branch that went both ways and gave the right results is harmless.
        if history.went_both_ways or not isinstance(peek.answer, int | float):
            continue
        if not (history.may_vary or (peek.is_branch and history.may_validate)):
            continue
        # Each layer of a stack asks the same of its sizes.
        sources = history.sources
        key = number if sources.has_data else (peek.site, peek.answer, *history.sizes)
        if key in guards:
            continue
        if (line := (peek.site, peek.is_branch)) not in outcomes:
            judge = _other_way if peek.is_branch else _refuse_if_number_matters
            outcomes[line] = judge(module, entry, recording, number)
        if outcomes[line] is _Outcome.RAISES and _is_about_input(history):
            limits = None if peek.is_branch else _limits(module, entry, recording, histories, number)
            if peek.is_branch or limits:
                message = f"The model does not take this input. It fails at {peek.site}."
                guards[key] = Guard(number, message, limits)
        elif outcomes[line] in (_Outcome.DIFFERS, _Outcome.UNKNOWN) and history.may_vary:
            if outcomes[line] is _Outcome.DIFFERS and not entry.is_lenient:
                raise ModelError(
                    f"The trace of this {type(module).__name__} has baked in a branch: {peek.site} depends "
                    f"on the input, and the other way gives other results. {REMEDY}"
                )
            message = f"This model was traced on input for which {peek.site} went the other way."
            guards[key] = Guard(number, message)
    # The others are the module's own checks, or compare sizes that go together, which is no news to anybody.
    news = [n for n, *_ in guards.values() if histories[n].sources.has_data or histories[n].sources.has_limit]
    for site in dict.fromkeys(recording.peeks[number].site for number in news):
        if outcomes.get((site, True)) in (_Outcome.DIFFERS, _Outcome.UNKNOWN):
            notify(f"The result raises on input for which {site} goes another way than in tracing.")
    return list(guards.values())


def _is_about_input(history: History) -> bool:
    """Whether a check reads the input, or limits one size. Rounding could trip a check of a layer's values,
    and one that compares the sizes of layers' results holds anyway, and would keep those layers unfused.
    """
    sources = history.sources
    return not history.follows_weights or (not sources.has_data and len(sources.sizes) == 1)


def _other_way(module: nn.Module, entry: EntryPoint, recording: Recording, number: int) -> _Outcome:
    peeks = Peeks(Lie(number, not recording.peeks[number].answer))
    try:
        other = record(module, entry, recording.example, peeks)
    except Exception as error:
        return _Outcome.RAISES if _only_validates(peeks, number, error) else _Outcome.UNKNOWN
    return _Outcome.DIFFERS if difference(recording.result, other.result) else _Outcome.UNKNOWN


def _refuse_if_number_matters(
    module: nn.Module, entry: EntryPoint, recording: Recording, number: int
) -> _Outcome:
    """Near numbers made no difference, but a far one may pass a limit, or take a loop round again."""
    peek = recording.peeks[number]
    answers = (FAR_FLOAT, -FAR_FLOAT) if isinstance(peek.answer, float) else (FAR_INTEGER, 1)
    verdicts = {answer: _accepts(module, entry, recording, number, answer) for answer in answers}
    for answer, verdict in verdicts.items():
        if verdict is None:
            raise ModelError(
                f"The trace of this {type(module).__name__} has baked in a size or a number: {peek.site} "
                f"depends on the input, and the module does other things where it is {answer}. {REMEDY}"
            )
    if all(verdicts.values()) and isinstance(peek.answer, int):
        verdicts[-1] = _accepts(module, entry, recording, number, -1) is not False
    return _Outcome.HARMLESS if all(verdicts.values()) else _Outcome.RAISES


def _accepts(
    module: nn.Module, entry: EntryPoint, recording: Recording, number: int, answer: float
) -> bool | None:
    """True if the module runs as before on this answer, False if its own check raises, and else None."""
    peeks = Peeks(Lie(number, answer, recording.steps))
    try:
        record(module, entry, recording.example, peeks)
    except (Exception, Diverged) as error:
        return False if _only_validates(peeks, number, error) else None
    return peeks.steps == recording.steps or None


def _limits(
    module: nn.Module, entry: EntryPoint, recording: Recording, histories: Sequence[History], number: int
) -> tuple[float, float] | None:
    """The range that the module demands of a number, unless that may rest on another number of the input."""
    peek = recording.peeks[number]
    limits = range_of(peek.answer, functools.partial(_accepts, module, entry, recording, number))
    if limits is None or not all(limits[0] <= answer <= limits[1] for answer in histories[number].answers):
        return None
    others = [
        other.answer
        for other, history in zip(recording.peeks, histories, strict=True)
        if other is not peek
        and not other.is_branch
        and history.may_vary
        and type(other.answer) in (int, float)
    ]
    slack = 1 if isinstance(peek.answer, int) else 0
    is_relative = any(math.isclose(x, limit, rel_tol=1e-6, abs_tol=slack) for x in others for limit in limits)
    return None if is_relative else limits


def _only_validates(peeks: Peeks, number: int, error: BaseException) -> bool:
    """Whether the function that was told the lie raised, and asked no other question first."""
    if len(peeks.found) <= number or any(peek.is_branch for peek in peeks.found[number + 1 :]):
        return False
    return raiser_of(error) is peeks.found[number].code
