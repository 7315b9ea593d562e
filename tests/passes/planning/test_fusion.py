import pytest
import torch
import torch.nn.functional as F
from support import drop_in, feed, needs_engine, noise, ops, reload, samples, script, sqnr
from torch import nn

import jitquant
from jitquant import FixedQParamsObserver, QConfig, Rule
from jitquant.passes import torchscript
from jitquant.passes.backend.packing import using_engine

WEIGHT = jitquant.default_weight_observer


def fixed(scale, zero_point, weight=WEIGHT):
    return QConfig(FixedQParamsObserver.with_args(scale=scale, zero_point=zero_point, quant_max=127), weight)


def constants(model, kind):
    (node,) = model.graph.findAllNodes(kind)
    return [value.toIValue() for value in node.inputs() if value.type().kind() in ("FloatType", "IntType")]


@pytest.fixture
def onednn():
    if "onednn" not in torch.backends.quantized.supported_engines:
        pytest.skip("no onednn engine")
    with using_engine("onednn"):
        yield


def linear_relu():
    return script(nn.Sequential(nn.Linear(8, 8), nn.ReLU()))


def test_input_and_weight_follow_the_first_op_and_the_output_the_last(engine):
    model, data = linear_relu(), samples(4, 8)
    coarse_weight = FixedQParamsObserver.with_args(
        scale=0.25, zero_point=0, dtype=torch.qint8, qscheme=torch.per_tensor_symmetric
    )
    config = {"0": fixed(1 / 32, 64, coarse_weight), "1": fixed(1 / 16, 0)}
    with pytest.warns(jitquant.JitquantWarning, match="far from the float"):
        result = jitquant.quantize_jit(model, config, feed, [data])
    assert constants(result, "aten::quantize_per_tensor")[:2] == [1 / 32, 64]
    assert constants(result, "quantized::linear_relu") == [1 / 16, 0]
    weight, bias = model.parameters()
    expected = F.linear((data[0] * 32).round() / 32, (weight * 4).round() / 4, bias).relu()
    assert (result(data[0]) - expected).abs().max() < 0.6 / 16


@pytest.mark.parametrize(
    "config", [{"0": jitquant.default_qconfig}, [Rule(jitquant.default_qconfig, op="linear")]]
)
def test_configuring_only_the_linear_keeps_its_relu(config):
    model, data = linear_relu(), samples(4, 8)
    result = jitquant.quantize_jit(model, config, feed, [data])
    assert (ops(result)["quantized::linear_relu"], ops(result)["aten::relu"]) == (1, 0)
    assert sqnr(model(data[0]), result(data[0])) > 30


@pytest.mark.parametrize(
    ("qconfig", "kernel"),
    [(jitquant.default_qconfig, "linear"), (jitquant.default_dynamic_qconfig, "linear_dynamic")],
)
def test_an_explicit_none_splits_a_fusion(qconfig, kernel):
    result = jitquant.quantize_jit(linear_relu(), {"": qconfig, "1": None}, feed, [samples(4, 8)])
    assert (ops(result)[f"quantized::{kernel}"], ops(result)["aten::relu"]) == (1, 1)


def activations():
    layers = [
        nn.Linear(8, 8),
        nn.ReLU(),
        nn.Linear(8, 8),
        nn.LeakyReLU(0.2),
        nn.Linear(8, 8),
        nn.Tanh(),
        nn.Tanh(),
    ]
    return script(nn.Sequential(*layers))


@pytest.mark.parametrize("shape", [(4, 8), (8,), (2, 3, 8)])
def test_linear_fuses_with_each_activation_on_onednn_and_falls_back_elsewhere(engine, shape):
    model, data = activations(), samples(*shape, count=32)
    result = reload(drop_in(model, data))
    counts = ops(result)
    fused = int(engine == "onednn")
    assert [counts[f"quantized::linear{tail}"] for tail in ("_relu", "_leaky_relu", "_tanh", "")] == [
        1,
        fused,
        fused,
        2 - 2 * fused,
    ]
    assert (counts["aten::leaky_relu"], counts["aten::tanh"]) == (1 - fused, 2 - fused)
    if engine != "qnnpack":  # It guards some kernels with a branch in float.
        assert counts["aten::quantize_per_tensor"] == counts["aten::dequantize"] == 1
    assert sqnr(model(data[0]), result(data[0])) > 25
    torch.testing.assert_close(
        result(data[0]), drop_in(model, data, debug=True)(data[0]), atol=1.1 / 128, rtol=0
    )


@pytest.mark.filterwarnings("ignore:.*can saturate")
@pytest.mark.filterwarnings("ignore:Default qconfig of oneDNN")
def test_torchs_default_mapping_for_onednn_fuses_too(onednn):
    mapping = torch.ao.quantization.get_default_qconfig_mapping("onednn")
    counts = ops(jitquant.quantize_jit(activations(), mapping, feed, [samples(4, 8)]))
    assert counts["quantized::linear_tanh"] == counts["aten::tanh"] == counts["aten::dequantize"] == 1


