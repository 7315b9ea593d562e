"""The drop-in functions as functions. tests/passes/targets covers the ops that they emit."""

import inspect

import pytest
import torch
import torch.ao.quantization as legacy
from support import batch_norm, drop_in, feed, noise, ops, python, reload, samples, script, sqnr
from torch import nn

import jitquant
from jitquant.passes import torchscript

QCONFIGS = {"": jitquant.default_qconfig}


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 4, 3), batch_norm(nn.BatchNorm2d, 4), nn.ReLU(), nn.Flatten())
        self.head = nn.Linear(64, 5)
        self.gain, self.labels = 2.0, ["cat", "dog"]

    def forward(self, x):
        return self.head(self.body(x)) * self.gain


def images():
    return samples(2, 3, 6, 6)


@pytest.mark.skipif(not hasattr(legacy, "prepare_jit"), reason="torch has removed its own quantize_jit")
@pytest.mark.parametrize(
    "name",
    "quantize_jit quantize_dynamic_jit prepare_jit prepare_dynamic_jit convert_jit convert_dynamic_jit fuse_conv_bn_jit script_qconfig script_qconfig_dict".split(),
)
def test_signatures_are_torchs(name):
    def shape(function):
        parameters = inspect.signature(function).parameters.values()
        return [(p.name, p.default) for p in parameters if p.kind is not p.KEYWORD_ONLY]

    assert shape(getattr(jitquant, name)) == shape(getattr(legacy, name))


@pytest.mark.parametrize("source", [jitquant, legacy])
def test_static_quantization_end_to_end(engine, source):
    model, x = script(Network()), noise(4, 3, 6, 6)
    qconfig = source.get_default_qconfig("qnnpack" if engine == "qnnpack" else "x86")
    result = drop_in(model, images(), qconfig)
    counts = ops(result)
    assert [counts[f"quantized::{op}"] for op in ("conv2d_relu", "linear")] == [1, 1]
    assert counts["aten::quantize_per_tensor"] == counts["aten::dequantize"] == 1
    assert sqnr(model(x), reload(result)(x)) > 20
    assert not list(result.parameters()) and not list(result.children())


class Starred(Network):
    def forward(self, *inputs):
        return super().forward(inputs[0])


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        (jitquant.quantize_jit, lambda: (QCONFIGS, feed, [images()])),
        (jitquant.quantize_dynamic_jit, lambda: ({"": jitquant.default_dynamic_qconfig},)),
        (jitquant.quantize_ondevice_dynamic_jit, lambda: ({"": jitquant.default_dynamic_qconfig},)),
        (jitquant.prepare_jit, lambda: (QCONFIGS,)),
        (jitquant.prepare_dynamic_jit, lambda: ({"": jitquant.default_dynamic_qconfig},)),
        (jitquant.prepare_qat_jit, lambda: ({"": jitquant.get_default_qat_qconfig("x86")},)),
        (jitquant.fuse_conv_bn_jit, lambda: ()),
    ],
)
def test_a_plain_module_gives_what_its_script_does(function, arguments):
    model, given, x = Network(), arguments(), noise(2, 3, 6, 6)
    assert torch.equal(function(model, *given)(x), function(torchscript.script(model), *given)(x))
    assert model.training


def test_quantize_jit_traces_a_module_that_does_not_script():
    model, x = Starred().eval(), noise(4, 3, 6, 6)
    result = drop_in(model, images())
    assert ops(result)["quantized::conv2d_relu"] == 1 and sqnr(model(x), result(x)) > 20


def test_the_callers_model_is_untouched():
    model = torchscript.script(Network())
    graph, state = str(model.inlined_graph), {key: value.clone() for key, value in model.state_dict().items()}
    result, x = drop_in(model, images()), noise(2, 3, 6, 6)
    assert model.training and str(model.inlined_graph) == graph
    torch.testing.assert_close(dict(model.state_dict()), state, rtol=0, atol=0)
    before = result(x)
    for tensor in model.state_dict().values():
        tensor.zero_()
    assert torch.equal(result(x), before)


@pytest.mark.parametrize("trace", [False, True])
def test_inplace_rebinds_the_callers_object(trace):
    data = images()
    model = torchscript.trace(Network().eval(), data[0]) if trace else script(Network())
    expected, _ = drop_in(model, data)(data[0]), model(data[0])
    qconfigs = {"": jitquant.get_default_qconfig(torch.backends.quantized.engine)}
    assert jitquant.prepare_jit(model, qconfigs, inplace=True) is model
    feed(model, data)
    assert jitquant.convert_jit(model, inplace=True) is model
    assert "quantized::linear" in str(model.graph)
    assert torch.equal(model(data[0]), expected) and torch.equal(reload(model)(data[0]), expected)


CALIBRATE_AND_CONVERT = """
import sys, torch
from torch.jit._serialization import load
prepared = load(sys.argv[1] + "/prepared.pt")
for x in torch.load(sys.argv[1] + "/data.pt"):
    prepared(x)
import jitquant
jitquant.convert_jit(prepared).save(sys.argv[1] + "/result.pt")
"""


