from collections import Counter

import numpy as np
import onnx
import pytest
import torch
from export.onnx_files import in_onnx_runtime
from networks import cnn, mlp, sentences, tagger
from support import needs_engine, noise, samples, script, sqnr
from torch import nn
from torch.jit.mobile import _load_for_lite_interpreter

import jitquant
from jitquant import (
    CalibrationError,
    ConfigError,
    ModelError,
    Rule,
    VerificationError,
    export_mobile,
    export_onnx,
)
from jitquant.export import onnx as onnx_export
from jitquant.passes.backend.packing import using_engine
from jitquant.passes.quant.weight_limits import pair_bound

pytestmark = [needs_engine("qnnpack"), pytest.mark.filterwarnings("ignore:(?i).*lite interpreter")]


@pytest.fixture
def phone():
    with using_engine("qnnpack"):
        yield lambda path: _load_for_lite_interpreter(str(path))


@pytest.mark.parametrize("target", ["qnnpack", "portable"])
@pytest.mark.parametrize("format", ["zip", "flatbuffer"])
def test_a_cnn_runs_on_a_phone(target, format, phone, tmp_path):
    model, inputs, path = cnn(), samples(1, 3, 8, 8), tmp_path / "m.ptl"
    quantized = jitquant.quantize(model, inputs, target=target, cost_model=False)
    report = export_mobile(quantized, path, inputs, format=format, bundle_inputs=True)
    assert (path.read_bytes()[4:8] == b"PTMF") == (format == "flatbuffer")
    assert {"quantized::conv2d_relu.new", "aten::softmax.int"} <= set(report.operators)
    lite = phone(path)
    assert sqnr(model(inputs[5]), lite(inputs[5])) > 30
    torch.testing.assert_close(lite.run_method("get_all_bundled_inputs"), [(x,) for x in inputs[:4]])
    assert not hasattr(quantized, "get_all_bundled_inputs")


def test_methods_are_exported_or_left_out(phone, tmp_path):
    model, inputs, path = tagger(), sentences(), tmp_path / "m.ptl"
    quantized = jitquant.quantize(model, target="qnnpack", cost_model=False)
    named = [{"mask": mask, "tokens": tokens} for tokens, mask in inputs]
    assert set(export_mobile(quantized, path, named).methods) == {"forward", "encode"}
    tokens = inputs[0][0]
    assert sqnr(model.encode(tokens), phone(path).run_method("encode", tokens)) > 25
    report = export_mobile(quantized, path, {"encode": [tokens]}, methods=["encode"])
    assert "quantized::linear_dynamic" in report.operators
    assert set(report.operators) < set(export_mobile(quantized, path, named).operators)
    with pytest.raises(ConfigError, match="not among the methods"):
        export_mobile(quantized, path, inputs, methods=["encode"])


def test_a_float_model_is_cleaned_up(phone, tmp_path):
    model, x = script(nn.Sequential(cnn(), nn.Dropout())), noise(1, 3, 8, 8)
    report = export_mobile(model, tmp_path / "m.ptl", [x])
    assert not {"aten::batch_norm", "aten::dropout"} & set(report.operators)
    assert sqnr(model(x), phone(tmp_path / "m.ptl")(x)) > 80


@needs_engine("fbgemm")
def test_a_server_model_is_refused_with_the_remedy(tmp_path):
    inputs = samples(1, 16)
    for target in ("auto", "fbgemm"):
        quantized = jitquant.quantize(mlp(), inputs, target=target, cost_model=False)
        with pytest.raises(ModelError, match=r"phone cannot run.*--target qnnpack"):
            export_mobile(quantized, tmp_path / "m.ptl", inputs)
    assert not list(tmp_path.iterdir())


class Noisy(nn.Module):
    def forward(self, x):
        return x + torch.randn_like(x)


def test_a_phone_file_that_differs_is_not_kept(tmp_path):
    (tmp_path / "m.ptl").write_text("earlier")
    with pytest.raises(VerificationError, match="other results"):
        export_mobile(Noisy(), tmp_path / "m.ptl", samples(4))
    with pytest.raises(CalibrationError, match="no inputs"):
        export_mobile(Noisy(), tmp_path / "m.ptl", [])
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


