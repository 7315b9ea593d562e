"""The rest of the product, on the turbo target."""

import json

import pytest
import torch
from networks import Residual
from support import noise, ops, reload, samples, sqnr
from torch import nn
from torch.profiler import profile

import jitquant
from jitquant import Rule, cli
from jitquant.passes import torchscript
from jitquant.reports.summary import plan_of

TURBO = {"target": "turbo", "cost_model": False}
IMAGES = (2, 3, 8, 8)


class Shifted(Residual):
    def forward(self, image):
        return self.head(self.body(self.stem(image) * -2 + 0.5).relu().mean((2, 3)))


def test_no_step_creates_a_quantized_tensor(tmp_path):
    model, data = torchscript.script(Shifted().eval()), samples(*IMAGES, count=2)
    with profile() as profiler:
        result = jitquant.quantize(model, data, **TURBO)
        jitquant.quantize(model, data, min_sqnr=60, **TURBO)
        reference = jitquant.quantize(model, data, debug=True, **TURBO)
        jitquant.compare(model, result, data)
        assert sqnr(reference(data[0]), result(data[0])) > 50
    names = {event.name() for event in profiler.profiler.kineto_results.events()}
    assert "jitquant_turbo::convolution" in names
    assert not {name for name in names if "quantized" in name or name.startswith("aten::quantize_")}


def test_a_recipe_replays_what_a_budget_chose(tmp_path):
    model, data = Shifted().eval(), samples(*IMAGES)
    plain = jitquant.quantize(model, data, **TURBO)
    wanted = min(sqnr(model(x), plain(x)) for x in data) + 6
    result = jitquant.quantize(model, data, min_sqnr=wanted, save_recipe=tmp_path / "recipe.json", **TURBO)
    replayed = jitquant.quantize(model, data, config=jitquant.load_recipe(tmp_path / "recipe.json"), **TURBO)
    assert 0 < len(plan_of(result).quantized()) < len(plan_of(plain).quantized())
    assert torch.equal(result(data[0]), replayed(data[0]))


def test_the_commands(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    torchscript.script(Residual().eval()).save("float.pt")
    torch.save(noise(8, *IMAGES[1:]), "data.pt")

    def run(line):
        assert cli.main([*line.split(), "--json"]) == 0
        return capsys.readouterr().out

    run("quantize float.pt --calibration data.pt --target turbo --no-cost-model -o turbo.pt")
    assert "jitquant_turbo::convolution" in run("inspect turbo.pt")
    layers = json.loads(run("compare float.pt turbo.pt --inputs data.pt"))["layers"]
    assert len(layers) == 3 and all(layer["own_sqnr"] > 30 for layer in layers)
    assert "turbo.pt" in run("bench turbo.pt --inputs data.pt")


@pytest.mark.parametrize("debug", [False, True])
def test_exports_name_the_target_to_use_instead(tmp_path, debug):
    data = samples(*IMAGES, count=1)
    result = jitquant.quantize(Residual().eval(), data, debug=debug, **TURBO)
    with pytest.raises(jitquant.ModelError, match='target="qnnpack"'):
        jitquant.export_mobile(result, tmp_path / "model.ptl", data)
    with pytest.raises(jitquant.ModelError, match='target="reference"'):
        jitquant.export_onnx(result, tmp_path / "model.onnx", data)


def test_a_trained_model_computes_what_it_learned():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.ConvTranspose2d(8, 8, 2, 2), nn.Conv2d(8, 4, 1))
    qconfig = jitquant.get_default_qat_qconfig()
    prepared, data = jitquant.prepare_qat_jit(torchscript.script(model), {"": qconfig}), samples(*IMAGES)
    for x in data:
        prepared(x)
    result = reload(jitquant.quantize(prepared.eval(), target="turbo"))
    assert ops(result)["jitquant_turbo::convolution"] == 3
    assert sqnr(prepared(data[0]), result(data[0])) > 45


def test_an_op_that_a_rule_leaves_in_float_is_not_quantized():
    model, data = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Tanh(), nn.Conv2d(8, 8, 3)), samples(*IMAGES)
    result = jitquant.quantize(model, data, config=[Rule(None, path="2")], **TURBO)
    assert ops(result)["aten::conv2d"] == 1 and not ops(result)["jitquant_turbo::dequantize"]
    assert sqnr(model(data[0]), result(data[0])) > 35
