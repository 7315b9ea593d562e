"""Pointwise convolutions that run as linear layers on the turbo target."""

import pytest
import torch
from support import noise, ops, reload, samples, script, sqnr
from torch import nn

import jitquant
from jitquant import Rule
from jitquant.reports.summary import plan_of

PER_ROW = [Rule("dynamic-per-row")]


def uneven_block():
    model = nn.Sequential(nn.Conv2d(16, 96, 3, padding=1), nn.SiLU(), nn.Conv2d(96, 48, 1), nn.Hardswish())
    model[0].weight.data[0] *= 30
    model[2].weight.data[:, 0] /= 30
    return script(model)


def test_uneven_channels_get_a_range_for_each_pixel_and_a_recipe_replays_it(tmp_path):
    model, data, recipe = uneven_block(), samples(1, 16, 14, 14), tmp_path / "recipe.json"
    result = reload(jitquant.quantize(model, data, target="turbo", repair=False, save_recipe=recipe))
    decision = plan_of(result).decisions["2:conv2d"]
    assert (
        decision.precision.is_per_row
        and decision.precision.is_rotated
        and "uneven input channels" in str(decision.reason)
    )
    assert not {"aten::conv2d", "aten::hardswish"} & set(ops(result))
    x = noise(3, 16, 9, 5)
    assert sqnr(model(x), result(x)) > 26
    assert torch.equal(result(x), jitquant.quantize(model, data, target="turbo", config=recipe)(x))


class Flattened(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(24, 40, 1)

    def forward(self, x):
        y = self.conv(x).relu_()
        return y, y.contiguous().view(-1), self.conv(x).add_(1)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("data", [None, samples(2, 24, 4, 4)])
def test_each_pixel_is_accurate_and_results_keep_their_layout(layout, data):
    model = script(Flattened())
    model.conv.bias.data.zero_()
    result = reload(jitquant.quantize(model, data, target="turbo", config=PER_ROW))
    assert "aten::conv2d" not in ops(result)
    x = (noise(2, 24, 5, 3) * torch.tensor([1e-3, 1, 1e3])).contiguous(memory_format=layout)
    for expected, actual in zip(model(x), result(x), strict=True):
        assert actual.stride() == expected.stride() and sqnr(expected, actual) > 35
    assert sqnr(model(x)[0][..., 0], result(x)[0][..., 0]) > 35
    assert sqnr(model(x[0])[0], result(x[0])[0]) > 35


@pytest.mark.parametrize("settings", [{"stride": 2}, {"padding": 1}, {"groups": 2}])
def test_other_convolutions_stay_float(settings):
    model = script(nn.Sequential(nn.Conv2d(24, 40, 1, **settings), nn.Conv2d(40, 40, 1)))
    result, x = jitquant.quantize(model, target="turbo", config=PER_ROW), noise(1, 24, 8, 8)
    assert [decision.name for decision in plan_of(result).quantized()] == ["1:conv2d"]
    assert sqnr(model(x), result(x)) > 35
