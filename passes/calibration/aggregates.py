"""Statistics that are saved only once they cover enough rows. Those of a few rows would leak the data.

The extremes and sums of one row are that row, and a Gram matrix of fewer rows than columns spans them.
"""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn
from torch.jit import ScriptModule

from ..program import migrations
from .recorders import SCOPE

# A profile has five numbers for each channel, from which five values could be solved.
FEWEST_ROWS = 6
# What an ``Aggregates`` keeps besides its statistics.
BOOKKEEPING = ("row_count", "row_hashes", "pooled", "left_out")


class Aggregates(nn.Module):
    """Holds a recorder's ``tensors``. They are not buffers, so a state dict never has them.

    They are saved once they come from ``fewest`` rows, which must differ, as a repeat hides nothing. Until
    then a file has only the number of rows that were ``left_out``.
    """

    tensors: dict[str, Tensor]

    def __init__(self, fewest: int = FEWEST_ROWS) -> None:
        super().__init__()
        self.fewest = max(fewest, FEWEST_ROWS)
        self.tensors = {}

    @torch.jit.export
    def count(self, x: Tensor, axis: int) -> None:
        """Note the rows of ``x``, which lie along ``axis``."""
        width = x.size(axis)
        self.add("row_count", torch.tensor(x.numel() // width))
        if not self.is_pooled():
            mix = torch.arange(1, width + 1, dtype=torch.float32, device=x.device).sin()
            hashes = (x.movedim(axis, -1) * mix).sum(-1, dtype=torch.float64).flatten().cpu()
            hashes = torch.unique(torch.cat([self.tensors.get("row_hashes", hashes).cpu(), hashes]))
            self.tensors["row_hashes"] = hashes[: self.fewest].clone()
            # Narrow rows, such as the pixels of a mask, may have no more than a few values.
            if hashes.numel() >= width and int(self.tensors["row_count"]) >= self.fewest:
                self.tensors["pooled"] = torch.tensor(True)

    @torch.jit.export
    def add(self, name: str, values: Tensor) -> None:
        self.tensors[name] = self.tensors[name].to(values.device) + values if name in self.tensors else values

    @torch.jit.export
    def is_pooled(self) -> bool:
        hashes = self.tensors.get("row_hashes")
        return "pooled" in self.tensors or (hashes is not None and hashes.numel() >= self.fewest)

    @torch.jit.export
    def __getstate__(self) -> tuple[dict[str, Tensor], int, bool]:
        saved: dict[str, Tensor] = {}
        if self.is_pooled():
            for name, tensor in self.tensors.items():
                if name != "row_hashes":
                    saved[name] = tensor.cpu()
            saved["pooled"] = torch.tensor(True)
        elif len(self.tensors) > 0:
            none = torch.tensor(0)
            saved["left_out"] = (
                self.tensors.get("left_out", none).cpu() + self.tensors.get("row_count", none).cpu()
            )
        return saved, self.fewest, self.training

    @torch.jit.export
    def __setstate__(self, state: tuple[dict[str, Tensor], int, bool]) -> None:
        self.tensors, self.fewest, self.training = state


def recorded(recorder: ScriptModule) -> dict[str, Tensor]:
    """A recorder's buffers and aggregates, on the CPU. Two tensors with the same name are added."""
    state = {name: buffer.cpu() for name, buffer in recorder.state_dict().items()}
    if not hasattr(recorder, "aggregates"):
        return migrations.recorder_state(state)
    for name, tensor in recorder.aggregates.tensors.items():
        state[name] = state[name] + tensor.cpu() if name in state else tensor.cpu()
    return state


def recorders_of(prepared: ScriptModule) -> Iterator[tuple[str, ScriptModule]]:
    """The modules that a prepared model records with, by path."""
    for path, module in prepared.named_modules(remove_duplicate=False):
        is_recorder = path == f"{SCOPE}.ledger" or (path.startswith(f"{SCOPE}.") and path.count(".") == 2)
        if is_recorder and ".initial." not in path:
            yield path, module


def load_aggregates(recorder: ScriptModule, state: Mapping[str, Tensor]) -> None:
    """Load the tensors of ``state`` that are not buffers of the recorder."""
    if hasattr(recorder, "aggregates"):
        buffers = recorder.state_dict()
        filled = {name: x for name, x in state.items() if x.numel() and name not in buffers}
        recorder.aggregates.tensors = {name: x.clone() for name, x in filled.items()}
        if hasattr(recorder, "hold_back"):
            recorder.hold_back()


def is_representative(state: Mapping[str, Tensor]) -> bool:
    """Whether there are sums, and they cover at least as many rows as saving left out."""
    kept, left_out = (int(state.get(name, 0)) for name in ("row_count", "left_out"))
    return "sums" in state and state["sums"].numel() > 0 and kept >= left_out
