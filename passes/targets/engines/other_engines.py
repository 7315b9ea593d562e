"""Makes a model for one engine raise under another, if one of its kernels would be wrong there.

Torch's engines come in two families. x86, fbgemm and onednn each avoid the faults of all three. Between
them and qnnpack, a model is refused only if it holds one of the ops below, so the rest still run anywhere.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch

from ...backend.match import Match
from ...backend.target import Emitter, Kernel
from ...ir import Value
from ...quant.precision import Scheme
from ...quant.qparams import QMAX
from ...quant.weight_limits import WeightLimits
from ...quant.weights import QuantizedWeight
from . import convolutions, elementwise, engine_checks, layers, onednn_fusions, spatial

_ON_X86 = WeightLimits(bounds_pairs=False, saturates=True, symmetric=False, channel_scales=True)


def guarded(name: str, engines: frozenset[str], key: tuple[str, Scheme], kernel: Kernel) -> Kernel:
    """The kernel of the target ``name``, which also adds the checks that each use of it calls for."""
    return replace(kernel, emit=partial(_emit, name, engines, *key, kernel.emit))


def _emit(
    name: str, engines: frozenset[str], op_def: str, scheme: Scheme, emit: Emitter, match: Match
) -> Value | Sequence[Value]:
    checks = {
        engine_checks.OnlyQnnpack: name == "qnnpack" and (_has_x86_fault(op_def, match) or _saturates(match)),
        engine_checks.NotQnnpack: name != "qnnpack" and _reuses_pack(match),
        engine_checks.OnlyOneDNN: name == "onednn" and (onednn_fusions.is_fused(match) or _saturates(match)),
        engine_checks.NotOneDNNOnArm: scheme is Scheme.DYNAMIC
        and layers.ONEDNN_ON_ARM not in engines
        and any(weight.axis is not None for weight in _int8_weights(match)),
    }
    for check in (check for check, is_needed in checks.items() if is_needed):
        match.packer.check_on_load(check, match.packer.once(engine_checks, _tiny_weight))
    # These ops have no packed weight. They ask for the engine on each call, so the check must too.
    if name != "qnnpack" and _has_qnnpack_fault(op_def, match):
        check_here = partial(match.build.inline, engine_checks.check_each_call, match.x)
        match.packer.once((engine_checks, match.build.anchor.block), check_here)
    return emit(match)


def _has_qnnpack_fault(op_def: str, match: Match) -> bool:
    if op_def == "clamp":
        return match.rank in (None, 4) and not elementwise.is_redundant_clamp(match)
    if op_def == "max_pool":
        return spatial.pads_dilated(match.node)
    if op_def == "avg_pool":
        return spatial.has_own_divisor(match.node)
    # qnnpack's two hard activations crash on an empty batch.
    return op_def in ("hardswish", "hardsigmoid")


def _has_x86_fault(op_def: str, match: Match) -> bool:
    return op_def == "conv_transpose" or (op_def == "conv" and convolutions.is_wrong_on_x86(match.node))


def _reuses_pack(match: Match) -> bool:
    """Whether an earlier op has this weight with other qparams, which a pack of qnnpack's would keep."""
    pack, use = layers.private_to(match, frozenset()), layers.private_to(match, frozenset({"qnnpack"}))
    return any(match.packer.once((weight, pack), lambda: use) != use for weight in _int8_weights(match))


def _saturates(match: Match) -> bool:
    input_max = QMAX // 2 if match.request.reduce_range else QMAX
    input_max = match.inputs[0].qparams.top if match.inputs else input_max
    return any(_ON_X86.can_saturate(weight.levels, input_max) for weight in _int8_weights(match))


def _int8_weights(match: Match) -> list[QuantizedWeight]:
    return [weight for weight in match.weights if isinstance(weight, QuantizedWeight)]


def _tiny_weight() -> torch.Tensor:
    """Its channels have scales far apart, so that a wrong one shows."""
    qvalues, scales = torch.ones(4, 8, dtype=torch.int8), torch.tensor([1.0, 2.0, 4.0, 8.0])
    return QuantizedWeight(qvalues, scales, torch.zeros(4, dtype=torch.int64), 0).as_qint8()
