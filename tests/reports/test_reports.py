import json
from collections import OrderedDict

import pytest
import torch
from networks import cnn, mlp, sentences, tagger
from support import STATIC_INPUTS, reload, samples, script, sqnr
from torch import nn

import jitquant
from jitquant import CalibrationError, ConfigError, Rule, compare, explain

PLAIN = {"target": "portable", "cost_model": False}


def test_a_dry_run_says_what_the_saved_result_says():
    model, inputs = cnn(), samples(1, 3, 8, 8)
    dry = explain(model, inputs, **PLAIN)
    done = explain(reload(jitquant.quantize(model, inputs, **PLAIN)))
    assert (dry.dry_run, done.dry_run) == (True, False)
    assert dry.ops == done.ops
    ops = {op.name: op for op in done.ops}
    stem = ops["stem:conv2d"]
    assert (stem.path, stem.scheme, stem.kernel) == ("stem", "static", "quantized::conv2d_relu")
    assert (stem.macs, stem.weight_bytes) == (8 * 64 * 27, 4 * 8 * 27)
    assert "no 8-bit form" in ops["softmax"].reason
    assert "quantized::conv2d_relu" in str(done)


def test_shares():
    explanation = explain(mlp(), samples(1, 16), config=[Rule(None, path="2")], **PLAIN)
    assert explanation.mac_share == explanation.weight_share == 512 / (512 + 128)
    assert explain(mlp(), **PLAIN).mac_share is None


def test_options_cannot_apply_to_a_result():
    with pytest.raises(ConfigError, match="quantized already"):
        explain(jitquant.quantize(mlp(), **PLAIN), target="qnnpack")


def with_a_bad_layer():
    """One huge weight, on an input that is always zero, ruins the others in its row."""
    layers = OrderedDict((name, nn.Linear(16, 16)) for name in ("first", "bad", "last"))
    with torch.no_grad():
        layers["first"].weight[0] = layers["first"].bias[0] = 0
        layers["bad"].weight[:, 0] = 8
    qconfig = jitquant.default_per_channel_qconfig
    model, inputs = script(nn.Sequential(layers)), samples(8, 16)
    return model, inputs, jitquant.quantize(model, inputs, config={"": qconfig}, **PLAIN)


def test_the_bad_layer_is_found():
    model, inputs, quantized = with_a_bad_layer()
    comparison = compare(model, reload(quantized), inputs)
    assert comparison.sqnr == pytest.approx(sqnr([model(x) for x in inputs], [quantized(x) for x in inputs]))
    first, bad, last = comparison.layers
    assert comparison.worst_layers()[0] is bad
    assert bad.own_sqnr < min(first.own_sqnr, last.own_sqnr) - 10
    assert first.accumulated_sqnr == pytest.approx(first.own_sqnr)
    assert last.accumulated_sqnr == pytest.approx(comparison.sqnr, abs=0.5)
    assert comparison.notes == ()


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(32)
        self.query, self.key, self.out = nn.Linear(32, 32), nn.Linear(32, 32), nn.Linear(32, 32)
        self.norm.weight.data[:2] = 30

    def forward(self, x):
        x = self.norm(x)
        return self.out(self.query(x) + self.key(x).sin())


def separable():
    layers = [nn.Conv2d(3, 16, 1), nn.ReLU(), nn.Conv2d(16, 16, 3, groups=16), nn.ReLU(), nn.Conv2d(16, 8, 1)]
    layers[0].weight.data[:4] *= 20
    layers[2].weight.data[:4] /= 20
    return nn.Sequential(*layers)


@pytest.mark.parametrize(("make", "shape"), [(Attention, (1, 24, 32)), (separable, (1, 3, 12, 12))])
def test_layers_of_a_merged_or_rescaled_model_add_up_to_its_error(make, shape):
    model = script(make())
    quantized = jitquant.quantize(model, samples(*shape), cost_model=False)
    comparison = compare(model, reload(quantized), samples(*shape))
    assert comparison.notes == ()
    assert comparison.layers[-1].accumulated_sqnr == pytest.approx(comparison.sqnr, abs=2)


def test_clipping_is_counted_on_the_new_inputs():
    model, inputs = mlp(), samples(8, 16)
    quantized = jitquant.quantize(model, inputs, **PLAIN | STATIC_INPUTS)
    louder = torch.zeros(10, 16)
    louder[0] = 50
    values = compare(model, quantized, [louder]).layers[0].input
    assert values.clipped == 0.1
    assert values.seen == (0, 50)
    assert (sum(values.counts), values.counts[-1]) == (160, 16)
    assert values.limits == pytest.approx((-2, 2), abs=0.1)


def test_dynamic_layers_and_other_methods():
    model, inputs = tagger(), sentences()
    both = {"forward": iter(inputs), "encode": [tokens for tokens, _ in inputs]}
    comparison = compare(model, jitquant.quantize(model, **PLAIN), both)
    assert [output.name for output in comparison.outputs] == ["forward", "encode"]
    layers = {layer.name: layer for layer in comparison.layers}
    assert {"table:embedding", "lstm:lstm", "encode/lstm:lstm"} <= layers.keys()
    assert all(25 < layer.own_sqnr < 70 and layer.clipped is None for layer in layers.values())
    assert json.loads(json.dumps(comparison.to_json(), allow_nan=False))["format"] == 1


class Mixed(nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.gain = gain

    def forward(self, x):
        return {"loud": 1000 * x, "soft": self.gain * x, "sign": self.gain * x > 1}


def test_the_worst_output_decides():
    comparison = compare(Mixed(1.0), Mixed(1.1), [torch.tensor([0.0, 0.5, 0.95, 2.0])])
    loud, soft, sign = comparison.outputs
    assert (loud.sqnr, loud.largest_error) == (200, 0)
    assert comparison.sqnr == soft.sqnr == pytest.approx(20, abs=1e-3)
    assert soft.largest_error == pytest.approx(0.2)
    assert (sign.name, sign.sqnr, sign.agreement) == ("forward['sign']", None, 0.75)
    assert "no plan" in comparison.notes[0]


def test_nan_is_never_a_good_score():
    comparison = compare(Mixed(1.0), Mixed(torch.nan), [torch.ones(3)], layers=False)
    assert comparison.sqnr == -200
    json.dumps(comparison.to_json(), allow_nan=False)


def test_mistakes():
    model, inputs = mlp(), samples(1, 16)
    quantized = jitquant.quantize(model, inputs, **PLAIN)
    with pytest.raises(ConfigError, match="float model first"):
        compare(quantized, model, inputs)
    with pytest.raises(CalibrationError, match="no inputs"):
        compare(model, quantized, [])
    with pytest.raises(CalibrationError, match=r"raised on sample 0 \(float32\[1, 3\]\)"):
        compare(model, quantized, samples(1, 3))
    assert "lacks" in compare(nn.Linear(16, 4), quantized, inputs).notes[0]
