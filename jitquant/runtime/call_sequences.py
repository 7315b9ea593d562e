"""Consecutive calls as one sample, since a model with state may drift where each call alone is right."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.jit import ScriptModule
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from ..metrics.outputs import Outputs, leaves
from .calls import Call

# Calibration's float graph is rewritten, so a state that the user's own model gave differs by rounding.
_SAME_STATE = 1e-4
_FEW_STEPS = 32


class SequenceStep(NamedTuple):
    """One call of a sequence. Indices count the call's flattened arguments.

    ``written`` has the arguments that it mutates, which count as outputs too. ``carried`` maps an argument to
    the earlier output that it is fed. The oldest such output comes from ``reach`` steps before.
    """

    call: Call
    written: frozenset[int] = frozenset()
    carried: Mapping[int, str] = {}
    reach: int = 0


def outputs_of(call: Call, result: Any, written: Collection[int], detach: bool = True) -> dict[str, Tensor]:
    """The result of a call that has been made, and the arguments that it has written to."""
    found, arguments = leaves(call.method, result, detach), tree_leaves((call.args, call.kwargs))
    for index in written:
        found |= leaves(
            f"{call.method} (its argument {index})",
            arguments[index] if index < len(arguments) else None,
            detach,
        )
    return found


def written_by(before: Call, after: Call) -> frozenset[int]:
    """The indices of the arguments that a call mutated, given a copy from ``before`` it."""
    pairs = zip(*(tree_leaves((call.args, call.kwargs)) for call in (before, after)), strict=False)
    return frozenset(
        index
        for index, (old, new) in enumerate(pairs)
        if _is_dense_float(old)
        and _is_dense_float(new)
        and not torch.equal(old.nan_to_num(), new.cpu().nan_to_num())
    )


def _is_dense_float(x: Any) -> bool:
    return (
        isinstance(x, Tensor)
        and not x.is_nested
        and x.layout == torch.strided
        and x.is_floating_point()
        and x.element_size() > 1
    )


def carried_into(call: Call, previous: Mapping[str, Tensor]) -> dict[int, str]:
    """The arguments that are outputs of earlier calls: a state that the caller keeps for the model."""
    return {
        index: name
        for index, x in enumerate(tree_leaves((call.args, call.kwargs)))
        for name, output in previous.items()
        if _is_dense_float(x) and _is_same(x, output)
    }


def _is_same(x: Tensor, output: Tensor) -> bool:
    is_alike = (x.dtype, x.shape) == (output.dtype, output.shape)
    return is_alike and bool((x.detach() - output).float().norm() < _SAME_STATE * output.float().norm())


@dataclass(frozen=True)
class CallSequence(Call):
    """Replays the steps, feeding the model its own carried outputs, and concatenates each output over them.

    Outputs in ``caches`` are not returned, as they matter only through their effect on the others.
    """

    steps: tuple[SequenceStep, ...] = ()
    caches: frozenset[str] = frozenset()

    @classmethod
    def of(cls, steps: Sequence[SequenceStep], caches: frozenset[str]) -> "CallSequence":
        arguments = tuple((step.call.args, step.call.kwargs) for step in steps)
        return cls(steps[0].call.method, arguments, {}, tuple(steps), caches)

    def shortened(self) -> "CallSequence":
        return replace(self, steps=self.steps[:_FEW_STEPS]) if len(self.steps) > _FEW_STEPS else self

    def invoke(self, model: ScriptModule) -> Outputs:
        parts: dict[str, list[Tensor]] = defaultdict(list)
        previous: dict[str, Tensor] = {}
        for call, written, carried, _ in self.steps:
            private = call.copy(model)
            arguments, structure = tree_flatten((private.args, private.kwargs))
            for index, name in carried.items():
                if name in previous and previous[name].shape == arguments[index].shape:
                    arguments[index] = previous[name]
            call = Call(call.method, *tree_unflatten(arguments, structure))
            outputs = outputs_of(call, call.apply(model), written, detach=False)
            previous |= outputs
            for name in outputs.keys() - self.caches:
                # An output may alias the model's state, which the next call changes.
                parts[name].append(outputs[name].clone())
        return Outputs({name: _joined(parts[name]) for name in sorted(parts)})


def _joined(parts: Sequence[Tensor]) -> Tensor:
    """Concatenate, keeping the last axis if all parts share it, so that logits are still recognized."""
    if len({x.shape[-1:] for x in parts}) == 1 and all(x.dim() and x.numel() for x in parts):
        return torch.cat([x.reshape(-1, x.size(-1)) for x in parts])
    return torch.cat([x.flatten() for x in parts])


def split(steps: Sequence[SequenceStep], count: int, caches: frozenset[str]) -> list[CallSequence]:
    """Up to ``count`` sequences of similar length, split only where no output is carried across."""
    bridged = {index - back for index, step in enumerate(steps) for back in range(step.reach)}
    starts = [0]
    for index in range(len(steps)):
        if index not in bridged and index - starts[-1] >= len(steps) / count:
            starts.append(index)
    return [
        CallSequence.of(steps[start:end], caches) for start, end in itertools.pairwise([*starts, len(steps)])
    ]
