"""Saved results on strides and sizes that calibration never saw, and on input that the float model refuses."""

import pytest
import torch
from sources import ENGINE_TARGETS, REFUSALS, define, engines_for
from support import EVERY_LAYER, needs_engine, noise, ops, reload, samples, script, sqnr
from torch import nn

import jitquant
from jitquant import Rule
from jitquant.passes import torchscript
from jitquant.passes.backend.packing import using_engine
from jitquant.passes.quant.precision import Scheme
from jitquant.reports.summary import plan_of

engine_targets = pytest.mark.parametrize("target", ENGINE_TARGETS)


def quantized(model, inputs, target, scheme="static"):
    result = jitquant.quantize(model, inputs, target=target, config=[Rule(scheme)], **EVERY_LAYER)
    assert plan_of(result).quantized_share("weight_bytes") == 1
    return result


def under_each_engine(result):
    for engine in engines_for(plan_of(result).target):
        with using_engine(engine):
            yield reload(result)


def assert_right(model, result, *inputs, at_least=20):
    for loaded in under_each_engine(result):
        for x in inputs:
            assert sqnr(model(x), loaded(x)) > at_least


def assert_refuses(model, result, good, *bad):
    """Each bad input raises, be it the first or not, and spoils no later call."""
    for loaded in under_each_engine(result):
        for x in bad * 2:
            for module in (model, loaded):
                with pytest.raises(REFUSALS):
                    module(x)
            assert sqnr(model(good), loaded(good)) > 20


def after_a_convolution(expression, axes=2, **members):
    conv = getattr(nn, f"Conv{axes}d")(8, 8, 1)
    return define(f"def forward(self, x):\n  y = self.conv(x)\n  return {expression}", conv=conv, **members)


VIEWED = "y.flatten(2).reshape(y.size())"


@pytest.mark.parametrize(
    ("expression", "shape"),
    [
        (f"F.max_pool2d({VIEWED}, 2)", (1, 8, 6, 6)),
        (f"F.avg_pool2d({VIEWED}, 2)", (1, 8, 6, 6)),
        (f"F.avg_pool3d({VIEWED}, 2)", (1, 8, 4, 6, 6)),
        (f"F.adaptive_avg_pool2d({VIEWED}, 3)", (1, 8, 6, 6)),
        (f"F.group_norm({VIEWED}, 2)", (1, 8, 6, 6)),
        (f"F.instance_norm({VIEWED})", (1, 8, 6, 6)),
        (f"torch._C._nn.upsample_nearest2d({VIEWED}, [9, 9], None)", (1, 8, 6, 6)),
        (
            "F.max_pool1d(y.transpose(1, 2).flatten(1).view(-1, y.size(2), 8).transpose(1, 2)[:1], 2)",
            (1, 8, 6),
        ),
        ("F.max_pool2d(y.transpose(2, 3), 3, 1, 1)", (2, 8, 1, 6)),
        ("torch._C._nn.upsample_bilinear2d(y.flatten(1).view(y.size()), [4, 4], False, None)", (2, 8, 1, 1)),
        ("torch._C._nn.upsample_bilinear2d(y, None, False, [1.3, 1.3])", (2, 8, 3, 6)),
        ("y.mean([2, 3])", (2, 8, 1, 1)),
        ("F.pad(y, [1, 1, 0, 2, -1, 1])", (1, 8, 4, 6, 6)),
    ],
)
def test_strides_and_sizes_that_kernels_misread(expression, shape):
    axes = len(shape) - 2
    model, x = after_a_convolution(expression, axes), noise(*shape)
    result = quantized(model, [*samples(2, 8, *[6] * axes, count=2), x], "portable")
    assert all(d.scheme is Scheme.STATIC for d in plan_of(result).decisions.values())
    assert_right(model, result, x)


def test_a_chain_of_layers_is_checked_only_where_it_begins():
    layers = [nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 8, 3, padding=1)]
    for chain, shape in ((layers, (2, 3, 8, 8)), ([nn.Linear(8, 9), nn.ReLU(), nn.Linear(9, 8)], (2, 8))):
        first, whole = (
            ops(quantized(script(nn.Sequential(*part)), samples(*shape, count=2), "portable"))
            for part in (chain[:1], chain)
        )
        assert whole["prim::RaiseException"] == first["prim::RaiseException"] > 0
        assert "aten::movedim" not in whole


