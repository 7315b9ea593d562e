"""The ops and behaviours that callers of torch's own quantize_jit rely on."""

import copy

import pytest
import torch
import torch.ao.quantization as ao
from sources import define
from support import batch_norm, drop_in, feed, needs_engine, noise, ops, reload, samples, script, sqnr
from torch import nn

import jitquant
from jitquant.passes import torchscript
from jitquant.passes.backend.packing import using_engine
from jitquant.reports.summary import plan_of

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:Please use quant_min")

IMAGES = (2, 4, 6, 6)
RELUS = ("torch.relu({})", "F.relu({}, True)", "self.relu({})", "torch.relu_({})")


def on_images(statements, **members):
    """``a`` and ``b`` are the results of two convolutions."""
    lines = ["a, b = self.a(x), self.b(x)", *statements.split("; ")]
    source = "def forward(self, x):\n" + "".join(f"  {line}\n" for line in lines)
    return define(source, a=nn.Conv2d(4, 4, 1), b=nn.Conv2d(4, 4, 1), relu=nn.ReLU(), **members)


def lowered(model, shape=IMAGES):
    """The kinds of op in the result, once that is known to agree with its debug form and the model."""
    inputs = samples(*shape, count=2)
    prepared = jitquant.prepare_jit(
        model, {"": jitquant.get_default_qconfig(torch.backends.quantized.engine)}
    )
    feed(prepared, copy.deepcopy(inputs))
    result, debug = (jitquant.convert_jit(prepared, debug=flag) for flag in (False, True))
    step = max(site.qparams.scale for site in plan_of(result).tensors.values())
    x = inputs[0]
    torch.testing.assert_close(result(x), debug(x), rtol=0, atol=2.01 * step)
    assert sqnr(model(x), result(x)) > 15
    assert "prepack" not in str(result.graph)
    assert not any(kind.startswith("quantized::") for kind in ops(debug))
    kinds = ops(result)
    assert all(kind in str(result.graph) for kind in kinds if kind.startswith("quantized::"))
    return kinds


@pytest.mark.parametrize("relu", [False, True])
@pytest.mark.parametrize("axes", [0, 1, 2, 3])
def test_layers(engine, axes, relu):
    layer = getattr(nn, f"Conv{axes}d")(4, 4, 3) if axes else nn.Linear(4, 4)
    kinds = lowered(script(nn.Sequential(layer, *[nn.ReLU(True)] * relu)), (2, 4, *[6] * axes))
    assert kinds[f"quantized::{f'conv{axes}d' if axes else 'linear'}{'_relu' * relu}"] == 1
    assert (kinds["aten::quantize_per_tensor"], kinds["aten::dequantize"], kinds["aten::relu"]) == (1, 1, 0)


ARITHMETIC = {
    "add": ("a + b", "a.add_(b)"),
    "mul": ("a * b", "a.mul_(b)", "a * a"),
    "add_scalar": ("a + 0.3", "a.add_(3)"),
    "mul_scalar": ("a * 0.3", "a.mul_(3)"),
}


@pytest.mark.parametrize(("op", "expression"), [(op, e) for op, forms in ARITHMETIC.items() for e in forms])
def test_arithmetic_with_and_without_relu(op, expression):
    assert lowered(on_images(f"return {expression}"))[f"quantized::{op}"] == 1
    for relu in RELUS if op == "add" else RELUS[1:2]:
        kinds = lowered(on_images(f"return {relu.format(expression)}"))
        assert (kinds[f"quantized::{op}_relu"], kinds["aten::relu"], kinds["aten::dequantize"]) == (1, 0, 1)


@pytest.mark.parametrize(
    ("statements", "expected"),
    [
        ("a += b; a += b; return a + b", {"quantized::add": 3}),
        ("return torch.cat([a, b], 1)", {"quantized::cat": 1}),
        ("y = torch.sin(x); return a + y, y * y, y + 3.0", {"aten::add": 2, "aten::mul": 1}),
        ("y = torch.sin(x); return self.a(torch.cat([y, y]))", {"aten::cat": 1, "quantized::conv2d": 1}),
        ("y = torch.cat([x, x]); return F.linear(y, self.w) + F.linear(y, self.w)", {"quantized::linear": 2}),
        ("return torch.add(a, b, alpha=2)", {"aten::add": 1}),
    ],
)
def test_arithmetic_is_quantized_only_on_quantized_operands(statements, expected):
    kinds = lowered(on_images(statements, w=noise(6, 6)))
    assert {kind: kinds[kind] for kind in expected} == expected


ON_FLOAT_INPUT = [
    *((batch_norm(getattr(nn, f"BatchNorm{n}d"), 4), n, "batch_norm") for n in (1, 2, 3)),
    *((nn.Sequential(getattr(nn, f"BatchNorm{n}d")(4), nn.ReLU(True)), n, "batch_norm_relu") for n in (2, 3)),
    *((getattr(nn, f"InstanceNorm{n}d")(4, affine=n > 1), n, "instance_norm") for n in (1, 2, 3)),
    (nn.Hardswish(), 2, "hardswish"),
    (nn.ELU(), 2, "elu"),
    (nn.LayerNorm([6, 6]), 2, "layer_norm"),
    (nn.GroupNorm(2, 4), 2, "group_norm"),
]


