"""The predicates on windows, against what a convolution of ones does."""

import itertools

import torch
import torch.nn.functional as F

from jitquant.passes.ops.geometry import Window

WINDOWS = [Window(*axis) for axis in itertools.product(range(1, 5), range(1, 4), range(7), range(1, 5))]


def taps_on_input(window, length):
    """For each window, how many of its taps read the input. None if the input is too short."""
    settings = (window.stride, window.padding, window.dilation)
    try:
        return F.conv1d(torch.ones(1, 1, length), torch.ones(1, 1, window.size), None, *settings)
    except RuntimeError:
        return None


def test_the_least_input_is_the_first_that_torch_takes():
    for window in WINDOWS:
        taken = (length for length in itertools.count(1) if taps_on_input(window, length) is not None)
        assert window.least_input == next(taken), window


def test_a_window_can_miss_the_input_just_if_it_does_at_some_length():
    for window in WINDOWS:
        counts = [taps_on_input(window, window.least_input + more) for more in range(6)]
        assert window.can_miss_input == any(0 in count for count in counts), window
