import math

import torch

from jitquant.passes.measure.noise import Noise


def test_noise_adds_up_over_the_finite_values_that_were_expected():
    first = Noise.between(torch.tensor([3.0, math.inf]), torch.tensor([4.0, 0.0]))
    lost = Noise.between(torch.tensor([-2.0]), None)
    assert first + lost + Noise.between(torch.empty(0), None) == Noise(signal=13, noise=5, largest=2)


def test_a_value_that_is_no_longer_finite_is_infinitely_wrong():
    for value in (math.nan, math.inf, -math.inf):
        noise = Noise.between(torch.ones(1), torch.tensor([value]))
        assert (noise.sqnr, noise.largest) == (-math.inf, math.inf)
