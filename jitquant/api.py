"""``quantize``: the whole pipeline in one call."""

from collections.abc import Iterable

from torch.jit import ScriptModule

from . import checks, configure, models, stages
from .calibration import Calibration, Call, calibrate
from .config import Config, as_rules
from .config.feasibility import check_requests
from .passes import Program, run
from .passes.options import Options
from .passes.runner import Dump
from .passes.targets import registry
from .passes.transforms.observe import read_observers


def quantize(
    model: models.Model,
    calibration: Calibration | None = None,
    *,
    target: str = "auto",
    config: Config = (),
    cost_model: bool = True,
    debug: bool = False,
    preserved_attrs: Iterable[str] = (),
    progress: bool = False,
    dump: Dump | None = None,
) -> ScriptModule:
    """An int8 form of ``model`` that loads in stock torch. The model itself is not changed.

    Args:
        model: A ScriptModule, an nn.Module that can be scripted, or the path of an archive.
        calibration: Typical inputs: an iterable of samples (tensors, tuples of arguments or dicts of
            keyword arguments), a mapping from method name to such an iterable, or a function that
            is given the model and runs it. Without it, only what needs no data is quantized.
        target: Where the result will run; see docs/targets.md.
        config: Rules, a qconfig_dict, a QConfigMapping or the path of a recipe file; see
            docs/configuration.md. What it does not mention is chosen automatically.
        cost_model: If False, also quantize ops that are too small to gain from it.
        debug: Return the target's reference graph: float ops between quantize and dequantize.
        preserved_attrs: Attributes to keep in the result.
        progress: Show a progress bar, if stderr is a terminal.
        dump: Called after each pass with its name and the IR.
    """
    original = models.compiled(model)
    program, samples = planned(
        original,
        calibration,
        target=target,
        config=config,
        cost_model=cost_model,
        preserved_attrs=preserved_attrs,
        progress=progress,
        dump=dump,
    )
    result = stages.finish(program.copy(), debug, dump)
    checks.verify(original, result, program, samples)
    return result


def planned(
    model: ScriptModule,
    calibration: Calibration | None = None,
    *,
    target: str = "auto",
    config: Config = (),
    cost_model: bool = True,
    preserved_attrs: Iterable[str] = (),
    progress: bool = False,
    dump: Dump | None = None,
) -> tuple[Program, list[Call]]:
    """The float program with its final plan, and the first few calibration calls."""
    chosen, preserved, rules = registry.find(target), list(preserved_attrs), as_rules(config)
    program = stages.simplify(model, preserved, dump)
    configure.request_automatically(program, calibration is not None, rules)
    check_requests(program, chosen)
    samples: list[Call] = []
    if calibration is not None:
        run(program, ["insert_observers"], dump)
        prepared = program.to_module(share_weights=True)
        samples = calibrate(prepared, calibration, progress)
        program = read_observers(prepared, preserved)
    program.target, program.options = chosen, Options(cost_margin=float(cost_model))
    stages.plan(program, dump)
    return program, samples
