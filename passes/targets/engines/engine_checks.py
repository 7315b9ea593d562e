"""Checks of the active engine, which TorchScript compiles and a result carries into any runtime.

No op gives the engine's name, so each check looks for a behaviour that only one engine has. A class runs its
check when the result is loaded or copied, which is when torch packs weights. Its state is a tiny weight.
"""

import torch
from torch import Tensor


def _is_qnnpack(magnitude: float) -> bool:
    """qnnpack alone ignores ``reduce_range``, and so spreads a range over 255 steps rather than 127."""
    return torch._choose_qparams_per_tensor(torch.full([1], magnitude), True)[0] * 200 < magnitude


def check_each_call(x: Tensor) -> None:
    """Reading ``x``, which is quantized, keeps torch's optimizer from settling the answer in advance."""
    _refuse_qnnpack(x.q_scale() + 1.0)


def _refuse_qnnpack(magnitude: float) -> None:
    if _is_qnnpack(magnitude):
        raise RuntimeError(
            "jitquant: this result is wrong under the qnnpack engine. Select the engine that it was made "
            'for, such as x86, or quantize the float model again with target="portable".'
        )


class NotQnnpack:
    def __init__(self, state: tuple[Tensor]) -> None:
        self.state = state
        _refuse_qnnpack(1.0)

    def __getstate__(self) -> tuple[Tensor]:
        return self.state


class OnlyQnnpack:
    def __init__(self, state: tuple[Tensor]) -> None:
        self.state = state
        if not _is_qnnpack(1.0):
            raise RuntimeError(
                "jitquant: this result is right only under the qnnpack engine. Select that before loading "
                'it, or quantize the float model again with target="portable".'
            )

    def __getstate__(self) -> tuple[Tensor]:
        return self.state


class OnlyOneDNN:
    def __init__(self, state: tuple[Tensor]) -> None:
        self.state = state
        # Torch refuses this op under any other engine, and names that engine.
        no_rows = torch._empty_affine_quantized([0, state[0].size(1)], dtype=torch.quint8)
        packed = torch.ops.quantized.linear_prepack(state[0], None)
        self.needs_the_onednn_engine = torch.ops.quantized.linear_tanh(no_rows, packed, 1.0, 0)

    def __getstate__(self) -> tuple[Tensor]:
        return self.state


class NotOneDNNOnArm:
    def __init__(self, state: tuple[Tensor]) -> None:
        self.state = state
        # Running a kernel starts torch's threads, which a forked worker would wait for. So x86 is spared.
        if _is_arm() and _misapplies_scales(state[0]):
            raise RuntimeError(
                "jitquant: the onednn engine is wrong on this result on Arm. Select the qnnpack engine "
                'before loading it, or quantize the float model again with target="portable".'
            )

    def __getstate__(self) -> tuple[Tensor]:
        return self.state


def _is_arm() -> bool:
    """Arm clamps a float that is too large for an integer, where x86 gives the least integer."""
    return int(torch.full([1], 1e30).to(torch.int32)) > 0


def _misapplies_scales(weight: Tensor) -> bool:
    """Whether the dynamic kernel is wrong on a second call, with another number of rows and a zero point."""
    packed, width = torch.ops.quantized.linear_prepack(weight, None), weight.size(1)
    first = torch.ops.quantized.linear_dynamic(torch.full([2, width], -1.0), packed, True)
    second = torch.ops.quantized.linear_dynamic(torch.full([3, width], -1.0), packed, True)
    return not torch.allclose(first[0], second[0], rtol=0.01)
