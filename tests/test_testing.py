import runpy
from collections import OrderedDict
from typing import NamedTuple

import pytest
import torch
from networks import cnn, mlp, tagger
from support import EVERY_LAYER, STATIC_INPUTS, batch_norm, reload, samples, script
from torch import nn
from transformers_by_hand import WIDTH, Bert

import jitquant
from jitquant import Rule, passes, testing
from jitquant.passes import torchscript
from jitquant.passes.targets import server


def portable(model, inputs):
    return jitquant.quantize(model, inputs, target="portable", cost_model=False, **STATIC_INPUTS)


def test_a_quantized_graph_shows_no_qparams():
    testing.assert_graph(
        jitquant.quantize(mlp(), samples(2, 16), target="reference", cost_model=False, **STATIC_INPUTS),
        """\
forward(%0):
  %1 = aten::quantize_per_tensor(%0, <scale>, <zero_point>, 13)
  %2 = aten::dequantize(%1)
  %3 = aten::dequantize(qint8[32, 16])
  %4 = aten::linear(%2, %3, float32[32])
  %5 = aten::relu(%4)
  %6 = aten::quantize_per_tensor(%5, <scale>, <zero_point>, 13)
  %7 = aten::dequantize(%6)
  %8 = aten::dequantize(qint8[4, 32])
  %9 = aten::linear(%7, %8, float32[4])
  return %9
""",
    )


def test_a_float_graph_shows_module_paths():
    testing.assert_graph(
        mlp(),
        """\
forward(%0):
  %1 = aten::linear(%0, float32[32, 16], float32[32])  # 0
  %2 = aten::relu(%1)  # 1
  %3 = aten::linear(%2, float32[4, 32], float32[4])  # 2
  return %3
""",
    )


@pytest.mark.parametrize("target", ["auto", "portable", "reference"])
def test_text_ignores_weights_data_and_saving(target):
    first = jitquant.quantize(cnn(), samples(1, 3, 8, 8), target=target, cost_model=False)
    second = jitquant.quantize(
        cnn(), [3 * x + 1 for x in samples(1, 3, 8, 8)], target=target, cost_model=False
    )
    assert testing.graph_text(first) == testing.graph_text(reload(second))


class Pair(NamedTuple):
    left: torch.Tensor
    right: torch.Tensor


class Paired(nn.Module):
    def forward(self, x):
        return Pair(x, -x)


def test_text_is_ascii_without_mangled_names():
    named = nn.Sequential()
    named.add_module("größe", nn.ReLU())
    assert testing.graph_text(torchscript.trace(named, torch.ones(1))).isascii()
    named.add_module("höhe", nn.Linear(4, 4))
    assert testing.layer_text(portable(script(named), samples(2, 4))).startswith("h\\xf6he:linear")
    assert "__torch__" not in testing.graph_text(script(Paired()))


def test_a_program_is_left_as_it_was():
    program = passes.flatten(portable(mlp(), samples(2, 16)))
    before = str(program)
    assert "<scale>" in testing.graph_text(program)
    assert str(program) == before


class BasicBlock(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(inputs, outputs, 3, stride, 1), batch_norm(nn.BatchNorm2d, outputs)
        self.conv2, self.bn2 = nn.Conv2d(outputs, outputs, 3, 1, 1), batch_norm(nn.BatchNorm2d, outputs)
        self.downsample = nn.Conv2d(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x):
        return torch.relu(self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x))


def resnet():
    parts = {
        "stem": nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.MaxPool2d(2)),
        "blocks": nn.Sequential(BasicBlock(16, 16, 1), BasicBlock(16, 32, 2)),
        "head": nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10)),
    }
    return script(nn.Sequential(OrderedDict(parts)))


def encoder():
    return torchscript.trace(Bert(is_eager=True).eval(), torch.ones(2, 8, WIDTH))


@pytest.mark.skipif(not server.is_available(), reason="needs oneDNN on x86-64")
def test_the_layers_of_a_resnet():
    config = [Rule(None, path="head.2")]
    testing.assert_layers(
        jitquant.quantize(resnet(), samples(1, 3, 18, 18), target="server", config=config, **EVERY_LAYER),
        """\
stem.0:conv2d + relu  static  onednn::qconv_pointwise
stem.2:max_pool2d  static  aten::maximum
blocks.0.conv1:conv2d + relu  static  onednn::qconv_pointwise
blocks.0.conv2:conv2d + add + relu  static  onednn::qconv2d_pointwise
blocks.1.conv1:conv2d + relu  static  onednn::qconv_pointwise
blocks.1.conv2:conv2d  static  onednn::qconv_pointwise
blocks.1.downsample:conv2d + add + relu  static  onednn::qconv2d_pointwise
head.2:linear  float
""",
    )


