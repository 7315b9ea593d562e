"""Dynamic quantization that a model carries out itself, for weights that change after shipping."""

from torch import nn
from torch.jit import ScriptModule

from .config import Config, as_rules, requests
from .driver import phases
from .passes import Pass, flatten, pipelines, run
from .passes.backend.packing import using_engine
from .passes.bridge.assembler import SlotRole
from .passes.errors import ConfigError, ModelError
from .passes.export.self_quantizing import add_on_device_methods, companions
from .passes.quant import observer_traits
from .passes.quant.precision import Scheme
from .passes.quant.request import Request


def quantize_ondevice_dynamic_jit(
    model: nn.Module, qconfig_dict: Config, method_name: str = "forward", inplace: bool = False
) -> ScriptModule:
    """A model whose method ``m`` has four companions, which quantize its linear layers.

    Call ``reset_observers_m()``, ``observe_m(*inputs)`` and ``quantize_m(*inputs)`` in this order,
    and again whenever the weights have changed. ``quantized_m(*inputs)`` is then the int8 form of ``m``.
    The parameters stay in the model, in float and under their own names.
    """
    program = flatten(phases.compiled(model, inplace))
    if method_name not in program.methods:
        raise ModelError(f"The model has no method {method_name!r}; it has {', '.join(program.methods)}.")
    if taken := [name for name in companions(method_name) if name in program.methods]:
        raise ModelError(f"The model has a method {taken[0]} already.")
    program.preserved |= {path for path, slot in program.state.items() if slot.role is SlotRole.PARAMETER}
    run(program, pipelines.SIMPLIFY)
    requests.request_by_rules(program, as_rules(qconfig_dict), dynamic=True)
    for node in program.methods[method_name].body.walk():
        if node.kind == "aten::linear" and node.name in program.requests:
            _check_request(program.requests[node.name])
    if not run(program, [Pass("add_on_device_methods", lambda p: add_on_device_methods(p, method_name))]):
        raise ConfigError(f"The configuration selects no linear layer of {method_name} with a stored weight.")
    # The model will pack its own weights, so this process needs an engine even if torch chose none.
    with using_engine(None):
        result = program.to_module()
    return phases.deliver(result, model, inplace)


def _check_request(request: Request) -> None:
    observer = request.weight
    if request.scheme is not Scheme.FLOAT and (
        request.scheme is not Scheme.DYNAMIC
        or not observer_traits.is_signed(observer)
        or getattr(observer, "ch_axis", 0) != 0
        or not hasattr(observer, "reset_min_max_vals")
    ):
        raise ConfigError(
            "On-device quantization needs a qconfig whose weight observer gives qint8 scales, per tensor "
            "or on axis 0, and has reset_min_max_vals. jitquant.default_dynamic_qconfig is one."
        )