def reference(model, inputs, **options):
    return jitquant.quantize(model, inputs, target="reference", cost_model=False, **options)


def integer_weights(path):
    arrays = map(onnx.numpy_helper.to_array, onnx.load(path).graph.initializer)
    return sorted(array.size for array in arrays if array.dtype == np.int8 and array.ndim > 1)


def test_onnx_holds_qdq_and_integer_weights(tmp_path):
    model, path = cnn(), tmp_path / "m.onnx"
    inputs = samples(1, 3, 8, 8, count=2) + samples(1, 3, 6, 8)
    report = export_onnx(reference(model, inputs), path, inputs)
    assert (report.inputs, report.outputs) == (("image",), ("output",))
    onnx.checker.check_model(path, full_check=True)
    kinds = Counter(node.op_type for node in onnx.load(path).graph.node)
    assert kinds["QuantizeLinear"] >= 5 and kinds["DequantizeLinear"] == kinds["QuantizeLinear"] + 3
    assert integer_weights(path) == [40, 216, 576]
    x = noise(3, 3, 10, 8)
    assert sqnr([model(x)], in_onnx_runtime(path, image=x)) > 30


class Pairwise(nn.Module):
    def __init__(self):
        super().__init__()
        self.wide, self.narrow = nn.Linear(16, 32), nn.Linear(32, 8)

    def forward(self, a, b):
        y = self.narrow(self.wide(a).relu()) * b
        return y, y.argmax(-1)


def test_onnx_with_several_inputs_and_a_dynamic_layer(tmp_path):
    model, path = script(Pairwise()), tmp_path / "m.onnx"
    inputs = [(noise(1, 5, 16), noise(1, 5, 8)) for _ in range(8)]
    export_onnx(reference(model, inputs, config=[Rule("dynamic", path="narrow")]), path, inputs)
    assert integer_weights(path) == [256, 512]
    a, b = inputs[-1]
    y, top = in_onnx_runtime(path, a=a, b=b)
    assert sqnr(model(a, b)[0], y) > 30
    assert torch.equal(top, y.argmax(-1))


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.up = nn.Conv2d(3, 8, 3), nn.ConvTranspose2d(8, 4, 2, stride=2)

    def forward(self, x):
        y = self.down(x)
        return {"learned": self.up(y), "plain": nn.functional.interpolate(y, scale_factor=2.0)}


def test_onnx_with_upsampling_and_a_dict_result(tmp_path):
    model, path, inputs = script(Decoder()), tmp_path / "m.onnx", samples(1, 3, 8, 8)
    assert export_onnx(reference(model, inputs), path, inputs).outputs == ("output_0", "output_1")
    assert integer_weights(path) == [128, 216]
    assert sqnr(list(model(inputs[0]).values()), in_onnx_runtime(path, x=inputs[0])) > 30


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.squeeze, self.excite = nn.Conv2d(3, 16, 3), nn.Conv2d(16, 4, 1), nn.Conv2d(4, 16, 1)

    def forward(self, x):
        y = self.conv(x)
        gate = self.excite(nn.functional.silu(self.squeeze(nn.functional.adaptive_avg_pool2d(y, 1))))
        return (y * gate.sigmoid()).unflatten(1, [4, 4]).flatten(-2)


def test_onnx_with_reshapes_takes_any_batch(tmp_path):
    model, path, inputs = script(Gated()), tmp_path / "m.onnx", samples(1, 3, 8, 8)
    export_onnx(reference(model, inputs), path, inputs)
    x = noise(3, 3, 8, 8)
    assert sqnr([model(x)], in_onnx_runtime(path, x=x)) > 30


def test_onnx_weights_cannot_saturate_on_a_cpu_without_vnni(tmp_path):
    inputs = samples(1, 3, 8, 8)
    export_onnx(reference(cnn(), inputs), tmp_path / "m.onnx", inputs)
    arrays = map(onnx.numpy_helper.to_array, onnx.load(tmp_path / "m.onnx").graph.initializer)
    bounds = [pair_bound(torch.tensor(array).float()).max() for array in arrays if array.ndim == 4]
    assert len(bounds) == 2 and max(bounds) <= 128


