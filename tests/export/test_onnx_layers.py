"""Dynamic layers, embeddings and attention in ONNX files."""

import math

import pytest
import torch
import torch.nn.functional as F
from export.onnx_files import in_onnx_runtime, input_shapes, kernels, matrices, reference
from support import noise, script, sqnr
from torch import Tensor, nn
from transformers_by_hand import WIDTH, Bert

import jitquant
from jitquant import Rule, export_onnx
from jitquant.export.onnx import settings_for_onnx
from jitquant.observers import MinMaxDynamicQuantObserver

PER_ROW = [Rule("dynamic-per-row", op="linear")]


class Encoder(nn.Module):
    def __init__(self, is_eager):
        super().__init__()
        self.table, self.block = nn.Embedding(100, WIDTH), Bert(is_eager)

    def forward(self, tokens):
        return self.block(self.table(tokens))


@pytest.mark.parametrize("is_eager", [True, False])
def test_a_transformer_runs_in_integers_at_any_shape(is_eager, tmp_path):
    inputs, path = [torch.randint(100, (1, 8))], tmp_path / "m.onnx"
    model = script(Encoder(is_eager))
    result = jitquant.quantize(model, **settings_for_onnx({"config": PER_ROW, "repair": False}))
    export_onnx(result, path, inputs)
    assert {dtype for dtype, _ in matrices(path)} == {"int8", "uint8"}
    fused = kernels(path)
    # The queries, keys and values share one quantized input, and only attention multiplies floats.
    assert (fused["MatMulIntegerToFloat"], fused["QuantizeLinear"]) == (7, 5)
    assert fused["MatMul"] + fused["FusedMatMul"] == 2 and not fused["IsNaN"]
    assert input_shapes(path) == {"tokens": [None, None]}
    tokens = torch.randint(100, (3, 13))
    actual = in_onnx_runtime(path, tokens=tokens)
    assert sqnr([result(tokens)], actual) > 45 and sqnr([model(tokens)], actual) > 33


@pytest.mark.parametrize("before", [nn.Identity(), nn.LayerNorm(32, eps=1e-12)], ids=["any", "centred"])
def test_an_outlier_row_does_not_hurt_the_others(before, tmp_path):
    model, path = script(nn.Sequential(before, nn.Linear(32, 16, bias=False))), tmp_path / "m.onnx"
    export_onnx(reference(model, config=PER_ROW), path, [noise(2, 32)])
    x = (noise(4, 32) + 1) * torch.tensor([[1e4], [1.0], [1e-4], [0.0]])
    (y,) = in_onnx_runtime(path, input=x)
    assert all(sqnr(model(x)[row], y[row]) > 35 for row in range(3))
    assert y[3].abs().max() < 1e-20


FULL_RANGE = jitquant.QConfig(
    MinMaxDynamicQuantObserver.with_args(reduce_range=False), jitquant.per_channel_dynamic_qconfig.weight
)


@pytest.mark.parametrize(
    ("use", "dtype"), [("dynamic", "int8"), (jitquant.default_dynamic_qconfig, "int8"), (FULL_RANGE, "uint8")]
)
def test_one_range_for_a_tensor_cannot_saturate(use, dtype, tmp_path):
    layer, path, x = nn.Linear(32, 16), tmp_path / "m.onnx", noise(4, 32).abs() + 4
    nn.init.uniform_(layer.weight, 0.8, 1.0)
    result = reference(script(layer), config=[Rule(use)])
    export_onnx(result, path, [x])
    assert kernels(path)["MatMulIntegerToFloat"] == 1 and matrices(path) == [(dtype, 512)]
    assert sqnr([result(x - 5)], in_onnx_runtime(path, input=x - 5)) > 60
    assert sqnr([layer(x)], in_onnx_runtime(path, input=x)) > 40


class Shared(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.exact, self.layer = nn.Embedding(50, 16), nn.Embedding(50, 16), nn.Linear(16, 16)
        self.bags = nn.EmbeddingBag(40, 16)
        with torch.no_grad():
            self.table.weight[0], self.table.weight[1] = 0.0, self.table.weight[1] + 100

    def forward(self, a, b):
        x = self.table(a) + self.exact(b) + self.bags(b % 40).unsqueeze(1)
        return x, self.layer(self.layer(self.table(b)))


@pytest.mark.parametrize("bits", [8, 4])
def test_quantized_embeddings_are_bytes_and_stored_once(bits, tmp_path):
    rules = [*PER_ROW, Rule("weight-only", path="table", bits=bits), Rule(None, path="exact")]
    result, path = reference(script(Shared()), config=rules), tmp_path / "m.onnx"
    a, b = torch.arange(50).view(5, 10), torch.randint(50, (5, 10))
    export_onnx(result, path, [(a[:2], b[:2])])
    assert matrices(path) == [("float32", 800), ("int8", 256), ("uint8", 640), ("uint8", 800)]
    torch.testing.assert_close(in_onnx_runtime(path, a=a, b=b)[0], result(a, b)[0], atol=1e-4, rtol=0)


class Masked(nn.Linear):
    def forward(self, x: Tensor, mask: Tensor):
        y = F.linear(x, self.weight)
        return F.scaled_dot_product_attention(y, x, x, mask)


@pytest.mark.parametrize("is_boolean", [True, False])
def test_a_query_that_sees_no_key_gives_zeros(is_boolean, tmp_path):
    model, path, x = script(Masked(8, 8)), tmp_path / "m.onnx", noise(1, 2, 5, 8)
    visible = torch.ones(5, 5, dtype=torch.bool).tril(-1)
    mask = visible if is_boolean else noise(5, 5).masked_fill(~visible, -math.inf)
    export_onnx(reference(model, config=PER_ROW), path, [(x, mask)])
    (y,) = in_onnx_runtime(path, x=x, mask=mask)
    assert sqnr(model(x, mask), y) > 40 and not y[:, :, 0].any()


class Packed(nn.Linear):
    """Numbers the sequences that are packed into a row, as transformers' causal mask does."""

    def forward(self, x: Tensor, places: Tensor):
        starts = torch.diff(places, prepend=places[:, :1] - 1) != 1
        return F.linear(x, self.weight), starts.cumsum(-1)


def test_the_ops_of_a_causal_mask_are_exported(tmp_path):
    path, x, places = tmp_path / "m.onnx", noise(2, 8), torch.tensor([[0, 1, 2, 0, 1, 0]])
    export_onnx(reference(script(Packed(8, 8))), path, [(x, places[:, :4])])
    assert in_onnx_runtime(path, x=x, places=places)[1].tolist() == [[0, 0, 0, 1, 1, 2]]
