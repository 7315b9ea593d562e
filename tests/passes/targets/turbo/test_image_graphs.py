"""What the turbo target makes of convolutional models: few calls, and the float model's numbers."""

import pytest
import torch
from sources import REFUSALS, define
from support import noise, ops, sqnr
from torch import nn
from turbo_graphs import GATE, IMAGES, calls, conv, lowered, members, traced

import jitquant
from jitquant import Rule, passes
from jitquant.passes import torchscript
from jitquant.reports.summary import plan_of

ONE, TWO = "quantize convolution", "quantize convolution convolution"


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("return F.gelu(self.a(x), approximate='tanh')", ONE),
        ("return self.b(F.leaky_relu(self.a(x), 0.1))", TWO),
        ("return self.b(F.elu(self.a(x), 0.5))", TWO),
        ("return self.b(F.hardsigmoid(self.a(x)))", TWO),
        ("return self.b(F.silu(x + self.a(x)))", TWO),
        ("return self.b(x + F.hardswish(self.a(x)))", TWO),
        ("return self.b(F.relu(F.silu(self.a(x)) + x))", TWO),
        ("return self.a(x) + x", ONE),
        ("return self.b(F.relu(self.a(x) + x[:, :1]))", TWO),
        ("return self.b(F.silu(self.up(x)))", TWO),
        ("return self.b(self.a(x) * 3 + 0.25)", TWO),
        ("return self.b(F.relu(self.norm(F.relu(self.a(x)))))", f"{ONE} affine convolution"),
        ("return self.c(F.relu(self.a(x) * self.b(x)))", f"{TWO} multiply convolution"),
        ("return self.wide(torch.cat([self.a(x), self.b(x)], 1))", f"{TWO} cat convolution"),
        ("return self.b(F.avg_pool2d(self.a(x), 2))", f"{ONE} avg_pool convolution"),
        ("return self.b(F.interpolate(self.a(x), None, 2, 'bilinear'))", f"{ONE} resize convolution"),
        ("return self.b(F.silu(F.group_norm(self.a(x), 2)))", f"{ONE} group_norm convolution"),
        ("return F.layer_norm(self.a(x).relu().permute(0, 2, 3, 1), [8])", f"{ONE} normalize"),
        (
            "y = self.a(x).relu(); return self.b(y), y.mean((2, 3))",
            "quantize convolution_with_mean convolution",
        ),
    ],
)
def test_the_calls_of_a_block(body, expected):
    assert calls(lowered(traced(body))) == expected


@pytest.mark.parametrize("mean", ["F.adaptive_avg_pool2d(y, 1)", "y.mean((2, 3), True)"])
@pytest.mark.parametrize("product", ["y * gate", "gate * y"])
def test_squeeze_and_excite_costs_no_pass_over_the_image(mean, product):
    result = lowered(
        traced(f"y = F.silu(self.a(x)); gate = {GATE.format(mean)}; return self.r({product}) + x")
    )
    assert calls(result) == "quantize convolution_with_mean dynamic_linear dynamic_linear convolution"
    assert ops(result)["aten::flatten"] == ops(result)["aten::unflatten"] == 1


def test_a_block_takes_any_shape_and_keeps_the_callers_layout():
    gate = GATE.format("F.adaptive_avg_pool2d(y, 1)")
    source = f"def forward(self, x):\n  y = F.silu(self.a(x))\n  return self.b(self.r(y * {gate}) + x)"
    model = define(source, **members())
    result = lowered(model)
    assert ops(result)["jitquant_turbo::convolution_with_mean"]
    inputs = [noise(*shape) for shape in [(1, 8, 1, 1), (8, 5, 3), (0, 8, 4, 4), (5, 8, 33, 2)]]
    for x in (*inputs, noise(2, 4, 4, 8).permute(0, 3, 1, 2)):
        expected, actual = model(x), result(x)
        torch.testing.assert_close(actual, expected, rtol=0, atol=0.05)
        assert actual.is_contiguous() == expected.is_contiguous()


def test_a_gate_that_is_planned_in_8_bits_is_applied_by_the_convolution_too():
    model = traced("y = self.a(x).relu(); return self.r(y * self.b(x).sigmoid()), y.mean((2, 3))")
    assert calls(lowered(model)) == "quantize convolution_with_mean convolution dequantize convolution"


@pytest.mark.parametrize(
    "body",
    [
        "gate = x.mean([2, 3], True) + 2; m = y.mean([-1, -2]); z = y * gate; gate.zero_(); return self.b(z), m, gate",
        "z = self.b(y); v = y.view(y.size()); v.mul_(3); return self.c(y + z), v",
        "return self.b((y * x.double()).float()), self.c(y * (x > 0))",
    ],
    ids=["written gate", "written operand", "other dtypes"],
)
def test_float_ops_keep_their_meaning(body):
    lines = "".join(
        f"  {line}\n" for line in ["assert x.dim() == 4", "y = self.a(x).relu()", *body.split("; ")]
    )
    lowered(define(f"def forward(self, x):\n{lines}", **members()))


@pytest.mark.parametrize("body", ["self.a(x) + x", "self.norm(self.a(x).relu())", "self.a(x) * self.b(x)"])
def test_a_float64_model_gives_float64(body):
    model = define(f"def forward(self, x):\n  return {body}", **{k: v.double() for k, v in members().items()})
    x = noise(*IMAGES).double()
    y = jitquant.quantize(model, [x], target="turbo", cost_model=False)(x)
    assert y.dtype == torch.float64 and sqnr(model(x), y) > 30


