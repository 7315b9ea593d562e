"""The target that a model was quantized for, and the quantized engine that it needs."""

from typing import Any

from torch.jit import ScriptModule

from ..passes.program import manifest
from ..passes.targets import registry


def engine_of(model: ScriptModule) -> str | None:
    """The engine that a quantized model must be loaded and run under, if it needs a specific one."""
    return engine_of_plans([manifest.read(model).get("plan", {})])


def engine_of_plans(plans: list[dict[str, Any]]) -> str | None:
    targets = {plan["target"] for plan in plans if plan.get("target") in registry.names()}
    engines = {registry.find(target).engine for target in targets} - {None}
    return engines.pop() if len(engines) == 1 else None


def target_of(model: ScriptModule) -> str | None:
    target: str | None = manifest.read(model).get("plan", {}).get("target")
    return target
