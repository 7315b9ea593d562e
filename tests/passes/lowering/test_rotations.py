"""Rotated linear layers on the targets whose kernels cannot rotate."""

import math

import pytest
import torch
from support import needs_engine, noise, ops, reload, script, sqnr
from torch import nn

import jitquant
from jitquant import Rule, passes
from jitquant.passes.backend.packing import using_engine
from jitquant.passes.choosing.candidates import higher_precisions
from jitquant.passes.choosing.cost_model import time_under
from jitquant.passes.program.settings import PassSettings
from jitquant.passes.quant.precision import Precision
from jitquant.passes.quant.request import Request
from jitquant.passes.targets import registry
from jitquant.reports.summary import plan_of

ROTATED, PER_ROW = [Rule("dynamic-rotated")], [Rule("dynamic-per-row")]
SERVER = pytest.param("server", marks=needs_engine("x86"))
ENGINES = [pytest.param(name, marks=needs_engine(name)) for name in ("fbgemm", "onednn", "qnnpack")]


def spiky(*shape):
    """Each row has one outlier feature, and no two the same, so that smoothing cannot help."""
    x = noise(*shape)
    return x.scatter(-1, torch.randint(shape[-1], (*shape[:-1], 1)), 60.0)


class Siblings(nn.Module):
    def __init__(self, writes=False):
        super().__init__()
        self.a, self.b, self.writes = nn.Linear(128, 32), nn.Linear(128, 32), writes

    def forward(self, x):
        first = self.a(x)
        if self.writes:
            x.mul_(-2.0)
        return first, self.b(x)


@pytest.mark.parametrize("target", ["reference", "portable", SERVER, *ENGINES])
def test_a_rotated_layer_is_more_accurate_at_any_shape(target):
    model = script(nn.Sequential(nn.Linear(200, 48), nn.ReLU()))
    with using_engine(registry.find(target).engine):
        plain, rotated = (
            reload(jitquant.quantize(model, target=target, config=rules)) for rules in (PER_ROW, ROTATED)
        )
        x = spiky(3, 20, 200).transpose(0, 1)
        assert sqnr(model(x), rotated(x)) > sqnr(model(x), plain(x)) + 4
        for x in (spiky(200), spiky(1, 200)):
            assert sqnr(model(x), rotated(x)) > 34
        assert rotated(noise(0, 200)).shape == (0, 48)
        assert torch.equal(rotated(torch.zeros(2, 200)), model(torch.zeros(2, 200)))
    assert jitquant.explain(rotated).ops[0].rounding == "rotated"


def test_the_rotation_lets_through_nothing_that_the_layer_refuses():
    rotated = jitquant.quantize(script(nn.Linear(64, 8)), config=ROTATED)
    for wrong in (noise(4, 1), torch.ones(4, 64, dtype=torch.int64)):
        with pytest.raises(torch.jit.Error, match="jitquant: the input"):
            rotated(wrong)


@pytest.mark.parametrize("target", ["reference", SERVER])
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_row_that_is_not_finite_spares_the_others(target, bad):
    rotated, x = jitquant.quantize(script(nn.Linear(64, 8)), target=target, config=ROTATED), noise(3, 64)
    expected = rotated(x)
    x[0, 5] = bad
    assert not rotated(x)[0].isfinite().any() and torch.equal(rotated(x)[1:], expected[1:])


@pytest.mark.parametrize("target", ["portable", SERVER])
@pytest.mark.parametrize(("writes", "rotations"), [(False, 1), (True, 2)])
def test_a_shared_input_is_rotated_once_unless_it_changes(target, writes, rotations):
    model, x = script(Siblings(writes)), spiky(9, 128)
    result = jitquant.quantize(model, target=target, config=ROTATED)
    assert ops(result)["aten::matmul"] == rotations
    assert all(sqnr(*pair) > 36 for pair in zip(model(x.clone()), result(x.clone()), strict=True))


@needs_engine("x86")
def test_a_rotated_layer_is_not_merged_with_a_plain_one():
    rules = [*PER_ROW, Rule("dynamic-rotated", path="b")]
    plan = plan_of(jitquant.quantize(script(Siblings()), target="server", config=rules))
    assert [decision.precision.is_rotated for decision in plan.quantized()] == [False, True]


def test_layers_that_share_an_input_are_smoothed_alike():
    model, loudness = Siblings(), torch.ones(128)
    loudness[::40] = 60
    model.a.weight.data /= loudness
    model.b.weight.data /= loudness
    prepared, x = jitquant.prepare(model.eval(), config=ROTATED), noise(9, 128) * loudness
    result = jitquant.quantize(prepared, [noise(64, 128) * loudness], target="portable")
    assert all(d.precision.is_rotated and d.rescaled for d in plan_of(result).quantized())
    assert ops(result)["aten::matmul"] == 1
    assert all(sqnr(*pair) > 36 for pair in zip(model(x), result(x), strict=True))


def test_a_budget_rotates_and_a_recipe_and_a_report_follow_it(tmp_path):
    model, data, recipe = script(nn.Linear(128, 64)), [spiky(2000, 128)], tmp_path / "recipe.json"
    least = sqnr(model(data[0]), jitquant.quantize(model, data, config=ROTATED)(data[0])) - 0.1
    result = jitquant.quantize(model, data, min_sqnr=least, cost_model=False, save_recipe=recipe)
    assert [rule.use for rule in jitquant.load_recipe(recipe)] == ["dynamic-rotated"]
    assert torch.equal(jitquant.quantize(model, data, config=recipe)(data[0]), result(data[0]))
    assert jitquant.compare(model, result, data).layers[0].own_sqnr > least


@needs_engine("x86")
def test_the_ladder_offers_rotation_at_a_price_and_only_where_it_beats_float():
    def rungs(width, target="server", **options):
        program = passes.flatten(script(nn.Linear(width, width)))
        passes.run(program, passes.pipelines.SIMPLIFY)
        program.target, program.settings = registry.find(target), PassSettings(cost_margin=1.0, **options)
        (layer,) = program.named_nodes().values()
        steps = [per_row := Request(Precision.PER_ROW), *higher_precisions(layer, per_row, program)]
        return {
            "rotated" if r.precision.is_rotated else str(r.scheme): time_under(layer, r, program)
            for r in steps
        }

    times = rungs(768)
    assert list(times) == sorted(times, key=times.get) == ["dynamic", "rotated", "float16", "float"]
    assert times["rotated"] > times["dynamic"]
    assert "rotated" not in rungs(64) | rungs(768, skipped=frozenset({"rotate_rows"}))
    assert "float16" not in rungs(768, "turbo")


def test_onnx_carries_a_rotated_layer(tmp_path):
    pytest.importorskip("onnxruntime")
    result = jitquant.quantize(script(nn.Linear(100, 16)), target="reference", config=ROTATED)
    assert jitquant.export_onnx(result, tmp_path / "model.onnx", [spiky(2, 5, 100)]).sqnr > 45


@pytest.mark.parametrize("target", ["reference", "portable", SERVER])
def test_without_data_a_linear_layer_is_rotated(target):
    model, x = script(nn.Linear(128, 48)), spiky(20, 128)
    plain, default = (
        reload(jitquant.quantize(model, target=target, cost_model=False, skip_passes=skipped))
        for skipped in (["rotate_rows"], [])
    )
    for rows in (x, x[:1]):
        assert sqnr(model(rows), default(rows)) > sqnr(model(rows), plain(rows)) + 3
    calibrated = jitquant.quantize(model, [x], target=target, cost_model=False, repair=False)
    assert not plan_of(calibrated).decisions["linear"].precision.is_rotated
