"""Models on which a kernel or a rewrite of the server target could go wrong."""

import pytest
import torch
import torch.nn.functional as F
from server_models import CONV, STATIC, SUM, conv, lowered
from support import batch_norm, noise, ops, samples, script, sqnr
from torch import nn

import jitquant
from jitquant import Rule
from jitquant.passes.targets import server
from jitquant.reports.summary import plan_of

pytestmark = pytest.mark.skipif(not server.is_available(), reason="needs oneDNN on x86-64")


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.Conv2d(3, 8, 3), (1, 3, 8, 8)),
        (lambda: nn.Conv2d(16, 8, 1), (1, 16, 8, 8)),
        (lambda: nn.Conv2d(9, 9, 3, groups=9), (1, 9, 8, 8)),
        (lambda: nn.Conv2d(10, 6, 3, groups=2), (1, 10, 8, 8)),
        (lambda: nn.Conv1d(5, 8, 3), (1, 5, 8)),
        (lambda: nn.Conv3d(5, 8, 2), (1, 5, 4, 4, 4)),
        (lambda: nn.Sequential(nn.Linear(33, 8)), (8, 33)),
        (lambda: nn.Sequential(nn.Linear(33, 8), nn.GELU()), (8, 33)),
    ],
)
@pytest.mark.parametrize("effort", ["normal", "high"])
def test_worst_case_input_does_not_saturate(layer, shape, effort):
    model = layer()
    nn.init.uniform_(next(model.parameters()), 0.9, 1.0)
    data = [torch.ones(shape), torch.rand(shape)]
    for config in ([Rule("static")], [Rule("dynamic-per-row")])[: 1 + (len(shape) == 2)]:
        lowered(model, data, least=40, config=config, effort=effort)


class RowBias(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.randn(8, 8)), nn.Parameter(torch.randn(4, 8))

    def forward(self, x):
        return F.linear(x, self.weight, self.bias)


def test_a_bias_that_broadcasts_is_added_afterwards():
    counts = ops(lowered(RowBias(), samples(4, 8), config=STATIC))
    assert (counts[CONV], counts["aten::linear"]) == (1, 0)


@pytest.mark.parametrize("quantized_dtypes", [True, False])
def test_one_range_for_all_rows_is_what_runs(quantized_dtypes):
    model, x = nn.Sequential(nn.Linear(64, 64), nn.ReLU()), noise(8, 64)
    x[0] *= 30
    result = lowered(model, [x], config=[Rule("dynamic")], quantized_dtypes=quantized_dtypes)
    reference = jitquant.quantize(model, [x], config=[Rule("dynamic")], debug=True)
    assert sqnr(reference(x)[1:], result(x)[1:]) > 50 and sqnr(model(x)[1:], result(x)[1:]) < 25
    assert result(x[:0]).shape == (0, 64) and result(x[0]).shape == (64,)


@pytest.mark.parametrize(
    ("layer", "seen", "new"),
    [
        (lambda: nn.Conv3d(8, 16, 3, padding=1, groups=8), (8, 4, 4, 4), (8, 1, 4, 4)),
        (lambda: nn.Conv2d(8, 24, 3, (1, 3), groups=8), (8, 9, 9), (8, 8, 5)),
        (lambda: nn.Conv2d(3, 40, (7, 1), 3, (0, 2), (1, 2)), (3, 20, 20), (3, 17, 1)),
        (lambda: nn.Conv2d(2, 64, 2, 1, (3, 1), 2), (2, 21, 24), (2, 13, 1)),
    ],
)
def test_onednn_gets_no_multiplier_and_no_window_wholly_in_padding(layer, seen, new):
    model, x = layer(), torch.rand(2, *new)
    result = lowered(model, [torch.rand(2, *seen)])
    (kernel,) = (node for node in jitquant.passes.flatten(result).walk() if node.kind == CONV)
    if model.groups > 1:
        assert kernel.const("groups") == model.out_channels
    else:
        assert not any(kernel.const("padding"))
    assert sqnr(model(x), result(x)) > 30


@pytest.mark.parametrize(
    ("model", "shape", "too_small"),
    [
        (lambda: nn.Conv2d(4, 8, 3), (1, 4, 8, 8), (1, 4, 2, 8)),
        (lambda: nn.Conv1d(4, 8, 3, 2), (1, 4, 8), (1, 4, 2)),
        (lambda: nn.Sequential(conv(4, 8), nn.MaxPool2d(2), conv(8, 8)), (1, 4, 8, 8), (1, 4, 8, 1)),
        (lambda: nn.Sequential(nn.Flatten(), nn.Linear(8, 40)), (3, 2, 4), (3, 2, 2)),
    ],
)
@pytest.mark.parametrize("scheme", ["static", "dynamic-per-row"])
def test_input_that_float_refuses_is_refused(model, shape, too_small, scheme):
    model, x = model(), torch.rand(shape)
    is_linear = any(isinstance(layer, nn.Linear) for layer in model.modules())
    result = lowered(model, [x], config=[Rule(scheme, op="linear")] if is_linear else [])
    for bad in (torch.rand(too_small), x.double(), x.byte()):
        for each in (model, result):
            with pytest.raises((RuntimeError, torch.jit.Error)):
                each(bad)
    assert sqnr(model(x), result(x)) > 30