def packed_convolutions(result):
    """The padding, the groups and the number of outputs that each kernel was given."""
    frozen = jitquant.passes.flatten(result)
    jitquant.passes.run(frozen, ["freeze"])
    packs = [node.inputs[1].data for node in frozen.walk() if node.kind.startswith("quantized::conv")]
    return [(pack.padding(), pack.groups(), len(pack.weight())) for pack in packs]


@pytest.mark.parametrize("target", [t for t in ENGINE_TARGETS if t in ("portable", "x86", "onednn")])
@pytest.mark.parametrize(
    ("layer", "sizes", "packed"),
    [
        (nn.Conv2d(8, 16, (7, 1), 3, (0, 2), (1, 2)), (17, 1), ([0, 0], 1, 16)),
        (nn.Conv2d(8, 16, 2, 1, 1, 2), (1, 1), ([0, 0], 1, 16)),
        (nn.Conv2d(8, 16, 3, 1, 2, 2), (1, 1), ([2, 2], 1, 16)),
        (nn.Conv2d(8, 24, 3, (1, 3), groups=8), (8, 5), ([0, 0], 24, 24)),
        (nn.ConvTranspose2d(8, 8, 4, 2, 1, groups=8), (1, 2), ([1, 1], 32, 32)),
    ],
    ids=["wide padding", "dilated", "dilated and safe", "multiplier", "transposed"],
)
def test_onednn_is_given_no_geometry_that_it_misreads(target, layer, sizes, packed):
    """Only CPUs with AVX-512 give wrong numbers, so the kernel's settings are checked too."""
    model, x = script(nn.Sequential(layer)), noise(2, 8, *sizes)
    result = quantized(model, samples(2, 8, 12, 12, count=2), target)
    assert packed_convolutions(result) == [packed]
    assert_right(model, result, x, x[0])


ON_ONEDNN = [target for target in (*ENGINE_TARGETS, "server") if target not in ("fbgemm", "qnnpack")]


@pytest.mark.parametrize("target", ON_ONEDNN)
@pytest.mark.parametrize(
    ("layer", "degenerate"),
    [
        (nn.Conv2d(8, 16, 3, 2, 1), [(21, 1), (21, 2), (10, 2), (12, 1), (2, 2), (21, 3)]),
        (nn.Conv2d(8, 48, (7, 3), (1, 2), (3, 0)), [(21, 3), (21, 4), (6, 3), (21, 5)]),
        (nn.Conv3d(8, 8, (3, 5, 5), 1, (1, 2, 0)), [(1, 6, 8), (1, 2, 5), (2, 6, 8)]),
        (nn.Conv3d(8, 8, 3, 2, 1), [(1, 8, 4), (1, 21, 2), (4, 10, 1)]),
    ],
    ids=["strided", "unsteady", "one slice", "both"],
)
def test_onednn_is_given_no_degenerate_shape(target, layer, degenerate):
    """Only CPUs with AVX-512 give wrong numbers, so the graph is checked too."""
    model = script(nn.Sequential(layer))
    result = quantized(model, samples(2, 8, *[12] * len(degenerate[0]), count=2), target)
    assert "aten::constant_pad_nd" in str(result.graph)
    assert_right(model, result, *(noise(2, 8, *sizes) for sizes in degenerate), noise(8, *degenerate[0]))


@pytest.mark.parametrize("target", ON_ONEDNN)
def test_a_stride_that_is_taller_than_its_window_stays_float(target):
    model = script(nn.Sequential(nn.Conv3d(64, 24, (1, 1, 2), (3, 3, 1)), nn.Conv3d(24, 8, 1, 2)))
    result = jitquant.quantize(model, samples(1, 64, 9, 9, 9, count=2), target=target, **EVERY_LAYER)
    assert str(result.graph).count("aten::conv3d") == 1
    assert_right(model, result, noise(1, 64, 16, 13, 3))


