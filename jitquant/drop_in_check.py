"""Checks a drop-in function's result on the calls that calibration made.

A user who takes an engine's default qconfig wants a good model, and has chosen no scales. So if the result is
outside the tolerance, it is made again with the automatic choices and the repair of ``quantize``.
"""

from collections.abc import Sequence
from dataclasses import replace

from torch.jit import ScriptModule

from . import compiler
from .config import Rule
from .config.qconfigs import is_default
from .config.rules import Catalog
from .driver import phases, running
from .driver.validator import Validator
from .options import Options
from .passes import Program
from .passes.calibration.recorders import SCOPE
from .passes.program import manifest
from .runtime.validation_set import ValidationSet, record_calls, recorded_calls, subsample

# Enough calls to calibrate on again.
_KEPT_CALLS, _KEPT_BYTES = 64, 2**28
_RULES = f"{SCOPE}_rules"


def with_recorded_calls(prepared: ScriptModule, rules: Sequence[Rule]) -> ScriptModule:
    """Keep what the check needs with the Python object. A copy or a saved file has none of it."""
    vars(prepared)[_RULES] = rules
    return record_calls(prepared, ValidationSet(_KEPT_CALLS, _KEPT_BYTES))


def validated(
    result: ScriptModule,
    planned: Program,
    unquantized: Program,
    prepared: ScriptModule,
    preserved: Sequence[str],
    debug: bool,
) -> ScriptModule:
    """``result`` itself, unless it fails validation under a default qconfig. ``planned`` is its program."""
    kept, has_state = recorded_calls(prepared), bool(planned.used_state())
    if not (kept.calls(has_state) and planned.plan.quantized()):
        return result
    rules = vars(prepared).get(_RULES, ())
    model = unquantized.to_module(share_weights=True)
    validator = Validator(model, planned, subsample(running.samples_for(unquantized, kept)))
    errors = validator.errors(running.float_copy(result, planned))
    if not (failed := [verdict for verdict in validator.verdicts(errors) if not verdict.is_met]):
        return result
    # Custom modules are the user's own work, like a hand-made qconfig.
    if planned.custom or not any(is_default(rule.use) for rule in rules):
        if unusable := validator.unusable(errors, planned):
            validator.warn(planned, unusable)
        return result
    again = compiler.prepare(model, Options(config=_automatic(rules, model), preserved_attrs=preserved))
    for call in running.replayable(unquantized, kept.calls(has_state)):
        call.on(again)
    options = Options(target=planned.plan.target, cost_model=False, preserved_attrs=preserved, debug=debug)
    repaired = compiler.quantize(again, None, options).module
    manifest.note_repair(repaired, f"under the default qconfig {failed[0]}, so its choices were made anew")
    return repaired


def _automatic(rules: Sequence[Rule], model: ScriptModule) -> list[Rule]:
    """The rules with "auto" for each default qconfig. An op that none selects stays in float."""
    catalog = Catalog(phases.simplify(model))
    used = [rule for rule in rules if catalog.select(rule)]
    return [Rule(None), *(replace(rule, use="auto") if is_default(rule.use) else rule for rule in used)]
