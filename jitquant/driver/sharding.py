"""Combines calibrations that ran apart: in other processes, on other machines or on other days."""

from collections.abc import Iterable
from typing import Any, TypeVar

import torch.distributed as dist
from torch.jit import ScriptModule

from ..observers.merging import Records, load_records, merged_records, records_of
from ..passes.calibration.observe import setup_of
from ..passes.errors import CalibrationError, ModelError
from ..passes.program import manifest

_Item = TypeVar("_Item")
_Shard = tuple[dict[str, Any], Records]


def merge_calibration(prepared: ScriptModule, *others: ScriptModule) -> None:
    """Add to ``prepared`` what other copies of the same prepared model have observed."""
    _merge(prepared, [_shard(model) for model in (prepared, *others)])


def sync_calibration(prepared: ScriptModule, group: "dist.ProcessGroup | None" = None) -> None:
    """Give every rank's ``prepared`` what all ranks have observed. Every rank must call this, once."""
    check_distributed()
    shards: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(shards, _shard(prepared), group)
    _merge(prepared, shards)


def from_all_ranks(own: _Item) -> list[_Item]:
    """What each rank of the default group gives, in the order of their ranks."""
    gathered: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(gathered, own)
    return gathered


def check_distributed() -> None:
    if not (dist.is_available() and dist.is_initialized()):
        raise CalibrationError("There is no process group. Call torch.distributed.init_process_group first.")


def _shard(model: ScriptModule) -> _Shard:
    if manifest.kind_of(model) is not manifest.ModelKind.PREPARED:
        raise ModelError("Only prepared models can be merged. Make one with jitquant.prepare.")
    return setup_of(model), records_of(model)


def _merge(prepared: ScriptModule, shards: Iterable[_Shard]) -> None:
    (setup, records), *others = shards
    for other_setup, other_records in others:
        if other_setup != setup:
            raise CalibrationError("These models differ, or were prepared with different settings.")
        records = merged_records(records, other_records)
    load_records(prepared, records)
