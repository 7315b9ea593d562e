"""What the writers ask of the model that they are given."""

from torch.jit import ScriptModule

from ..passes import Program
from ..passes.ir import namespaces
from ..passes.program import manifest
from ..passes.quant import stored


def is_generator(model: ScriptModule) -> bool:
    return manifest.kind_of(getattr(model, "core", None)) is not None and hasattr(model, "generate")


def first_kernel(model: ScriptModule, program: Program) -> str | None:
    """The first op in the model's program that is a target's kernel. A reference graph has none."""
    # The plan also knows the kernels of a target that this process has not registered.
    content = manifest.read(model)
    decisions = stored.read_plan(content["plan"]).decisions if "plan" in content else {}
    planned = {d.kernel for d in decisions.values() if namespaces.of(d.kernel) != "aten"}
    for kind in (node.kind for node in program.walk()):
        if namespaces.is_kernel(kind) or kind.startswith("aten::quantized_") or kind in planned:
            return kind
    return None
