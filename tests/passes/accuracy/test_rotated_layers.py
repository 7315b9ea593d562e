"""Rotation, the smoothing before it, and 4-bit weights, through ``quantize``."""

import pytest
import torch
from support import noise, reload, saved, script, sqnr
from torch import nn

import jitquant
from jitquant import Rule
from jitquant.cli import main
from jitquant.reports.summary import plan_of


def turbo(model, calibration=None, **options):
    return jitquant.quantize(model, calibration, target="turbo", cost_model=False, repair=False, **options)


def bits(result):
    return [decision.weight_format.bits for decision in plan_of(result).quantized()]


def with_outliers(width=100):
    """A layer that weighs its few outlier features lightly, and a source of rows for it."""
    loudness, layer = torch.ones(width), nn.Linear(width, 48, bias=False)
    loudness[::40] = 60
    layer.weight.data /= loudness
    return script(layer), lambda rows: noise(rows, width) * loudness


def stack(depth=4, width=96):
    return script(nn.Sequential(*(nn.Linear(width, width) for _ in range(depth))))


def test_rotation_and_then_smoothing_each_gain_and_are_explained():
    layer, rows = with_outliers()
    results = turbo(layer, skip_passes=["rotate_rows"]), turbo(layer), turbo(layer, [rows(64)])
    x = rows(64)
    plain, rotated, smoothed = (sqnr(layer(x), result(x)) for result in results)
    assert plain + 3 < rotated < smoothed - 6
    notes = [jitquant.explain(reload(result)).ops[0].rounding for result in results]
    assert notes == ["", "rotated", "smoothed and rotated"]


@pytest.mark.parametrize(("channels", "size"), [(8, 1e6), (8, 1e3), (1, -1e5), (100, 1e6)])
def test_a_rare_outlier_row_does_not_ruin_the_others(channels, size):
    layer, x = script(nn.Linear(128, 64)), noise(2000, 128)
    with_outlier = torch.cat([x, torch.cat([torch.full([1, channels], size), noise(1, 128 - channels)], 1)])
    result = turbo(layer, [with_outlier])
    assert not plan_of(result).quantized()[0].rescaled and sqnr(layer(x), result(x)) > 38


def test_shards_in_any_order_give_the_result_of_one_run_in_flat_memory():
    layer, rows = with_outliers()
    first, second, data = *(jitquant.prepare(layer) for _ in range(2)), [rows(100), rows(900)]
    jitquant.calibrate(first, data[1:])
    jitquant.calibrate(second, data[:1])
    assert abs(len(saved(first)) - len(saved(second))) < 1000
    jitquant.merge_calibration(first, reload(second))
    assert torch.equal((merged := turbo(first))(data[0]), turbo(layer, data)(data[0]))
    assert plan_of(merged).quantized()[0].rescaled


def test_a_model_prepared_for_any_target_is_smoothed_too():
    layer, rows = with_outliers()
    (decision,) = plan_of(turbo(jitquant.prepare(layer), [rows(64)])).quantized()
    assert decision.precision.is_rotated and decision.rescaled


def test_four_bits_shrink_the_file_and_spare_the_last_layer():
    model, x = stack(width=256), noise(8, 256)
    narrow = turbo(model, weight_bits=4)
    assert bits(reload(narrow)) == [4, 4, 4, 8] and sqnr(model(x), narrow(x)) > 17
    assert len(saved(turbo(model))) - len(saved(narrow)) > 0.35 * 3 * 256**2
    assert (
        "4-bit weights in groups of 32" in (text := repr(jitquant.explain(narrow))) and "last layer" in text
    )
    assert bits(turbo(model, weight_bits=4, config=[Rule("dynamic", path="1")])) == [4, 8, 4, 8]


class Branches(nn.Module):
    """The head gives the small branch most of the say in the output."""

    def __init__(self, activation):
        super().__init__()
        self.activation = activation
        self.wide, self.small, self.head = (
            nn.Linear(64, 640),
            nn.Linear(64, 16, bias=False),
            nn.Linear(1296, 4),
        )
        self.other = nn.Linear(64, 640)
        self.head.weight.data[:, -16:] *= 10

    def forward(self, x):
        small = self.activation(self.small(x.flip(1)))
        return self.head(torch.cat([self.wide(x), self.other(-x), small], 1))


