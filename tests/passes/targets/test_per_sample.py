"""Convolutions with a range for each sample."""

import math

import pytest
import torch
from support import needs_engine, noise, ops, reload, script, sqnr
from torch import nn

import jitquant
from jitquant import Rule
from jitquant.passes.program import migrations
from jitquant.passes.quant.precision import Scheme
from jitquant.reports.summary import plan_of

PER_SAMPLE = [Rule("dynamic-per-sample")]
SERVER = pytest.param("server", marks=needs_engine("x86"))
LOWERED = pytest.mark.parametrize("target", [SERVER, "turbo"])
EVERY_TARGET = pytest.mark.parametrize("target", ["reference", SERVER, "turbo"])


def per_sample(model, target, **options):
    result = reload(jitquant.quantize(model, target=target, config=PER_SAMPLE, **options))
    assert {(d.scheme, d.precision.is_per_row) for d in plan_of(result).quantized()} == {
        (Scheme.DYNAMIC, True)
    }
    return result


def unequal(*shape):
    """Three samples: a small one, an outlier that is all positive, and one that is all negative."""
    return torch.stack([noise(*shape) * 1e-3, noise(*shape).abs() * 1e3, -noise(*shape).abs() - 1])


LAYERS = {
    "padded": (lambda: nn.Conv2d(5, 40, 3, padding=(1, 2), bias=False), (5, 7, 9)),
    "pointwise": (lambda: nn.Conv2d(8, 48, 1, stride=2, bias=False), (8, 6, 5)),
    "depthwise": (lambda: nn.Conv2d(8, 8, 3, padding=4, dilation=(1, 2), groups=8, bias=False), (8, 4, 5)),
    "sequence": (lambda: nn.Conv1d(8, 80, 4, stride=2, padding=3, groups=2, bias=False), (8, 21)),
    "pointwise sequence": (lambda: nn.Conv1d(8, 40, 1, bias=False), (8, 5)),
}


@LOWERED
@pytest.mark.parametrize("name", LAYERS)
def test_each_sample_is_accurate_and_independent_of_its_batch(target, name):
    make, shape = LAYERS[name]
    model, x = script(make()), unequal(*shape)
    result, reference = per_sample(model, target), per_sample(model, target, debug=True)
    y = result(x)
    assert y.is_contiguous() and result(x[:0]).shape == model(x[:0]).shape
    for index, sample in enumerate(x):
        assert sqnr(model(sample), y[index]) > 33 and sqnr(reference(sample), y[index]) > 55
        assert torch.equal(result(sample), y[index])


@EVERY_TARGET
def test_zeros_are_exact_and_a_sample_that_is_not_finite_gives_nan(target):
    model = script(nn.Sequential(nn.Conv2d(4, 8, 3, padding=1), nn.ReLU()))
    result, x = per_sample(model, target), noise(6, 4, 5, 5)
    x[0] = 0
    x[1] *= 1e37
    expected = result(x)
    assert torch.equal(expected[0], model(x)[0]) and sqnr(model(x)[1] / 1e37, expected[1] / 1e37) > 33
    x[3:, 0, 0, 0] = torch.tensor([math.nan, math.inf, -math.inf])
    assert torch.equal(result(x)[:3], expected[:3]) and result(x)[3:].isnan().all()


@LOWERED
def test_what_the_float_layer_refuses_is_refused(target):
    result = per_sample(script(nn.Conv2d(4, 8, 3)), target)
    for wrong in (noise(1, 4, 2, 5), noise(2, 3, 5, 5), noise(4, 5), noise(1, 4, 5, 5).to(torch.uint8)):
        with pytest.raises((RuntimeError, torch.jit.Error)):
            result(wrong)


class Residual(nn.Module):
    def __init__(self, activates_first):
        super().__init__()
        self.conv, self.activates_first = nn.Conv2d(8, 8, 3, padding=1), activates_first

    def forward(self, x, other):
        if self.activates_first:
            return other + nn.functional.silu(self.conv(x))
        return (self.conv(x) + other).relu()


@pytest.mark.parametrize("activates_first", [False, True])
def test_turbo_adds_any_residual_and_activates_in_the_same_call(activates_first):
    model, x = script(Residual(activates_first)), noise(3, 8, 5, 4)
    result = per_sample(model, "turbo")
    assert len(plan_of(result).quantized()[0].fused) == 2
    others = noise(3, 8, 5, 4), noise(3, 8, 1, 1), noise(4), noise(1, 8, 5, 4), noise(2, 3, 8, 5, 4)
    for other in (*others, x.double(), x.abs().to(torch.uint8)):
        expected, actual = model(x, other), result(x, other)
        assert expected.dtype == actual.dtype and sqnr(expected, actual) > 36


