"""Repair raises the layers that harm the outputs, and no others, and says so."""

import io
import logging
import warnings
from collections import defaultdict
from unittest import mock

import pytest
import torch
from sources import define
from support import batch_norm, noise, reload, samples, script, sqnr, verdicts
from torch import nn

import jitquant
from jitquant import Rule, cli
from jitquant.driver import mixed_precision, phases, sensitivity, tradeoffs
from jitquant.passes.errors import JitquantWarning, VerificationError
from jitquant.passes.lowering import quantize_weights
from jitquant.passes.quant.precision import Precision
from jitquant.passes.quant.request import Request
from jitquant.reports.summary import plan_of

SHAPE = (2, 16, 32)
CHAIN = "self.c(self.frail(self.a(x).relu()).relu())"
far = pytest.mark.filterwarnings("ignore:.*far from the float model")


def frail(layer, by=120):
    """Its result is the small difference of two large weights on channels that ``twinned`` makes equal."""
    layer.weight.data[:, 0] += by
    layer.weight.data[:, 1] -= by
    return layer


def twinned(layer):
    layer.weight.data[1], layer.bias.data[1] = layer.weight.data[0], layer.bias.data[0]
    return layer


def chain(body=f"return {CHAIN}", more="", **members):
    a, b, c = (nn.Conv1d(16, 16, 1, bias=name == "a") for name in "abc")
    return define(f"def forward(self, x):\n  {body}\n{more}", a=twinned(a), frail=frail(b), c=c, **members)


def quantized(model, data, **options):
    return jitquant.quantize(model, data, cost_model=False, **options)


def raised(result):
    return [d.name for d in plan_of(result).decisions.values() if str(d.reason).startswith("repair")]


@far
@pytest.mark.parametrize("target", ["auto", "portable", "turbo", "reference"])
def test_the_harmful_layer_is_raised_and_a_recipe_replays_that(target, tmp_path):
    model, data, x = chain(), samples(*SHAPE), noise(*SHAPE)
    plain = quantized(model, data, target=target, repair=False)
    result = quantized(model, iter(data), target=target, save_recipe=tmp_path / "recipe.json")
    assert sqnr(model(x), plain(x)) < 15 and sqnr(model(x), reload(result)(x)) > 25
    assert raised(result) == ["frail:conv1d"] and not raised(plain) and not plan_of(plain).repair
    replayed = quantized(model, data, target=target, config=tmp_path / "recipe.json")
    assert torch.equal(replayed(x), result(x))


def test_the_plan_the_dry_run_and_the_report_say_what_was_raised(tmp_path):
    model, data = chain(), samples(*SHAPE)
    result = reload(quantized(model, data))
    explanation = jitquant.explain(result)
    assert explanation.repair.startswith("repair raised 1 layer(s) to float, as forward had ")
    assert explanation.repair in explanation.summary and "more time" in explanation.repair
    assert "of the outputs' noise" in str(plan_of(result).decisions["frail:conv1d"].reason)
    assert jitquant.explain(model, data, cost_model=False).repair == explanation.repair
    assert plan_of(quantized(model, data, debug=True)).repair == explanation.repair
    comparison = jitquant.compare(model, result, data[:2])
    comparison.save_report(tmp_path / "report.html")
    assert comparison.layers and "Repair raised 1 layer(s)" in (tmp_path / "report.html").read_text("utf-8")


def test_a_sound_result_is_left_as_it_is():
    model, data = script(nn.Sequential(nn.Conv1d(16, 16, 1), nn.Conv1d(16, 16, 1))), samples(*SHAPE)
    assert plan_of(quantized(model, data)) == plan_of(quantized(model, data, repair=False))


def test_layers_are_chosen_by_their_effect_and_not_by_their_own_error():
    """``frail`` loses most, but the output all but ignores it. The error of ``a`` is magnified."""
    body = "return 1e-3 * self.frail(self.twins(x)).sin() + (self.a(x + 80) - self.offset)"
    a, twins, other = (nn.Conv1d(16, 16, 1) for _ in range(3))
    layers = {"a": a, "twins": twinned(twins), "frail": frail(other)}
    model = define(f"def forward(self, x):\n  {body}", offset=a(torch.full([16, 1], 80.0)).detach(), **layers)
    assert raised(quantized(model, samples(*SHAPE))) == ["a:conv1d"]


