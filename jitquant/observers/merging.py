"""Combines the states of two recorders into that of one that saw all their samples."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor
from torch.jit import ScriptModule

from ..passes.calibration import aggregates
from ..passes.errors import CalibrationError

# Each recorder's tensors, by its path and their names.
Records = dict[str, dict[str, Tensor]]

_PROFILED = ("min_val", "max_val", "sums", "shares", "log_power")
_COMBINE: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "min_val": torch.minimum,
    "max_val": torch.maximum,
    "exponent": torch.maximum,
    "rows": torch.maximum,
    "seen": torch.maximum,
    "sums": torch.add,
    "counts": torch.add,
    "shares": torch.add,
    "log_power": torch.add,
    "row_count": torch.add,
    "left_out": torch.add,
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
            pair = [
                coarsened(counts, max(exponents) - own) for counts, own in zip(pair, exponents, strict=True)
            ]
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
            owner, _, name = key.rpartition(".")
            target = module
            for step in filter(None, owner.split(".")):
                target = getattr(target, step)
            setattr(target, name, state[key].to(buffer))


def records_of(prepared: ScriptModule) -> Records:
    """All that a prepared model has recorded, with what its file would leave out."""
    return {path: aggregates.recorded(recorder) for path, recorder in aggregates.recorders_of(prepared)}


def merged_records(ours: Records, theirs: Records) -> Records:
    """Of two models with one setup. Either may lack a recorder, or a statistic that is not an observer's."""
    merged = dict(ours)
    for path in ours.keys() & theirs.keys():
        optional = (ours[path].keys() ^ theirs[path].keys()) & {*aggregates.BOOKKEEPING, *_PROFILED}
        first, second = (
            {k: x for k, x in side[path].items() if k not in optional} for side in (ours, theirs)
        )
        merged[path] = ours[path] | theirs[path] | merged_state(first, second)
    return merged


def load_records(prepared: ScriptModule, records: Records) -> None:
    for path, recorder in aggregates.recorders_of(prepared):
        if path in records:
            load_merged(recorder, records[path])
            aggregates.load_aggregates(recorder, records[path])
