"""What the server target fuses, and which ops are left."""

import pytest
import torch
import torch.nn.functional as F
from networks import LargeAndSmall
from server_models import CONV, STATIC, SUM, Residual, conv, lowered
from support import EVERY_LAYER, batch_norm, noise, ops, samples, script
from torch import nn

import jitquant
from jitquant import Rule
from jitquant.passes.targets import server
from jitquant.reports.summary import plan_of
from jitquant.testing import assert_graph

pytestmark = pytest.mark.skipif(not server.is_available(), reason="needs oneDNN on x86-64")


def test_a_residual_block():
    assert_graph(
        lowered(Residual(), samples(2, 3, 8, 8)),
        """\
forward(%0):
  %1 = aten::contiguous(%0, 2)
  %2 = aten::add(float32[], %1, <float>)
  %3 = aten::clamp_(%2, 0, 255)
  %4 = aten::to(%3, 2, False, False, None)
  %5 = aten::to(%4, 0, False, False, None)
  %6 = aten::constant_pad_nd(%5, [1, 1, 1, 1], <level>)
  %7 = onednn::qconv_pointwise(%6, <scale>, <zero_point>, <packed>, float32[8], int64[8], float32[8], [1, 1], [0, 0], [1, 1], 1, <scale>, <zero_point>, None, 'none', [], '')
  %8 = aten::slice(%7, -2, 0, -1, 2)
  %9 = aten::slice(%7, -2, 1, None, 2)
  %10 = aten::maximum(%8, %9)
  %11 = aten::slice(%10, -1, 0, -1, 2)
  %12 = aten::slice(%10, -1, 1, None, 2)
  %13 = aten::maximum(%11, %12)
  %14 = onednn::qconv_pointwise(%13, <scale>, <zero_point>, <packed>, float32[8], int64[8], float32[8], [1, 1], [1, 1], [1, 1], 1, <scale>, <zero_point>, None, 'none', [], '')
  %15 = aten::contiguous(%13, 2)
  %16 = onednn::qconv2d_pointwise(%14, <scale>, <zero_point>, <packed>, float32[8], int64[8], %15, float32[8], [1, 1], [1, 1], [1, 1], 1, <scale>, <zero_point>, None, <scale>, <zero_point>, 'sum', 1.0, 'none', [], '')
  %17 = aten::to(%16, 6, False, False, None)
  %18 = aten::mul_(%17, <float>)
  %19 = aten::mean(%18, [2, 3], False, None)
  return %19
""",
    )


def test_a_residual_is_overwritten_only_when_it_is_dead():
    def sums_into_a_copy(**options):
        result = lowered(Residual(**options), samples(2, 3, 9, 9))
        [total] = result.graph.findAllNodes(SUM)
        return any(value.node().kind() == "aten::clone" for value in total.inputs())

    assert not sums_into_a_copy(stride=2)
    assert sums_into_a_copy(later=True)


class Broadcast(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = conv(3, 4), nn.Conv2d(3, 4, 3)

    def forward(self, x):
        return self.a(x) + self.b(x)


def test_a_sum_needs_shapes_that_are_equal_for_every_input():
    assert not ops(lowered(Broadcast(), samples(2, 3, 3, 3)))[SUM]


@pytest.mark.parametrize(
    "activation", [nn.ReLU, nn.ReLU6, nn.Hardswish, nn.SiLU, lambda: nn.Hardtanh(-0.3, 0.4)]
)
def test_activations_are_post_ops(activation):
    model = nn.Sequential(conv(3, 8), activation(), conv(8, 8, groups=8), activation())
    result = lowered(model, samples(2, 3, 6, 6))
    assert [len(d.fused) for d in plan_of(result).quantized()] == [1, 1]
    assert (ops(result)[CONV], ops(result)["aten::to"]) == (2, 2)


@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_gelu_is_a_post_op(approximate):
    model = nn.Sequential(nn.Linear(8, 16), nn.GELU(approximate), nn.Linear(16, 8), nn.GELU(approximate))
    counts = ops(lowered(model, samples(2, 5, 8), config=STATIC))
    assert (counts["onednn::qlinear_pointwise"], counts["aten::gelu"]) == (2, 0)


def test_no_kernel_sees_a_zero_point():
    result = lowered(nn.Sequential(conv(3, 8), conv(8, 8), conv(8, 4, 1)), samples(2, 3, 6, 6))
    kernels = [node for node in jitquant.passes.flatten(result).walk() if node.kind == CONV]
    assert [(node.const("x_zero_point"), node.const("output_zero_point")) for node in kernels] == [(0, 0)] * 3


class Excited(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.wide, self.narrow = conv(3, 8), conv(8, 16), conv(16, 8, 1)
        self.gate = nn.Sequential(
            nn.AdaptiveAvgPool2d(1), conv(16, 4, 1), nn.SiLU(), conv(4, 16, 1), nn.Sigmoid()
        )

    def forward(self, x):
        x = self.stem(x)
        y = F.silu(self.wide(x))
        return self.narrow(y * self.gate(y)) + x


def test_squeeze_and_excite_costs_one_pass():
    config = [Rule(None, path="gate")]
    counts = ops(lowered(Excited(), samples(2, 3, 6, 6), config=config, **EVERY_LAYER))
    assert [counts[kind] for kind in (SUM, "aten::linear", "aten::addcmul", "aten::mul")] == [1, 2, 1, 0]


class Dense(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = conv(3, 4)
        self.layers = nn.ModuleList(
            nn.Sequential(batch_norm(nn.BatchNorm2d, width), nn.ReLU(), conv(width, 4))
            for width in (4, 8, 12)
        )

    def forward(self, x):
        features = [F.max_pool2d(self.stem(x), 3, 2, 1, ceil_mode=True)]
        for layer in self.layers:
            features.append(layer(torch.cat(features, 1)))
        return features[-1]


def test_concatenation_is_a_plain_copy():
    counts = ops(lowered(script(Dense()), samples(2, 3, 8, 8)))
    assert [counts[kind] for kind in (CONV, "aten::cat", "aten::to", "aten::batch_norm")] == [7, 3, 2, 0]


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = nn.Linear(16, 16), nn.Linear(16, 16, bias=False), nn.Linear(16, 8)

    def forward(self, x):
        scores = self.q(x) @ self.k(x).transpose(-1, -2)
        values = self.v(x)
        return scores.softmax(-1) @ values, values


@pytest.mark.parametrize("scheme", ["static", "dynamic-per-row"])
def test_linears_that_share_an_input_are_merged(scheme):
    x = noise(2, 5, 16)
    result = lowered(Attention(), [x], config=[Rule(scheme, op="linear")])
    assert (ops(result)[CONV], ops(result)["aten::to"]) == (1, 2)
    assert result(x)[1].is_contiguous()
    assert "part of q:linear" in str(plan_of(result).decisions["k:linear"].reason)


def test_the_cost_model_leaves_small_layers_in_float():
    decisions = plan_of(lowered(LargeAndSmall(), samples(1, 64, 32, 32, count=2), cost_model=True)).decisions
    assert decisions["large:conv2d"].scheme == "static"
    assert (decisions["small:linear"].scheme, str(decisions["small:linear"].reason)) == (
        "float",
        "it is too small for 8 bits to be faster",
    )