@LOWERED
def test_other_dtypes_layouts_and_views_are_kept(target):
    class Viewed(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv2d(4, 8, 3).double()

        def forward(self, x):
            y = self.conv(x)
            return y, y.view(x.size(0), -1)

    model, x = script(Viewed()), noise(2, 4, 6, 6).double()
    for expected, actual in zip(model(x), per_sample(model, target)(x), strict=True):
        assert (expected.dtype, expected.stride()) == (actual.dtype, actual.stride())
        assert sqnr(expected, actual) > 33


def test_the_rules_for_rows_and_older_prepared_models_leave_convolutions_in_float():
    model = script(nn.Conv2d(4, 8, 3))
    for use in ("dynamic", "dynamic-per-row", "dynamic-rotated", "dynamic-per-sample"):
        prepared = jitquant.prepare(model, config=[Rule(use)])
        result = jitquant.quantize(reload(prepared), [noise(2, 4, 5, 5)], target="reference")
        assert bool(plan_of(result).quantized()) == (use == "dynamic-per-sample")
    older = migrations.manifest_from_format_1({"requests": [{"scheme": "dynamic", "per_row": True}]})
    assert older["requests"][0]["precision"] == "dynamic-per-row"


def test_an_engine_says_that_it_has_no_such_kernel():
    with pytest.warns(jitquant.JitquantWarning, match="cannot run dynamic here"):
        result = jitquant.quantize(script(nn.Conv2d(4, 8, 3)), target="portable", config=PER_SAMPLE)
    assert not plan_of(result).quantized()


@LOWERED
def test_a_budget_gives_each_sample_a_range_and_a_recipe_and_a_report_follow_it(target, tmp_path):
    model, recipe = script(nn.Conv2d(16, 16, 3, bias=False)), tmp_path / "recipe.json"
    data = [noise(1, 16, 8, 8) * 0.1 for _ in range(31)] + [noise(1, 16, 8, 8)]
    options = {"target": target, "cost_model": False}
    least = sqnr(*(each(torch.cat(data)) for each in (model, per_sample(model, target)))) - 1
    result = jitquant.quantize(model, data, min_sqnr=least, save_recipe=recipe, **options)
    assert [rule.use for rule in jitquant.load_recipe(recipe)] == ["dynamic-per-sample"]
    assert torch.equal(jitquant.quantize(model, data, config=recipe, **options)(data[0]), result(data[0]))
    assert jitquant.compare(model, result, data).layers[0].own_sqnr > least - 1


@pytest.mark.parametrize("recovery", ["equalize_channels", "correct_bias"])
def test_with_data_it_keeps_what_a_static_layer_recovers(recovery):
    first, second, loudness = nn.Conv2d(4, 32, 1), nn.Conv2d(32, 16, 1), torch.ones(32, 1, 1)
    if recovery == "equalize_channels":
        loudness[:2] = 50
    first.weight.data *= loudness[..., None]
    first.bias.data += 10
    first.bias.data *= loudness.flatten()
    second.weight.data /= loudness
    model, data, x = script(nn.Sequential(first, nn.ReLU(), second)), [noise(8, 4, 8, 8)], noise(64, 4, 9, 9)
    rules = [Rule(None), Rule("dynamic-per-sample", path="2")]
    without, recovered = (
        (model(x) - jitquant.quantize(model, data, config=rules, target="reference", skip_passes=skipped)(x))
        for skipped in ([recovery], [])
    )
    if recovery == "correct_bias":
        without, recovered = without.mean((0, 2, 3)), recovered.mean((0, 2, 3))
    assert recovered.norm() < without.norm() / 2


@LOWERED
def test_without_data_only_trusted_convolutions_that_gain_are_quantized(target):
    layers = {
        "stem": nn.Conv2d(64, 64, 3),
        "relu": nn.ReLU(),
        "dense": nn.Conv2d(64, 64, 3),
        "grouped": nn.Conv2d(64, 64, 3, groups=2),
        "silu": nn.SiLU(),
        "curved": nn.Conv2d(64, 1, 3),
        "tiny": nn.Conv2d(1, 1, 1),
        "flat": nn.Flatten(2),
        "sequence": nn.Conv1d(1, 256, 64),
    }
    model, x = nn.Sequential(), noise(2, 64, 17, 17)
    for name, layer in layers.items():
        model.add_module(name, layer)
    result = jitquant.quantize(script(model), target=target)
    reasons = {d.path: str(d.reason) for d in plan_of(result).decisions.values()}
    assert [d.path for d in plan_of(result).quantized()] == ["stem", "dense"]
    for path, word in {"grouped": "group", "curved": "silu", "tiny": "small", "sequence": "sequence"}.items():
        assert word in reasons[path]
    assert sqnr(model(x), result(x)) > 33


class Coordinates(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(64, 64, 3)

    def forward(self, x):
        return self.conv(x + torch.arange(x.size(-1)))


def test_without_data_inputs_in_other_units_and_coordinates_stay_in_float():
    uneven = nn.Conv2d(64, 64, 3)
    uneven.weight.data[:, 0] /= 1000
    for model, word in ((uneven, "different sizes"), (Coordinates(), "grow")):
        plan = plan_of(jitquant.quantize(script(model), target="turbo"))
        assert not plan.quantized() and word in str(plan)


def test_the_drop_in_functions_leave_convolutions_in_float():
    model = script(nn.Conv2d(64, 64, 3))
    assert ops(jitquant.quantize_dynamic_jit(model, {"": jitquant.default_dynamic_qconfig}))["aten::conv2d"]


def test_onnx_carries_a_range_for_each_sample(tmp_path):
    pytest.importorskip("onnxruntime")
    result = per_sample(script(nn.Conv2d(4, 8, 3, padding=1)), "reference")
    assert jitquant.export_onnx(result, tmp_path / "model.onnx", [unequal(4, 5, 5)]).sqnr > 45