@pytest.mark.parametrize("activation", [nn.Identity(), nn.ReLU(), nn.ReLU(inplace=True)])
def test_the_layer_that_matters_most_keeps_eight_bits(activation):
    decisions = plan_of(turbo(script(Branches(activation)), [noise(64, 64)], weight_bits=4)).decisions
    assert "times the usual noise" in str(decisions["small:linear"].reason)
    assert [decisions[f"{name}:linear"].weight_format.bits for name in ("wide", "small")] == [4, 8]


def test_a_large_embedding_gets_four_bits_and_a_small_one_does_not():
    for rows, expected in ((500, 4), (5, 8)):
        model = script(nn.Sequential(nn.Embedding(rows, 64), nn.Linear(64, 64)))
        assert bits(turbo(model, weight_bits=4)) == [expected, 8]


@pytest.mark.parametrize(("name", "gain"), [("compensate_rounding", 4), ("correct_bias", 2)])
def test_compensation_and_bias_correction_each_help_four_bits(name, gain):
    mixing = torch.randn(12, 96)
    data, x = (noise(300, 12) @ mixing + 6 for _ in range(2))
    model, both = stack(1), {"compensate_rounding", "correct_bias"}
    before, after = (
        sqnr(model(x), turbo(model, [data], config=[Rule("dynamic", bits=4)], skip_passes=skipped)(x))
        for skipped in (both, both - {name})
    )
    assert after > before + gain


def test_a_budget_climbs_to_eight_bits_first_and_a_recipe_replays_it(tmp_path):
    model, data, recipe = stack(), [noise(64, 96)], tmp_path / "recipe.json"
    least = sqnr(model(data[0]), turbo(model, data, weight_bits=4)(data[0])) + 2.5
    result = turbo(model, data, weight_bits=4, min_sqnr=least, save_recipe=recipe)
    assert sorted(bits(result)) == [4, 8, 8, 8] and sqnr(model(data[0]), result(data[0])) >= least
    assert torch.equal(turbo(model, data, config=recipe)(data[0]), result(data[0]))


def test_a_budget_that_eight_bits_miss_leaves_none_at_four():
    model, data = stack(), [noise(64, 96)]
    least = sqnr(model(data[0]), turbo(model, data)(data[0])) + 1
    assert bits(turbo(model, data, weight_bits=4, min_sqnr=least)) in ([8, 8], [8, 8, 8])


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(96, 64), nn.Linear(96, 64), nn.Linear(64, 96)

    def forward(self, x):
        return x + self.down(self.gate(x).relu() * self.up(x))


def test_a_report_measures_rotated_layers():
    model, data = script(Gated()), [noise(64, 96)]
    report = jitquant.compare(model, turbo(model, data, weight_bits=4), data)
    narrow, wide = (layer.own_sqnr for layer in report.layers)
    assert 15 < narrow < 25 and wide > 40


@pytest.mark.parametrize("options", [{"weight_bits": 4}, {"config": [Rule("dynamic", bits=4)]}])
def test_another_target_refuses_four_bits(options):
    with pytest.raises(jitquant.ConfigError, match=r'portable target has none\. Use target="turbo"'):
        jitquant.quantize(stack(), target="portable", **options)


@pytest.mark.parametrize("value", [3, 4.0, True, "4"])
def test_other_widths_are_refused(value):
    with pytest.raises(jitquant.ConfigError, match="weight_bits is 8 or 4"):
        turbo(stack(), weight_bits=value)


def test_the_command_takes_weight_bits(tmp_path):
    source, result = tmp_path / "float.pt", tmp_path / "narrow.pt"
    stack(2).save(source)
    assert not main(["quantize", str(source), "--target", "turbo", "--weight-bits", "4", "-o", str(result)])
    assert bits(jitquant.load(result)) == [4, 8]