def test_a_leaky_relu_gets_a_range_of_its_own():
    plan = plan_of(lowered(traced("return self.b(F.leaky_relu(self.a(x), 0.1))")))
    assert plan.tensors[plan.decisions["a:conv2d"].output].qparams.zero_point < 40


def test_a_transposed_convolution_has_a_scale_for_each_output():
    layer = nn.ConvTranspose2d(8, 4, 3, 2, bias=False)
    layer.weight.data[:, 0] /= 1000
    result, x = lowered(torchscript.script(nn.Sequential(layer))), noise(*IMAGES)
    assert sqnr(layer(x)[:, 0], result(x)[:, 0]) > 35


def test_a_model_of_sequences():
    first, second = nn.Conv1d(4, 16, 5, 2), nn.Conv1d(16, 16, 7, padding=3, groups=16)
    model = nn.Sequential(
        first, nn.GELU(), nn.MaxPool1d(2), second, nn.ReLU(), nn.ConvTranspose1d(16, 2, 4, 2)
    )
    result = lowered(torchscript.script(model), (2, 4, 40), (1, 4, 71))
    assert calls(result) == f"{ONE} max_pool convolution convolution"


SHUFFLE = """
def forward(self, x):
  y = self.a(x).relu()
  n, c, h, w = y.size()
  y = y.view(n, self.groups, c // self.groups, h, w).transpose(1, 2).contiguous().view(n, c, h, w)
  return self.b(y), {}
"""


@pytest.mark.parametrize(("groups", "channels"), [(2, 8), (2, 32), (2, 74), (3, 54)])
def test_a_channel_shuffle_keeps_the_channels_innermost(groups, channels):
    layers = {"a": conv(8, channels), "b": conv(channels, 8), "groups": groups}
    result = lowered(define(SHUFFLE.format("x"), **layers))
    assert calls(result) == f"{ONE} shuffle_channels convolution"
    assert result(noise(0, 8, 3, 3))[0].shape == (0, 8, 3, 3)


def test_a_shuffled_image_that_the_caller_gets_is_contiguous():
    result = lowered(define(SHUFFLE.format("y * 2"), groups=2, **members()))
    assert result(noise(*IMAGES))[1].is_contiguous()


def test_a_sequence_is_padded_with_its_channels_innermost():
    model = nn.Sequential(nn.Conv1d(4, 8, 1), nn.ConstantPad1d((2, 0), 0.0), nn.Conv1d(8, 8, 3))
    result = lowered(torchscript.script(model), (2, 4, 9), (4, 5))
    assert ops(result)["aten::transpose"] == 2 and ops(result)["aten::constant_pad_nd"] == 1


def test_a_layer_without_a_kernel_stays_float_and_says_why():
    layer, x = nn.Conv1d(13_001, 1, 5), noise(1, 13_001, 5)
    (op,) = jitquant.explain(torchscript.trace(layer, x), [x], target="turbo", cost_model=False).ops
    assert op.scheme == "float" and "overflow 32 bits" in op.reason


@pytest.mark.parametrize("shape", [(1, 1, 6, 6), (1, 9, 6, 6)])
def test_a_batch_norm_refuses_other_channels(shape):
    model = define("def forward(self, x):\n  return self.norm(x)", **members())
    result = lowered(model, config={"": jitquant.default_qconfig})
    assert ops(result)["jitquant_turbo::affine"]
    with pytest.raises(REFUSALS):
        result(noise(*shape))


def test_a_static_linear_layer_takes_a_residual():
    source = "def forward(self, x):\n  return self.linear(F.gelu(self.first(x)) + x)"
    model = define(source, first=nn.Linear(8, 8), **members())
    assert calls(lowered(model, (4, 8), (2, 5, 8), config=[Rule("static")])) == "quantize linear linear"


@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.Conv2d(3, 8, 3),
        lambda: nn.Conv2d(1, 8, 3),
        lambda: nn.Conv2d(6, 8, 3, groups=2),
        lambda: nn.Conv2d(8, 8, 3, groups=8),
        lambda: nn.Conv2d(4, 8, (5, 2), groups=4),
        lambda: nn.Conv2d(2, 32, 3, groups=2),
        lambda: nn.Conv1d(8, 8, 5, groups=8),
        lambda: nn.Conv2d(8, 8, (1, 5), groups=8),
        lambda: nn.ConvTranspose2d(5, 8, 3, 2),
        lambda: nn.ConvTranspose2d(8, 8, 4, 2, groups=8),
    ],
)
def test_weights_keep_to_the_bound_of_the_fast_path_and_no_tighter(layer):
    layer = layer()
    x = noise(4, layer.in_channels, *[8] * len(layer.stride))
    result = jitquant.quantize(nn.Sequential(layer), [x], target="turbo", cost_model=False, effort="high")
    (packed,) = (slot.value for path, slot in passes.flatten(result).state.items() if "_packed" in path)
    turbo = torch.ops.jitquant_turbo
    qvalues, *rest = turbo.unpack(packed)
    assert turbo.is_pair_safe(packed)
    wider = (qvalues * 1.03).round()
    assert wider.abs().max() > 127 or not turbo.is_pair_safe(turbo.pack(wider.to(torch.int8), *rest))