@engine_targets
@pytest.mark.parametrize("stride", [1, 2])
def test_a_depthwise_convolution_of_tiny_volumes(target, stride):
    model = script(nn.Sequential(nn.Conv3d(8, 8, 5, stride, 2, groups=8)))
    result = quantized(model, samples(2, 8, 6, 6, 6, count=2), target)
    assert_right(model, result, *(noise(2, 8, *sizes) for sizes in [(1, 1, 1), (2, 7, 1), (6, 5, 7)] * 5))


@engine_targets
@pytest.mark.parametrize(
    ("layer", "short"),
    [
        (nn.Conv2d(8, 8, 3), (2, 6)),
        (nn.Conv2d(8, 8, 3, 2), (6, 2)),
        (nn.Conv2d(8, 8, 1, padding=1), (0, 6)),
        (nn.Conv1d(8, 8, 3, 3, 1, 2), (2,)),
        (nn.ConvTranspose2d(8, 8, 2, 2, 2), (1, 6)),
        (nn.Sequential(nn.Conv2d(8, 8, 1), nn.AvgPool2d(2)), (1, 6)),
        (nn.Sequential(nn.Conv3d(8, 8, 1), nn.AvgPool3d(3, 1, 1)), (6, 2, 6)),
    ],
)
def test_images_that_float_refuses(target, layer, short):
    model, inputs = script(nn.Sequential(layer)), samples(2, 8, *[6] * len(short), count=2)
    x = inputs[0]
    bad = (noise(2, 8, *short), x[:, :4], torch.cat([x, x], 1), x.double(), x.to(torch.uint8))
    assert_refuses(model, quantized(model, inputs, target), x, *bad)


@engine_targets
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("scheme", ["static", "dynamic", "dynamic-per-row"])
def test_rows_that_float_refuses(target, scheme, dtype):
    model, x = script(nn.Sequential(nn.Linear(16, 8)).to(dtype)), noise(4, 16).to(dtype)
    bad = (x[:, :8], torch.cat([x, x], 1), x.half(), x.long())
    assert_refuses(model, quantized(model, [x], target, scheme), x, *bad)


@needs_engine("qnnpack")
@pytest.mark.parametrize("layer", [nn.GRU(16, 8), nn.LSTMCell(16, 8), nn.GRUCell(16, 8)])
def test_a_recurrent_layer_refuses_another_width(layer):
    x = noise(4, 16)
    model = torchscript.trace(layer.eval(), x)
    assert_refuses(model, quantized(model, None, "portable", "dynamic"), x, x[:, :8], torch.cat([x, x], 1))


@engine_targets
@pytest.mark.parametrize("table", [nn.Embedding(10, 8), nn.EmbeddingBag(10, 8)])
def test_indices_that_float_refuses(target, table):
    model, ids = script(nn.Sequential(table)), torch.tensor([[0, 9, 3]])
    result = quantized(model, None, target, "auto")
    assert_refuses(model, result, ids, ids + 1, ids - 1, ids.float())
    # This CPU's kernel checks the range itself, and that of Arm does not.
    assert ("out of range" in str(result.graph)) == (target in ("portable", "qnnpack"))


@pytest.mark.parametrize("target", ["auto", "portable"])
def test_nearest_resizing_picks_what_it_did_in_the_float_layout(target):
    resized = "torch._C._nn.upsample_nearest3d(y, None, [2.1, 2.1, 2.1])"
    model, x = after_a_convolution(f"{resized}.mean(1)", 3), noise(2, 8, 4, 4, 4)
    assert sqnr(model(x), quantized(model, [x], target)(x)) > 20


@pytest.mark.parametrize("target", ["auto", "portable"])
def test_smoothing_neither_broadcasts_nor_promotes_a_bad_input(target):
    model, gains = nn.Linear(32, 32), torch.logspace(-1, 1, 32)
    data = [x * gains for x in samples(4, 32)]
    result, x = quantized(model, data, target, "dynamic"), data[0]
    assert any(name.endswith("/smooth") for name in plan_of(result).decisions)
    assert_refuses(model, result, x, x[:, :1], x.sum(), x.long(), x.half())
