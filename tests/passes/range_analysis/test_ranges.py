"""Values that one range cannot hold stay out of 8 bits, and ordinary ones do not."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import STATIC_INPUTS, drop_in, noise, reload, samples, sqnr
from torch import nn

import jitquant
from jitquant import Rule
from jitquant.passes import torchscript
from jitquant.reports.summary import plan_of

TARGETS = ["auto", "portable"]
SHAPE = (2, 8, 12, 12)


class Net(nn.Module):
    """Three convolutions, wired by a function."""

    def __init__(self, wiring, joined=8):
        super().__init__()
        self.a, self.b, self.c = nn.Conv2d(8, 8, 3, 1, 1), nn.Conv2d(8, 8, 3, 1, 1), nn.Conv2d(joined, 8, 1)
        self.wiring = wiring

    def forward(self, x):
        return self.wiring(self, x)


def quantized(model, data, route, **options):
    traced = torchscript.trace(model.eval(), data[0], check_trace=False)
    if route == "drop-in":
        return reload(drop_in(traced, data))
    options = {"cost_model": False, "repair": False, **STATIC_INPUTS, **options}
    return reload(jitquant.quantize(traced, data, target=route, **options))


def schemes(result):
    return {decision.name: str(decision.scheme) for decision in plan_of(result).quantized()}


def assert_floats_have_reasons(result):
    assert all(str(d.reason) for d in plan_of(result).decisions.values() if d.scheme == "float")


JOINS = {
    "cat": lambda scores, boxes: torch.cat([scores, boxes], 1),
    "stack": lambda scores, boxes: torch.stack([scores, boxes], 1).flatten(1, 2),
    "pooled": lambda scores, boxes: F.max_pool2d(torch.cat([scores, boxes], 1), 2),
    "nested": lambda scores, boxes: torch.cat([torch.cat([scores, scores], 1), boxes], 1).relu(),
}


@pytest.mark.parametrize("join", JOINS)
@pytest.mark.parametrize("target", TARGETS)
def test_scores_beside_boxes(join, target):
    model, data = Net(lambda m, x: JOINS[join](m.a(x).sigmoid(), m.b(x).relu() * 320)), samples(*SHAPE)
    result = quantized(model, data, target)
    assert sqnr(model(data[0])[:, :8], result(data[0])[:, :8]) > 35
    assert {"a:conv2d", "b:conv2d"} <= schemes(result).keys()
    assert_floats_have_reasons(result)


@pytest.mark.parametrize("target", TARGETS)
def test_a_layer_sees_the_small_part_of_a_cat(target):
    model = Net(lambda m, x: m.c(torch.cat([m.a(x).relu(), m.b(x).relu() * 300], 1)).relu(), joined=16)
    model.c.weight.data[:, 8:] /= 300
    data = samples(*SHAPE)
    assert sqnr(model(data[0]), quantized(model, data, target)(data[0])) > 30


@pytest.mark.parametrize("target", TARGETS)
def test_a_layer_sees_the_small_part_of_a_split(target):
    model, data = Net(lambda m, x: m.c(m.a(x).chunk(2, 1)[0]).relu(), joined=4), samples(*SHAPE)
    model.a.weight.data[4:] *= 200
    assert sqnr(model(data[0]), quantized(model, data, target)(data[0])) > 30


@pytest.mark.parametrize("target", TARGETS)
def test_a_cat_of_like_parts_stays_in_8_bits(target):
    model = Net(lambda m, x: m.c(torch.cat([m.a(x).relu(), m.b(x).relu() * 2], 1)).relu(), joined=16)
    assert {"cat", "c:conv2d"} <= schemes(quantized(model, samples(*SHAPE), target)).keys()


def columns(x):
    return torch.arange(x.size(3)).float()


COORDINATES = {
    "arange": columns,
    "cumsum": lambda x: torch.ones_like(x[0, 0, 0]).cumsum(0),
    "linspace": lambda x: torch.linspace(0, x.size(3), x.size(3)),
    "strided": lambda x: (columns(x) + 0.5) / 4,
    "sliced from a constant": lambda x: torch.arange(100.0)[: x.size(3)],
    "remainder": lambda x: (torch.arange(2 * x.size(3)) % x.size(3))[: x.size(3)].float(),
    "argmax": lambda x: x.argmax(3, keepdim=True)[:, :1].float(),
}


@pytest.mark.parametrize("name", COORDINATES)
@pytest.mark.parametrize("target", TARGETS)
def test_coordinates_at_a_larger_size(name, target):
    def wiring(m, x):
        y = m.a(x).relu()
        joined = torch.cat([COORDINATES[name](x).expand_as(y), y], 1)
        return joined, m.c(joined).relu()

    model, x = Net(wiring, joined=16), noise(2, 8, 12, 48)
    result = quantized(model, samples(*SHAPE), target)
    assert min(map(sqnr, model(x), result(x))) > 35
    assert "a:conv2d" in schemes(result)


@pytest.mark.parametrize("target", TARGETS)
def test_a_sum_over_a_larger_image(target):
    model, x = Net(lambda m, x: m.c(m.a(x).relu().sum((2, 3), keepdim=True)).relu()), noise(2, 8, 12, 48)
    assert sqnr(model(x), quantized(model, samples(*SHAPE), target)(x)) > 35


def test_coordinates_that_are_normalized_stay_in_8_bits():
    def wiring(m, x):
        y = m.a(x).relu()
        return m.c(torch.cat([(columns(x) / x.size(3)).expand_as(y), y], 1)).relu()

    assert "c:conv2d" in schemes(quantized(Net(wiring, joined=16), samples(*SHAPE), "portable"))


LAST_LAYERS = {
    "linear": lambda: (nn.Linear(12, 4),),
    "softmax": lambda: (nn.Linear(12, 4), nn.LogSoftmax(-1)),
    "conv": lambda: (nn.Conv2d(8, 4, 1), nn.Flatten()),
    "pooled": lambda: (nn.Conv2d(8, 4, 1), nn.MaxPool2d(2)),
    "transposed": lambda: (nn.ConvTranspose2d(8, 4, 2, 2),),
}


@pytest.mark.parametrize("name", LAST_LAYERS)
@pytest.mark.parametrize("target", [*TARGETS, "reference"])
def test_a_last_layer_gives_floats(name, target):
    model, data = nn.Sequential(*LAST_LAYERS[name]()), samples(*SHAPE)
    result = quantized(model, data, target, config=[Rule("static")])
    # Inputs within the calibrated range, which agree with the weights more than any sample did.
    x = 2 * noise(*SHAPE).sign()
    assert sqnr(model(x), result(x)) > 33
    assert all(decision.output is None for decision in plan_of(result).decisions.values())
    assert_floats_have_reasons(result)


def test_a_qconfig_or_an_activation_lets_a_last_layer_quantize_its_result():
    data, qconfig = samples(*SHAPE), jitquant.get_default_qconfig("x86")
    covered = quantized(nn.Sequential(nn.Linear(12, 4)), data, "portable", config={"": qconfig})
    activated = quantized(nn.Sequential(nn.Linear(12, 4), nn.ReLU()), data, "portable")
    assert all(plan_of(result).decisions["0:linear"].output for result in (covered, activated))


@pytest.mark.parametrize("target", TARGETS)
def test_scores_that_are_all_low_stay_apart(target):
    model, data = Net(lambda m, x: m.a(x).sigmoid()), samples(*SHAPE)
    model.a.bias.data -= 7
    result = quantized(model, data, target)
    assert sqnr(model(data[0]), result(data[0])) > 30
    assert "a:conv2d" in schemes(result)


SINGULARITIES = {
    "clamp": lambda y: F.max_pool2d(y, 2).clamp(min=1e-5).log(),
    "pooled after": lambda y: F.avg_pool2d(y.clamp(min=1e-5), 2).log10(),
    "offset": lambda y: 1 / (y.relu() + 1e-4),
    "hardtanh": lambda y: F.hardtanh(y, 1e-4, 1.0).rsqrt(),
    "sigmoid": lambda y: (y * 8).sigmoid().log(),
}


@pytest.mark.parametrize("name", SINGULARITIES)
@pytest.mark.parametrize("route", [*TARGETS, "drop-in"])
def test_a_floor_survives(name, route):
    model, data = Net(lambda m, x: SINGULARITIES[name](m.b(m.a(x).relu()))), samples(*SHAPE)
    result = quantized(model, data, route)
    assert result(data[0]).isfinite().all()
    assert "a:conv2d" in schemes(result)


@pytest.mark.parametrize("route", [*TARGETS, "drop-in"])
def test_a_floor_that_is_returned_survives(route):
    data = samples(*SHAPE)
    assert quantized(Net(lambda m, x: m.a(x).clamp(min=1e-5).flatten(1)), data, route)(data[0]).min() > 0


class Spectrum(nn.Module):
    def __init__(self):
        super().__init__()
        phase = 2 * math.pi * torch.arange(33)[:, None] * torch.arange(64) / 64
        self.register_buffer(
            "basis", (torch.cat([phase.cos(), phase.sin()]) * torch.hann_window(64))[:, None]
        )
        self.register_buffer("bank", torch.eye(33)[::2])
        self.head = nn.Conv1d(17, 8, 1)

    def forward(self, x):
        real, imaginary = F.conv1d(x, self.basis, stride=32).chunk(2, 1)
        bands = (self.bank @ (real**2 + imaginary**2)).clamp(min=1e-10).log10()
        return bands, self.head(bands).relu()


@pytest.mark.parametrize("target", TARGETS)
def test_a_spectrum_survives_its_log(target):
    model, time = Spectrum(), torch.arange(1024.0).view(1, 1, -1)
    data = [(time * pitch / 20).sin() + 1e-3 * noise(1024) for pitch in range(4, 12)]
    result = quantized(model, data, target)
    assert sqnr(model(data[0])[0], result(data[0])[0]) > 60
    assert "head:conv1d" in schemes(result)


POWERS = {
    "einsum": lambda y: torch.einsum("ncf,ncf->nf", y, y),
    "amax": lambda y: y.abs().amax(1),
    "max": lambda y: torch.max(y.square().sum(1), torch.tensor(1e-9)),
    "where": lambda y: torch.where(y.abs() > 1e-9, y.abs(), 1e-9),
    "masked_fill": lambda y: y.abs().masked_fill(y == 0, 1e-9),
}


@pytest.mark.parametrize("name", POWERS)
def test_a_spectrum_survives_other_ways_to_its_log(name):
    model = Net(lambda m, x: POWERS[name](m.spectrum(x).unflatten(1, (2, 33))).log())
    model.spectrum = nn.Linear(64, 66, bias=False)
    model.spectrum.weight.data = Spectrum().basis[:, 0]
    time = torch.arange(1024.0).view(16, 64)
    data = [(time * pitch / 20).sin() + 1e-3 * noise(16, 64) for pitch in range(4, 12)]
    assert sqnr(model(data[0]), quantized(model, data, "portable")(data[0])) > 60


@pytest.mark.parametrize("after", [lambda y: F.normalize(y, dim=1), lambda y: (y.relu() + 1).log()])
def test_a_singularity_that_is_never_near_costs_no_layer(after):
    model = Net(lambda m, x: m.b(after(m.a(x))).relu())
    assert {"a:conv2d", "b:conv2d"} <= schemes(quantized(model, samples(*SHAPE), "portable")).keys()


LEAVERS = {
    "sum pool": lambda y: F.avg_pool2d(y, 3, divisor_override=1),
    "small pool": lambda y: F.avg_pool2d(y, 2, divisor_override=400) * 100,
    "steep slope": lambda y: F.leaky_relu(y, 4.0),
    "negative slope": lambda y: F.max_pool2d(F.leaky_relu(y, -4.0), 2),
    "far clamp": lambda y: F.max_pool2d(y, 2).clamp(5.0, 6.0),
    "offset": lambda y: (y + 200).sin(),
    "small tanh": lambda y: (y * 0.01).tanh() * 100,
}


@pytest.mark.parametrize("name", LEAVERS)
@pytest.mark.parametrize("route", [*TARGETS, "drop-in"])
def test_ops_that_leave_their_range(name, route):
    model, data = Net(lambda m, x: m.c(LEAVERS[name](m.a(x))).relu()), [x.abs() for x in samples(*SHAPE)]
    result = quantized(model, data, route)
    assert sqnr(model(data[0]), result(data[0])) > 25
    assert "a:conv2d" in schemes(result)


def inverted_residual(activation, gains, shifts=0.0):
    model = nn.Sequential(
        nn.Conv2d(8, 32, 1),
        activation(),
        nn.Conv2d(32, 32, 3, groups=32),
        activation(),
        nn.Conv2d(32, 8, 1),
        nn.ReLU(),
    )
    model[0].weight.data *= gains.view(-1, 1, 1, 1)
    model[0].bias.data += shifts
    model[2].weight.data *= 3 / gains.view(-1, 1, 1, 1)
    return model


@pytest.mark.parametrize("activation", [nn.Hardswish, nn.SiLU, lambda: nn.PReLU(init=1e-3)])
@pytest.mark.parametrize("target", TARGETS)
def test_uneven_channels_survive_a_nonlinear_activation(activation, target):
    data, even = samples(*SHAPE), torch.ones(32)
    sunk = inverted_residual(activation, even, torch.eye(32)[0] * -150)
    for model in (inverted_residual(activation, torch.logspace(-0.5, 2, 32)), sunk):
        assert sqnr(model(data[0]), quantized(model, data, target)(data[0])) > 28
    plain = quantized(inverted_residual(activation, even), data, target)
    assert {"0:conv2d", "2:conv2d", "4:conv2d"} <= schemes(plain).keys()


@pytest.mark.parametrize("target", TARGETS)
def test_a_recipe_replays_what_was_protected(target, tmp_path):
    model, data = inverted_residual(nn.Hardswish, torch.logspace(-0.5, 2, 32)), samples(*SHAPE)
    first = quantized(model, data, target, save_recipe=tmp_path / "recipe.json")
    assert torch.equal(
        first(data[0]), quantized(model, data, target, config=tmp_path / "recipe.json")(data[0])
    )


@pytest.mark.parametrize("target", ["auto", "portable"])
def test_uneven_channels_reach_a_dynamic_layer_in_float(target):
    model = nn.Sequential(nn.Linear(512, 512), nn.BatchNorm1d(512), nn.ReLU(), nn.Linear(512, 512)).eval()
    model[1].weight.data = torch.logspace(-1.25, 1.25, 512)
    model[3].weight.data /= model[1].weight.data
    data = samples(32, 512)
    result = jitquant.quantize(torchscript.trace(model, data[0]), data, target=target, repair=False)
    assert len(plan_of(result).quantized()) == 2 and sqnr(model(data[0]), result(data[0])) > 28