@pytest.mark.parametrize(
    "body",
    [
        f"return {CHAIN}.argmax(1)",
        f"return self.a(x), {{'quiet': 1e-3 * {CHAIN}}}",
        f"return {CHAIN}.detach()",
        # Autograd needs the result of exp, which is overwritten.
        f"y = {CHAIN}.exp()\n  y[:, 0].zero_()\n  return y.log1p() - 0.69 * (y > 0)",
        f"self.total += {CHAIN}\n  return self.total",
        f"return {CHAIN} + 1e-3 * torch.randn_like(x)",
    ],
)
def test_any_kind_of_output_or_model_is_repaired(body):
    result = quantized(chain(body, total=torch.zeros(SHAPE)), samples(*SHAPE))
    assert "frail:conv1d" in raised(result) and plan_of(result).quantized()


def test_each_method_is_judged_and_so_is_a_prepared_model():
    model = chain("return self.a(x)", f"def other(self, x):\n  return {CHAIN}")
    data = {"forward": samples(*SHAPE), "other": samples(*SHAPE)}
    with torch.inference_mode():
        assert raised(quantized(jitquant.prepare(model), data)) == ["other/frail:conv1d"]


def test_a_sample_too_large_for_autograd_is_still_repaired(monkeypatch):
    monkeypatch.setattr(sensitivity, "_MAX_VALUES", 0)
    monkeypatch.setattr(torch.autograd, "grad", None)
    assert raised(quantized(chain(), samples(*SHAPE))) == ["frail:conv1d"]


def test_a_linear_layer_takes_the_lowest_rung_that_is_enough():
    """One input feature is loud, and unused. Rotation spreads it over its block, and spares the others."""
    layer = nn.Linear(1024, 1024, bias=False)
    layer.weight.data[:, 0] = 0
    data = samples(64, 1024, count=2)
    for x in data:
        x[:, 0] = 200
    result = jitquant.quantize(script(layer), data, skip_passes=["smooth_activations"])
    (decision,) = plan_of(result).quantized()
    assert decision.precision.is_rotated and str(decision.reason).startswith(
        "repair raised it from dynamic-per-row"
    )
    assert sqnr(layer(data[0]), result(data[0])) > 20


@pytest.mark.parametrize("use", ["static", jitquant.get_default_qconfig()])
def test_a_rule_wins_and_no_other_layer_pays_for_it(use):
    with pytest.warns(JitquantWarning, match=r"dB\)\. The layers that lose most are frail"):
        result = quantized(chain(), samples(*SHAPE), config=[Rule(use, path="frail")], target="portable")
    assert not raised(result)


@far
def test_a_budget_wins():
    assert not raised(quantized(chain(), samples(*SHAPE), min_sqnr=-20))


def test_if_only_float_will_do_the_result_is_float_and_says_so():
    model = script(frail(nn.Conv1d(16, 16, 1, bias=False), by=8))
    data = [x[:, [0, 0, *range(2, 16)]] for x in samples(*SHAPE)]
    assert sqnr(model(data[0]), quantized(model, data, repair=False)(data[0])) < 20
    with pytest.warns(JitquantWarning, match=r"all stay in float.*1\d\.\d dB"):
        result = quantized(model, data)
    assert not plan_of(result).quantized() and sqnr(model(data[0]), result(data[0])) > 80


def test_harm_that_no_estimate_shows_is_still_repaired(monkeypatch):
    monkeypatch.setattr(mixed_precision, "sensitivities", lambda *_: defaultdict(float, {"c:conv1d": 1.0}))
    model, x = chain(), noise(*SHAPE)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "No layer can be quantized")
        result = quantized(model, samples(*SHAPE))
    assert "frail:conv1d" in raised(result) and sqnr(model(x), result(x)) > 20


def test_no_result_is_given_if_even_float_is_under_the_floor():
    """Folding the batch norm moves the last bits, which the sine then magnifies."""
    body = "return torch.sin(7e5 * self.norm(self.a(x)))"
    model = chain(body, norm=batch_norm(nn.BatchNorm1d, 16))
    with pytest.raises(VerificationError, match=r"every layer in float|before any op is quantized"):
        quantized(model, samples(*SHAPE))


def language_model(classes):
    """Its logits share an offset, which makes their SQNR high whatever becomes of the distribution."""
    first, head = twinned(nn.Linear(64, 64)), nn.Linear(64, classes)
    head.weight.data *= 8
    head.bias.data -= 200
    return script(nn.Sequential(first, frail(nn.Linear(64, 64)), head))


def divergence(model, result, x):
    wanted, given = model(x).log_softmax(-1), result(x).log_softmax(-1)
    return (wanted.exp() * (wanted - given)).sum(-1).mean()


@pytest.mark.parametrize(("classes", "floor"), [(2500, 0.008), (300, 0.03)])
def test_logits_are_judged_by_their_distribution(classes, floor):
    model, data, x = language_model(classes), samples(32, 64), noise(64, 64)
    with pytest.warns(JitquantWarning, match="forward has a KL divergence of"):
        plain = quantized(model, data, repair=False, skip_passes=["smooth_activations"])
    result = quantized(model, data, skip_passes=["smooth_activations"])
    assert sqnr(model(x), plain(x)) > 35 and divergence(model, plain, x) > 0.25
    assert divergence(model, result, x) < floor and "KL divergence" in plan_of(result).repair


