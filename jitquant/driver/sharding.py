"""Combines calibrations that ran apart: in other processes, on other machines or on other days."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.jit import ScriptModule

from ..observers.merging import load_merged, merged_state
from ..passes.calibration.attach import LATER_RECORDERS
from ..passes.calibration.observe import setup_of
from ..passes.calibration.recorders import SCOPE
from ..passes.errors import CalibrationError, ModelError
from ..passes.program import manifest

_Item = TypeVar("_Item")
_Record = tuple[dict[str, Any], Mapping[str, torch.Tensor]]


def merge_calibration(prepared: ScriptModule, *others: ScriptModule) -> None:
    """Add to ``prepared`` what other copies of the same prepared model have observed."""
    _merge(prepared, [_record(model) for model in (prepared, *others)])


def sync_calibration(prepared: ScriptModule, group: "dist.ProcessGroup | None" = None) -> None:
    """Give every rank's ``prepared`` what all ranks have observed. Every rank must call this, once."""
    check_distributed()
    records: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(records, _record(prepared), group)
    _merge(prepared, records)


def from_all_ranks(own: _Item) -> list[_Item]:
    """What each rank of the default group gives, in the order of their ranks."""
    gathered: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(gathered, own)
    return gathered


def check_distributed() -> None:
    if not (dist.is_available() and dist.is_initialized()):
        raise CalibrationError("There is no process group. Call torch.distributed.init_process_group first.")


def _record(model: ScriptModule) -> _Record:
    if manifest.stage_of(model) is not manifest.Stage.PREPARED:
        raise ModelError("Only prepared models can be merged. Make one with jitquant.prepare.")
    state = model.state_dict()
    return setup_of(model), {
        k: v.cpu() for k, v in state.items() if k.startswith(f"{SCOPE}.") and ".initial." not in k
    }


def _merge(prepared: ScriptModule, records: Iterable[_Record]) -> None:
    (setup, state), *others = records
    for other_setup, other_state in others:
        if other_setup != setup:
            raise CalibrationError("These models differ, or were prepared with different settings.")
        lacking = {key for key in state.keys() ^ other_state.keys() if key.startswith(LATER_RECORDERS)}
        ours = {key: value for key, value in state.items() if key not in lacking}
        theirs = {key: value for key, value in other_state.items() if key not in lacking}
        state = {**state, **merged_state(ours, theirs)}
    load_merged(prepared, state)