def test_a_fused_leaky_relu_has_its_own_range(onednn):
    model = script(nn.Sequential(nn.Linear(8, 8), nn.LeakyReLU(0.25)))
    result = jitquant.quantize_jit(
        model, {"0": fixed(1 / 32, 64), "1": fixed(1 / 64, 20)}, feed, [samples(4, 8)]
    )
    assert constants(result, "quantized::linear_leaky_relu") == [1 / 64, 20, 0.25]


class Sums(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = (nn.Conv2d(4, 4, 3, padding=1) for _ in range(3))
        self.norm = nn.BatchNorm2d(4)


class DeadResidual(Sums):
    def forward(self, x):
        x = self.norm(self.a(x))
        return torch.relu(self.c(self.b(x)) + x)


class LiveResidual(Sums):
    def forward(self, x):
        x = self.norm(self.a(x))
        return (self.c(self.b(x)) + x) * x


class OwnInput(Sums):
    def forward(self, x):
        x = self.norm(self.a(x))
        return x + self.b(x)


class ViewedResidual(Sums):
    def forward(self, x):
        x = self.norm(self.a(x))
        view = x.transpose(2, 3)
        return (self.c(self.b(x)) + x) * view


class SharedResidual(Sums):
    def forward(self, x):
        residual = self.norm(self.a(x))
        return (self.b(x) + residual) * (self.c(x) + residual)


@pytest.mark.parametrize(
    ("kind", "kernel", "fusions", "copies"),
    [
        (DeadResidual, "conv2d_add_relu", 1, 0),
        (LiveResidual, "conv2d_add", 1, 1),
        (OwnInput, "conv2d_add", 1, 1),
        (ViewedResidual, "conv2d_add", 1, 1),
        (SharedResidual, "conv2d_add", 2, 2),
    ],
)
def test_conv_fuses_with_add_and_overwrites_only_a_dead_residual(onednn, kind, kernel, fusions, copies):
    model, data = script(kind()), samples(2, 4, 5, 5)
    result, reference = reload(drop_in(model, data)), drop_in(model, data, debug=True)
    counts = ops(result)
    assert (counts[f"quantized::{kernel}"], counts["aten::clone"], counts["aten::dequantize"]) == (
        fusions,
        copies,
        1,
    )
    for x in data[:4]:  # Torch optimizes the graph after the first runs.
        assert sqnr(reference(x), result(x)) > 45
        assert sqnr(model(x), result(x)) > 20


@needs_engine("x86")
def test_other_engines_keep_conv_and_add_apart():
    model, data = script(DeadResidual()), samples(2, 4, 5, 5)
    counts = ops(drop_in(model, data))
    assert (counts["quantized::conv2d"], counts["quantized::add_relu"], counts["aten::dequantize"]) == (
        3,
        1,
        1,
    )


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Conv2d(4, 4, 1), nn.Conv2d(4, 4, 3, (2, 1), 2, 2)

    def forward(self, x, y):
        return self.a(x) + self.b(y)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ((1, 4, 3, 3), (3, 4, 6, 3)),
        ((3, 4, 3, 3), (1, 4, 5, 3)),
        ((4, 3, 3), (4, 6, 3)),
        ((2, 4, 1, 1), (4, 8, 6)),
    ],
)
def test_a_fused_sum_broadcasts_shapes_that_calibration_did_not_see(onednn, first, second):
    model, data = script(TwoInputs()), [(noise(4, 4, 3, 3), noise(4, 4, 6, 3)) for _ in range(8)]
    result, x, y = drop_in(model, data), noise(*first), noise(*second)
    assert ops(result)["quantized::conv2d_add"] == 1
    assert result(x, y).shape == model(x, y).shape
    assert sqnr(model(x, y), result(x, y)) > 25


class AsksForShapes(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.fc = nn.Conv2d(3, 4, 3), nn.Linear(16, 8)

    def forward(self, x):
        y = self.conv(x)
        channels, rank = y.shape[1], y.dim()
        y = torch.relu(y)
        y = y.reshape(len(y), channels, y.size(2) * y.size()[rank - 1]).view(y.size(0), -1)
        z = self.fc(y.view(-1, y.numel() // y.shape[0]))
        return torch.relu(z).view(z.shape[0], 2, z.size(-1) // 2)


@pytest.mark.parametrize("traced", [False, True])
def test_asking_for_a_shape_never_breaks_a_region(engine, traced):
    data = samples(4, 3, 4, 4)
    model = torchscript.trace(AsksForShapes().eval(), data[0]) if traced else script(AsksForShapes())
    result = drop_in(model, data)
    for kind in (
        "quantized::conv2d_relu",
        "quantized::linear_relu",
        "aten::quantize_per_tensor",
        "aten::dequantize",
    ):
        assert ops(result)[kind] == 1
    assert sqnr(model(data[0]), result(data[0])) > 25


@needs_engine("x86")
def test_a_relu_that_the_plan_leaves_alone_is_not_fused():
    model, x = nn.Sequential(nn.Linear(16, 16), nn.ReLU()).eval(), noise(4, 16)
    config = [Rule("dynamic"), Rule(None, op="relu")]
    result = jitquant.quantize(model, target="x86", config=config)
    assert (ops(result)["aten::relu"], ops(result)["quantized::linear_dynamic"]) == (1, 1)
    assert sqnr(model(x), result(x)) > 30
