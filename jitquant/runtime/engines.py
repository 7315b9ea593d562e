"""The target that a result was made for, and the quantized engine that it needs."""

from torch.jit import ScriptModule

from ..passes.program import manifest
from ..passes.targets import registry


def engine_of(model: ScriptModule) -> str | None:
    """The engine that a result of ours must be loaded and run under, if it needs a certain one."""
    target = target_of(model)
    return registry.find(target).engine if target and target in registry.names() else None


def target_of(model: ScriptModule) -> str | None:
    target: str | None = manifest.read(model).get("plan", {}).get("target")
    return target
