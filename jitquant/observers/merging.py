"""Combines the states of two recorders into that of one that saw all their samples."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from ..passes.calibration.row_sampler import least_hashed
from ..passes.errors import CalibrationError

_COMBINE: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "min_val": torch.minimum,
    "max_val": torch.maximum,
    "exponent": torch.maximum,
    "rows": torch.maximum,
    "seen": torch.maximum,
    "sums": torch.add,
    "counts": torch.add,
    "hashed_rows": least_hashed,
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
        if len(filled) < 2 or (name not in _COMBINE and torch.equal(*pair)):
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
