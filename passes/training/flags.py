"""How a training step obeys its switches. They are buffers, so each read on the host waits for the GPU."""

import torch
from torch import Tensor

from ..bridge.assembler import Slot, SlotRole
from ..bridge.source import join
from ..ir import Builder, Node, types
from ..ir.graph import GET_STATE
from ..program import Program

FROZEN_STATISTICS = "statistics_frozen"


def round_if(x: Tensor, enabled: Tensor, scale: Tensor, zero_point: Tensor, low: int, high: int) -> Tensor:
    """Fake-quantize, or pass ``x`` through. The kernel reads the switch."""
    return torch._fake_quantize_per_tensor_affine_cachemask_tensor_qparams(
        x, scale, zero_point, enabled.long(), low, high
    )[0]


def let_statistics_freeze(program: Program) -> None:
    """Give each batch norm a switch. The host picks a norm's kernel, so a method reads them all at once."""
    for method in program.methods.values():
        norms = {node: path for node in method.body.walk() if (path := _switch_of(node))}
        if not norms:
            continue
        paths, start = list(dict.fromkeys(norms.values())), Builder(next(iter(method.body)))
        program.state |= {path: Slot(torch.tensor(False), types.TENSOR, SlotRole.BUFFER) for path in paths}
        frozen = start.inline(_on_host, [start.state(path, types.TENSOR) for path in paths])
        for norm, path in norms.items():
            training = Builder(norm).inline(_unless, norm.arg("training"), frozen, paths.index(path))
            norm.set_arg("training", training)


def _switch_of(node: Node) -> str | None:
    """The switch's path, if the op is a batch norm that may update running statistics."""
    if node.kind != "aten::batch_norm" or node.const("training") is False:
        return None
    mean = node.arg("running_mean")
    if mean.node.kind != GET_STATE or not mean.is_tensor:
        return None
    return join(mean.node.attrs["path"].rpartition(".")[0], FROZEN_STATISTICS)


def _on_host(switches: list[Tensor]) -> Tensor:
    return torch.stack(switches).cpu()


def _unless(training: bool, frozen: Tensor, index: int) -> bool:
    return training and not bool(frozen[index])
