"""Each accuracy pass, on a network with the trouble that it is for."""

import pytest
import torch
from support import EVERY_LAYER, decided, noise, samples, script, sqnr
from torch import nn

import jitquant
from jitquant import Rule
from jitquant.passes import torchscript
from jitquant.passes.quant.weight_limits import pair_bound
from jitquant.reports.summary import plan_of
from jitquant.testing import assert_graph

EVERYTHING = {**EVERY_LAYER, "target": "portable"}


def skipping(*names):
    return {**EVERYTHING, "skip_passes": (*EVERYTHING["skip_passes"], *names)}


def gain(name, model, data, **options):
    """Decibels that a pass wins on samples that calibration did not see."""
    model, (*calibration, test) = script(model), data
    results = (jitquant.quantize(model, calibration, **skipping(*skip), **options) for skip in ([], [name]))
    with_pass, without = (sqnr(model(test), result(test)) for result in results)
    return with_pass - without


def planned_float(model, data):
    """The float program after the accuracy passes, which must not have changed its results."""
    program, _ = decided(script(model), data, **EVERYTHING)
    torch.testing.assert_close(program.to_module()(data[0]), model(data[0]), rtol=1e-4, atol=1e-4)
    return program


def test_search_ranges_clips_heavy_tails():
    data = [torch.distributions.Laplace(0.0, 1.0).sample((1, 8, 20_000)) for _ in range(4)]
    data[0][0, 0, 0] = 40.0
    assert gain("search_ranges", nn.Conv1d(8, 8, 1), data) > 3


def uneven_convolutions():
    model = nn.Sequential(nn.Conv2d(4, 32, 1), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(32, 4, 1))
    with torch.no_grad():
        model[0].weight[0] *= 40
        model[3].weight[:, 0] /= 40
    return model


def test_equalize_channels():
    data = samples(4, 4, 8, 8)
    program = planned_float(uneven_convolutions(), data)
    assert_graph(
        program,
        """\
forward(%0):
  %1 = aten::conv2d(%0, float32[32, 4, 1, 1], float32[32], [1, 1], [0, 0], [1, 1], 1)  # 0
  %2 = aten::relu(%1)  # 1
  %3 = aten::max_pool2d(%2, [2, 2], [2, 2], [0, 0], [1, 1], False)  # 2
  %4 = aten::conv2d(%3, float32[4, 32, 1, 1], float32[4], [1, 1], [0, 0], [1, 1], 1)  # 3
  return %4
""",
    )
    assert [d.name for d in program.plan.decisions.values() if d.rescaled and d.weight_bytes] == [
        "0:conv2d",
        "3:conv2d",
    ]
    assert gain("equalize_channels", uneven_convolutions(), data) > 6


class Tapped(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = uneven_convolutions()

    def forward(self, x):
        middle = self.layers[1](self.layers[0](x))
        return self.layers[3](middle), middle


def test_a_tensor_that_others_see_is_not_equalized():
    assert not any(d.rescaled for d in planned_float(Tapped(), samples(4, 4, 8, 8)).plan.decisions.values())


class Outliers(nn.Module):
    """A norm with one outlier channel, as transformers have."""

    def __init__(self, residual, width=32):
        super().__init__()
        self.norm, self.linear, self.residual = nn.LayerNorm(width), nn.Linear(width, width), residual
        with torch.no_grad():
            self.norm.weight[0] *= 60
            self.linear.weight[:, 0] /= 60

    def forward(self, x):
        x = self.norm(x)
        return self.linear(x) + x / 60 if self.residual else self.linear(x)


def test_smoothing_is_folded_into_the_norm_where_that_is_legal():
    assert_graph(
        planned_float(Outliers(residual=False), samples(2, 16, 32)),
        """\
forward(%0):
  %1 = aten::layer_norm(%0, [32], float32[32], float32[32], 1e-05, True)  # norm
  %2 = aten::linear(%1, float32[32, 32], float32[32])  # linear
  return %2
""",
    )
    assert_graph(
        planned_float(Outliers(residual=True), samples(2, 16, 32)),
        """\
forward(%0):
  %1 = aten::layer_norm(%0, [32], float32[32], float32[32], 1e-05, True)  # norm
  %2 = aten::mul(%1, float32[32])  # linear
  %3 = aten::linear(%2, float32[32, 32], float32[32])  # linear
  %4 = aten::div(%1, 60)
  %5 = aten::add(%3, %4, 1)
  return %5
""",
    )


@pytest.mark.parametrize("residual", [False, True])
def test_smoothing_gains(residual):
    assert gain("smooth_activations", Outliers(residual), samples(2, 16, 32)) > 10


class Gained(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.linear = nn.Parameter(torch.tensor([100.0] + [1.0] * 31)), nn.Linear(32, 32)
        self.linear.weight.data[:, 0] /= 100

    def forward(self, x):
        return self.linear(self.gain * x)


def test_smoothing_is_folded_into_a_gain():
    data = samples(2, 16, 32)
    assert gain("smooth_activations", Gained(), data) > 10
    assert "linear:linear/smooth" not in decided(script(Gained()), data, **EVERYTHING)[0].named_nodes()


def test_smoothing_that_is_folded_into_a_static_layer_moves_its_range():
    model, data = script(nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32))), samples(64, 32)
    with torch.no_grad():
        dict(model.named_parameters())["0.weight"][1:] /= 30
        dict(model.named_parameters())["0.bias"][1:] /= 30
        dict(model.named_parameters())["1.weight"][:, 1:] *= 30
    config = [Rule("static", path="0"), Rule("dynamic-per-row", path="1")]
    assert gain("smooth_activations", model, data, config=config) > 6


