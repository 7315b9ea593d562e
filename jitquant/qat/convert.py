"""Plans a model that holds fake-quantizers, ours or torch's, from the scales that they learned."""

import copy
from collections.abc import Iterable
from typing import Any

from torch.jit import ScriptModule

from ..passes import Program, flatten, pipelines, run
from ..passes.backend.target import Target
from ..passes.errors import CalibrationError
from ..passes.notices import notify, quiet
from ..passes.program import manifest
from ..passes.training.simulate import is_fake_quantizer
from .switches import disable_fake_quant, disable_observer


def with_fixed_ranges(model: ScriptModule) -> ScriptModule:
    """A copy in evaluation mode whose ranges no longer move."""
    with quiet():
        frozen = copy.deepcopy(model).eval().apply(disable_observer)
    quantizers = {path: module for path, module in frozen.named_modules() if is_fake_quantizer(module)}
    unused = [path for path, module in quantizers.items() if _never_ran(module)]
    # Preparation runs each weight's quantizer once, so only the others tell whether the model ran.
    if unused and all(path in unused or "weight_fake_quant" in path for path in quantizers):
        raise CalibrationError(
            "Nothing was learned: the model was never run with its observers enabled. Train it before "
            "converting it."
        )
    if unused:
        notify(f"{len(unused)} fake-quantizer(s), such as {unused[0]}, never ran. Their ops stay float.")
    if disabled := [path for path, module in quantizers.items() if not module.fake_quant_enabled]:
        notify(
            f"{len(disabled)} fake-quantizer(s), such as {disabled[0]}, are disabled, so their ops stay "
            "float, as in training. To quantize them, call model.apply(enable_fake_quant) first."
        )
    for path in unused:
        disable_fake_quant(quantizers[path])
    return frozen


def planned_as_trained(model: ScriptModule, target: Target, preserved: Iterable[str] = ()) -> Program:
    """The planned program of a model from ``with_fixed_ranges``."""
    program = flatten(model, preserved)
    program.target = target
    run(program, pipelines.as_trained(simulates_all=manifest.kind_of(model) is not None))
    return program


def _never_ran(quantizer: Any) -> bool:
    """Whether it has neither a range that it saw nor a scale that it was given."""
    min_val = getattr(getattr(quantizer, "activation_post_process", None), "min_val", None)
    has_range = getattr(quantizer, "has_range", min_val is not None and min_val.isfinite().any())
    return not has_range and bool((quantizer.scale == 1).all())
