"""Keeps some calibration calls, in bounded memory, to validate the quantized model on."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.jit import ScriptModule
from torch.utils._pytree import tree_leaves, tree_map_only

from ..passes.bridge import introspection
from ..passes.bridge.devices import CPU, moved
from ..passes.calibration.recorders import SCOPE
from ..passes.ir.data import tensors_in
from . import call_sequences
from .call_sequences import CallSequence, SequenceStep
from .calls import Call
from .wrapped_methods import wrap_methods

SAMPLES = 8
# Limits on the consecutive calls. The bytes count their outputs too, which validation will hold.
_MAX_STEPS, _MAX_STEP_BYTES = 2048, 2**26
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2
_ATTRIBUTE = f"{SCOPE}_validation_set"


class _Subsampler:
    """Holds ``limit`` calls of each method: the first, and others evenly among however many follow.

    Multiples of the golden ratio are evenly spread and aperiodic, so data that cycles is covered too.
    Large calls are held in smaller numbers, down to ``SAMPLES``, to stay within ``max_bytes``.
    """

    def __init__(self, limit: int, max_bytes: float = math.inf) -> None:
        self._limit, self._max_bytes, self._seen = limit, max_bytes, 0
        self._counts: Counter[str] = Counter()
        self._held: dict[str, dict[float, tuple[int, Call]]] = defaultdict(dict)

    def wants(self, method: str) -> bool:
        held = self._held[method]
        return len(held) < self._limit or self._rank(method) < max(held, default=0)

    def add(self, call: Call) -> None:
        held = self._held[call.method]
        if self.wants(call.method):
            held[self._rank(call.method)] = self._seen, call
            if len(held) > SAMPLES and sum(_size(kept) for _, kept in held.values()) > self._max_bytes:
                self._limit = len(held) - 1
        if len(held) > self._limit:
            del held[max(held)]
        self._counts[call.method] += 1
        self._seen += 1

    def calls(self, start: int = 0) -> list[Call]:
        """The kept calls in their original order, skipping any among the first ``start`` that were added."""
        entries = sorted(entry for held in self._held.values() for entry in held.values())
        return [call for index, call in entries if index >= start]

    def _rank(self, method: str) -> float:
        return self._counts[method] * _GOLDEN_RATIO % 1


def spread(samples: Iterable[Call], limit: int) -> list[Call]:
    """``limit`` calls of each method, from all over ``samples``."""
    chosen = _Subsampler(limit)
    for call in samples:
        chosen.add(call)
    return chosen.calls()


def subsample(samples: Sequence[Call]) -> list[Call]:
    """The few samples to validate on. Call sequences are few already, and depend on each other."""
    has_runs = any(isinstance(call, CallSequence) and len(call.steps) > 1 for call in samples)
    return list(samples) if has_runs else spread(samples, SAMPLES)


class ValidationSet:
    """Calls from all over the calibration data, and the first consecutive ones, for a stateful model."""

    def __init__(self, limit: int = SAMPLES, max_bytes: float = math.inf) -> None:
        self._spread = _Subsampler(limit, max_bytes)
        self._steps: list[SequenceStep] = []
        self._bytes_left = _MAX_STEP_BYTES if limit else 0
        self._previous: dict[str, Tensor] = {}
        self._producer_step: dict[str, int] = {}
        self._written: dict[str, frozenset[int]] = defaultdict(frozenset)
        self._caches: set[str] = set()
        self._floats: set[str] = set()

    def record(self, call: Call, function: Callable[..., Any]) -> Any:
        """Run the call through ``function``, and return its result."""
        is_step = self._bytes_left > 0 and len(self._steps) < _MAX_STEPS
        # The model may write to its arguments, and the caller may use them again.
        is_kept = is_step or self._spread.wants(call.method)
        kept = Call(call.method, *_copied((call.args, call.kwargs))) if is_kept else call
        result = function(*call.args, **call.kwargs)
        self._spread.add(kept)
        if is_step:
            self._written[call.method] |= call_sequences.written_by(kept, call)
            self._add_step(kept, _copied(call_sequences.outputs_of(call, result, self._written[call.method])))
        else:
            self._previous = {}
        return result

    def _add_step(self, call: Call, outputs: dict[str, Tensor]) -> None:
        carried = call_sequences.carried_into(call, self._previous)
        arguments = tree_leaves((call.args, call.kwargs))
        # A KV cache is a carried output that grows, and has more axes than positions and features.
        self._caches |= {
            name
            for index, name in carried.items()
            if name in outputs
            and outputs[name].dim() > 2
            and outputs[name].numel() > arguments[index].numel()
        }
        self._floats |= {name for name, x in outputs.items() if x.is_floating_point()}
        reach = max((len(self._steps) - self._producer_step[name] for name in carried.values()), default=0)
        self._producer_step |= dict.fromkeys(outputs, len(self._steps))
        self._steps.append(SequenceStep(call, self._written[call.method], carried, reach))
        self._previous |= outputs
        self._bytes_left -= _size(call) + sum(x.numel() * x.element_size() for x in outputs.values())

    def calls(self, has_state: bool) -> list[Call]:
        """The kept calls, in order, without grouping them into sequences."""
        if not self._is_sequential(has_state):
            return self._spread.calls()
        return [step.call for step in self._steps] + self._spread.calls(len(self._steps))

    def samples(self, has_state: bool) -> list[Call]:
        """Single calls, or sequences if the model has state or is fed its own outputs."""
        carried = {name for step in self._steps for name in step.carried.values()}
        # If every float output is carried, the growing one is the model's answer, not a cache.
        caches = frozenset(self._caches if self._floats - carried else ())

        def alone(call: Call) -> CallSequence:
            return CallSequence.of([SequenceStep(call, self._written[call.method])], caches)

        if not self._is_sequential(has_state):
            return [alone(call) if self._written[call.method] else call for call in self._spread.calls()]
        later = spread(self._spread.calls(len(self._steps)), SAMPLES)
        return [*call_sequences.split(self._steps, SAMPLES, caches), *map(alone, later)]

    def _is_sequential(self, has_state: bool) -> bool:
        return bool(self._steps) and (has_state or any(step.carried for step in self._steps))


def _copied(data: Any) -> Any:
    return tree_map_only(
        Tensor, lambda x: x.detach().clone().requires_grad_(x.requires_grad), moved(data, CPU)
    )


def _size(call: Call) -> int:
    return sum(x.numel() * x.element_size() for x in tensors_in([call.args, call.kwargs]))


def record_calls(prepared: ScriptModule, kept: ValidationSet) -> ScriptModule:
    """Make a prepared model record its calls. They stay with this Python object, and are never saved."""

    def recorded(method: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.jit.is_tracing():
            return method(*args, **kwargs)
        return kept.record(Call(method.name, args, kwargs), method)

    wrap_methods(prepared, introspection.method_names(prepared), recorded)
    vars(prepared)[_ATTRIBUTE] = kept
    return prepared


def recorded_calls(prepared: ScriptModule) -> ValidationSet:
    """The calls that a prepared model has recorded, which are none if it was loaded or copied."""
    kept: ValidationSet = vars(prepared).get(_ATTRIBUTE) or ValidationSet()
    return kept
