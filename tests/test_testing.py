import runpy
from typing import NamedTuple

import pytest
import torch
from networks import cnn, mlp, tagger
from support import STATIC_INPUTS, reload, samples, script
from torch import nn

import jitquant
from jitquant import passes, testing
from jitquant.passes import torchscript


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
    assert "__torch__" not in testing.graph_text(script(Paired()))


def test_a_program_is_left_as_it_was():
    program = passes.flatten(portable(mlp(), samples(2, 16)))
    before = str(program)
    assert "<scale>" in testing.graph_text(program)
    assert str(program) == before


def test_accepting_rewrites_the_literal(tmp_path, monkeypatch):
    source = tmp_path / "pinned.py"
    source.write_text('from jitquant.testing import assert_graph\nassert_graph(model, """old""")\n')
    scope = {"model": mlp()}
    monkeypatch.delenv("EXPECTTEST_ACCEPT", raising=False)
    with pytest.raises(AssertionError, match="EXPECTTEST_ACCEPT"):
        runpy.run_path(str(source), scope)
    with monkeypatch.context() as accepting:
        accepting.setenv("EXPECTTEST_ACCEPT", "1")
        runpy.run_path(str(source), scope)
    assert "aten::linear(%0, float32[32, 16]" in source.read_text()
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