def test_a_layer_that_smoothing_makes_even_still_spares_an_outlier_rows_batch():
    model, data = script(Outliers(residual=False, width=256)), samples(2, 64, 256)
    result = jitquant.quantize(model, data, target="portable", repair=False)
    assert plan_of(result).decisions["linear:linear"].precision.is_per_row
    x = data[0].clone()
    x[0, 0, 5] = 1e4
    assert sqnr(model(x)[1], result(x)[1]) == pytest.approx(sqnr(model(x)[1], result(data[0])[1]), abs=0.5)


def test_balance_windows_keeps_each_windows_error_small():
    model = script(nn.Sequential(nn.Conv2d(9, 8, 3)))
    program, _ = decided(model, samples(1, 9, 4, 4), **EVERYTHING)

    def steps_off(name):
        assert jitquant.passes.run(program, [name])
        (weight,) = program.weights["0:conv2d"]
        assert pair_bound(weight.levels.float()).max() <= 128
        return (weight.dequantize() - next(model.parameters())) / weight.scale.view(-1, 1, 1, 1)

    nearest, balanced = steps_off("quantize_weights"), steps_off("balance_windows")
    assert nearest.sum((2, 3)).abs().max() > 1.5
    assert balanced.sum((2, 3)).abs().max() < 0.501 and balanced.abs().max() < 1


def test_correct_bias_removes_the_mean_error():
    model, data = script(nn.Conv1d(64, 16, 1)), [noise(1, 64, 2000) / 4 + 4 for _ in range(2)]

    def mean_error(skip):
        result = jitquant.quantize(model, data, **skipping(*skip))
        return (result(data[0]) - model(data[0])).mean(2).abs().mean()

    assert mean_error([]) < mean_error(["correct_bias"]) / 5


@pytest.mark.parametrize("layer", [lambda: nn.Linear(64, 64), lambda: nn.Conv2d(64, 64, 1)])
def test_compensate_rounding_gains_on_correlated_input(layer):
    model, mixing = nn.Sequential(layer()), torch.randn(4, 64)
    data = [noise(8, 8, 8, 4) @ mixing for _ in range(4)]
    data = data if isinstance(model[0], nn.Linear) else [x.permute(0, 3, 1, 2) for x in data]
    program, _ = decided(script(model), data, effort="high", **EVERYTHING)
    jitquant.passes.run(program, ["quantize_weights"])
    (node,) = [node for node in program.walk() if node.name in program.weights]

    def error():
        rows = (program.weights[node.name][0].dequantize() - node.const("weight")).flatten(1)
        return float((rows @ program.statistics.grams[node.name].blocks[0] * rows).sum().detach())

    nearest = error()
    assert jitquant.passes.run(program, ["compensate_rounding"])
    assert error() < nearest / 5


def compensated(data, width=64):
    """The errors of a layer's weight, before and after its rounding is compensated."""
    program, _ = decided(script(nn.Sequential(nn.Linear(width, 64))), data, effort="high", **EVERYTHING)
    (node,), errors = [node for node in program.walk() if node.kind == "aten::linear"], []
    for name in ("quantize_weights", "compensate_rounding"):
        jitquant.passes.run(program, [name])
        errors.append((program.weights[node.name][0].dequantize() - node.const("weight")).detach())
    return program.statistics.grams[node.name], *errors


def test_a_wide_layers_gram_matrix_is_kept_in_blocks():
    rows = noise(400, 4) @ torch.randn(4, 900)
    gram, before, after = compensated([rows], 900)
    assert [len(block) for block in gram.blocks] == [768, 132]
    assert (rows @ after.t()).norm() < (rows @ before.t()).norm() / 2


