"""What the writers ask of the model that they are given."""

from torch.jit import ScriptModule

from ..passes import Program
from ..passes.backend import turbo_library
from ..passes.ir import namespaces
from ..passes.program import manifest
from ..passes.quant import stored
from ..passes.quant.formats import WeightFormat
from ..passes.quant.plan import Decision
from ..runtime import engines


def is_generator(model: ScriptModule) -> bool:
    return manifest.kind_of(getattr(model, "core", None)) is not None and hasattr(model, "generate")


def is_turbo(model: ScriptModule, program: Program) -> bool:
    """A frozen result has no manifest, so its ops count too."""
    has_ops = any(namespaces.of(node.kind) == turbo_library.NAMESPACE for node in program.walk())
    return has_ops or engines.target_of(model) == "turbo"


def first_kernel(model: ScriptModule, program: Program) -> str | None:
    """The first op in the model's program that is a target's kernel. A reference graph has none."""
    # The plan also knows the kernels of a target that this process has not registered.
    planned = {d.kernel for d in _decisions(model) if namespaces.of(d.kernel) != "aten"}
    for kind in (node.kind for node in program.walk()):
        if namespaces.is_kernel(kind) or kind.startswith("aten::quantized_") or kind in planned:
            return kind
    return None


def weight_formats(model: ScriptModule) -> list[WeightFormat]:
    return list(dict.fromkeys(d.weight_format for d in _decisions(model) if d.weight_format))


def _decisions(model: ScriptModule) -> list[Decision]:
    content = manifest.read(model)
    return list(stored.read_plan(content["plan"]).decisions.values()) if "plan" in content else []
