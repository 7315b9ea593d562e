"""Faults of torch's kernels that need particular numbers or sharing. The sweep covers those of shape."""

import io

import pytest
import torch
from sources import define, engines_for, every_target, faults
from support import EVERY_LAYER, decided, drop_in, needs_engine, ops, samples, saved, script, sqnr
from torch import nn

import jitquant
from jitquant.observers import MinMaxObserver
from jitquant.passes import torchscript
from jitquant.passes.backend.packing import using_engine
from jitquant.passes.errors import JitquantWarning
from jitquant.reports.summary import plan_of

IMAGES = (2, 8, 6, 6)


def returning(expression, **members):
    return define(f"def forward(self, x):\n  return {expression}", **members)


def assert_right(target, model, inputs, at_least=30):
    planned, calls = decided(model, inputs, target=target, **EVERY_LAYER)
    assert planned.plan.quantized_share("weight_bytes") == 1
    assert not faults(planned, calls)
    with using_engine(planned.target.engine):
        quantized = jitquant.quantize(model, inputs, target=target, **EVERY_LAYER)
        for _ in range(2):
            assert sqnr(model(inputs[0]), quantized(inputs[0])) > at_least


def saturating(layer):
    """Every weight and, with ``bright`` input, every activation is near its maximum."""
    nn.init.uniform_(layer.weight, 0.9, 1.0)
    return script(nn.Sequential(layer))


def bright(*shape):
    return [1 - 0.1 * torch.rand(shape) for _ in range(2)]


@every_target
@pytest.mark.parametrize(
    "layer",
    [
        nn.Conv2d(8, 8, 3),
        nn.Conv2d(8, 8, 3, groups=8),
        nn.Conv2d(3, 8, 3),
        nn.ConvTranspose2d(8, 16, 3),
        nn.Linear(6, 8),
    ],
    ids=["conv", "depthwise", "stem", "transposed", "linear"],
)
def test_pairs_of_products_do_not_saturate(target, layer):
    assert_right(target, saturating(layer), bright(2, getattr(layer, "in_channels", 8), 6, 6))


@pytest.mark.parametrize("backend", ["x86", "fbgemm", "onednn"])
def test_the_default_qconfigs_do_not_saturate(engine, backend):
    model, inputs = saturating(nn.Conv2d(8, 8, 3)), bright(*IMAGES)
    assert (
        sqnr(model(inputs[0]), drop_in(model, inputs, jitquant.get_default_qconfig(backend))(inputs[0])) > 30
    )


@pytest.mark.parametrize("name", ["default_dynamic_qconfig", "per_channel_dynamic_qconfig"])
def test_the_dynamic_qconfigs_do_not_saturate(engine, name):
    model, (x, _) = saturating(nn.Linear(64, 8)), bright(4, 64)
    assert sqnr(model(x), jitquant.quantize_dynamic_jit(model, {"": getattr(jitquant, name)})(x)) > 30


def test_a_seven_bit_qconfig_does_not_saturate_after_a_sigmoid(engine):
    model = returning(
        "self.b(torch.sigmoid(self.a(x)))", a=saturating(nn.Conv2d(8, 8, 1)), b=saturating(nn.Conv2d(8, 8, 3))
    )
    inputs = bright(*IMAGES)
    assert sqnr(model(inputs[0]), drop_in(model, inputs)(inputs[0])) > 30


@needs_engine("x86")
@needs_engine("qnnpack")
def test_a_qconfig_that_can_saturate_keeps_its_scales_and_gets_a_warning():
    model, inputs, qconfig = (
        saturating(nn.Conv2d(8, 8, 3)),
        bright(*IMAGES),
        jitquant.get_default_qconfig("qnnpack"),
    )
    with using_engine("qnnpack"):
        safe = drop_in(model, inputs, qconfig)
        assert sqnr(model(inputs[0]), safe(inputs[0])) > 30
    with using_engine("x86"), pytest.warns(JitquantWarning, match="reduce_range=True"):
        assert plan_of(drop_in(model, inputs, qconfig)).tensors == plan_of(safe).tensors


@every_target
def test_one_weight_with_other_qparams_and_with_and_without_relu(target):
    model = returning("[self.a(x), torch.relu(self.a(x)), self.a(x.abs() * 9.0) / 9.0]", a=nn.Conv2d(8, 8, 3))
    assert_right(target, model, samples(*IMAGES, count=2))
    model = returning("[self.a(x), torch.relu(self.a(x)), self.a(x.abs() * 9.0) / 9.0]", a=nn.Linear(6, 8))
    assert_right(target, model, samples(*IMAGES, count=2))