@pytest.mark.parametrize(("layer", "axes", "op"), ON_FLOAT_INPUT)
def test_ops_that_are_quantized_even_on_a_float_input(layer, axes, op):
    kinds = lowered(script(layer), (2, 4, *[6] * axes))
    assert kinds[f"quantized::{op}"] == 1


@pytest.mark.parametrize(("layer", "op"), [(nn.Hardswish(True), "hardswish"), (nn.ELU(inplace=True), "elu")])
def test_in_place_activations_on_an_argument(layer, op):
    model, x = script(layer), noise(*IMAGES)
    quantized = drop_in(model, samples(*IMAGES))
    assert ops(quantized)[f"quantized::{op}"] == 1
    want, got = x.clone(), x.clone()
    assert sqnr(model(want), quantized(got)) > 25
    assert sqnr(want, got) > 25


STAY_QUANTIZED = """
    F.max_pool1d(a.flatten(2), 2).unsqueeze(2) | F.max_pool2d(a, 2) | F.max_pool3d(a.unsqueeze(2), [1, 2, 2])[:, :, 0]
    a.reshape(2, 4, 4, 9).view(2, 4, 9, 4).transpose(2, 3).contiguous().permute(0, 1, 3, 2)
    a.max().repeat(1, 4, 1, 1) | a.min().repeat(1, 4, 1, 1) | a.sort()[0] | F.dropout(a, 0.5, False)
    a.repeat_interleave(2, 0) | a.unsqueeze_(0).squeeze_(0).detach_() | a.unsqueeze(0).squeeze(0).detach()
    torch.stack([a, a])[0] | [a, b][0] | (a, b)[0]
    F.avg_pool1d(a.flatten(2), 2).unsqueeze(2) | F.avg_pool2d(a, 2) | F.avg_pool3d(a.unsqueeze(2), [1, 2, 2])[:, :, 0]
    F.adaptive_avg_pool1d(a.flatten(2), 2).unsqueeze(2) | F.adaptive_avg_pool2d(a, 2) | a.mean([2, 3], True)
    F.adaptive_avg_pool3d(a.unsqueeze(2), 2)[:, :, 0] | a.mean().repeat(1, 4, 1, 1)
    F.interpolate(a, size=9) | F.interpolate(a, size=9, mode="bilinear") | F.upsample(a, [9, 9])
    F.leaky_relu(a) | F.leaky_relu_(a) | F.relu6(a) | F.relu6(a, True) | F.hardtanh(a) | F.hardtanh_(a) | a.clamp(-1, 1)
    a.sigmoid() | a.sigmoid_() | F.hardsigmoid(a) | F.hardsigmoid(a, True) | a.tanh() | a.tanh_()
"""


@needs_engine("x86")
@pytest.mark.parametrize(
    "expression", [e.strip() for line in STAY_QUANTIZED.strip().splitlines() for e in line.split("|")]
)
@pytest.mark.filterwarnings("ignore:.*functional.upsample` is deprecated")
def test_ops_that_run_on_quantized_values(expression):
    with using_engine("x86"):
        kinds = lowered(
            on_images(f"assert x.dim() == 4; _, b = b.chunk(2); return self.b({expression}), self.a(b)")
        )
    assert (kinds["aten::quantize_per_tensor"], kinds["aten::dequantize"]) == (1, 2)


@pytest.mark.parametrize(
    ("function", "scale", "zero_point"),
    [("torch.sigmoid", 1 / 256, 0), ("F.hardsigmoid", 1 / 256, 0), ("torch.tanh", 2 / 256, 128)],
)
def test_fixed_qparams(function, scale, zero_point):
    plan = plan_of(drop_in(on_images(f"return {function}(a)"), samples(*IMAGES)))
    qparams = plan.tensors[plan.decisions[function.partition(".")[2]].output].qparams
    assert (qparams.scale, qparams.zero_point) == (scale, zero_point)


def eager_static(layers, qconfig, inputs, fuse=()):
    model = nn.Sequential(ao.QuantStub(), *copy.deepcopy(layers), ao.DeQuantStub()).eval()
    model = ao.fuse_modules(model, [list(fuse)]) if fuse else model
    model.qconfig = qconfig
    return ao.quantize(model, feed, [inputs])


@pytest.mark.parametrize(
    ("layers", "fuse"),
    [
        ([nn.Linear(6, 5)], ""),
        ([nn.Conv2d(4, 5, 3)], ""),
        ([nn.Conv2d(4, 5, 3), batch_norm(nn.BatchNorm2d, 5)], "12"),
        ([nn.Sequential(nn.Linear(6, 6), nn.Sequential(nn.Linear(6, 5)))], ""),
    ],
)
def test_results_equal_eager_quantization(engine, layers, fuse):
    inputs, qconfig = samples(*IMAGES), ao.default_qconfig
    quantized = drop_in(script(nn.Sequential(*layers)), inputs, qconfig)
    torch.testing.assert_close(quantized(inputs[0]), eager_static(layers, qconfig, inputs, fuse)(inputs[0]))


