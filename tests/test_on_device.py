import pytest
import torch
from networks import mlp, sentences, tagger
from support import needs_engine, noise, reload, script, sqnr
from torch import nn
from torch.jit.mobile import _load_for_lite_interpreter

import jitquant
from jitquant import ConfigError, ModelError, export_mobile, quantize_ondevice_dynamic_jit, testing
from jitquant.passes.backend.packing import using_engine

EVERYWHERE = {"": jitquant.default_dynamic_qconfig}


def quantized_call(run, method, *inputs):
    run(f"reset_observers_{method}")
    run(f"observe_{method}", *inputs)
    run(f"quantize_{method}", *inputs)
    return run(f"quantized_{method}", *inputs)


def by_name(model):
    return lambda name, *inputs: getattr(model, name)(*inputs)


@pytest.mark.parametrize("qconfig", [jitquant.default_dynamic_qconfig, jitquant.per_channel_dynamic_qconfig])
def test_it_computes_what_dynamic_quantization_does(qconfig, engine):
    model, x = mlp(), noise(4, 16)
    shipped = reload(quantize_ondevice_dynamic_jit(model, {"": qconfig}))
    expected = jitquant.quantize_dynamic_jit(model, {"": qconfig})(x)
    assert sqnr(expected, quantized_call(by_name(shipped), "forward", x)) > 80
    assert sqnr(expected, reload(shipped).quantized_forward(x)) > 80
    assert torch.equal(shipped(x), model(x))
    assert not hasattr(model, "quantized_forward")


def test_it_follows_weights_that_change():
    x, retrained = noise(4, 16), mlp()
    shipped = quantize_ondevice_dynamic_jit(mlp(), EVERYWHERE)
    quantized_call(by_name(shipped), "forward", x)
    with torch.no_grad():
        for name, parameter in retrained.named_parameters():
            dict(shipped.named_parameters())[name].copy_(parameter.mul_(0.01))
    assert 25 < sqnr(retrained(x), quantized_call(by_name(shipped), "forward", x)) < 90


def test_the_config_selects_layers():
    shipped = quantize_ondevice_dynamic_jit(mlp(), {**EVERYWHERE, "2": None})
    counts = {"quantized::linear_dynamic": 1, "aten::linear": 1}
    testing.assert_op_counts(shipped, counts, method="quantized_forward")


def test_the_order_of_calls_is_enforced():
    shipped, x = quantize_ondevice_dynamic_jit(mlp(), EVERYWHERE), noise(16)
    with pytest.raises(torch.jit.Error, match="quantize_ method before"):
        shipped.quantized_forward(x)
    with pytest.raises(torch.jit.Error, match="observe_ method before"):
        shipped.quantize_forward(x)
    assert quantized_call(by_name(shipped), "forward", x).shape == (4,)


@needs_engine("qnnpack")
@pytest.mark.filterwarnings("ignore:(?i).*lite interpreter")
def test_in_the_lite_interpreter(tmp_path):
    model, inputs = tagger(), sentences(1)
    shipped = quantize_ondevice_dynamic_jit(model, EVERYWHERE)
    steps = {f"{step}_forward": inputs for step in ("observe", "quantize", "quantized")}
    export_mobile(shipped, tmp_path / "m.ptl", steps)
    with using_engine("qnnpack"):
        lite = _load_for_lite_interpreter(str(tmp_path / "m.ptl"))
        assert 25 < sqnr(model(*inputs[0]), quantized_call(lite.run_method, "forward", *inputs[0])) < 90


class Learning(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4).requires_grad_(False)

    def forward(self, x):
        self.layer.weight.mul_(0.5)
        return self.layer(x)


def test_refusals():
    with pytest.raises(ConfigError, match="qint8"):
        quantize_ondevice_dynamic_jit(mlp(), {"": jitquant.float16_dynamic_qconfig})
    with pytest.raises(ConfigError, match="selects no linear layer"):
        quantize_ondevice_dynamic_jit(script(Learning()), EVERYWHERE)
    with pytest.raises(ModelError, match="no method 'decode'"):
        quantize_ondevice_dynamic_jit(mlp(), EVERYWHERE, "decode")
    with pytest.raises(ModelError, match="already"):
        quantize_ondevice_dynamic_jit(quantize_ondevice_dynamic_jit(mlp(), EVERYWHERE), EVERYWHERE)
