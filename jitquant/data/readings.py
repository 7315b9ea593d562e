"""Finds how a file lays out its samples, by trying the likely layouts on the model."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.jit import ScriptModule
from torch.utils._pytree import tree_leaves, tree_map_only

from ..metrics import thresholds
from ..metrics.output_error import total_noise
from ..passes.errors import CalibrationError, last_line
from ..passes.ir.data import tensors_in
from ..passes.notices import notify
from ..runtime import models
from ..runtime.binding import Parameters
from ..runtime.calls import Call, describe, signature_of
from .arguments import matches, warn_if_label_is_ambiguous
from .arrays import ARRAYS, Array, to_tensor

# For each layout: whether the first axis counts samples, and whether a sample lacks the batch axis.
LAYOUTS = {
    "samples": (True, True),
    "batches": (True, False),
    "one-batch": (False, False),
    "one-sample": (False, True),
}

# The most of an array that is read to try a second layout.
_MAX_TRIED_ELEMENTS = 1 << 22


@dataclass(frozen=True)
class Reading:
    """How to read a record. ``match`` indexes ``arguments.matches``. ``converts`` casts to float32/int64."""

    layout: str
    match: int
    converts: bool


def count(arguments: dict[str, Any], reading: Reading) -> int:
    return min(_lengths(arguments)) if LAYOUTS[reading.layout][0] else 1


def sample(arguments: dict[str, Any], reading: Reading, index: int, rows: int = 1) -> dict[str, Any]:
    is_stacked, lacks_batch = LAYOUTS[reading.layout]

    def take(array: Array) -> torch.Tensor:
        if is_stacked and array.ndim:
            tensor = to_tensor(array, slice(index, index + rows))
            tensor = tensor if lacks_batch else tensor[0]
        else:
            tensor = to_tensor(array)
            tensor = tensor[None] if lacks_batch and not is_stacked else tensor
        return _with_default_dtype(tensor) if reading.converts else tensor

    taken: dict[str, Any] = tree_map_only(ARRAYS, take, arguments)
    return taken


def _with_default_dtype(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_floating_point():
        return tensor.float()
    return tensor.long() if tensor.dtype in (torch.int16, torch.int32, torch.uint16, torch.uint32) else tensor


def _lengths(arguments: Any) -> set[int]:
    return {array.shape[0] for array in _arrays(arguments) if array.ndim}


def _arrays(arguments: Any) -> list[Any]:
    return [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, ARRAYS)]


class Prober:
    """Finds the reading that a model accepts. Each trial runs on a copy, so that no state carries over."""

    def __init__(self, model: ScriptModule, method: str, layout: str) -> None:
        self.model, self.method, self.layout = model, method, layout
        self.parameters = Parameters.of(signature_of(model, method))
        self._known: dict[str, Reading] = {}

    def interpret(self, record: Any, may_be_stacked: bool) -> tuple[dict[str, Any], Reading]:
        """A record's arguments and reading. Similar records share a reading, so a folder costs one search."""
        outline = tree_map_only(ARRAYS, lambda a: (a.ndim, str(a.dtype), a.shape[1:2] == (1,)), record)
        key = repr((outline, may_be_stacked))
        if key not in self._known:
            self._known[key] = self._search(record, may_be_stacked)
        reading = self._known[key]
        arguments = matches(record, self.parameters)[reading.match]
        if LAYOUTS[reading.layout][0] and len(_lengths(arguments)) > 1:
            raise CalibrationError("its arrays hold different numbers of samples")
        return arguments, reading

    def _search(self, record: Any, may_be_stacked: bool) -> Reading:
        failures = []
        for arguments, reading in self._candidates(record, may_be_stacked):
            first = sample(arguments, reading, 0)
            try:
                result = self._run(first)
            except Exception as error:
                failures.append(f"as {describe(first)}, it raised: {last_line(error).rstrip('.')}")
                continue
            warn_if_label_is_ambiguous(record, arguments, self.parameters)
            if self.layout == "auto":
                self._check_is_unambiguous(arguments, reading, result)
            return reading
        if not failures:
            raise CalibrationError("it has no first axis, of one length in all arrays, to count samples")
        raise CalibrationError(f"the model accepts it in no layout. Given a sample {failures[0]}")

    def _candidates(self, record: Any, may_be_stacked: bool) -> Iterator[tuple[dict[str, Any], Reading]]:
        for match, arguments in enumerate(matches(record, self.parameters)):
            if self.layout != "auto":
                lacks_batch = LAYOUTS[self.layout][1]
                layouts = [self.layout if may_be_stacked else "one-sample" if lacks_batch else "one-batch"]
            elif not may_be_stacked:
                layouts = ["one-batch", "one-sample"]
            elif all(array.ndim < 2 for array in _arrays(arguments)):
                layouts = ["one-sample", "one-batch", "samples"]
            else:
                layouts = list(LAYOUTS)
            for layout in layouts:
                if not LAYOUTS[layout][0] or _lengths(arguments):
                    yield from ((arguments, Reading(layout, match, converts)) for converts in (True, False))

    def _check_is_unambiguous(self, arguments: dict[str, Any], reading: Reading, result: Any) -> None:
        """A model may run on a wrong reading, as an LSTM does on one step without its batch axis."""
        first = sample(arguments, reading, 0)
        # A model that draws random numbers never agrees with itself, so its results tell nothing.
        is_deterministic = _agree(result, self._try(first)) is not False
        is_stacked = reading.layout == "samples"
        if is_deterministic and is_stacked and all(array.shape[1:2] == (1,) for array in _arrays(arguments)):
            if _agree(result, self._try(sample(arguments, replace(reading, layout="batches"), 0))) is False:
                raise CalibrationError(
                    "its second axis, of length 1, may or may not be the batch axis, and the model gives "
                    "different results. Set the layout to batches if it is, or else to samples"
                )
        batch = sample(arguments, reading, 0, rows=2) if is_stacked else first
        if min(_lengths(batch), default=0) < 2 or all(array.ndim < 2 for array in _arrays(arguments)):
            return
        has_batch_axis = self._has_independent_rows(batch) if is_deterministic else None
        if is_stacked and has_batch_axis is False:
            raise CalibrationError(
                "the model does not treat its first axis as a batch axis. Set the layout to "
                f"one of {', '.join(LAYOUTS)}"
            )
        if not has_batch_axis and (other := self._other_valid_layout(arguments, reading, result)):
            notify(
                f"The samples are read in the layout {reading.layout}, as {describe(first)}. The model also "
                f"accepts the layout {other}, with other results. Set the layout to leave no doubt."
            )

    def _has_independent_rows(self, batch: dict[str, Any]) -> bool | None:
        apart = [self._try(_rows(batch, slice(row, row + 1))) for row in range(2)]
        return _agree(apart, self._try(_rows(batch, slice(2))))

    def _other_valid_layout(self, arguments: dict[str, Any], reading: Reading, result: Any) -> str | None:
        """A later layout in which the model runs too, and computes something else."""
        row = max(math.prod(array.shape[1:]) for array in _arrays(arguments))
        head = _rows(arguments, slice(max(2, _MAX_TRIED_ELEMENTS // max(row, 1))))
        for layout in list(LAYOUTS)[list(LAYOUTS).index(reading.layout) + 1 :]:
            other = self._try(sample(head, replace(reading, layout=layout), 0))
            if other is not None and not _agree(result, other):
                return layout
        return None

    def _run(self, arguments: dict[str, Any]) -> Any:
        return Call(self.method, (), arguments).on(models.private_copy(self.model))

    def _try(self, arguments: dict[str, Any]) -> Any:
        with contextlib.suppress(Exception):
            return self._run(arguments)


def _rows(arguments: dict[str, Any], rows: slice) -> dict[str, Any]:
    taken: dict[str, Any] = tree_map_only(ARRAYS, lambda array: to_tensor(array, rows), arguments)
    return taken


def _agree(first: Any, second: Any) -> bool | None:
    """Whether two results hold the same values, in any order. None if their numbers of values differ.

    Rounding may change an integer, so integers are compared only where there are no floats, and prove no
    difference.
    """
    expected, actual = _sorted_values(first, floats=True), _sorted_values(second, floats=True)
    if expected.shape != actual.shape:
        return None
    if expected.numel():
        return not total_noise(expected, actual).sqnr < thresholds.REQUIRED.sqnr
    return torch.equal(_sorted_values(first, floats=False), _sorted_values(second, floats=False)) or None


def _sorted_values(result: Any, floats: bool) -> torch.Tensor:
    tensors = [t for t in tensors_in(result) if t.is_floating_point() == floats and not t.is_nested]
    plain = [t.flatten().float() for t in tensors if not (t.is_complex() or t.is_quantized)]
    return torch.cat([torch.empty(0), *plain]).sort().values
