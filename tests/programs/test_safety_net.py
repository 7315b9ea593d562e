"""A broken result is an error that names the op, a poor one is a warning, and results are repeatable."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from sources import convs, define, every_target
from support import noise, reload, samples, script, sqnr
from torch import nn

import jitquant
from jitquant import passes
from jitquant.passes.errors import JitquantWarning, VerificationError
from jitquant.passes.planning.request import Scheme
from jitquant.passes.targets import registry
from jitquant.passes.targets.packing import using_engine
from jitquant.summary import plan_of

IMAGES = (2, 4, 8, 8)


def network():
    first, second = convs(4).values()
    return script(nn.Sequential(first, nn.ReLU(), nn.MaxPool2d(2), second, nn.Flatten(), nn.Linear(64, 8)))


def sabotage(monkeypatch, spoil):
    """Give the portable target a pooling kernel whose result goes through ``spoil``."""
    target = registry.find("portable")
    good = target.kernels["max_pool", Scheme.STATIC]
    bad = dataclasses.replace(good, emit=lambda match: spoil(match.build, good.emit(match)))
    target.kernels = {**target.kernels, ("max_pool", Scheme.STATIC): bad}
    monkeypatch.setattr(registry, "find", lambda name: target)


def test_a_wrong_kernel_is_named(monkeypatch):
    sabotage(monkeypatch, lambda build, y: build.op("aten::transpose.int", y, 1, 2))
    with pytest.raises(VerificationError, match=r"first op to diverge .* is 2:max_pool2d"):
        jitquant.quantize(network(), samples(*IMAGES), cost_model=False)


def test_a_kernel_that_raises_is_named(monkeypatch):
    sabotage(monkeypatch, lambda build, y: build.op("aten::reshape", y, [7]))
    with pytest.raises(VerificationError, match=r"raises at 2:max_pool2d: .*invalid for input"):
        jitquant.quantize(network(), samples(*IMAGES), cost_model=False)


def test_a_broken_float_rewrite_is_an_error(monkeypatch):
    def drop_relu(program):
        for node in program.walk():
            if node.kind == "aten::relu":
                node.replace_with(node.inputs[0])
        return True

    monkeypatch.setitem(passes.PASSES, "canonicalize", passes.Pass("canonicalize", drop_relu))
    with pytest.raises(VerificationError, match="before any op is quantized"):
        jitquant.quantize(
            script(nn.Sequential(nn.Conv2d(4, 4, 1), nn.ReLU())), samples(*IMAGES), cost_model=False
        )


def test_a_poor_result_is_a_warning_that_names_the_worst_layer():
    """One channel of ``b``'s input is a thousand times the others, and ``b`` ignores it."""
    model = define(
        "def forward(self, x):\n  return self.b(torch.sin(self.a(x)) * self.gain)",
        **convs(4),
        gain=torch.tensor([1e3, 1, 1, 1]).view(4, 1, 1),
    )
    model.b.weight.data[:, 0] = 0
    with pytest.warns(JitquantWarning, match=r"lose most are b:conv2d"):
        jitquant.quantize(model, samples(*IMAGES), cost_model=False, skip_passes="protect_ranges")


def test_a_model_that_draws_random_numbers_passes_and_still_draws_them():
    model = define("def forward(self, x):\n  return self.a(x) + 5.0 * torch.randn([8, 8])", **convs(4))
    quantized, x = jitquant.quantize(model, samples(*IMAGES), cost_model=False), noise(*IMAGES)
    assert sqnr(quantized(x), quantized(x)) < 5


@every_target
def test_results_are_repeatable_and_safe_to_call_from_many_threads(target):
    model, inputs = network(), [noise(1 + index % 3, *IMAGES[1:]) for index in range(6)]
    with using_engine(registry.find(target).engine):
        first, second = (
            reload(jitquant.quantize(model, inputs, target=target, cost_model=False)) for _ in "12"
        )
        assert plan_of(first) == plan_of(second)
        expected = [first(x) for x in inputs]
        with ThreadPoolExecutor(8) as pool:
            actual = list(pool.map(second, inputs * 40))
    assert all(map(torch.equal, actual, expected * 40))
