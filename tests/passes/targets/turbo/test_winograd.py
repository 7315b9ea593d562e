"""The 8-bit form of Winograd's algorithm: its definition, which layers get it, and how it is stored."""

import pytest
import torch
import torch.nn.functional as F
from sources import define
from support import STATIC_INPUTS, decided, noise, ops, reload, samples, saved, sqnr
from turbo_graphs import assert_same_bits, conv, exported, lowered, overloads

import jitquant
from jitquant import Rule
from jitquant.passes import torchscript
from jitquant.passes.choosing.candidates import higher_precisions
from jitquant.passes.ops import winograd
from jitquant.passes.quant.weight_limits import PAIR_LIMIT, Pairing

KERNEL = "jitquant_turbo::winograd_convolution"
SMALL, LARGE = (1, 192, 7, 6), (1, 192, 21, 21)
OPTIONS = {"target": "turbo", **STATIC_INPUTS}
BLOCK = "def forward(self, x):\n  y = F.relu(self.a(x))\n  return F.relu(self.b(y) + y)"


def block():
    first = conv(192, 64)
    # Trained weights have long tails, unlike torch's initial ones.
    first.weight.data = noise(64, 192, 3, 3) ** 3 / 100
    return define(BLOCK, a=first, b=conv(64, 64))


def precisions(result):
    return [op.precision for op in jitquant.explain(result).ops if op.kind == "aten::conv2d"]


@pytest.mark.parametrize("shape", [(2, 32, 5, 8), (32, 3, 3), (0, 32, 4, 4)])
@pytest.mark.parametrize("padding", [[0, 0], [1, 2]])
def test_operands_that_need_no_rounding_give_the_plain_convolution(shape, padding):
    x, levels = torch.randint(-31, 32, shape).float(), torch.randint(-7, 8, (64, 32, 3, 3)).float()
    bias = torch.arange(64.0)
    actual = winograd.convolve(
        x / 4, 0.25, winograd.dequantized(levels, torch.full([64], 2.0)), bias, padding
    )
    assert torch.equal(actual, F.conv2d(x, levels / 2, bias, 1, padding))


def test_a_constant_image_meets_exact_weights_and_no_pair_saturates():
    weight = noise(64, 32, 3, 3) + 1
    levels = (weight / Pairing.FILTER.bound(weight).view(-1, 1, 1, 1) * 127).round()
    x = torch.randint(32, (32, 1, 1)).float().expand(32, 4, 4)
    actual = winograd.convolve(x, 1.0, winograd.dequantized(levels, torch.ones(64)), None, [0, 0])
    assert torch.equal(actual, F.conv2d(x, levels))
    products = winograd.transformed(levels, torch.ones(64))[0].int()
    assert (products[..., 0::2] + products[..., 1::2]).abs().max() <= PAIR_LIMIT


def test_a_wide_layer_on_a_small_map_gets_it_and_matches_the_reference_graph():
    result = lowered(block(), SMALL, (2, 192, 4, 9), least=28)
    assert precisions(result) == ["static-winograd", "static"]
    assert ops(result)[KERNEL] == 1
    x, data = noise(*SMALL), samples(*SMALL, count=4)
    model = block()
    fast, debug = (jitquant.quantize(model, data, debug=each, **OPTIONS) for each in (False, True))
    direct = jitquant.quantize(model, data, target="turbo", skip_passes=["choose_winograd", "protect_inputs"])
    assert sqnr(debug(x), fast(x)) > sqnr(debug(x), direct(x)) + 10
    assert len(saved(fast)) < len(saved(direct)) + 20_000


@pytest.mark.parametrize(
    ("shape", "options"), [(LARGE, {}), (SMALL, {"config": [Rule("static")]}), (SMALL, {"target": "server"})]
)
def test_other_layers_stay_direct(shape, options):
    result = jitquant.quantize(block(), samples(*shape, count=2), **OPTIONS | options)
    assert precisions(result) == ["static", "static"]


def test_a_layer_whose_error_would_grow_much_stays_direct():
    # Each corner weight is a level, so only the transform's rounding is left. One channel sets every scale.
    model = torch.nn.Sequential(conv(192, 64)).eval()
    with torch.no_grad():
        model[0].weight.mul_(500).round_().div_(500)[:, :2] = 0
        model[0].weight[:, 0] = 127 / 500
    data = [x.index_fill(1, torch.tensor(0), 0.0) for x in samples(*SMALL, count=4)]
    assert precisions(jitquant.quantize(model, data, **OPTIONS)) == ["static"]


def test_a_rule_asks_for_it_where_it_can_run_and_a_recipe_replays_it(tmp_path):
    model, data, x = block(), samples(*LARGE, count=2), noise(*SMALL)
    asked = {"config": [Rule("static-winograd")], "save_recipe": tmp_path / "r.json"}
    result = jitquant.quantize(model, data, **OPTIONS, **asked)
    assert precisions(result) == ["static-winograd"] * 2
    assert sqnr(model(x), result(x)) > 25
    assert torch.equal(jitquant.quantize(model, data, config=tmp_path / "r.json", **OPTIONS)(x), result(x))
    assert precisions(jitquant.quantize(model, data, target="server", **asked)) == ["static"] * 2


def test_repair_goes_back_to_the_direct_kernel_first():
    planned, _ = decided(block(), samples(*SMALL, count=4), **OPTIONS)
    layer = planned.named_nodes()["a:conv2d"]
    higher = higher_precisions(layer, planned.requests[layer.name], planned)
    assert str(higher[0].precision) == "static"
    model, data = block(), samples(*SMALL, count=4)
    result = jitquant.quantize(model, data, min_sqnr=36, **OPTIONS)
    assert sqnr(model(data[0]), result(data[0])) > 35


def test_it_is_frozen_and_exported_with_equal_bits(tmp_path):
    result = jitquant.quantize(block(), samples(*SMALL, count=4), **OPTIONS)
    module, called = exported(result, samples(*SMALL, count=2), tmp_path)
    assert called >= overloads("winograd_convolution")
    for other in (module, reload(torchscript.freeze(result))):
        assert_same_bits(other, result, noise(3, 192, 2, 5))
