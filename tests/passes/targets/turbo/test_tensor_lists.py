"""Torch empties a list of tensors that it passes to a kernel, so its optimizer must not share one."""

import torch
from support import STATIC_INPUTS, noise, reload, samples
from turbo_graphs import calls, traced

import jitquant
from jitquant.passes import torchscript


def assert_runs_when_optimized(body, shape, op):
    result = jitquant.quantize(traced(body), samples(*shape, count=2), target="turbo", **STATIC_INPUTS)
    assert op in calls(result)
    x = noise(*shape)
    for model in (reload(result), torchscript.freeze(reload(result))):
        for _ in range(4):
            torch.testing.assert_close(model(x), result(x), rtol=0, atol=0)


def test_two_kernels_may_join_the_same_tensors():
    body = "y, z = self.a(x), self.b(x); return self.wide(torch.cat([y, z], 1)), self.c(torch.cat([y, z], 2))"
    assert_runs_when_optimized(body, (1, 8, 6, 6), "cat")


def test_a_frozen_chain_keeps_its_weights():
    assert_runs_when_optimized("return self.c(self.b(self.a(x)))", (1, 8, 256, 256), "convolution_chain")
