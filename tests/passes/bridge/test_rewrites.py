"""The C++ rewrites, on graphs as other tools leave them."""

import subprocess
import sys

import pytest
import torch
from support import ROOT, after, noise, ops, python, reload, script
from torch import nn
from torch.ao.nn import quantized

import jitquant
from jitquant import passes
from jitquant.passes.bridge import build
from jitquant.passes.lowering.leftovers import has_leftovers
from jitquant.testing import assert_graph


def rewritten(module, name, *inputs):
    """The rewritten module, which must compute exactly what the original does."""
    model = reload(script(module))
    result = passes.run_on_module(model, ["freeze", name])
    torch.testing.assert_close(
        *(m(*(x.clone() for x in inputs)) for m in (reload(result), model)), rtol=0, atol=0
    )
    frozen = after(model, "freeze")
    assert has_leftovers(frozen) or ops(result) == ops(frozen.to_module())
    return result


def test_the_extension_loads():
    assert build.load() is not None


class Requantized(nn.Module):
    def __init__(self, scale=0.1, zero_point=60, writes=False):
        super().__init__()
        self.scale, self.zero_point, self.writes = scale, zero_point, writes

    def forward(self, x):
        floats = torch.quantize_per_tensor(x, 0.1, 60, torch.quint8).flatten().dequantize()
        if self.writes:
            floats[0] = 1.0
        return torch.quantize_per_tensor(floats, self.scale, self.zero_point, torch.quint8).int_repr()


def test_cancel_requantization_fires():
    assert_graph(
        rewritten(Requantized(), "cancel_requantization", noise(2, 3)),
        """\
forward(%0):
  %1 = aten::quantize_per_tensor(%0, <scale>, <zero_point>, 13)
  %2 = aten::flatten(%1, 0, -1)
  %3 = aten::int_repr(%2)
  return %3
""",
    )


@pytest.mark.parametrize("difference", [{"scale": 0.2}, {"zero_point": 3}, {"writes": True}])
def test_cancel_requantization_must_not_fire(difference):
    result = rewritten(Requantized(**difference), "cancel_requantization", noise(2, 3))
    assert ops(result)["aten::quantize_per_tensor"] == 2


class Rectified(nn.Module):
    def __init__(self, use=""):
        super().__init__()
        self.use = use
        self.linear = quantized.Linear(3, 3)
        weight = torch.quantize_per_tensor(torch.randn(3, 3), 0.05, 0, torch.qint8)
        self.linear.set_weight_bias(weight, torch.randn(3))
        self.linear.scale, self.linear.zero_point = 0.1, 60

    def forward(self, x):
        qvalues = torch.quantize_per_tensor(x, 0.05, 60, torch.quint8)
        y = self.linear(qvalues)
        result = torch.relu(y).dequantize()
        if self.use == "result":
            result = result + y.dequantize()
        if self.use == "weight":
            result = result + self.linear(qvalues).dequantize()
        return result


def test_fuse_relu_fires(engine):
    assert_graph(
        rewritten(Rectified(), "fuse_relu", noise(4, 3)),
        """\
forward(%0):
  %1 = aten::quantize_per_tensor(%0, <scale>, <zero_point>, 13)
  %2 = quantized::linear_relu(%1, <packed>, <scale>, <zero_point>)
  %3 = aten::dequantize(%2)
  return %3
""",
    )


@pytest.mark.parametrize("use", ["result", "weight"])
def test_fuse_relu_must_not_fire(use, engine):
    assert ops(rewritten(Rectified(use), "fuse_relu", noise(4, 3)))["aten::relu"] == 1


class Copied(nn.Module):
    def __init__(self, use=""):
        super().__init__()
        self.use = use

    def forward(self, x):
        copy = x.t().clone()
        if self.use == "write to the source":
            x.add_(1)
        if self.use == "write to the copy":
            copy.add_(1)
        if self.use == "return":
            return copy, x
        return (copy * 2).contiguous().contiguous(), x


def test_remove_copies_fires():
    assert_graph(
        rewritten(Copied(), "remove_copies", noise(2, 3)),
        """\
forward(%0):
  %1 = aten::t(%0)
  %2 = aten::mul(%1, 2)
  %3 = aten::contiguous(%2, 0)
  %4: Tuple[Tensor, Tensor] = prim::TupleConstruct(%3, %0)
  return %4
""",
    )


@pytest.mark.parametrize("use", ["write to the source", "write to the copy", "return"])
def test_remove_copies_must_not_fire(use):
    assert ops(rewritten(Copied(use), "remove_copies", noise(2, 3)))["aten::clone"] == 1


QUANTIZE_TWICE = """
import torch, jitquant
model, x = torch.nn.Linear(8, 8), torch.randn(4, 8)
for _ in range(2):
    result = jitquant.quantize_dynamic_jit(model, {"": jitquant.default_dynamic_qconfig})
    assert (result(x) - model(x)).abs().max() < 0.1
"""


def test_without_a_compiler_the_result_is_right_and_one_warning_says_so(tmp_path):
    done = python("-W", "always", "-c", QUANTIZE_TWICE, CXX="no-such-compiler", JITQUANT_CACHE=str(tmp_path))
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("JitquantWarning: ") == 1 and "C++ rewrites were skipped" in done.stderr


@pytest.mark.parametrize("target", ["auto", "portable"])
def test_quantize_asks_for_the_extension_only_where_a_rewrite_may_fire(target, monkeypatch):
    loads, load = [], build.load
    monkeypatch.setattr(build, "load", lambda: loads.append(1) or load())
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(32, 8), nn.ReLU())
    jitquant.quantize(model, [noise(4, 3, 4, 4)], target=target, cost_model=False)
    assert not loads
    assert ops(jitquant.quantize(Copied(), target=target))["aten::clone"] == 0 and loads


def test_concurrent_first_uses_build_once(tmp_path, monkeypatch):
    # A compiler that takes its time, and then hands over the real build.
    compiler = tmp_path / "compiler"
    compiler.write_text(
        f'#!/bin/sh\nsleep 2\nwhile [ "$1" != -o ]; do shift; done\ncp "{build.load().__file__}" "$2"\n'
    )
    compiler.chmod(0o755)
    for name, value in {"CXX": compiler, "JITQUANT_CACHE": tmp_path / "cache", "PYTHONPATH": ROOT}.items():
        monkeypatch.setenv(name, str(value))
    code = "from jitquant.passes.bridge import build; assert build.load()"
    processes = [
        subprocess.Popen([sys.executable, "-c", code], stderr=subprocess.PIPE, text=True) for _ in range(2)
    ]
    said = "".join(process.communicate()[1] for process in processes)
    assert [process.returncode for process in processes] == [0, 0], said
    assert said.count("building the C++ rewrites") == 1


def test_a_build_is_tied_to_torchs_version(monkeypatch):
    name = build.file_name()
    monkeypatch.setattr(torch, "__version__", "0.0.1")
    assert build.file_name() != name
