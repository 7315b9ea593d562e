"""Finds the padded positions of a batch, whose outputs mean nothing and are left out of validation.

An argument is a padding mask if the inputs at its masked positions affect only outputs at those positions.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.jit import ScriptModule

from ..metrics import thresholds
from ..metrics.outputs import Outputs, leaves
from ..passes import Program
from ..passes.measure.noise import Noise
from .calls import Call

_Runner = Callable[[Call], Any]


class _Mask(NamedTuple):
    """A mask argument, which equals ``real`` at each position that is not padding."""

    arg_index: int
    real: bool
    is_time_major: bool = False

    def positions(self, call: Call) -> Tensor:
        found: Tensor = call.args[self.arg_index] == self.real
        return found.T if self.is_time_major else found


@dataclass(frozen=True)
class PaddedCall(Call):
    """A call whose named ``outputs`` are compared only at these ``positions`` of their first two axes."""

    positions: Tensor
    outputs: frozenset[str]

    def invoke(self, model: ScriptModule) -> Outputs:
        found = leaves(self.method, super().invoke(model), detach=False)
        return Outputs(
            {
                name: x[self.positions] if name in self.outputs and _spans(x, self.positions) else x
                for name, x in found.items()
            }
        )


def without_padding(program: Program, samples: Sequence[Call], run: _Runner) -> list[Call]:
    """The samples, with padding left out of their outputs. ``run`` runs the program, in float."""
    found: dict[str, tuple[_Mask, frozenset[str]] | None] = {}
    calls = [
        call.placed(program.methods[call.method].signature) if type(call) is Call else None
        for call in samples
    ]
    for call in calls:
        if call and call.method not in found and (masks := list(_masks_in(call))):
            names = [argument.name for argument in program.methods[call.method].signature.arguments]
            found[call.method] = _padding_of(call, masks, names, run)
    masked = list(samples)
    for index, call in enumerate(calls):
        if call and (padding := found.get(call.method)) and _is_binary(call.args[padding[0].arg_index]):
            masked[index] = PaddedCall(call.method, call.args, {}, padding[0].positions(call), padding[1])
    return masked


def _is_binary(x: Any) -> bool:
    is_matrix = isinstance(x, Tensor) and not x.is_nested and x.layout == torch.strided and x.dim() == 2
    return is_matrix and bool(((x == 0) | (x == 1)).all())


def _masks_in(call: Call) -> Iterator[_Mask]:
    """Candidate masks. Hugging Face marks real positions; torch's layers mark padded ones, in bools."""
    for arg_index, x in enumerate(call.args):
        for real in (True, False) if _is_binary(x) else ():
            is_real = x == real
            if (real or x.dtype == torch.bool) and is_real.any(1).all() and not is_real.all():
                yield from (_Mask(arg_index, real), _Mask(arg_index, real, is_time_major=True))


def _padding_of(
    call: Call, masks: Sequence[_Mask], names: Sequence[str], run: _Runner
) -> tuple[_Mask, frozenset[str]] | None:
    """The one mask that marks padding, and the outputs that have padded positions."""

    def outputs_on(args: Sequence[Any]) -> dict[str, Tensor]:
        return leaves(call.method, run(Call(call.method, tuple(args), {})))

    before, passed = outputs_on(call.args), []
    for mask in masks:
        real = mask.positions(call)
        if not any(_spans(x, real) for x in before.values()):
            continue
        scrambled, unmasked = [_scrambled(x, real) for x in call.args], list(call.args)
        scrambled[mask.arg_index] = call.args[mask.arg_index]
        unmasked[mask.arg_index] = torch.full_like(call.args[mask.arg_index], mask.real)
        try:
            outputs, leaks = _changes(before, outputs_on(scrambled), real)
            _, hides = _changes(before, outputs_on(unmasked), real)
        except (RuntimeError, IndexError, torch.jit.Error):
            continue
        # Behind a causal layer, padding on the right is hidden with or without its mask.
        if outputs and not leaks and (hides or (mask.real and names[mask.arg_index] == "attention_mask")):
            passed.append((mask, outputs))
    return passed[0] if len(passed) == 1 else None


def _spans(x: Any, positions: Tensor) -> bool:
    return isinstance(x, Tensor) and not x.is_nested and x.shape[:2] == positions.shape


def _scrambled(x: Any, real: Tensor) -> Any:
    """``x`` with its padded positions overwritten by values from real ones, which are sure to be valid."""
    if not _spans(x, real):
        return x
    values = x[real]
    return x.index_put((~real,), values[torch.arange(int((~real).sum())) % len(values)])


def _changes(
    before: dict[str, Tensor], after: dict[str, Tensor], real: Tensor
) -> tuple[frozenset[str], bool]:
    """The outputs that changed at padded positions, and whether anything else did."""

    def differs(name: str, where: Any) -> bool:
        return Noise.between(before[name][where], after[name][where]).sqnr < thresholds.SAME_OPS

    if any(name not in after or after[name].shape != x.shape for name, x in before.items()):
        return frozenset(), True
    spanning = {name for name, x in before.items() if _spans(x, real)}
    elsewhere = any(differs(name, real if name in spanning else ...) for name in before)
    return frozenset(name for name in spanning if differs(name, ~real)), elsewhere