class Unconvertible(nn.Linear):
    def forward(self, x):
        return torch.special.i0e(nn.functional.linear(x, self.weight))


def test_an_op_that_onnx_lacks_is_named_and_nothing_is_printed(tmp_path, capfd):
    inputs = samples(1, 16)
    with pytest.raises(ModelError, match="special_i0e"):
        export_onnx(reference(Unconvertible(16, 16), inputs), tmp_path / "m.onnx", inputs)
    assert capfd.readouterr().out == ""


def test_onnx_refuses_what_is_no_reference_graph(tmp_path):
    model, inputs = mlp(), samples(1, 16)
    lowered = jitquant.quantize(model, inputs, cost_model=False)
    for unfit in (model, lowered):
        with pytest.raises(ModelError, match=r"jitquant quantize FLOAT\.pt"):
            export_onnx(unfit, tmp_path / "m.onnx", inputs)
    assert not list(tmp_path.iterdir())


def test_an_onnx_file_that_differs_is_not_kept(tmp_path, monkeypatch):
    def spoil(onnx, graph, weights):
        next(node for node in graph.node if node.op_type == "Relu").op_type = "Abs"

    monkeypatch.setattr(onnx_export, "store_as_integers", spoil)
    inputs = samples(4, 16)
    with pytest.raises(VerificationError, match="other results"):
        export_onnx(reference(mlp(), inputs), tmp_path / "m.onnx", inputs)
    assert not list(tmp_path.iterdir())


class Encoder(nn.Module):
    def __init__(self, nested):
        super().__init__()
        layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
        self.first, self.layers = (
            nn.Linear(16, 16),
            nn.TransformerEncoder(layer, 2, enable_nested_tensor=nested),
        )

    def forward(self, x, padding):
        return self.layers(self.first(x), src_key_padding_mask=padding)


class CrossAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(16, 2, batch_first=True)

    def forward(self, x, padding):
        return self.attention(x[:, :2], x, x, key_padding_mask=padding)[0]


def padded(width, *lengths):
    return noise(len(lengths), width, 16), torch.arange(width) >= torch.tensor(lengths)[:, None]


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("make", [lambda: Encoder(True), lambda: Encoder(False), CrossAttention])
@torch.no_grad()
def test_onnx_with_a_padding_mask(make, tmp_path):
    model, inputs = make().eval(), [padded(8, 8, 5), padded(6, 6, 2), padded(8, 1, 8)]
    export_onnx(reference(model, inputs), tmp_path / "m.onnx", inputs)
    x, padding = padded(11, 4, 11, 7)
    with_a_gap = padding.clone()
    with_a_gap[1, 2] = True
    for mask in (padding, with_a_gap):
        assert sqnr([model(x, mask)], in_onnx_runtime(tmp_path / "m.onnx", x=x, padding=mask)) > 25


class Squeezing(nn.Linear):
    def forward(self, x):
        y = nn.functional.linear(x, self.weight).squeeze(0)
        return y if y.dim() == 2 else -y


def test_onnx_does_not_fix_a_rank_that_depends_on_the_batch(tmp_path):
    """With the branch that these samples take, the file would pass its check and be wrong at batch 1."""
    model, inputs, path = Squeezing(16, 16), samples(2, 16), tmp_path / "m.onnx"
    with pytest.warns(jitquant.JitquantWarning, match="takes only the samples' size"):
        export_onnx(reference(model, inputs), path, inputs)
    assert sqnr([model(inputs[0])], in_onnx_runtime(path, x=inputs[0])) > 30
    with pytest.raises(Exception, match="invalid dimensions"):
        in_onnx_runtime(path, x=noise(1, 16))


def test_onnx_of_a_result_that_stayed_float(tmp_path):
    model, inputs = mlp(), samples(1, 16)
    result = jitquant.quantize(model, inputs, target="reference", config=[Rule(None)])
    with pytest.warns(jitquant.JitquantWarning, match="all float"):
        export_onnx(result, tmp_path / "m.onnx", inputs)
    assert sqnr([model(inputs[0])], in_onnx_runtime(tmp_path / "m.onnx", input=inputs[0])) > 100
