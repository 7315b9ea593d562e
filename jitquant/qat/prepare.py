"""``prepare_qat_jit``: a compiled model that trains with quantization simulated."""

from typing import Any

from torch import nn
from torch.jit import ScriptModule

from ..config import Config, as_rules, requests
from ..config.feasibility import check_requests
from ..driver import phases
from ..observers import FixedQParamsObserver
from ..passes import pipelines, run
from ..passes.errors import ModelError
from ..passes.program import manifest
from ..passes.quant.qparams import QParams
from ..passes.targets import registry
from ..passes.torchscript import script
from ..passes.training.simulate import has_fake_quantizers, simulate
from ..passes.training.trainable import trainable
from ..runtime.devices import on_device_of
from .fake_quantize import FakeQuantize


def prepare_qat_jit(model: nn.Module, qconfig_dict: Config, inplace: bool = False) -> ScriptModule:
    """A model in training mode with fake-quantizers. Train it, then pass it to ``convert_jit``.

    It has its own copy of the parameters, under the same names, so make the optimizer afterwards.
    """
    source = phases.compiled(model, inplace)
    rules = as_rules(qconfig_dict)
    if has_fake_quantizers(source) or manifest.kind_of(source) not in (None, manifest.ModelKind.FLOAT):
        raise ModelError("This model is prepared or quantized already. Start from the float model.")
    program = trainable(source)
    deployed = program.copy()
    run(deployed, pipelines.SIMPLIFY)
    requests.request_by_rules(deployed, rules, dynamic=False)
    check_requests(deployed, registry.find(registry.active_engine()))
    simulate(program, deployed, _fixed_fake_quantizer)
    return phases.deliver(on_device_of(program.to_module().train(), model), model, inplace)


def _fixed_fake_quantizer(qparams: QParams) -> Any:
    return script(FakeQuantize(FixedQParamsObserver, scale=qparams.scale, zero_point=qparams.zero_point))
