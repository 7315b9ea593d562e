"""No GEMM in an ONNX file saturates on a CPU without VNNI, whichever CPU wrote it."""

import pytest
import torch
from export.onnx_files import in_onnx_runtime, kernels, matrices, reference
from support import STATIC_INPUTS, sqnr
from torch import nn

import jitquant
from jitquant import Rule, VerificationError, export_onnx
from jitquant.export import onnx as onnx_export

LAYERS = pytest.mark.parametrize(
    ("layer", "shape", "kernel"),
    [
        (lambda: nn.Conv2d(16, 16, 3, padding=1), (1, 16, 6, 6), "QLinearConv"),
        (lambda: nn.Linear(16, 16), (4, 16), "QGemm"),
    ],
    ids=["convolution", "linear"],
)


def exported(layer, shape, rule, path):
    """Three layers whose weights are all near the top of their range."""
    model, inputs = nn.Sequential(layer(), layer(), layer()).eval(), [torch.rand(shape) for _ in range(4)]
    for each in model:
        nn.init.uniform_(each.weight, 0.08, 0.1)
    result = reference(model, inputs, config=[rule], **STATIC_INPUTS)
    export_onnx(result, path, inputs)
    return sqnr([result(inputs[0])], in_onnx_runtime(path, input=inputs[0]))


@LAYERS
@pytest.mark.parametrize("backend", ["qnnpack", "x86"])
def test_a_qconfigs_static_weights_are_unsigned(layer, shape, kernel, backend, tmp_path, monkeypatch):
    rule, path = Rule(jitquant.get_default_qconfig(backend)), tmp_path / "m.onnx"
    assert exported(layer, shape, rule, path) > 50
    assert [dtype for dtype, _ in matrices(path)] == ["uint8"] * 3 and kernels(path)[kernel] == 3
    monkeypatch.setattr(onnx_export, "avoid_saturation", lambda program: None)
    with pytest.raises(VerificationError, match=f"{kernel} that saturates"):
        exported(layer, shape, rule, path)


@LAYERS
def test_the_runtime_does_not_quantize_a_float_layer(layer, shape, kernel, tmp_path):
    path = tmp_path / "m.onnx"
    assert exported(layer, shape, Rule(None, path="1"), path) > 50
    # The last layer gives floats, so only the first has this kernel.
    assert kernels(path)[kernel] == 1