def test_a_prepared_model_is_calibrated_and_converted_in_another_process(tmp_path):
    model, data = script(Network()), images()
    jitquant.prepare_jit(model, {"": jitquant.default_qconfig, "head": None}).save(tmp_path / "prepared.pt")
    torch.save(data, tmp_path / "data.pt")
    done = python("-c", CALIBRATE_AND_CONVERT, tmp_path)
    assert done.returncode == 0, done.stderr
    result = torchscript.load(tmp_path / "result.pt")
    here = jitquant.quantize_jit(model, {"": jitquant.default_qconfig, "head": None}, feed, [data])
    assert (ops(result)["quantized::conv2d_relu"], ops(result)["aten::linear"]) == (1, 1)
    assert torch.equal(result(data[0]), here(data[0]))


def test_preserved_attributes_stay_live():
    prepared, x = jitquant.prepare_jit(script(Network()), QCONFIGS), noise(2, 3, 6, 6)
    feed(prepared, images())
    result = reload(jitquant.convert_jit(prepared, preserved_attrs=["gain", "labels"]))
    before, result.gain = result(x), 4.0
    assert result.labels == ["cat", "dog"] and torch.equal(result(x), before * 2)
    assert not hasattr(jitquant.convert_jit(prepared), "labels")
    with pytest.raises(jitquant.ModelError, match="no attribute or public method 'lables'"):
        jitquant.convert_jit(prepared, preserved_attrs=["lables"])


def test_scripted_qconfigs_are_accepted():
    model, data = script(Network()), images()
    scripted = jitquant.script_qconfig_dict({**QCONFIGS, "head": 0})
    assert scripted["head"] is None and isinstance(scripted[""].weight, torch._C.ScriptModule)
    results = [jitquant.quantize_jit(model, q, feed, [data]) for q in (scripted, {**QCONFIGS, "head": None})]
    assert torch.equal(results[0](data[0]), results[1](data[0]))


class NoForward(nn.Module):
    @torch.jit.export
    def encode(self, x):
        return x


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda m: jitquant.prepare_jit(Network(), QCONFIGS, inplace=True), ValueError, "jitquant.script"),
        (lambda m: jitquant.convert_jit({"weight": 1}), ValueError, "must be a ScriptModule"),
        (lambda m: jitquant.prepare_jit(script(NoForward()), QCONFIGS), ValueError, "no forward"),
        (lambda m: jitquant.prepare_jit(m, {0: jitquant.default_qconfig}), ValueError, "string"),
        (lambda m: jitquant.quantize_jit(None, QCONFIGS, None, [1]), AssertionError, "run_fn"),
        (lambda m: jitquant.quantize_jit(None, QCONFIGS, feed, []), AssertionError, "run_args"),
        (lambda m: jitquant.convert_jit(m), ValueError, "prepare_jit first"),
        (
            lambda m: jitquant.convert_jit(jitquant.prepare_jit(m, QCONFIGS)),
            ValueError,
            "Nothing was calibrated",
        ),
        (lambda m: jitquant.prepare_jit(jitquant.prepare_jit(m, QCONFIGS), QCONFIGS), ValueError, "already"),
        (lambda m: jitquant.quantize({"weight": 1}), ValueError, "dict"),
        (lambda m: jitquant.quantize("missing.pt"), ValueError, "no model file"),
        (lambda m: jitquant.quantize(m, []), ValueError, "empty"),
        (lambda m: jitquant.quantize(m, [(noise(1), noise(1))]), ValueError, r"forward\(x\).*2 value\(s\)"),
        (lambda m: jitquant.quantize(m, [{"y": noise(1)}]), ValueError, "the keys y"),
        (lambda m: jitquant.quantize(m, images(), target="gpu"), ValueError, "no target 'gpu'"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call(script(Network()))


def test_a_newer_format_is_refused():
    prepared = jitquant.prepare_jit(script(Network()), QCONFIGS)
    prepared._jitquant_manifest = prepared._jitquant_manifest.replace('"format":2', '"format":99', 1)
    with pytest.raises(jitquant.ModelError, match="newer jitquant"):
        jitquant.convert_jit(prepared)


EVERY_ENTRY_POINT = """
import sys, warnings, torch, jitquant
warnings.simplefilter("error")
model = jitquant.load(sys.argv[1])
x = torch.randn(2, 3, 6, 6)
for target in ("auto", "portable", "reference"):
    jitquant.quantize(sys.argv[1], [x], target=target, cost_model=False)
jitquant.quantize_jit(model, {"": jitquant.default_qconfig}, lambda m, x: m(x), [x])
jitquant.quantize_dynamic_jit(model, {"": jitquant.default_dynamic_qconfig})
"""


def test_torchs_deprecation_warnings_do_not_reach_the_user(tmp_path):
    script(Network()).save(tmp_path / "model.pt")
    done = python("-c", EVERY_ENTRY_POINT, tmp_path / "model.pt")
    assert done.returncode == 0 and "deprecat" not in done.stderr, done.stderr
