"""Layers with three spatial axes, and group and instance norms."""

import pytest
import torch
from sources import define, eager
from support import noise, ops, samples, sqnr
from torch import nn
from turbo_graphs import assert_same_bits, calls, conv, exported, lowered, overloads

import jitquant
from jitquant.passes import torchscript

VOLUMES, OTHER_VOLUMES = (2, 8, 4, 6, 6), (1, 8, 6, 4, 8)


def model_of(body, **layers):
    members = {
        "a": nn.Conv3d(8, 8, 3, padding=1),
        "b": nn.Conv3d(8, 8, (3, 1, 2), (1, 2, 1), (1, 0, 0)),
        "depthwise": nn.Conv3d(8, 8, 3, padding=1, groups=8),
        "up": nn.ConvTranspose3d(8, 8, 2, 2),
    }
    model = eager(f"def forward(self, x):\n  return {body}", **members | layers)
    return torchscript.trace(model, noise(*VOLUMES))


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("self.b(F.relu(self.depthwise(self.a(x))))", "convolution convolution convolution"),
        ("self.up(F.max_pool3d(self.a(x), 2))", "convolution max_pool convolution"),
        ("self.b(F.avg_pool3d(self.a(x), 3, 1, 1))", "convolution avg_pool convolution"),
        ("self.b(F.interpolate(self.a(x), None, 2.0, 'trilinear'))", "convolution resize convolution"),
        ("F.adaptive_avg_pool3d(F.relu(self.a(x)), [1, 1, 1])", "convolution global_average"),
    ],
)
def test_a_network_of_volumes_runs_on_the_kernels(body, expected):
    assert calls(lowered(model_of(body), VOLUMES, OTHER_VOLUMES)) == f"quantize {expected}"


NORMS = {
    "group": (lambda: nn.GroupNorm(2, 8), "F.silu"),
    "instance": (lambda: nn.InstanceNorm3d(8, affine=True), "F.leaky_relu"),
    "plain instance": (lambda: nn.InstanceNorm3d(8), "F.relu"),
}


@pytest.mark.parametrize("name", NORMS)
def test_a_norm_and_its_activation_are_one_op_between_convolutions(name):
    norm, activation = NORMS[name]
    model = model_of(f"self.b({activation}(self.norm(self.a(x))))", norm=norm())
    result = lowered(model, VOLUMES, OTHER_VOLUMES)
    assert calls(result) == "quantize convolution group_norm convolution"
    assert "aten::group_norm" not in ops(result) and "aten::instance_norm" not in ops(result)


def test_a_scripted_instance_norm_does_not_change_the_layout_between_layers():
    layers = [each for _ in range(3) for each in (conv(), nn.InstanceNorm2d(8), nn.ReLU())]
    called = ops(lowered(torchscript.script(nn.Sequential(*layers, conv()).eval())))
    assert (called["jitquant_turbo::group_norm"], called["aten::contiguous"]) == (3, 1)


def test_a_norm_that_ends_the_model_gives_the_float_layout():
    for norm in (nn.GroupNorm(2, 8), nn.InstanceNorm2d(8)):
        model = define("def forward(self, x):\n  return self.norm(self.a(x))", a=conv(), norm=norm)
        result = lowered(model)
        assert ops(result)["jitquant_turbo::group_norm"] == 1
        for x in (noise(2, 8, 5, 3), noise(2, 5, 3, 8).permute(0, 3, 1, 2)):
            assert result(x).stride() == model(x).stride()


def test_volumes_are_exported_with_equal_bits(tmp_path):
    body = "self.b(F.max_pool3d(F.silu(self.norm(self.a(x))), 2)).mean([2, 3, 4])"
    model, data = model_of(body, norm=nn.GroupNorm(2, 8)), samples(*VOLUMES, count=4)
    result, x = jitquant.quantize(model, data, target="turbo", cost_model=False), noise(*OTHER_VOLUMES)
    assert sqnr(model(x), result(x)) > 25
    module, called = exported(result, [data[0], x], tmp_path)
    assert called >= overloads("per_sample_convolution group_norm float_max_pool")
    assert_same_bits(module, result, torch.randn(3, 8, 2, 5, 7))