@needs_engine("qnnpack")
@pytest.mark.parametrize("axes", [1, 2])
def test_qnnpack_has_a_transposed_kernel_that_equals_eager_quantization(axes):
    layer, inputs = getattr(nn, f"ConvTranspose{axes}d")(4, 6, 3, 2, 1, 1), samples(2, 4, *[6] * axes)
    with using_engine("qnnpack"):
        quantized = drop_in(script(nn.Sequential(layer)), inputs, ao.default_qconfig)
        torch.testing.assert_close(
            quantized(inputs[0]), eager_static([layer], ao.default_qconfig, inputs)(inputs[0])
        )
    assert ops(quantized)[f"quantized::conv_transpose{axes}d"] == 1


@needs_engine("x86")
@pytest.mark.parametrize(
    ("qconfig", "dtype", "op"),
    [
        (ao.default_dynamic_qconfig, torch.qint8, "quantized::linear_dynamic"),
        (ao.default_qconfig, torch.qint8, "quantized::linear_dynamic"),
        (ao.float16_dynamic_qconfig, torch.float16, "quantized::linear_dynamic_fp16"),
    ],
)
def test_dynamic_results_equal_eager_quantization(qconfig, dtype, op):
    model, x = nn.Sequential(nn.Linear(6, 5)).eval(), noise(4, 6)
    if dtype == torch.float16:
        model[0].weight.data[0, 0] = 1e6
    with using_engine("x86"):
        quantized = jitquant.quantize_dynamic_jit(script(model), {"": qconfig})
        torch.testing.assert_close(quantized(x), ao.quantize_dynamic(model, dtype=dtype)(x))
    assert ops(quantized)[op] == 1


def test_a_skipped_submodule_stays_exact():
    model, inputs = script(nn.Sequential(nn.Linear(6, 6), nn.Sequential(nn.Linear(6, 5)))), samples(4, 6)
    qconfig = jitquant.get_default_qconfig()
    quantized = jitquant.quantize_jit(model, {"": qconfig, "1": None}, feed, [inputs])
    first, second = model.children()
    torch.testing.assert_close(quantized(inputs[0]), second(drop_in(first, inputs, qconfig)(inputs[0])))


def test_a_model_in_training_mode_gives_its_evaluation_results():
    model = torchscript.script(nn.Sequential(nn.Conv2d(4, 4, 3), batch_norm(nn.BatchNorm2d, 4), nn.Dropout()))
    inputs = samples(*IMAGES)
    quantized = drop_in(model, inputs)
    assert model.training
    assert sqnr(model.eval()(inputs[0]), quantized(inputs[0])) > 25


def test_a_model_that_is_quantized_already_is_refused():
    inputs = samples(*IMAGES)
    once = reload(drop_in(script(nn.Conv2d(4, 4, 3)), inputs))
    with pytest.raises(jitquant.ModelError, match="quantized already"):
        drop_in(once, inputs)


def test_a_traced_or_frozen_convolution(engine):
    layer = nn.Sequential(nn.Conv2d(4, 4, 3), nn.ReLU()).eval()
    for model in (torchscript.trace(layer, noise(*IMAGES)), torchscript.freeze(script(layer))):
        assert lowered(model)["quantized::conv2d_relu"] == 1


def table_qconfig(bits):
    observer = ao.PlaceholderObserver.with_args(
        custom_op_name=f"embedding_bag_{'byte' if bits == 8 else '4bit'}"
    )
    return ao.QConfig(activation=observer, weight=observer)


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize(
    "options",
    [
        {"mode": "sum"},
        {"mode": "mean", "padding_idx": 3},
        {"mode": "sum", "padding_idx": -1},
        {"include_last_offset": True},
    ],
)
def test_embedding_bags(bits, options):
    source = """
        def forward(self, ids, offsets, weights: Optional[Tensor]):
            return self.bag(ids, offsets, weights), self.bag(ids.view(2, -1)), self.table(ids.view(2, -1).t())
    """
    table = nn.Embedding(10, 7, options.get("padding_idx"))
    model = define(source, bag=nn.EmbeddingBag(10, 13, **options), table=table)
    quantized = reload(jitquant.convert_jit(jitquant.prepare_jit(model, {"": table_qconfig(bits)})))
    assert ops(quantized)[f"quantized::embedding_bag_{'byte' if bits == 8 else '4bit'}_rowwise_offsets"] >= 2
    ids, offsets = torch.tensor([3, 9, 1, 3, 3, 0, 5, 9]), torch.tensor([0, 3, 3, 5, 8])
    weights = noise(8) if options.get("mode") == "sum" else None
    for sample in ((ids, offsets, weights), (ids.int(), offsets.int(), None)):
        for want, got in zip(model(*sample), quantized(*sample), strict=True):
            assert sqnr(want, got) > 6 * bits - 8
            assert torch.equal(want.abs().sum(-1) == 0, got.abs().sum(-1) == 0)