def pruned():
    layer = nn.Conv2d(8, 8, 3)
    nn.init.zeros_(layer.weight[1])
    nn.init.constant_(layer.bias[1], 10.0)
    return script(nn.Sequential(layer))


@every_target
def test_an_empty_channel_with_a_large_bias(target):
    assert_right(target, pruned(), samples(*IMAGES, count=2))


def test_an_empty_channel_under_a_per_channel_qconfig(engine):
    model, inputs = pruned(), samples(*IMAGES, count=2)
    assert (
        sqnr(model(inputs[0]), drop_in(model, inputs, jitquant.default_per_channel_qconfig)(inputs[0])) > 30
    )


@every_target
def test_a_residual_operand_is_not_overwritten(target):
    source = (
        "def forward(self, x):\n  y = self.a(x)\n  return torch.relu(self.b(x) + y), self.b(y) + y, self.a(y)"
    )
    assert_right(
        target, define(source, a=nn.Conv2d(8, 8, 1), b=nn.Conv2d(8, 8, 1)), samples(*IMAGES, count=2)
    )


@every_target
def test_a_sum_of_widely_different_scales(target):
    model = returning("self.a(x) + self.b(x * 1e-6)", a=nn.Conv2d(8, 8, 1), b=nn.Conv2d(8, 8, 1, bias=False))
    assert_right(target, model, samples(*IMAGES, count=2))


def test_unsigned_weights(engine):
    if engine == "onednn":
        pytest.skip("oneDNN takes only symmetric weights, and the configuration is refused")
    model, inputs = script(nn.Sequential(nn.Conv2d(8, 8, 3), nn.Linear(4, 4))), samples(*IMAGES, count=2)
    qconfig = jitquant.QConfig(MinMaxObserver.with_args(reduce_range=True), MinMaxObserver)
    assert sqnr(model(inputs[0]), drop_in(model, inputs, qconfig)(inputs[0])) > 25


@pytest.mark.parametrize(
    ("target", "expression", "reason"),
    [
        ("portable", "F.max_pool2d(y, 1, 2)", "1x1 pooling window"),
        ("portable", "F.max_pool3d(y.unsqueeze(0), 2)", "no max_pool3d"),
        ("portable", "F.avg_pool2d(y, 3, 1, 1, False, False)", "divides by the whole window"),
        ("portable", "F.avg_pool2d(y, 2, divisor_override=5)", "divides by the whole window"),
        ("portable", "F.interpolate(y.flatten(2), size=9)", "no 8-bit kernel for this mode"),
        ("portable", "F.pad(y, [1, 1, 1, 1], 'replicate')", "only padding with zeros"),
        ("portable", "F.prelu(y, torch.ones([8]) / 4)", "has no 8-bit form"),
        ("portable", "torch.ops.aten.elu(y, 1.0, 2.0, 3.0)", "scales ELU differently"),
    ],
)
def test_what_stays_in_float_has_a_reason(target, expression, reason):
    model = define(f"def forward(self, x):\n  y = self.a(x)\n  return {expression}", a=nn.Conv2d(8, 8, 1))
    inputs = samples(*IMAGES, count=2)
    quantized = jitquant.quantize(model, inputs, target=target, **EVERY_LAYER)
    assert reason in str(plan_of(quantized))
    assert sqnr(model(inputs[0]), quantized(inputs[0])) > 25


def test_a_portable_file_is_right_under_every_other_engine(engine):
    source = """
        def forward(self, x):
            y = F.relu6(self.conv(x))
            y = F.hardswish(self.up(y + self.shared(y))) * 0.1
            rows = self.linear(F.avg_pool2d(torch.relu(self.shared(y)), 2).flatten(1))
            return y, rows, self.lstm(torch.tanh(rows) + self.table(torch.arange(2)))[0]
    """
    layers = {"shared": nn.Conv2d(8, 8, 1), "up": nn.ConvTranspose2d(8, 8, 2, 2), "linear": nn.Linear(128, 8)}
    model = define(
        source, conv=saturating(nn.Conv2d(8, 8, 3)), lstm=nn.LSTM(8, 8), table=nn.Embedding(2, 8), **layers
    )
    inputs = [x / 15 for x in bright(*IMAGES)]
    quantized = jitquant.quantize(model, inputs, target="portable", **EVERY_LAYER)
    assert not ops(quantized).keys() & {"aten::conv2d", "aten::linear", "aten::lstm"}
    archive = saved(quantized)
    for other in engines_for("portable"):
        with using_engine(other):
            results = torchscript.load(io.BytesIO(archive))(inputs[0])
        assert min(map(sqnr, model(inputs[0]), results)) > 25, other
