"""Measures ops one by one, to find the one behind a poor output."""

from collections.abc import Sequence

import torch

from ..metrics import thresholds
from ..passes import Program, pipelines
from ..passes.backend.packing import active_engine
from ..passes.measure.noise import Noise
from ..passes.measure.shadow import interrupted_op, read_meter
from ..passes.ops import table
from ..passes.program.runner import build
from ..passes.quant.plan import Decision
from ..passes.quant.precision import Scheme
from ..runtime.calls import Call
from . import running


def own_errors(planned: Program, samples: Sequence[Call]) -> dict[str, Noise]:
    """What each quantized op loses when it is given the float model's own activations."""
    module = build(planned, pipelines.OWN_ERRORS)
    running.outputs(module, samples)
    return read_meter(module, planned.plan)


def kernel_faults(planned: Program, samples: Sequence[Call]) -> list[str]:
    """The ops whose kernels raise or stray from the reference graph on the same inputs, in program order."""
    plan, faults = planned.plan, set()
    module = build(planned, pipelines.KERNEL_ERRORS)
    for call in samples:
        try:
            call.on(module)
        except (RuntimeError, torch.jit.Error):
            faults.add(interrupted_op(module, plan))
    for name, error in read_meter(module, plan, float_kernels=True).items():
        if not _is_rounding(error, plan.decisions[name], planned):
            faults.add(name)
    return [name for name in plan.decisions if name in faults]


def _is_rounding(error: Noise, decision: Decision, planned: Program) -> bool:
    if decision.scheme is Scheme.STATIC and decision.output:
        scale = planned.plan.tensors[decision.output].qparams.scale
        return error.largest <= thresholds.KERNEL_STEPS * scale + _bias_error(decision, planned)
    return error.sqnr >= (thresholds.FLOAT_KERNEL if decision.has_float_kernel else thresholds.KERNEL)


def _bias_error(decision: Decision, planned: Program) -> float:
    """Qnnpack rounds a layer's bias to a multiple of its input's scale times its weight's."""
    if active_engine() != "qnnpack" or not (decision.weight_bytes and decision.inputs):
        return 0.0
    layer = planned.named_nodes()[decision.name]
    largest = max(float(weight.detach().abs().max()) for weight in table.describe(layer).matrices(layer))
    # That is half a step, as weights that cannot saturate may have only 64 steps on each side of zero.
    return planned.plan.tensors[decision.inputs[0]].qparams.scale * largest / 128
