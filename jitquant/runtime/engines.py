"""The target that a result was made for, and the quantized engine that it needs."""

from torch.jit import ScriptModule

from ..passes.program import manifest
from ..passes.targets import registry
from .archive_formats import File, pickled_attributes


def engine_of(model: ScriptModule) -> str | None:
    """The engine that a result of ours must be loaded and run under, if it needs a certain one."""
    return _engine_for(target_of(model))


def engine_of_archive(file: File) -> str | None:
    """The same for a saved result, or for a module that holds one, before it is loaded."""
    plans = [content.get("plan", {}) for content in manifest.in_pickle(pickled_attributes(file))]
    engines = {_engine_for(plan.get("target")) for plan in plans} - {None}
    return engines.pop() if len(engines) == 1 else None


def _engine_for(target: str | None) -> str | None:
    return registry.find(target).engine if target and target in registry.names() else None


def target_of(model: ScriptModule) -> str | None:
    target: str | None = manifest.read(model).get("plan", {}).get("target")
    return target
