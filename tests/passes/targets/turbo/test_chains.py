"""Convolutions in a row, which take a large image in bands of rows."""

import pytest
import torch
from support import STATIC_INPUTS, noise, samples
from turbo_graphs import assert_same_bits, calls, conv, exported, lowered, overloads, traced

import jitquant
from jitquant.passes.targets.turbo import chains

LARGE = (1, 8, 256, 256)
BLOCK = "y = self.a(x); return y + self.q(F.relu6(self.depthwise(F.relu6(self.p(y)))))"
JOINED = "return self.b(F.relu(self.wide(torch.cat([self.a(x), F.max_pool2d(self.c(x), 3, 1, 1) * 3], {}))))"


def model_of(body):
    return traced(body, depthwise=conv(groups=8))


@pytest.mark.parametrize(
    ("body", "ending"),
    [
        (BLOCK, "quantize convolution convolution_chain"),
        (JOINED.format(1), "max_pool convolution_chain"),
        ("y = self.b(self.a(x)); return self.c(y), self.p(y)", "convolution_chain convolution convolution"),
        ("return self.b(torch.cat([self.a(x), self.c(x)], 2))", "convolution cat convolution"),
    ],
)
def test_a_chain_gives_the_bits_of_its_layers(body, ending, monkeypatch):
    model, data = model_of(body), samples(*LARGE, count=2)
    chained = jitquant.quantize(model, data, target="turbo", **STATIC_INPUTS)
    assert calls(chained).removesuffix(" aten::add").endswith(ending)
    monkeypatch.setattr(chains, "_MIN_BYTES", 2**40)
    separate = jitquant.quantize(model, data, target="turbo", **STATIC_INPUTS)
    assert "chain" not in calls(separate)
    for shape in [(2, 8, 700, 130), (1, 8, 3, 3), (0, 8, 4, 4)]:
        assert_same_bits(chained, separate, noise(*shape))


def test_small_images_get_no_chain():
    assert "chain" not in calls(lowered(model_of(BLOCK)))


@pytest.mark.parametrize("body", [BLOCK, JOINED.format(-3)])
def test_a_chain_is_exported_with_equal_bits(body, tmp_path):
    result = lowered(model_of(body), LARGE)
    module, called = exported(result, samples(2, 8, 6, 6, count=2), tmp_path)
    assert called >= overloads("convolution_chain")
    for shape in [(1, 8, 1, 1), (1, 8, 500, 200)]:
        assert_same_bits(module, result, torch.randn(shape))