def test_the_layers_of_a_transformer(kernel_library):
    options = {"target": "turbo", "cost_model": False, "config": [Rule(None, path="embed")]}
    testing.assert_layers(
        jitquant.quantize(encoder(), samples(2, 8, WIDTH), **options),
        """\
embed:linear  float
q:linear  dynamic-rotated  jitquant_turbo::dynamic_linear
k:linear  merged into q:linear
v:linear  merged into q:linear
attend:eager_attention + matmul + mul + add + softmax + matmul  float  jitquant_turbo::eager_attention_int16
out:linear + add  dynamic-rotated  jitquant_turbo::dynamic_linear
first:layer_norm  float  jitquant_turbo::normalize
up:linear + gelu  dynamic-rotated  jitquant_turbo::linear_block
down:linear + add  dynamic-rotated  jitquant_turbo::linear_block
second:layer_norm  float  jitquant_turbo::normalize
""",
    )


def test_layers_show_the_bits_of_their_weights(kernel_library):
    testing.assert_layers(
        jitquant.quantize(mlp(), target="turbo", cost_model=False, weight_bits=4),
        """\
0:linear + relu  dynamic-rotated, 4-bit weights  jitquant_turbo::linear_block
2:linear  dynamic-rotated  jitquant_turbo::linear_block
""",
    )


@pytest.mark.parametrize(
    "network, shape, target, gain",
    [(resnet, (1, 3, 18, 18), "auto", 3), (encoder, (2, 8, WIDTH), "turbo", torch.logspace(-1, 2, WIDTH))],
)
def test_layers_ignore_weights_data_and_saving(network, shape, target, gain):
    """The uneven gains get the encoder's first layer smoothed."""
    first, second = (
        jitquant.quantize(network(), [each * x for x in samples(*shape)], target=target, **EVERY_LAYER)
        for each in (1, gain)
    )
    assert testing.layer_text(first) == testing.layer_text(reload(second))


def test_a_float_model_has_no_layers_to_pin():
    with pytest.raises(jitquant.ModelError, match="not quantized"):
        testing.layer_text(mlp())


@pytest.mark.parametrize(
    "assertion, line",
    [("assert_graph", "quantized::linear_relu(%"), ("assert_layers", "0:linear + relu  static")],
)
def test_accepting_rewrites_the_literal(assertion, line, tmp_path, monkeypatch):
    source = tmp_path / "pinned.py"
    source.write_text(f'from jitquant import testing\ntesting.{assertion}(model, """old""")\n')
    scope = {"model": portable(mlp(), samples(2, 16))}
    monkeypatch.delenv("EXPECTTEST_ACCEPT", raising=False)
    with pytest.raises(AssertionError, match="EXPECTTEST_ACCEPT"):
        runpy.run_path(str(source), scope)
    with monkeypatch.context() as accepting:
        accepting.setenv("EXPECTTEST_ACCEPT", "1")
        runpy.run_path(str(source), scope)
    assert line in source.read_text()
    runpy.run_path(str(source), scope)


def test_op_counts():
    testing.assert_op_counts(mlp(), {"aten::linear": 2, "aten::conv2d": 0})
    testing.assert_op_counts(tagger(), {"aten::linear": 0, "aten::lstm": 1}, method="encode")
    with pytest.raises(AssertionError, match="2 aten::linear, not 1"):
        testing.assert_op_counts(mlp(), {"aten::linear": 1})
    with pytest.raises(ValueError, match="namespace"):
        testing.assert_op_counts(mlp(), {"linear": 0})


def test_sqnr():
    x = torch.ones(4)
    assert testing.sqnr({"y": x}, {"y": 1.1 * x}) == pytest.approx(20, abs=1e-3)
    testing.assert_sqnr(x, 1.1 * x, at_least=19)
    for bad in (1.2 * x, x * torch.nan, x[:2]):
        with pytest.raises(AssertionError, match="below 19 dB"):
            testing.assert_sqnr(x, bad, at_least=19)
    with pytest.raises(ValueError, match="no SQNR"):
        testing.assert_sqnr(x.long(), 2 * x.long(), at_least=19)
