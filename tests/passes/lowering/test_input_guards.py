"""NaN, infinity and tensors on other devices never give plausible numbers."""

import contextlib
import math

import pytest
import torch
from support import drop_in, needs_engine, noise, ops, reload, samples, script
from torch import nn

import jitquant
from jitquant import Rule

SERVER = pytest.param("server", marks=needs_engine("x86"))
ERRORS = (RuntimeError, torch.jit.Error)


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = (nn.Conv2d(4, 4, 3, padding=1) for _ in range(3))
        self.d, self.e, self.gru = nn.Linear(64, 64), nn.Linear(64, 4), nn.GRU(64, 4)

    def forward(self, image, other, rows, sequence):
        y = self.c(self.b(self.a(image).relu()) + other).relu()
        return y, self.e(self.d(rows).tanh()), self.gru(sequence)[0]


def arguments():
    return noise(2, 4, 6, 6), noise(2, 4, 6, 6), noise(2, 64), noise(3, 2, 64)


@pytest.mark.parametrize("target", [SERVER, "turbo", "portable", "reference"])
@pytest.mark.parametrize("use", ["auto", "static", "without data"])
def test_one_value_that_is_not_finite_gives_nan_or_an_error(target, use):
    model, data = script(TwoInputs()), None if use == "without data" else [arguments() for _ in range(4)]
    config = [Rule(use, op="conv"), Rule(use, op="linear")] if data else []
    result = reload(
        jitquant.quantize(model, data, target=target, config=config, cost_model=False, repair=False)
    )
    assert all(y.isfinite().all() for y in result(*arguments()))
    for position, output in enumerate((0, 0, 1, 2)):
        for value in (math.nan, math.inf, -math.inf):
            given = arguments()
            given[position].view(-1)[5] = value
            with contextlib.suppress(*ERRORS):
                assert not result(*given)[output].isfinite().all()


def chain():
    return script(nn.Sequential(*(part for _ in range(3) for part in (nn.Conv2d(8, 8, 1), nn.ReLU()))))


def test_a_chain_is_checked_once_and_the_error_names_the_cause():
    result = jitquant.quantize(chain(), samples(1, 8, 4, 4), target="portable", cost_model=False)
    assert ops(result)["aten::isfinite"] == ops(result)["prim::is_cpu"] == 1
    with pytest.raises(ERRORS, match="NaN or infinity"):
        result(torch.full((1, 8, 4, 4), math.nan))


def test_the_drop_in_functions_add_no_check():
    counts = ops(drop_in(chain(), samples(1, 8, 4, 4)))
    assert not counts["aten::isfinite"] and not counts["prim::is_cpu"]


@pytest.mark.parametrize("target", [SERVER, "turbo", "portable"])
@pytest.mark.parametrize("use", ["auto", "static", "dynamic-per-sample"])
@pytest.mark.parametrize("layer", [nn.Conv2d(8, 8, 1), nn.Linear(8, 8)])
def test_a_tensor_on_another_device_is_an_error(target, use, layer):
    if (target, use, type(layer)) == ("portable", "dynamic-per-sample", nn.Conv2d):
        pytest.skip("the engines have no such kernel")
    model, data = script(nn.Sequential(layer, nn.ReLU())), samples(1, 8, 8, 8, count=2)
    result = jitquant.quantize(model, data, target=target, config=[Rule(use)], cost_model=False, repair=False)
    with pytest.raises(ERRORS, match="another device"):
        result(data[0].to("meta"))