def test_amounts_from_a_last_layer_are_not_taken_for_logits():
    layer = nn.Linear(64, 300)
    layer.weight.data *= 300
    result = quantized(script(nn.Sequential(nn.Linear(64, 64), layer)), samples(32, 64))
    assert not raised(result)


def test_four_bits_stay_four_bits():
    model, data = script(nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(4)))), samples(32, 64)
    result = quantized(model, data, target="turbo", weight_bits=4, skip_passes=["compensate_rounding"])
    assert sqnr(model(data[0]), result(data[0])) < 20
    assert [d.weight_format.bits for d in plan_of(result).quantized()] == [4, 4, 4, 8]


@far
def test_the_command_can_turn_it_off(tmp_path, capsys):
    chain().save(tmp_path / "model.pt")
    torch.save(samples(*SHAPE), tmp_path / "samples.pt")
    command = ["quantize", tmp_path / "model.pt", "--calibration", tmp_path / "samples.pt", "--no-cost-model"]
    for options, is_repaired in (([], True), (["--no-repair"], False)):
        assert cli.main(list(map(str, [*command, *options, "-o", tmp_path / "out.pt"]))) == 0
        assert ("repair raised" in capsys.readouterr().out) == is_repaired


def test_a_terminal_is_shown_a_bar(monkeypatch):
    terminal = type("Terminal", (io.StringIO,), {"isatty": lambda self: True})()
    monkeypatch.setattr("sys.stderr", terminal)
    quantized(chain(), samples(*SHAPE), progress=True)
    assert "searching" in terminal.getvalue()


def test_steps_go_by_noise_removed_for_time_and_may_skip_a_precision():
    def choices(*figures):
        return [tradeoffs.Choice(Request(Precision.FLOAT), *each) for each in figures]

    layers = {"dear": choices((8, 10), (0, 50)), "cheap": choices((4, 1), (3.9, 1.5), (1, 2), (0, 12))}
    taken = [(step.layers, step.noise, step.cost) for step in tradeoffs.steps(layers, 13, 11)]
    assert taken == [("cheap", 10, 12), ("dear", 2, 52), ("cheap", 1, 62)]


def test_the_winning_trial_is_kept_and_no_weight_is_quantized_twice(monkeypatch, caplog):
    calls = []
    for module, name in ((phases, "finish"), (quantize_weights, "_quantize_int8")):
        monkeypatch.setattr(module, name, mock.Mock(wraps=getattr(module, name)))
        calls.append(getattr(module, name))
    with caplog.at_level(logging.DEBUG, "jitquant"):
        result = quantized(chain(), samples(*SHAPE), skip_passes=["equalize_channels"], target="portable")
    builds, weights = (each.call_count for each in calls)
    assert raised(result) == ["frail:conv1d"] and (builds, weights) == (2, 2)
    logged = [record.getMessage().rpartition(": ")[0] for record in caplog.records]
    assert (
        logged.count("calibration") == 1 and logged.count("pass lower") == 3 and "trial of 1 steps" in logged
    )


def margin(expected, actual):
    return min((verdict.margin for verdict in verdicts(expected, actual)), default=None)


def test_margins_put_each_kind_of_output_on_one_scale():
    ones, labels = torch.ones(100), torch.arange(1, 101) % 7 + 1
    assert margin([ones], [ones * 1.01]) == pytest.approx(20, abs=0.01)
    assert margin([1e3 * ones, ones], [1e3 * ones, ones * 2]) == pytest.approx(-20)
    assert margin([labels], [torch.cat([labels[:21] + 7, labels[21:]])]) == pytest.approx(-6, abs=0.1)
    assert margin([ones], [ones[5:]]) > 0 > margin([ones], [ones[20:]])
    assert margin([labels], [labels[5:]]) > 0 > margin([labels], [labels[5:] + 7])


@pytest.mark.parametrize(
    ("classes", "floor"), [(2, 0.1), (254, 0.1), (256, 0.03), (1000, 0.03), (2048, 0.008)]
)
def test_the_floor_for_logits_falls_as_the_classes_grow(classes, floor):
    """Moving half of the logits up by 0.2 and half down diverges by about 0.02 nats."""
    wanted = torch.full((1, classes), 100.0)
    given = wanted + torch.tensor([0.2, -0.2]).repeat(classes // 2)
    [verdict] = verdicts([wanted], [given], logit_widths=[classes])
    assert 10 ** (verdict.margin / 10) == pytest.approx(floor / 0.02, rel=0.02)
