"""Decides about the peeks that the checks have left in doubt, by giving the module other answers to them."""

from collections.abc import Hashable, Sequence
from enum import Enum, auto

from torch import nn

from ..passes.errors import ModelError
from ..passes.notices import notify
from .checking import REMEDY, History, difference
from .entry import Entry
from .peeks import Diverged, Lie, Peeks, raiser_of
from .recording import Recording, record

_FAR_INTEGER, _FAR_FLOAT = 2**24, 1e30


class _Outcome(Enum):
    """What the module does when a peek is given another answer."""

    HARMLESS = auto()
    RAISES = auto()
    DIFFERS = auto()
    # It gives the same results, or fails later. Either may be due to the false answer.
    UNKNOWN = auto()


def guards_for(
    module: nn.Module, entry: Entry, recording: Recording, histories: Sequence[History]
) -> dict[int, str]:
    """The branches to test at run time, each with its message. Raise for a peek that no test makes safe."""
    outcomes: dict[str, _Outcome] = {}
    guards: dict[Hashable, tuple[int, str]] = {}
    for number, (peek, history) in enumerate(zip(recording.peeks, histories, strict=True)):
        # A branch that went both ways and gave the right results is harmless.
        if history.went_both_ways or not isinstance(peek.answer, int | float):
            continue
        if not (history.may_vary or (peek.is_branch and history.may_validate)):
            continue
        if peek.site not in outcomes:
            judge = _other_way if peek.is_branch else _refuse_if_number_matters
            outcomes[peek.site] = judge(module, entry, recording, number)
        outcome, sources = outcomes[peek.site], history.sources
        # Each layer of a stack asks the same of its sizes.
        key = number if sources.has_data else (peek.site, peek.answer, *history.sizes)
        if outcome is _Outcome.RAISES and _is_about_input(history):
            guards.setdefault(key, (number, f"The model does not take this input. It fails at {peek.site}."))
        elif outcome is _Outcome.DIFFERS and history.may_vary and not entry.is_lenient:
            raise ModelError(
                f"The trace of this {type(module).__name__} has baked in a branch: {peek.site} depends on "
                f"the input, and the other way gives other results. {REMEDY}"
            )
        elif outcome in (_Outcome.DIFFERS, _Outcome.UNKNOWN) and history.may_vary:
            message = f"This model was traced on input for which {peek.site} went the other way."
            guards.setdefault(key, (number, message))
    # The others compare sizes that go together, which is no news to anybody.
    limits = [
        n for n, _ in guards.values() if histories[n].sources.has_data or histories[n].sources.has_limit
    ]
    for site in dict.fromkeys(recording.peeks[number].site for number in limits):
        if outcomes[site] is not _Outcome.RAISES:
            notify(f"The result raises on input for which {site} goes another way than in tracing.")
    return dict(guards.values())


def _is_about_input(history: History) -> bool:
    """Whether a check reads the input, or limits one size. Rounding could trip a check of a layer's values,
    and one that compares the sizes of layers' results holds anyway, and would keep those layers unfused.
    """
    sources = history.sources
    return not history.follows_weights or (not sources.has_data and len(sources.sizes) == 1)


def _other_way(module: nn.Module, entry: Entry, recording: Recording, number: int) -> _Outcome:
    peeks = Peeks(Lie(number, not recording.peeks[number].answer))
    try:
        other = record(module, entry, recording.example, peeks)
    except Exception as error:
        return _Outcome.RAISES if _only_validates(peeks, number, error) else _Outcome.UNKNOWN
    return _Outcome.DIFFERS if difference(recording.result, other.result) else _Outcome.UNKNOWN


def _refuse_if_number_matters(module: nn.Module, entry: Entry, recording: Recording, number: int) -> _Outcome:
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
    return _Outcome.HARMLESS


def _only_validates(peeks: Peeks, number: int, error: BaseException) -> bool:
    """Whether the function that was told the lie raised, and asked no other question first."""
    if len(peeks.found) <= number or any(peek.is_branch for peek in peeks.found[number + 1 :]):
        return False
    return raiser_of(error) is peeks.found[number].code
