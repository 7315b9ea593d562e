"""Finds the guards for the reads that the checks left unresolved, by forcing other values into them."""

import functools
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from torch import nn

from ..passes.errors import ModelError
from ..passes.notices import notify
from ..runtime.sameness import difference
from .accepted_ranges import FAR_FLOAT, FAR_INTEGER, range_of
from .checking import REMEDY, ReadStats
from .entry_points import EntryPoint
from .interface import ReadGuard
from .recording import Recording, record
from .value_reads import Diverged, ForcedRead, ReadRecorder, raiser_of


class _Effect(Enum):
    """What the module does when a read is forced to another value."""

    HARMLESS = auto()
    RAISES = auto()
    DIFFERS = auto()
    # It gives the same results, or fails later. Either may be an artifact of the forced value.
    UNKNOWN = auto()


def guards_for(
    module: nn.Module, entry: EntryPoint, recording: Recording, all_stats: Sequence[ReadStats]
) -> list[ReadGuard]:
    """The run-time guards of a trace. Raise for a read that no guard can make safe."""
    replay = _Replay(module, entry, recording)
    effects: dict[tuple[str, bool], _Effect] = {}
    guards: dict[Hashable, ReadGuard] = {}
    for index, (read, stats) in enumerate(zip(recording.reads, all_stats, strict=True)):
        # A branch that went both ways and gave the right results is harmless.
        if stats.took_both_branches or not isinstance(read.value, int | float):
            continue
        if not (stats.may_vary or (read.is_branch and stats.may_validate)):
            continue
        # Repeated layers make the same test of the same sizes, and share one guard.
        key = index if stats.sources.has_data else (read.location, read.value, *stats.sizes)
        if key in guards:
            continue
        if (line := (read.location, read.is_branch)) not in effects:
            effects[line] = replay.force_branch(index) if read.is_branch else replay.force_far(index)
        if effects[line] is _Effect.RAISES and _is_about_input(stats):
            limits = None if read.is_branch else replay.limits(all_stats, index)
            if read.is_branch or limits:
                message = f"The model does not take this input. It fails at {read.location}."
                guards[key] = ReadGuard(index, message, limits)
        elif effects[line] in (_Effect.DIFFERS, _Effect.UNKNOWN) and stats.may_vary:
            if effects[line] is _Effect.DIFFERS and not entry.is_lenient:
                raise ModelError(
                    f"The trace of this {type(module).__name__} has baked in a branch: {read.location} "
                    f"depends on the input, and the other way gives other results. {REMEDY}"
                )
            message = f"This model was traced on input for which {read.location} went the other way."
            guards[key] = ReadGuard(index, message)
    # Warn only of guards on data or on a fixed limit. The others just compare sizes with each other.
    guarded = [(recording.reads[n].location, all_stats[n].sources) for n, *_ in guards.values()]
    for location in dict.fromkeys(at for at, sources in guarded if sources.has_data or sources.has_limit):
        if effects.get((location, True)) in (_Effect.DIFFERS, _Effect.UNKNOWN):
            notify(f"The result raises on input for which {location} goes another way than in tracing.")
    return list(guards.values())


def _is_about_input(stats: ReadStats) -> bool:
    """Whether a check reads the input, or limits one size. Quantization error could trip a check of a layer's
    values. A check that compares the sizes of layers' results holds anyway, and would block their fusion.
    """
    sources = stats.sources
    return not stats.depends_on_weights or (not sources.has_data and len(sources.sizes) == 1)


@dataclass
class _Replay:
    """Runs the module on the recording's example again, with the value of one read replaced."""

    module: nn.Module
    entry: EntryPoint
    recording: Recording

    def force_branch(self, index: int) -> _Effect:
        recorder = ReadRecorder(ForcedRead(index, not self.recording.reads[index].value))
        try:
            other = record(self.module, self.entry, self.recording.example, recorder)
        except Exception as error:
            return _Effect.RAISES if _only_validates(recorder, index, error) else _Effect.UNKNOWN
        return _Effect.DIFFERS if difference(self.recording.result, other.result) else _Effect.UNKNOWN

    def force_far(self, index: int) -> _Effect:
        """Try extreme values, which may pass a limit or add a loop iteration where near ones did not."""
        read = self.recording.reads[index]
        values = (FAR_FLOAT, -FAR_FLOAT) if isinstance(read.value, float) else (FAR_INTEGER, 1)
        verdicts = [self._accepts(index, value) for value in values]
        if None in verdicts:
            raise ModelError(
                f"The trace of this {type(self.module).__name__} has baked in a size or a number: "
                f"{read.location} depends on the input, and the module does other things where it is "
                f"{values[verdicts.index(None)]}. {REMEDY}"
            )
        if not all(verdicts) or (isinstance(read.value, int) and self._accepts(index, -1) is False):
            return _Effect.RAISES
        return _Effect.HARMLESS

    def limits(self, all_stats: Sequence[ReadStats], index: int) -> tuple[float, float] | None:
        """The range that the module accepts for a read, or None if that may depend on another read."""
        read = self.recording.reads[index]
        limits = range_of(read.value, functools.partial(self._accepts, index))
        if limits is None or not all(limits[0] <= x <= limits[1] for x in all_stats[index].values):
            return None
        others = [
            other.value
            for other, stats in zip(self.recording.reads, all_stats, strict=True)
            if other is not read and stats.may_vary and type(other.value) in (int, float)
        ]
        slack = 1 if isinstance(read.value, int) else 0
        is_relative = any(math.isclose(x, end, rel_tol=1e-6, abs_tol=slack) for x in others for end in limits)
        return None if is_relative else limits

    def _accepts(self, index: int, value: float) -> bool | None:
        """True if the module runs the same ops on this value, False if its own check raises, else None."""
        recorder = ReadRecorder(ForcedRead(index, value, self.recording.ops))
        try:
            record(self.module, self.entry, self.recording.example, recorder)
        except (Exception, Diverged) as error:
            return False if _only_validates(recorder, index, error) else None
        return recorder.ops == self.recording.ops or None


def _only_validates(recorder: ReadRecorder, index: int, error: BaseException) -> bool:
    """Whether the function that got the forced value raised, before any other data-dependent branch."""
    if len(recorder.reads) <= index or any(read.is_branch for read in recorder.reads[index + 1 :]):
        return False
    return raiser_of(error) is recorder.reads[index].code
