"""Depthwise layers that stay in float, and batch norms inside the convolution that follows them."""

import pytest
import torch
from sources import define
from support import EVERY_LAYER, STATIC_INPUTS, batch_norm, decided, noise, ops, samples, sqnr
from torch import nn
from turbo_graphs import (
    GATE,
    IMAGES,
    assert_same_bits,
    calls,
    conv,
    exported,
    lowered,
    members,
    overloads,
    traced,
)

import jitquant
from jitquant.driver import diagnosis


def uneven(activation_gain=300.0, **window):
    """A 1x1 layer with one huge channel, and a depthwise layer that scales it down again."""
    expand, depthwise = conv(size=1), conv(groups=8, **window)
    with torch.no_grad():
        expand.weight[0] *= activation_gain
        depthwise.weight[0] /= activation_gain
    return {"expand": expand, "depthwise": depthwise}


WIDE = "F.silu(self.expand(x))"
MEAN = "y.mean((2, 3), True)"
EXCITED = f"y = F.silu(self.depthwise({WIDE})); return self.r(y * {GATE.format(MEAN)})"


def result_of(model, **options):
    """The result, once it has been held against the float model at another shape."""
    data = samples(*IMAGES, count=4)
    options = {"target": "turbo", **EVERY_LAYER, **STATIC_INPUTS, **options}
    assert diagnosis.kernel_faults(*decided(model, data, **options)) == []
    result = jitquant.quantize(model, data, **options)
    x = noise(3, 8, 10, 4)
    assert sqnr(model(x), result(x)) > 25
    return result


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (f"return self.r(F.hardswish(self.depthwise({WIDE})))", "quantize expand_depthwise convolution"),
        (f"return self.depthwise({WIDE})", "quantize expand_depthwise"),
        (EXCITED, "quantize expand_depthwise dynamic_linear dynamic_linear multiply convolution"),
        (f"y = {WIDE}; return self.depthwise(y), y", "quantize convolution float_depthwise"),
    ],
)
@pytest.mark.parametrize("window", [{"size": 5, "stride": 2}, {"size": 3, "dilation": 2}])
def test_a_block_with_uneven_channels_runs_on_the_kernels(body, expected, window):
    assert calls(result_of(traced(body, **uneven(**window)))) == expected


def test_a_scripted_block_takes_any_shape_and_keeps_the_callers_layout():
    source = f"def forward(self, x):\n  return F.relu6(self.depthwise({WIDE}))"
    model = define(source, **uneven())
    result = result_of(model)
    assert ops(result)["jitquant_turbo::expand_depthwise"] == 1
    inputs = [noise(*shape) for shape in [(1, 8, 1, 1), (8, 5, 3), (0, 8, 4, 4), (2, 8, 3, 130)]]
    for x in (*inputs, noise(2, 4, 4, 8).permute(0, 3, 1, 2)):
        expected, actual = model(x), result(x)
        torch.testing.assert_close(actual, expected, rtol=0, atol=0.1)
        layout = torch.channels_last if x.dim() == 4 and not x.is_contiguous() else torch.contiguous_format
        assert actual.is_contiguous(memory_format=layout)


def test_a_layer_under_a_rule_is_left_to_torch():
    result = result_of(traced(f"return self.depthwise({WIDE})", **uneven()), config={"depthwise": None})
    assert calls(result) == "quantize convolution aten::conv2d"


DENSE = "a = F.max_pool2d(self.a(x), 3, 1, 1); b = self.b(a) * 4; "
PARTS = {"joined": conv(16, size=1), "again": conv(16, size=1), "both": batch_norm(nn.BatchNorm2d, 16)}
JOINED = "F.relu(self.both(torch.cat([a, b], 1)))"


@pytest.mark.parametrize(
    ("body", "fused"),
    [
        ("return self.p(F.relu6(self.norm(F.relu(self.a(x))))) + x", 1),
        ("return self.p(self.norm(F.relu(self.a(x))))", 1),
        (f"{DENSE}return self.joined({JOINED}) + self.again({JOINED.replace('a, b', 'b, a')})", 2),
        ("return self.p(F.relu(self.norm(torch.cat([self.a(x), self.b(x)], 2))))", 1),
        ("return self.p(F.silu(self.norm(F.relu(self.a(x)))))", 0),
        ("y = F.relu(self.norm(F.relu(self.a(x)))); return self.p(y) + self.q(y)", 0),
    ],
)
def test_a_batch_norm_before_a_1x1_convolution_costs_no_pass(body, fused):
    called = ops(lowered(traced(body, **PARTS), shape=(16, 8, 10, 10)))
    assert called["jitquant_turbo::preactivated_convolution"] == fused
    assert called["jitquant_turbo::affine"] == (not fused)
    assert called["jitquant_turbo::cat"] == ("], 2)" in body)


@pytest.mark.parametrize(
    ("body", "names"),
    [
        (EXCITED, "expand_depthwise"),
        (f"y = {WIDE}; return self.depthwise(y) + y", "float_depthwise"),
        (f"{DENSE}return self.joined({JOINED})", "preactivated_convolution"),
    ],
)
def test_they_are_exported_with_equal_bits(body, names, tmp_path):
    result = result_of(traced(body, **members() | PARTS | uneven()))
    module, called = exported(result, samples(*IMAGES, count=2), tmp_path)
    assert called >= overloads(names)
    for shape in [(1, 8, 1, 1), (3, 8, 7, 12)]:
        assert_same_bits(module, result, torch.randn(shape))


def test_a_float_depthwise_layer_keeps_its_kernel_under_repair_and_in_a_recipe(tmp_path):
    def depthwise_is_float(model):
        return float(
            ops(model)["jitquant_turbo::convolution"] + ops(model)["jitquant_turbo::per_sample_convolution"]
            < 3
        )

    model, data = (
        traced("return self.r(self.depthwise(self.a(x)))", depthwise=conv(groups=8)),
        samples(*IMAGES),
    )
    ends = [jitquant.Rule("static", path=name) for name in "ar"]
    options = {"target": "turbo", **EVERY_LAYER, **STATIC_INPUTS}
    budget = {"evaluate": depthwise_is_float, "max_drop": 0.5, "save_recipe": tmp_path / "r.json"}
    repaired = jitquant.quantize(model, data, config=ends, **budget, **options)
    assert jitquant.explain(repaired).repair and "_depthwise" in calls(repaired)
    assert calls(jitquant.quantize(model, data, config=tmp_path / "r.json", **options)) == calls(repaired)


def test_nan_is_caught_before_the_first_layer_so_that_float_kernels_can_quantize():
    model = traced(f"return self.r(F.relu(self.depthwise({WIDE})))", **uneven())
    rules = [jitquant.Rule("float", path="depthwise"), jitquant.Rule("static", path="r")]
    result = jitquant.quantize(
        model, samples(*IMAGES, count=4), target="turbo", config=rules, cost_model=False
    )
    assert calls(result) == "per_sample_convolution float_depthwise convolution"
    with pytest.raises((RuntimeError, torch.jit.Error), match="NaN or infinity"):
        result(torch.full(IMAGES, torch.nan))