def test_compensation_that_held_out_rows_contradict_is_dropped():
    seen, held_out = noise(300, 4) @ torch.randn(4, 64), noise(100, 64)
    _, before, after = compensated([torch.cat([seen, held_out])])
    assert (held_out @ after.t()).norm() <= 1.01 * (held_out @ before.t()).norm()


def test_a_few_huge_rows_do_not_decide_the_compensation():
    rows = noise(400, 4) @ torch.randn(4, 64)
    _, before, after = compensated([torch.cat([1000 * noise(2, 64), rows])])
    assert (rows @ after.t()).norm() < (rows @ before.t()).norm() / 2


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm = nn.Embedding(50, 32), nn.LayerNorm(32)
        self.tame, self.wild, self.rnn = nn.Linear(32, 32), nn.Linear(32, 32), nn.GRU(32, 8)

    def forward(self, ids):
        x = self.norm(self.tame(torch.tanh(self.table(ids))))
        scores = self.wild(x**5)
        return self.rnn(scores.softmax(-1))[0]


def schemes(result):
    return {
        name: str(d.scheme) + " per row" * d.precision.is_per_row
        for name, d in plan_of(result).decisions.items()
    }


def test_schemes_follow_the_statistics():
    data = [torch.randint(50, (16, 4)) for _ in range(4)]
    model = torchscript.trace(Block().eval(), data[0])
    expected = {
        "table:embedding": "weight-only",
        "tame:linear": "static",
        "norm:layer_norm": "float",
        "wild:linear": "dynamic per row",
        "softmax": "float",
        "rnn:gru": "dynamic",
    }
    assert expected.items() <= schemes(jitquant.quantize(model, data, **EVERYTHING)).items()
    blind = jitquant.quantize(model, **EVERYTHING)
    assert (expected | {"tame:linear": "dynamic per row"}).items() <= schemes(blind).items()
    assert sqnr(model(data[0]), blind(data[0])) > 25


def test_a_range_per_row_spares_quiet_rows(engine):
    model, x = (
        script(nn.Sequential(nn.Linear(16, 16, bias=False))),
        noise(8, 16) * torch.logspace(-3, 3, 8)[:, None],
    )
    result = jitquant.quantize(model, config=[Rule("dynamic-per-row")], target=engine)
    assert min(map(sqnr, model(x), result(x))) > 35


class Deep(nn.Module):
    """Its last sums are too far from a layer to be profiled, and the head sees only their average."""

    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Conv2d(4, 32, 1), nn.Linear(32, 4)
        self.layers = nn.ModuleList(nn.Conv2d(32, 32, 1) for _ in range(10))
        with torch.no_grad():
            self.stem.weight[0] *= 40
            for layer in (*self.layers, self.head):
                layer.weight[:, 0] /= 40
                layer.weight *= 0.3

    def forward(self, x):
        x = self.stem(x).relu()
        for layer in self.layers:
            x = x + layer(x).relu()
        return self.head(nn.functional.adaptive_avg_pool2d(x, [1, 1]).flatten(1))


@pytest.mark.parametrize("target", ["auto", "portable"])
def test_an_outlier_channel_does_not_swamp_a_residual_stream(target):
    model, x = script(Deep()), torch.randn(4, 4, 16, 16) ** 3
    result = jitquant.quantize(model, [x], target=target, cost_model=False, repair=False)
    assert sqnr(model(x), result(x)) > 30


def test_an_equalized_tensor_does_not_take_the_range_of_its_average():
    model, x = script(Deep()), torch.randn(4, 4, 16, 16) ** 3
    program, _ = decided(model, [x], **skipping("protect_ranges"))
    assert program.plan.decisions["stem:conv2d"].rescaled
    sums = [node for node in program.walk() if node.kind == "aten::add"]
    assert len(sums) == 10
    for node in sums:
        if site := program.plan.decisions[node.name].output:
            assert program.plan.tensors[site].qparams.limits[1] >= value_of(node, program, x).max()


def value_of(node, program, x):
    probe = program.copy()
    probe.methods["forward"].body.end.set_inputs(probe.named_nodes()[node.name].outputs)
    return probe.to_module()(x)


class Overwritten(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        y = self.first(x)
        y[:, 0].fill_(50.0)
        return self.second(y)


def test_a_profile_shows_what_was_written_before_the_layer():
    program, _ = decided(script(Overwritten()), samples(4, 8), **skipping("smooth_activations"))
    assert program.statistics.channel_stats["second:linear<0"].mean[0] == 50
