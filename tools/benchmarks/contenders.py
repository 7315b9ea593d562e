"""The quantizers that are compared. Each writes its result to a folder, and gives a function that runs it."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.jit import ScriptModule

import jitquant
from jitquant.passes import torchscript

from . import tables

Runner = Callable[..., Tensor]


@dataclass(frozen=True)
class Job:
    """A float archive, and the arguments of each calibration call. Each peer has a mode for a transformer.

    The inputs have one shape, unless ``free`` has a model and an example from which to export an ONNX file
    with a free batch size and length.
    """

    archive: Path
    calibration: Sequence[tuple[Tensor, ...]]
    is_transformer: bool
    free: tuple[nn.Module, tuple[Tensor, ...]] | None = None

    def model(self) -> ScriptModule:
        return jitquant.load(self.archive).eval()

    def feeds(self) -> list[dict[str, Any]]:
        return [_feed(*arguments) for arguments in self.calibration]

    @cached_property
    def onnx_file(self) -> Path:
        path, (model, example) = (
            self.archive.with_suffix(".onnx"),
            self.free or (self.model(), self.calibration[0]),
        )
        names = list(_feed(*example))
        axes = {name: {0: "batch", 1: "length"} for name in names if self.free}
        torch.onnx.export(
            model, example, path, input_names=names, dynamic_axes=axes, dynamo=False, opset_version=17
        )
        return path


def _feed(*arguments: Tensor) -> dict[str, Any]:
    return {f"input{index}": x.numpy() for index, x in enumerate(arguments)}


def _reloaded(model: ScriptModule, folder: Path) -> Runner:
    model.save(folder / "model.pt")
    return jitquant.load(folder / "model.pt")


def _frozen(job: Job, folder: Path) -> Runner:
    return _reloaded(torchscript.freeze(job.model()), folder)


def _jitquant(target: str, job: Job, folder: Path) -> Runner:
    return _reloaded(jitquant.quantize(job.archive, job.calibration, target=target), folder)


def _torch_ao(job: Job, folder: Path) -> Runner:
    from torch.ao import quantization

    if job.is_transformer:
        qconfigs = {"": quantization.per_channel_dynamic_qconfig}
        return _reloaded(quantization.quantize_dynamic_jit(job.model(), qconfigs), folder)
    qconfigs = {"": quantization.get_default_qconfig("x86")}
    result = quantization.quantize_jit(
        job.model(), qconfigs, lambda model, samples: [model(*x) for x in samples], [job.calibration]
    )
    return _reloaded(result, folder)


def _onnxruntime(job: Job, folder: Path) -> Runner:
    import onnxruntime
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        feeds = iter(job.feeds())

        def get_next(self) -> dict[str, Any] | None:
            return next(self.feeds, None)

    prepared, result = folder.parent / "prepared.onnx", folder / "model.onnx"
    quantization.quant_pre_process(job.onnx_file, prepared, skip_symbolic_shape=True)
    # Without reduce_range its kernels saturate on CPUs that lack VNNI.
    has_vnni = torch.ops.jitquant_turbo.instruction_set() in ("avx_vnni", "avx512_vnni", "amx")
    options = {"per_channel": True, "reduce_range": not has_vnni, "weight_type": quantization.QuantType.QInt8}
    if job.is_transformer:
        quantization.quantize_dynamic(prepared, result, **options)
    else:
        unsigned = quantization.QuantType.QUInt8
        quantization.quantize_static(prepared, result, Reader(), activation_type=unsigned, **options)

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = torch.get_num_threads()
    # Spinning threads would slow down whichever contender comes next.
    settings.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(result, settings)
    return lambda *inputs: torch.from_numpy(session.run(None, _feed(*inputs))[0])


def _openvino(job: Job, folder: Path) -> Runner:
    import nncf
    import openvino

    nncf.set_log_level(logging.ERROR)
    core = openvino.Core()
    model = nncf.quantize(
        core.read_model(job.onnx_file),
        nncf.Dataset(job.feeds()),
        subset_size=len(job.calibration),
        model_type=nncf.ModelType.TRANSFORMER if job.is_transformer else None,
    )
    openvino.save_model(model, folder / "model.xml", compress_to_fp16=False)
    settings = {"INFERENCE_NUM_THREADS": torch.get_num_threads()}
    request = core.compile_model(folder / "model.xml", "CPU", settings).create_infer_request()
    return lambda *inputs: torch.from_numpy(request.infer(_feed(*inputs))[0])


CONTENDERS: dict[str, Callable[[Job, Path], Runner]] = {
    tables.FLOAT: _frozen,
    "torch.ao": _torch_ao,
    "ONNX Runtime": _onnxruntime,
    "OpenVINO": _openvino,
    tables.DEFAULT: partial(_jitquant, "auto"),
    tables.TURBO: partial(_jitquant, "turbo"),
}
