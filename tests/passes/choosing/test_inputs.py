"""Input that is louder or fainter than calibration's keeps its accuracy."""

import pytest
import torch
from support import needs_engine, noise, ops, reload, samples, script, sqnr
from torch import nn

import jitquant
from jitquant import Rule
from jitquant.reports.summary import plan_of

SERVER = pytest.param("server", marks=needs_engine("x86"))
PER_SAMPLE = pytest.mark.parametrize("target", [SERVER, "turbo"])
LOWERED = pytest.mark.parametrize("target", [SERVER, "turbo", "portable"])
EVERY_TARGET = pytest.mark.parametrize("target", [SERVER, "turbo", "portable", "reference"])
SHAPE = (2, 8, 10, 10)


def quantized(model, data, target, **options):
    options = {"cost_model": False, "repair": False} | options
    return reload(jitquant.quantize(model, data, target=target, **options))


def unlike(x):
    """A usual sample, a large one, a small one and a shifted one."""
    return torch.stack([x[0], x[0] * 8, x[1] / 300, x[1] - 5])


class Normalized(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(8, 8, 3, bias=False)

    def forward(self, x):
        return self.conv(nn.functional.pad(x.transpose(2, 3) / 0.25, [1, 1, 1, 1], mode="reflect")).relu()


class Joined(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Conv2d(8, 8, 1, bias=False), nn.Conv2d(16, 8, 1, bias=False)

    def forward(self, x):
        y = self.a(x).relu()
        return self.b(torch.cat([x, y], 1)).relu() + x


class Spectrogram(nn.Module):
    def __init__(self):
        super().__init__()
        self.bank, self.conv = nn.Conv1d(1, 32, 16, 8, bias=False), nn.Conv1d(32, 8, 1, bias=False)

    def forward(self, x):
        return self.conv(self.bank(x).abs()).relu()


FIRST_LAYERS = {
    "filter bank": (Spectrogram, (2, 1, 256)),
    "normalized": (Normalized, SHAPE),
    "joined": (Joined, SHAPE),
    "sequence": (
        lambda: nn.Sequential(nn.Conv1d(8, 8, 3, bias=False), nn.ReLU(), nn.MaxPool1d(2)),
        (2, 8, 40),
    ),
    "volume": (lambda: nn.Sequential(nn.Conv3d(4, 8, 3, bias=False), nn.ReLU()), (2, 4, 5, 5, 5)),
    "transposed": (lambda: nn.Sequential(nn.ConvTranspose2d(8, 8, 2, 2, bias=False), nn.ReLU()), SHAPE),
    "linear": (lambda: nn.Sequential(nn.Linear(32, 32, bias=False), nn.ReLU()), (2, 16, 32)),
}


@EVERY_TARGET
@pytest.mark.parametrize("name", FIRST_LAYERS)
def test_a_first_layer_neither_clips_nor_loses_a_sample(name, target):
    make, shape = FIRST_LAYERS[name]
    model, x = script(make()), unlike(noise(*shape))
    result = quantized(model, samples(*shape), target)
    assert min(map(sqnr, model(x), result(x))) > 30
    assert plan_of(result).quantized() or (name, target) in (("transposed", "reference"), ("volume", "turbo"))


def stem():
    layers = nn.Conv2d(8, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(16, 16, 3), nn.ReLU()
    return script(nn.Sequential(*layers))


@LOWERED
def test_a_first_layer_hands_on_8_bits_and_takes_each_sample_alone(target):
    model, data = stem(), [torch.rand(SHAPE) + 4 for _ in range(4)] + samples(*SHAPE)
    result, reference = (quantized(model, data, target, debug=debug) for debug in (False, True))
    decisions = plan_of(result).decisions
    assert decisions["2:max_pool2d"].inputs == [decisions["0:conv2d"].output]
    x = torch.stack([data[0][0], noise(*SHAPE[1:]) * 2, noise(*SHAPE[1:]) / 20])
    assert min(map(sqnr, model(x), result(x))) > 25 and sqnr(reference(x), result(x)) > 45
    assert all(torch.equal(result(sample), y) for sample, y in zip(x, result(x), strict=True))
    assert result(x[:0]).shape == model(x[:0]).shape


def test_an_engine_runs_no_float_layer_on_usual_samples():
    data = samples(*SHAPE)
    result = quantized(stem(), data, "portable")
    for x, expected in ((data[0], set()), (data[0] * 2, {"aten::conv2d"})):
        with torch.profiler.profile() as profile:
            result(x)
        kinds = [event.name for event in profile.events()]
        assert {"aten::conv2d"}.intersection(kinds) == expected
        assert kinds.count("aten::quantize_per_tensor") == 1 + len(expected)


@PER_SAMPLE
def test_the_layers_behind_are_protected_up_to_a_norm_if_that_is_cheap(target):
    layers = nn.Conv1d(64, 256, 3), nn.GELU(), nn.Conv1d(256, 256, 3), nn.GroupNorm(1, 256)
    model, x = script(nn.Sequential(*layers, nn.Conv1d(256, 256, 1))), noise(1, 64, 64) * 6
    short, long = (quantized(model, samples(1, 64, n, count=1), target, cost_model=True) for n in (200, 3000))
    assert sqnr(model(x), short(x)) > 30
    for result, expected in ((short, ["dynamic", "static"]), (long, ["static", "static"])):
        assert [plan_of(result).decisions[f"{index}:conv1d"].scheme for index in (2, 4)] == expected


def test_a_sample_that_barely_leaves_the_range_takes_no_float_path():
    model = script(nn.Sequential(nn.Conv2d(8, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 1)))
    result, x = quantized(model, samples(1, 8, 32, 32), "portable"), noise(1, 8, 32, 32)

    def with_one_value(value):
        return x.index_put(tuple(torch.zeros(4, 1, dtype=torch.long)), torch.tensor(value))

    assert torch.equal(result(with_one_value(2.1)), result(with_one_value(2.2)))
    assert sqnr(model(with_one_value(200.0)), result(with_one_value(200.0))) > 30


def test_on_an_engine_they_get_a_float_path_if_their_weights_are_few():
    def accuracy(width):
        stem = nn.Conv1d(64, 64, 3), nn.GELU(), nn.Conv1d(64, 64, 3), nn.GroupNorm(1, 64)
        model, x = script(nn.Sequential(*stem, nn.Linear(512, width))), noise(1, 64, 516) * 6
        return sqnr(model(x), quantized(model, samples(1, 64, 516, count=2), "portable", cost_model=True)(x))

    assert accuracy(1024) > 30 > accuracy(64)


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Conv2d(8, 8, 1), nn.Conv2d(8, 8, 1)

    def forward(self, x, mask):
        return self.b(self.a(x) * mask).relu()


def test_a_mask_does_not_make_a_first_layer():
    data = [(x, (x[:, :1] > 0).float()) for x in samples(*SHAPE)]
    decisions = plan_of(quantized(script(Masked()), data, "turbo")).decisions
    assert [str(decisions[f"{name}:conv2d"].scheme) for name in "ab"] == ["dynamic", "static"]


@LOWERED
def test_a_rule_or_a_qconfig_is_obeyed(target):
    for use in ("static", jitquant.get_default_qconfig("x86")):
        result = quantized(stem(), samples(*SHAPE), target, config=[Rule(use)])
        assert plan_of(result).decisions["0:conv2d"].scheme == "static" and not ops(result)["aten::conv2d"]


@LOWERED
def test_a_recipe_replays_it(target, tmp_path):
    model, data, recipe = stem(), samples(*SHAPE), tmp_path / "recipe.json"
    first, x = quantized(model, data, target, save_recipe=recipe), unlike(data[0])
    assert torch.equal(first(x), quantized(model, data, target, config=recipe)(x))
