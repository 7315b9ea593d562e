"""Combines the states of two recorders into that of one that saw all their samples."""

import functools
from collections.abc import Callable, Mapping

import torch
from torch import Tensor
from torch.jit import ScriptModule

from ..passes.calibration import aggregates
from ..passes.errors import CalibrationError
from ..passes.program import migrations

# Each recorder's tensors, by its path and their names.
Records = dict[str, dict[str, Tensor]]

_PROFILED = ("min_val", "max_val", "sums", "shares", "log_power")
_COMBINE: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "min_val": torch.minimum,
    **dict.fromkeys(("max_val", "exponent", "rows", "seen"), torch.maximum),
    **dict.fromkeys(("sums", "counts", "shares", "log_power", "row_count", "left_out"), torch.add),
}


def coarsened(counts: Tensor, doublings: int) -> Tensor:
    """A histogram's counts once its bins are wider by this power of two."""
    half = counts.numel() // 2
    positions = (torch.arange(counts.numel(), device=counts.device) - half) >> min(doublings, 32)
    return torch.zeros_like(counts).index_add_(0, positions + half, counts)


def merged_state(ours: Mapping[str, Tensor], theirs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Takes state dicts, of one observer or of many. Moving averages merge as their extremes."""
    if ours.keys() != theirs.keys():
        raise CalibrationError("Only the states of like observers, or of one prepared model, can be merged.")
    merged = {}
    for key in ours:
        name, pair = key.rpartition(".")[2], [ours[key].cpu(), theirs[key].cpu()]
        if name == "counts":
            exponents = [int(state[key.removesuffix(name) + "exponent"]) for state in (ours, theirs)]
            pair = [coarsened(x, max(exponents) - own) for x, own in zip(pair, exponents, strict=True)]
        filled = [tensor for tensor in pair if tensor.numel()]
        if name == "row_hashes":
            merged[key] = torch.cat(pair).unique()
        elif len(filled) < 2 or (name not in _COMBINE and torch.equal(*pair)):
            merged[key] = (filled or pair)[0].clone()
        elif name in _COMBINE and (pair[0].shape == pair[1].shape or 0 in (pair[0].dim(), pair[1].dim())):
            merged[key] = _COMBINE[name](*pair)
        else:
            raise CalibrationError(
                f"The states of {key} cannot be merged. Use jitquant's observers, with equal settings."
            )
    return merged


def load_merged(module: torch.nn.Module, state: Mapping[str, Tensor]) -> None:
    for key, buffer in module.state_dict().items():
        if key in state:
            *owners, name = key.split(".")
            setattr(functools.reduce(getattr, owners, module), name, state[key].to(buffer))


def records_of(prepared: ScriptModule) -> Records:
    """All that a prepared model has recorded, including what is left out when it is saved."""
    return {path: aggregates.recorded(recorder) for path, recorder in aggregates.recorders_of(prepared)}


def merged_records(ours: Records, theirs: Records) -> Records:
    """Merge two models with the same setup. Either may lack a recorder, or a profiler's statistic."""
    merged = dict(ours)
    for path in ours.keys() & theirs.keys():
        own, other = (
            migrations.gram_like(ours[path], theirs[path]),
            migrations.gram_like(theirs[path], ours[path]),
        )
        optional = (own.keys() ^ other.keys()) & {*aggregates.BOOKKEEPING, *_PROFILED}
        first, second = ({k: x for k, x in side.items() if k not in optional} for side in (own, other))
        merged[path] = own | other | merged_state(first, second)
    return merged


def load_records(prepared: ScriptModule, records: Records) -> None:
    for path, recorder in aggregates.recorders_of(prepared):
        if path in records:
            load_merged(recorder, records[path])
            aggregates.load_aggregates(recorder, records[path])
