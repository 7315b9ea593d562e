"""The stretches of the pipeline that ``quantize`` and the drop-in functions share."""

from collections.abc import Iterable, Sequence

from torch import nn
from torch.jit import ScriptModule

from ..custom import steps
from ..custom.swaps import Swap
from ..passes import Program, flatten, pipelines, run, run_on_module
from ..passes.bridge import assembler
from ..passes.errors import CalibrationError, ModelError
from ..passes.ir import namespaces
from ..passes.program import manifest
from ..passes.program.attributes import carry_attributes
from ..passes.program.runner import Dump
from ..passes.quant import stored
from ..runtime import models


def simplify(
    model: ScriptModule,
    preserved: Iterable[str] = (),
    dump: Dump | None = None,
    carry: bool = False,
    swaps: Sequence[Swap] = (),
) -> Program:
    """The model as a simplified float program. With ``carry``, attributes are kept for a later step."""
    if manifest.kind_of(model) is manifest.ModelKind.PREPARED:
        raise ModelError("This model has observers already. Calibrate it, then pass it to convert_jit.")
    program = flatten(model, preserved, [swap.path for swap in swaps])
    steps.install(program, swaps)
    if carry:
        carry_attributes(program, model)
    run(program, pipelines.SIMPLIFY, dump)
    return program


def check_is_float(model: ScriptModule, program: Program) -> None:
    """Refuse a result, alone, frozen or inside another module. Its kernels suit only its own target."""
    results = [path for path, part in model.named_modules() if _has_quantized_ops(part)]
    if results or any(_is_quantized_op(node.kind) for node in program.walk()):
        what = f"The model's part {results[0]}" if results and results[0] else "This model"
        raise ModelError(f"{what} is quantized already. Give the float model that it was made from.")


def _is_quantized_op(kind: str) -> bool:
    """Whether this is a target's kernel, or one of the ops that PyTorch 2's flow quantizes with."""
    return namespaces.is_declared(kind) or namespaces.of(kind) == "quantized_decomposed"


def _has_quantized_ops(module: ScriptModule) -> bool:
    is_result = manifest.kind_of(module) is manifest.ModelKind.QUANTIZED
    return is_result and bool(stored.read_plan(manifest.read(module)["plan"]).quantized())


def check_calibrated(program: Program) -> None:
    if program.ranges and not program.statistics.shapes:
        raise CalibrationError(
            "Nothing was calibrated: the prepared model was never run. Run it on some typical inputs "
            "before converting it, or use dynamic quantization, which needs no data."
        )


def plan(program: Program, dump: Dump | None = None) -> None:
    check_calibrated(program)
    run(program, (*pipelines.CHOOSE, *pipelines.PLAN), dump)


def finish(
    program: Program, debug: bool = False, dump: Dump | None = None, is_drop_in: bool = False
) -> ScriptModule:
    """The module for a planned program, which is used up. That of a drop-in function runs a batch whole."""
    if debug or program.target is None or not program.target.lowers:
        run(program, pipelines.REFERENCE, dump)
        return program.to_module()
    run(program, (*pipelines.REFERENCE, *pipelines.LOWER) if is_drop_in else pipelines.BATCHED, dump)
    return run_on_module(program, pipelines.native_passes(program, always=is_drop_in), dump)


def compiled(model: nn.Module, inplace: bool) -> ScriptModule:
    """The model of a drop-in function, in TorchScript and on the CPU."""
    check_inplace(model, inplace)
    return models.compiled(model)


def check_inplace(model: object, inplace: bool) -> None:
    if inplace and not isinstance(model, ScriptModule):
        raise ModelError(
            f"inplace=True needs a ScriptModule, not a {type(model).__name__}. Use the function's result, "
            "or compile the model with jitquant.script or jitquant.trace first."
        )


def deliver(result: ScriptModule, model: nn.Module, inplace: bool) -> ScriptModule:
    if not (inplace and isinstance(model, ScriptModule)):
        return result
    assembler.rebind(model, result)
    return model
