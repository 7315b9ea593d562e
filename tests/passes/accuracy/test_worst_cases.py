"""A recovery pass is kept for a layer only where the error on synthetic rows falls."""

import pytest
import torch
from support import EVERY_LAYER, decided, noise, script, sqnr
from torch import nn

import jitquant
from jitquant import Rule
from jitquant.passes import torchscript
from jitquant.reports.summary import plan_of


def with_and_without(name, model, data, **options):
    skips = ([*EVERY_LAYER["skip_passes"], *more] for more in ([], [name]))
    return [
        jitquant.quantize(model, data, **EVERY_LAYER | {"skip_passes": skip}, **options) for skip in skips
    ]


def test_one_rare_outlier_row_is_no_reason_to_smooth():
    layer, x = script(nn.Linear(128, 64)), noise(2000, 128)
    with_outlier = torch.cat([x, torch.cat([torch.full([1, 8], 1e4), noise(1, 120)], 1)])
    result, plain = with_and_without(
        "smooth_activations", layer, [with_outlier], config=[Rule("dynamic-per-row")]
    )
    assert not plan_of(result).quantized()[0].rescaled and torch.equal(result(x), plain(x))


def test_one_rare_outlier_pixel_is_no_reason_to_equalize():
    """The range clips it, so the other channels lose nothing to it."""
    model = nn.Sequential(nn.Conv1d(32, 32, 1, bias=False), nn.Conv1d(32, 8, 1))
    model[0].weight.data = (torch.eye(32) + 0.05 * noise(32, 32)).unsqueeze(2)
    x = noise(1, 32, 40_000)
    with_outlier = x.clone()
    with_outlier[0, 0, 0] = 11.0
    result, plain = with_and_without("equalize_channels", script(model), [with_outlier, *[x] * 4])
    assert sqnr(model(x), result(x)) >= sqnr(model(x), plain(x))


def test_a_bias_is_not_corrected_for_taps_that_lie_in_the_padding():
    model, data = script(nn.Conv1d(64, 16, 9, padding=4)), [noise(32, 64, 1) / 4 + 4 for _ in range(2)]
    skip = {**EVERY_LAYER, "skip_passes": ["balance_windows"]}
    result = jitquant.quantize(model, data, **skip)
    plain = jitquant.quantize(model, data, **skip | {"skip_passes": ["balance_windows", "correct_bias"]})
    assert sqnr(model(data[0]), result(data[0])) >= sqnr(model(data[0]), plain(data[0]))


@pytest.mark.parametrize(
    ("conv", "shape"),
    [
        (nn.Conv1d(4, 6, 3, stride=2, padding=2, dilation=2, bias=False), (4, 40)),
        (nn.Conv2d(4, 6, (3, 2), stride=(1, 2), padding=(1, 0), groups=2, bias=False), (2, 4, 5, 7)),
        (nn.Conv3d(2, 6, 2, padding=1, bias=False), (3, 2, 3, 4, 2)),
    ],
)
def test_each_patch_gives_one_pixel_of_the_result(conv, shape):
    """Each channel is constant, so that pixels differ only in which taps lie in the padding."""
    x = torch.ones(shape) * torch.arange(1, conv.in_channels + 1).view(-1, *[1] * len(conv.kernel_size))
    program, _ = decided(script(conv), [x], **EVERY_LAYER)
    (patches,) = program.statistics.rows.values()
    weight = conv.weight.view(conv.groups, 6 // conv.groups, -1)
    pixels = torch.einsum("rgk,gok->rgo", patches.view(len(patches), conv.groups, -1), weight).flatten(1)
    wanted = conv(x).movedim(-len(conv.kernel_size) - 1, -1).reshape(-1, 6)
    distances = (pixels[:, None] - wanted).abs().amax(2)
    assert distances.amin(1).max() < 1e-5 and distances.amin(0).median() < 1e-5


@pytest.mark.parametrize("target", ["auto", "portable", "reference"])
def test_the_zeros_of_a_sparse_row_stay_zero(target):
    """Were they all off by a part of a step, these weights would add that up."""
    layer = nn.Linear(1024, 16, bias=False)
    layer.weight.data += 0.03
    x = torch.zeros(32, 1024)
    x[:, :2] = torch.rand(32, 2) * torch.tensor([-0.2, 4.0]) + torch.tensor([0.0, 4.0])
    assert sqnr(layer(x), jitquant.quantize(script(layer), target=target, cost_model=False)(x)) > 35


def test_a_prepared_model_observes_a_layer_that_is_tied_to_an_embedding():
    model = nn.Sequential(nn.Embedding(50, 16), nn.Linear(16, 50))
    model[1].weight = model[0].weight
    data = [torch.randint(50, (4, 8)) for _ in range(4)]
    program, _ = decided(jitquant.prepare(torchscript.trace(model.eval(), data[0])), data)
    assert "1:linear" in program.statistics.rows
