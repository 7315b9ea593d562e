import copy
import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from networks import LargeAndSmall
from support import batch_norm, noise, ops, python, reload, samples, saved, script, sqnr
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import jitquant
from jitquant import Rule, api
from jitquant.driver import safety_net
from jitquant.extend import Kernel, Trap
from jitquant.passes.targets import server
from jitquant.reports.summary import plan_of
from jitquant.testing import assert_graph

pytestmark = pytest.mark.skipif(not server.is_available(), reason="needs oneDNN on x86-64")

CONV, SUM = "onednn::qconv_pointwise", "onednn::qconv2d_pointwise"
STATIC = [Rule("static", op="linear")]


def lowered(model, data, least=25, **options):
    """The result, once each kernel has been held against the reference graph."""
    model = model if isinstance(model, torch.jit.ScriptModule) else torch.jit.trace(model.eval(), data[0])
    options = {"target": "server", "cost_model": False, **options}
    assert safety_net.kernel_faults(*api.planned(model, data, **options)) == []
    result = jitquant.quantize(model, data, **options)
    assert sqnr(model(data[0]), reload(result)(data[0])) > least
    return result


def conv(inputs, outputs, size=3, **options):
    return nn.Conv2d(inputs, outputs, size, padding=size // 2, **options)


class Residual(nn.Module):
    def __init__(self, later=False, stride=1):
        super().__init__()
        self.stem, self.a, self.b = conv(3, 8), conv(8, 8, stride=stride), conv(8, 8)
        self.skip = conv(8, 8, 1, stride=stride) if stride > 1 else nn.Identity()
        self.after = conv(8, 8) if later else None

    def forward(self, x):
        x = F.max_pool2d(torch.relu(self.stem(x)), 2)
        y = torch.relu(self.b(torch.relu(self.a(x))) + self.skip(x))
        return (y if self.after is None else y * self.after(x)).mean((2, 3))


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
    counts = [
        ops(lowered(Residual(**options), samples(2, 3, 9, 9))) for options in ({"stride": 2}, {"later": True})
    ]
    assert [(c[SUM], c["aten::clone"]) for c in counts] == [(1, 0), (1, 1)]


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
    counts = ops(lowered(Excited(), samples(2, 3, 6, 6), config=config, skip_passes="keep_scores_apart"))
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
    assert "part of q:linear" in plan_of(result).decisions["k:linear"].reason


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


class Watcher(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops, self.quantized = set(), False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        self.ops.add(op.namespace)
        self.quantized |= any(getattr(x, "is_quantized", False) for x in (result, *args))
        return result


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.table = Residual(), nn.Embedding(20, 8)
        self.cell, self.head = nn.GRUCell(8, 8), nn.Linear(8, 4)

    def forward(self, x):
        return self.head(self.cell(self.body(x) + self.table(torch.arange(1))))


def test_quantized_dtypes_can_be_forbidden():
    data = samples(1, 3, 8, 8)
    options = {"config": [Rule("dynamic", path="head")]}
    assert b"QInt8Storage" in saved(lowered(Mixed(), data, **options))
    archive = lowered(Mixed(), data, quantized_dtypes=False, **options)
    assert b"Int8Storage" not in saved(archive)
    with Watcher() as watcher:
        reload(archive)(data[0])
    assert "onednn" in watcher.ops and not watcher.quantized


def test_the_result_copies_and_runs_from_threads_at_any_size():
    model = script(Residual())
    result = copy.deepcopy(lowered(model, samples(2, 3, 8, 8)))
    inputs = [noise(batch, 3, size, size + 3) for batch in (1, 5) for size in (4, 9, 20)] * 4
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(result, inputs))
    assert all(
        torch.equal(y, result(x)) and sqnr(model(x), y) > 25 for x, y in zip(inputs, outputs, strict=True)
    )
    assert result(noise(0, 3, 8, 8)).shape == (0, 8)


RUN = "import sys, torch; torch.save(torch.jit.load(sys.argv[1])(torch.load(sys.argv[2])), sys.argv[2])"


def test_a_file_stays_right_on_another_cpu(tmp_path):
    x = noise(2, 3, 8, 8)
    result = lowered(Residual(), [x])
    result.save(tmp_path / "model.pt")
    torch.save(x, tmp_path / "data.pt")
    older = {"ONEDNN_MAX_CPU_ISA": "SSE41", "ATEN_CPU_CAPABILITY": "default", "PYTHONPATH": ""}
    done = python("-c", RUN, tmp_path / "model.pt", tmp_path / "data.pt", **older)
    assert done.returncode == 0, done.stderr
    assert sqnr(result(x), torch.load(tmp_path / "data.pt")) > 50


def test_weights_are_stored_in_8_bits():
    model = nn.Sequential(conv(64, 64), nn.ReLU(), conv(64, 64))
    weights = sum(math.prod(layer.weight.shape) for layer in model[::2])
    assert len(saved(lowered(model, samples(1, 64, 4, 4)))) < 1.25 * weights


class RowBias(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.randn(8, 8)), nn.Parameter(torch.randn(4, 8))

    def forward(self, x):
        return F.linear(x, self.weight, self.bias)


def test_a_bias_that_broadcasts_is_added_afterwards():
    counts = ops(lowered(RowBias(), samples(4, 8), config=STATIC))
    assert (counts[CONV], counts["aten::linear"]) == (1, 0)


def test_a_middling_layer_with_one_row_gets_the_kernel_with_the_least_set_up():
    result = lowered(nn.Sequential(nn.Linear(384, 384)), samples(1, 384), cost_model=True)
    (decision,) = plan_of(result).quantized()
    with Watcher() as watcher:
        result(noise(1, 384))
    assert decision.per_row and "quantized" in watcher.ops and "onednn" not in watcher.ops


@pytest.mark.parametrize("quantized_dtypes", [True, False])
def test_one_range_for_all_rows_is_what_runs(quantized_dtypes):
    model, x = nn.Sequential(nn.Linear(64, 64), nn.ReLU()), noise(8, 64)
    x[0] *= 30
    result = lowered(model, [x], config=[Rule("dynamic")], quantized_dtypes=quantized_dtypes)
    reference = jitquant.quantize(model, [x], config=[Rule("dynamic")], debug=True)
    assert sqnr(reference(x)[1:], result(x)[1:]) > 50 and sqnr(model(x)[1:], result(x)[1:]) < 25
    assert result(x[:0]).shape == (0, 64) and result(x[0]).shape == (64,)


def test_a_registered_kernel_is_kept_without_quantized_dtypes():
    jitquant.extend.register_kernel("server", "linear", Kernel("mine", None, [Trap("it is mine", bool)]))
    options = {"config": STATIC, "quantized_dtypes": False}
    result = lowered(nn.Sequential(nn.Linear(8, 8), nn.ReLU()), samples(4, 8), **options)
    assert plan_of(result).decisions["0:linear"].reason == "it is mine"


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


@pytest.mark.parametrize("model", [Residual, lambda: nn.Sequential(nn.Conv1d(3, 8, 3), nn.ReLU())])
def test_a_result_for_torch_2_7_has_none_of_the_newer_ops(model):
    model = model()
    data = samples(2, 3, 8, 8) if isinstance(model, Residual) else samples(2, 3, 8)
    old, new = lowered(model, data, oldest_torch="2.7.1"), lowered(model, data, oldest_torch="2.8")
    assert not ops(old)[CONV] and ops(new)[CONV] and torch.equal(old(data[0]), new(data[0]))
    assert [plan_of(result).oldest_torch for result in (old, new)] == ["2.7", "2.8"]


def test_an_older_torch_gets_a_target_that_it_can_load():
    model = nn.Linear(8, 8)
    assert plan_of(jitquant.quantize(model, oldest_torch="2.5")).target == "portable"
    for target, version, cause in [("server", "2.6", "needs torch 2.7"), ("auto", 2.7, "is a string")]:
        with pytest.raises(jitquant.ConfigError, match=cause):
            jitquant.quantize(model, target=target, oldest_torch=version)


def test_the_cost_model_leaves_small_layers_in_float():
    decisions = plan_of(lowered(LargeAndSmall(), samples(1, 64, 32, 32, count=2), cost_model=True)).decisions
    assert decisions["large:conv2d"].scheme == "static"
    assert (decisions["small:linear"].scheme, decisions["small:linear"].reason) == (
        "float",
        "it is too small for 8 bits to be faster",
    )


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
    """What reaches the concatenation has a far smaller range than what ``loud`` gives."""

    def __init__(self, narrow):
        super().__init__()
        self.loud, self.quiet, self.head, self.narrow = conv(3, 8), conv(3, 8), conv(16, 4), narrow
        with torch.no_grad():
            self.quiet.weight /= 10
            self.quiet.bias /= 10

    def forward(self, x):
        parts = [self.narrow(F.max_pool2d(self.loud(x), 1)), F.max_pool2d(self.quiet(x), 1)]
        return self.head(torch.cat(parts, 1))


@pytest.mark.parametrize("narrow", [nn.LeakyReLU(0.1), nn.AvgPool2d(7, 1, 3)])
def test_a_concatenation_does_not_clip_what_is_narrowed_on_the_way(narrow):
    model, data = Narrowed(narrow), samples(2, 3, 8, 8)
    result = lowered(model, data, least=30)
    plan = plan_of(result)
    low, high = plan.sites[plan.decisions["loud:conv2d"].output].qparams.limits
    values = model.loud(data[0])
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
