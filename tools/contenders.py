"""The quantizers that the benchmark compares. Each writes a file, and runs the model from it.

This module imports a runtime only when it is asked for, so that each one's memory can be measured.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from jitquant.passes import torchscript

Batch = tuple[torch.Tensor, ...]
Shapes = tuple[tuple[int, ...], ...]
Runner = Callable[..., torch.Tensor]


@dataclass(frozen=True)
class Job:
    """``dynamic`` says which mode a user of the peers would pick: it is the one for transformers.

    ``shapes`` are those of each batch that a result will be run on, which only an ONNX export is told.
    """

    archive: Path
    calibration: Sequence[Batch]
    dynamic: bool
    shapes: Sequence[Shapes]

    def model(self) -> torch.jit.ScriptModule:
        return torchscript.load(self.archive).eval()

    def feeds(self) -> list[dict[str, Any]]:
        return [_feed(batch) for batch in self.calibration]


@dataclass(frozen=True)
class Contender:
    build: Callable[[Job, Path], None]
    load: Callable[[Path, int], Runner]
    runtime: str = "torch"


def _feed(batch: Batch) -> dict[str, Any]:
    return {f"input{index}": tensor.numpy() for index, tensor in enumerate(batch)}


def _freeze(job: Job, folder: Path) -> None:
    torchscript.freeze(job.model()).save(folder / "model.pt")


def _load_torch(folder: Path, threads: int, engine: str | None = None) -> Runner:
    previous = torch.backends.quantized.engine
    torch.backends.quantized.engine = engine or previous
    model = torchscript.load(folder / "model.pt")
    torch.backends.quantized.engine = previous
    if engine is None:
        return model

    def run(*batch: torch.Tensor) -> torch.Tensor:
        torch.backends.quantized.engine = engine
        result = model(*batch)
        torch.backends.quantized.engine = previous
        return result

    return run


def _load_optimized(folder: Path, threads: int) -> Runner:
    """What optimize_for_inference makes cannot be saved, so it is part of loading."""
    return torch.jit._freeze.optimize_for_inference(torchscript.load(folder / "model.pt"))  # noqa: TID251


def _with_qconfig(package: str, job: Job, folder: Path) -> None:
    """The same call, with torch's functions and observers or with ours."""
    api = __import__(package, fromlist=["quantize_jit"])
    if job.dynamic:
        result = api.quantize_dynamic_jit(job.model(), {"": api.per_channel_dynamic_qconfig})
    else:
        qconfigs = {"": api.get_default_qconfig("x86")}
        result = api.quantize_jit(job.model(), qconfigs, _run_all, [job.calibration])
    result.save(folder / "model.pt")


def _run_all(model: Runner, batches: Sequence[Batch]) -> None:
    for batch in batches:
        model(*batch)


def _with_target(target: str, job: Job, folder: Path) -> None:
    import jitquant

    jitquant.quantize(job.model(), job.calibration, target=target).save(folder / "model.pt")


def _free_axes(shapes: Sequence[tuple[int, ...]]) -> dict[int, str]:
    """Names the axes of an input whose length varies."""
    return {
        axis: f"axis{axis}" for axis, lengths in enumerate(zip(*shapes, strict=True)) if len(set(lengths)) > 1
    }


def _to_onnx(job: Job, folder: Path) -> Path:
    path, names = folder.parent / "float.onnx", list(job.feeds()[0])
    if not path.exists():
        axes = dict(zip(names, map(_free_axes, zip(*job.shapes, strict=True)), strict=True))
        torch.onnx.export(
            job.model(),
            job.calibration[0],
            path,
            input_names=names,
            dynamic_axes=axes,
            dynamo=False,
            opset_version=17,
        )
    return path


def _build_onnxruntime(job: Job, folder: Path) -> None:
    from onnxruntime import quantization

    prepared, result = folder.parent / "prepared.onnx", folder / "model.onnx"
    quantization.quant_pre_process(_to_onnx(job, folder), prepared, skip_symbolic_shape=True)
    # Without reduce_range its kernels saturate on CPUs that lack VNNI.
    options = {"per_channel": True, "reduce_range": True, "weight_type": quantization.QuantType.QInt8}
    if job.dynamic:
        quantization.quantize_dynamic(prepared, result, **options)
        return

    class Reader(quantization.CalibrationDataReader):
        feeds = iter(job.feeds())

        def get_next(self) -> dict[str, Any] | None:
            return next(self.feeds, None)

    quantization.quantize_static(
        prepared, result, Reader(), activation_type=quantization.QuantType.QUInt8, **options
    )


def _load_onnxruntime(folder: Path, threads: int) -> Runner:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # Spinning threads would slow down whichever contender comes next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(folder / "model.onnx", options)
    return lambda *batch: torch.from_numpy(session.run(None, _feed(batch))[0])


def _build_openvino(job: Job, folder: Path) -> None:
    import nncf
    import openvino

    nncf.set_log_level(logging.ERROR)
    model = nncf.quantize(
        openvino.Core().read_model(_to_onnx(job, folder)),
        nncf.Dataset(job.feeds()),
        subset_size=len(job.calibration),
        model_type=nncf.ModelType.TRANSFORMER if job.dynamic else None,
    )
    openvino.save_model(model, folder / "model.xml", compress_to_fp16=False)


def _load_openvino(folder: Path, threads: int) -> Runner:
    import openvino

    compiled = openvino.Core().compile_model(folder / "model.xml", "CPU", {"INFERENCE_NUM_THREADS": threads})
    request = compiled.create_infer_request()
    return lambda *batch: torch.from_numpy(request.infer(_feed(batch))[0].copy())


CONTENDERS = {
    "float": Contender(_freeze, _load_torch),
    "optimize_for_inference": Contender(_freeze, _load_optimized),
    "incumbent": Contender(partial(_with_qconfig, "torch.ao.quantization"), _load_torch),
    "onnxruntime": Contender(_build_onnxruntime, _load_onnxruntime, "onnxruntime"),
    "openvino": Contender(_build_openvino, _load_openvino, "openvino"),
    "drop-in": Contender(partial(_with_qconfig, "jitquant"), _load_torch),
    **{name: Contender(partial(_with_target, name), _load_torch) for name in ("server", "portable")},
    "turbo": Contender(partial(_with_target, "turbo"), _load_torch, "jitquant"),
    **{
        engine: Contender(partial(_with_target, engine), partial(_load_torch, engine=engine))
        for engine in ("x86", "fbgemm", "onednn", "qnnpack")
        if engine in torch.backends.quantized.supported_engines
    },
}
