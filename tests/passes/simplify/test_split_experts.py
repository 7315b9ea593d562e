"""A grouped matmul by stacked weights becomes a linear layer for each expert."""

import pytest
import torch
from export.pt2_files import loaded
from sources import define
from support import noise, sqnr

import jitquant
from jitquant.passes import pipelines, run_on_module

SOURCE = "def forward(self, x, ends):\n  return torch._grouped_mm(x, self.experts.transpose(1, 2), ends)"


def mixture():
    return define(SOURCE, experts=torch.nn.Parameter(noise(3, 48, 64)))


def routed(*ends):
    return noise(ends[-1], 64), torch.tensor(ends, dtype=torch.int32)


@pytest.mark.parametrize("ends", [(2, 5, 9), (0, 4, 4), (0, 0, 0)])
def test_the_layers_give_what_the_grouped_matmul_does(ends):
    model, inputs = mixture(), routed(*ends)
    split = run_on_module(model, pipelines.SIMPLIFY)
    assert str(split.graph).count("aten::linear") == 3
    torch.testing.assert_close(split(*inputs), model(*inputs))


def test_an_expert_that_calibration_hardly_ran_gets_no_fixed_range():
    model, x = mixture(), routed(9, 18, 27)
    samples = [(noise(3, 64).sign(), torch.tensor([1, 2, 3], dtype=torch.int32))]
    result = jitquant.quantize(model, samples, cost_model=False, repair=False, skip_passes=["protect_inputs"])
    assert 30 < sqnr(model(*x), result(*x)) < 60


@pytest.mark.usefixtures("kernel_library")
@pytest.mark.filterwarnings(r"ignore:The .pt2 file refuses some sizes.*int32\[5\]")
@pytest.mark.parametrize("target", ["reference", "turbo"])
def test_an_exported_mixture_takes_another_routing(target, tmp_path):
    model, other = mixture(), routed(0, 7, 9)
    result = jitquant.quantize(model, target=target, cost_model=False)
    assert sqnr(model(*other), loaded(result, [routed(2, 5, 9)], tmp_path)(*other)) > 30
