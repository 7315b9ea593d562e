"""The Hadamard rotation, and weights with MSE-searched qparams."""

import pytest
import torch
from support import sqnr

from jitquant.passes.quant.formats import SEARCHED_INT4, WeightFormat
from jitquant.passes.quant.mse_search import SearchedWeight
from jitquant.passes.quant.rotation import Rotation, rotate
from jitquant.passes.quant.weights import GroupedWeight


@pytest.mark.parametrize("width", [1, 3, 64, 100, 191])
def test_a_rotation_leaves_a_layer_and_its_gram_matrix_as_they_are(width):
    rotation, x, weight = (
        Rotation.smoothed(torch.rand(width) + 0.5),
        torch.randn(9, width),
        torch.randn(5, width),
    )
    turned = rotation.of_rows(x)
    assert sqnr(x @ weight.t(), turned @ rotation.of_weight(weight).t()) > 110
    assert sqnr(turned.t() @ turned, rotation.of_gram(x.t() @ x)) > 110


def test_the_blocks_are_of_64_and_then_of_falling_powers_of_two():
    matrix = rotate(torch.eye(100), *Rotation.plain(100).blocks)
    expected = torch.block_diag(*(torch.full([size, size], size**-0.5) for size in (64, 32, 4)))
    assert torch.allclose(matrix.abs(), expected) and torch.equal(matrix, matrix.t())


def test_a_mean_that_all_features_share_is_spread_too():
    assert Rotation.plain(128).of_rows(torch.ones(128)).abs().max() < 4


def test_searched_qparams_beat_those_that_span_the_extremes():
    weight = torch.randn(40, 100)
    spanning = GroupedWeight.of(weight, WeightFormat(4, 32, symmetric=False), 7)
    searched = SearchedWeight.of(weight, SEARCHED_INT4)
    assert sqnr(weight, searched.dequantize()) > sqnr(weight, spanning.dequantize()) + 0.7
    assert (searched.scale.dtype, searched.scale.shape, int(searched.levels.max())) == (
        torch.bfloat16,
        (40, 4),
        15,
    )


def test_important_columns_are_quantized_best():
    weight, importance = torch.randn(64, 64), torch.tensor([100.0, 1, 1, 1, 1, 1, 1, 1] * 8)
    even, weighted = (
        SearchedWeight.of(weight, SEARCHED_INT4, each).dequantize() for each in (None, importance)
    )
    assert sqnr(weight[:, ::8], weighted[:, ::8]) > sqnr(weight[:, ::8], even[:, ::8]) + 3


@pytest.mark.parametrize("size", [1e-20, 1.0, 1e30])
def test_rows_that_are_zero_constant_or_far_from_zero_survive(size):
    weight = size * torch.stack([torch.zeros(33), torch.full([33], -3.0), 50 + torch.rand(33)])
    restored = SearchedWeight.of(weight, SEARCHED_INT4).dequantize()
    assert not restored[0].any() and torch.allclose(restored[1:], weight[1:], rtol=0.03, atol=0)
