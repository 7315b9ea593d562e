"""Combines calibrations that ran apart: in other processes, on other machines or on other days."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.jit import ScriptModule

from ..observers.merging import load_merged, merged_state
from ..passes.calibration.attach import GAUGES
from ..passes.calibration.recorders import SCOPE
from ..passes.errors import CalibrationError, ModelError
from ..passes.program import manifest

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


def check_distributed() -> None:
    if not (dist.is_available() and dist.is_initialized()):
        raise CalibrationError("There is no process group. Call torch.distributed.init_process_group first.")


def _record(model: ScriptModule) -> _Record:
    if not isinstance(model, ScriptModule) or (content := manifest.read(model)).get("stage") != "prepared":
        raise ModelError("Only prepared models can be merged. Make one with jitquant.prepare.")
    state = model.state_dict()
    return content, {k: v for k, v in state.items() if k.startswith(f"{SCOPE}.") and ".initial." not in k}


def _merge(prepared: ScriptModule, records: Iterable[_Record]) -> None:
    (content, state), *others = records
    for other_content, other_state in others:
        if _without_gauges(other_content) != _without_gauges(content):
            raise CalibrationError("These models differ, or were prepared with different settings.")
        ours = {key: value for key, value in state.items() if key in other_state or GAUGES not in key}
        theirs = {key: value for key, value in other_state.items() if key in state or GAUGES not in key}
        state = {**state, **merged_state(ours, theirs)}
    load_merged(prepared, state)


def _without_gauges(content: dict[str, Any]) -> dict[str, Any]:
    """A model that an earlier release prepared has none, and merges with one that has."""
    return {key: value for key, value in content.items() if key != "gauges"}