class Stretched(nn.Conv3d):
    def forward(self, x):
        return F.interpolate(F.conv3d(x, self.weight).relu(), scale_factor=2.1).sum(0)


def test_nearest_resizing_of_an_open_rank_picks_as_in_float():
    model, data = script(Stretched(4, 4, 1)), samples(1, 4, 5, 5, 5)
    assert sqnr(model(data[0]), lowered(model, data)(data[0])) > 30


def test_an_embedding_leaves_the_check_of_its_indices_to_the_kernel():
    result = jitquant.quantize(nn.Embedding(10, 8), target="server")
    assert not ops(result)["aten::max"]
    for index in (-1, 10):
        with pytest.raises((RuntimeError, IndexError)):
            result(torch.tensor([index]))


class Narrowed(nn.Module):
    """What reaches the concatenation has a far smaller range than what ``outlier`` gives."""

    def __init__(self, narrow):
        super().__init__()
        self.outlier, self.small, self.head, self.narrow = conv(3, 8), conv(3, 8), conv(16, 4), narrow
        with torch.no_grad():
            self.small.weight /= 10
            self.small.bias /= 10

    def forward(self, x):
        parts = [self.narrow(F.max_pool2d(self.outlier(x), 1)), F.max_pool2d(self.small(x), 1)]
        return self.head(torch.cat(parts, 1))


@pytest.mark.parametrize("narrow", [nn.LeakyReLU(0.1), nn.AvgPool2d(7, 1, 3)])
def test_a_concatenation_does_not_clip_what_is_narrowed_on_the_way(narrow):
    model, data = Narrowed(narrow), samples(2, 3, 8, 8)
    result = lowered(model, data, least=30)
    plan = plan_of(result)
    low, high = plan.tensors[plan.decisions["outlier:conv2d"].output].qparams.limits
    values = model.outlier(data[0])
    assert ((values < low) | (values > high)).float().mean() < 0.01


class Sliced(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)

    def forward(self, x):
        return self.linear(x)[:, :4].sigmoid().view(-1)


def test_an_activation_of_a_slice_stays_dense():
    result = lowered(Sliced(), samples(6, 8), config=[Rule("dynamic-per-row")])
    assert result(noise(3, 8)).shape == (12,)


class ImagesOnly(nn.Module):
    def __init__(self):
        super().__init__()
        self.always, self.batched = conv(3, 8), nn.Sequential(conv(3, 8), batch_norm(nn.BatchNorm2d, 8))

    def forward(self, x):
        y = self.always(x)
        return y * self.batched(x) if x.dim() == 4 else y


def test_a_rank_that_one_branch_proves_does_not_bind_the_other():
    model, x = script(ImagesOnly()), noise(3, 6, 6)
    assert sqnr(model(x), lowered(model, samples(2, 3, 6, 6))(x)) > 25


class Clamped(nn.Module):
    """A clamp between tensors widens a 1x1 image."""

    def __init__(self):
        super().__init__()
        self.stem, self.gate, self.body = conv(4, 4, 1), conv(4, 4, 1), conv(4, 4, 1)

    def forward(self, x):
        pixel = self.stem(x[:, :, :1, :1])
        return self.gate(torch.clamp(x.mean((2, 3), True), min=x)), self.body(
            torch.clamp(pixel, min=x)
        ) + pixel


def test_a_clamp_between_tensors_broadcasts():
    counts = ops(lowered(Clamped(), samples(2, 4, 6, 6)))
    assert (counts[CONV], counts[SUM]) == (3, 0)


class OneBias(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.bias = (nn.Parameter(noise(*shape)) for shape in ((8, 8), (8, 8), (1,)))

    def forward(self, x):
        return F.linear(x, self.a, self.bias), F.linear(x, self.b, self.bias)


def test_linears_whose_bias_is_broadcast_are_not_merged():
    model, x = script(OneBias()), noise(6, 8)
    result = jitquant.quantize(model, [x], target="server", config=[Rule("dynamic-per-row")])
    assert sqnr(model(x), result(x)) > 35


def test_the_cost_model_passes_over_a_layer_without_outputs():
    layer = nn.Linear(8, 1, bias=False)
    layer.weight = nn.Parameter(torch.zeros(0, 8))
    assert jitquant.quantize(nn.Sequential(layer).eval())(noise(6, 8)).shape == (6, 0)
