"""Every kernel against the reference graph and the float model, over ranks, layouts, batch sizes and engines."""

import re
from dataclasses import replace

import pytest
import torch
from rounding import Rounding, beyond_rounding
from sources import REFUSALS, TARGETS, define, eager, faults, listed
from support import EVERY_LAYER, batch_norm, decided, noise
from torch import nn

from jitquant import Rule
from jitquant.driver import phases
from jitquant.passes.backend.packing import using_engine
from jitquant.passes.ops import table
from jitquant.passes.quant.precision import Scheme
from jitquant.passes.targets import registry
from jitquant.passes.targets.engines import ENGINES
from jitquant.runtime.calls import Call

CHANNELS = 8
STATIC = [Rule("static")]
CONV = {1: nn.Conv1d, 2: nn.Conv2d, 3: nn.Conv3d}
TRANSPOSED = {1: nn.ConvTranspose1d, 2: nn.ConvTranspose2d, 3: nn.ConvTranspose3d}

# A convolution gives channels-last memory. These give contiguous, permuted and gapped memory too.
LAYOUTS = ("{}", "{}.contiguous()", "{}.transpose(-1, -2)", "{}[..., ::2]")

# The portable target runs under every engine, so the targets for one engine need only images. For ops
# without weights, x86 has the kernels of fbgemm and oneDNN, and portable those of qnnpack.
RANKS = [(target, axes) for target in TARGETS for axes in (1, 2, 3) if axes == 2 or target not in ENGINES]
RANKS.remove(("turbo", 3))
weighted = pytest.mark.parametrize(("target", "axes"), RANKS)
_WEIGHTLESS_RANKS = [(target, axes) for target, axes in RANKS if target == "x86" or target not in ENGINES]
resampling = pytest.mark.parametrize(("target", "axes"), _WEIGHTLESS_RANKS)
# Turbo's other kernels do not depend on the rank.
weightless = pytest.mark.parametrize(("target", "axes"), [r for r in _WEIGHTLESS_RANKS if r != ("turbo", 1)])

ELEMENTWISE = """
    a + b | torch.relu(a + b) | a * b | torch.relu(a * b) | a * a | a + a
    a + b[..., :1] | a[..., :1] + b | a * b[..., :1] | a[..., :1] * b | a[..., :1] * b[..., :1, :]
    a[..., :1] + b[..., :1, :] | a + b[0] | a[0] * b | a.max() + b | a.max() + b.min() | a.max() * b.min()
    a + 0.3 | a + 40 | a + -40 | torch.relu(a + -0.5) | a * 3 | a * -0.5 | a * 0 | torch.relu(a * -2)
    torch.cat([a, b], 1) | torch.cat([a, b], -1) | torch.relu(torch.cat([a, b, a], 0)) | torch.cat([a], 1)
    torch.relu(torch.cat([a, b], 1)) | torch.cat([a, b.contiguous()], 1) | torch.cat([a[:, :0], b], 1)
    torch.stack([a, b]) | torch.stack([a, b], -1)
    F.hardswish(a) | F.hardsigmoid(a) | torch.sigmoid(a) | torch.tanh(a) | F.elu(a) | F.elu(a, 0.3)
    torch.relu(a) | F.leaky_relu(a, 0.2) | F.leaky_relu(a, -0.5) | F.silu(a) | F.gelu(a)
    F.gelu(a, approximate="tanh") | torch.sigmoid(a.max()) | torch.tanh(a.max()) | F.hardswish(a.max())
    F.hardsigmoid(a.max()) | F.leaky_relu(a.min(), 0.2) | a.max().clamp(0.0, 0.5) | torch.relu(a.min())
    F.relu6(a) | F.hardtanh(a, -0.3, 0.4) | a.clamp(min=0.2) | a.clamp(max=0.2) | a.clamp(50.0, 60.0)
    a.clamp(0.4, 0.1) | a.clamp(0.2, 0.2)
"""
SHAPES = """
    a.flatten(1) | a.reshape(-1) | a.permute(self.reverse) | a.unsqueeze(1) | a[..., :1].squeeze(-1) | a.squeeze()
    a[..., 1] | a.narrow(-1, 1, 1) | a[..., :1].expand(b.size()) | a.unsqueeze(0).expand([2] + list(a.size()))
    a.repeat(self.twice) | a.repeat_interleave(2, -1) | a.repeat_interleave(2) | _, c = a.chunk(2, 1); c | a.clone()
    a.movedim(1, -1) | a.detach() | torch.unflatten(a, -1, [1, -1]) | torch.channel_shuffle(a, 2)
    a.max() | a.min() | a.sort()[0] | a.sort(1, True)[0]
    a.mean() | a.mean(-1) | a.mean([-1, -2]) | a.mean([-1, -2], True) | a.mean(1, True) | a.mean([2, -1])
    F.pad(a, [1, 2]) | F.pad(a, [0, 1, 2, 0]) | F.pad(a, [-1, 1])
"""
NORMS = """
    self.norm(a) | torch.relu(self.norm(a)) | self.bare(a) | self.flat(a.flatten(2).mean(2))
    F.layer_norm(a.transpose(1, -1), [8]) | self.layer(a.transpose(1, -1)) | self.gain(a.transpose(1, -1))
    self.group(a) | F.group_norm(a, 8) | F.group_norm(a, 1) | F.instance_norm(a) | self.instance(a)
    F.group_norm(a, 2, self.group.weight) | F.group_norm(a, 2, None, self.group.bias)
"""
SPATIAL = """
    F.max_poolNd(a, 2) | F.max_poolNd(a, 3, 2, 1) | F.max_poolNd(a, 2, 1, 0, 2) | F.max_poolNd(a, 1, 2)
    F.max_poolNd(a, 2, 2, ceil_mode=True) | F.max_poolNd(a, 2, 2, 1, ceil_mode=True) | torch.max_poolNd(a, [2])
    F.max_poolNd(a, 2, 3, ceil_mode=True) | F.avg_poolNd(a, 2, 3, 0, True) | F.avg_poolNd(a, [2], [1], [1])
    F.avg_poolNd(a, 2) | F.avg_poolNd(a, 3, 2, 1) | F.avg_poolNd(a, 3, 1, 1, False, False) | F.avg_poolNd(a, 1)
    F.avg_poolNd(a, 2, 2, 0, True) | F.avg_poolNd(a, 3, 2, 1, True) | F.avg_poolNd(a, 2, 2, 0, False, True, 3)
    F.adaptive_avg_poolNd(a, 1) | F.adaptive_avg_poolNd(a, 2) | F.adaptive_avg_poolNd(a, 3)
    F.adaptive_avg_poolNd(a, 11) | F.adaptive_avg_poolNd(a, a.size()[-N:])
    F.interpolate(a, scale_factor=2.0) | F.interpolate(a, scale_factor=2.1) | F.pixel_shuffle(a, 2)
    NEAREST(a, None, [0.5] * N) | NEAREST(a, None, [1.0] * N) | NEAREST(a, None, [3.0] * N)
    NEAREST(a, None, [1.05] * N) | NEAREST(a, [7] * N, None) | NEAREST(a, a.size()[-N:], None)
    LINEAR(a, [7] * N, False, None) | LINEAR(a, [9] * N, True, None) | LINEAR(a, [1] * N, True, None)
    LINEAR(a, None, False, [1.7] * N) | LINEAR(a, None, False, [1.13] * N) | LINEAR(a, a.size()[-N:], False, None)
"""

# Why an op may stay in float, as patterns of "kind: reason". Any other op must be quantized.
_QNNPACK = [
    r"(max|avg)_pool.d: qnnpack (refuses a 1x1|always divides|has no max_pool3d)",
]
_TALL_STRIDE = r"conv3d: with AMX, oneDNN overruns a buffer"
EXCUSES = {
    "all": [
        r"(gelu|silu): .* no static kernel",
        r"pad: (only padding with zeros|its input is in float)",
        r"upsample_(nearest1d|linear1d|trilinear3d): ",
        r"flip: ",
        r"conv.d: an op before it leaves the range",
        r"(add|clamp|avg_pool.d): its result does not fit the range",
        r".*: calibration never ran it",
    ],
    "portable": [*_QNNPACK, _TALL_STRIDE],
    "qnnpack": _QNNPACK,
    "server": [
        _TALL_STRIDE,
        r"(add|mul|stack|max|min|sort|mean|(adaptive_)?avg_pool.d|(group|layer|instance)_norm): .* no static kernel",
        r"(elu|leaky_relu|hardswish|(hard)?sigmoid|tanh): .* no static kernel",
        r"upsample_(bilinear2d|nearest3d): only nearest 2-d",
        r"batch_norm: only a batch of images",
        r"max_pool.d: its window is too wide or overhangs",
    ],
    "turbo": [
        r"(group|layer|instance)_norm: .* no static kernel",
        r"upsample_nearest[23]d: the pixels that torch picks",
        r"mean: only a mean over an image's positions",
    ],
}


def accepts(model, call):
    """No 8-bit tensor can hold NaN, such as the mean of an empty batch."""
    try:
        return not any(result.isnan().any() for result in call.on(model))
    except REFUSALS:
        return False


def sweep(target, cases, shapes, **members):
    """What is wrong with each case, a method's body by its label. It is calibrated on the first shape."""
    labels = {f"case{index}": label for index, label in enumerate(cases)}
    source = "".join(f"def {name}(self, x):\n{cases[label]}\n" for name, label in labels.items())
    model = define(source, **members)
    calls = {name: [Call(name, (noise(*shape),), {}) for shape in shapes] for name in labels}
    calls = {
        name: [c for c in tried if accepts(model, c)]
        for name, tried in calls.items()
        if accepts(model, tried[0])
    }
    assert len(calls) > len(cases) / 2
    calibration = {name: [tried[0].args] for name, tried in calls.items()}
    planned, _ = decided(model, calibration, target=target, config=STATIC, **EVERY_LAYER)
    found = [
        *left_in_float(planned, calls),
        *faults(planned, [call for tried in calls.values() for call in tried]),
    ]
    with using_engine(planned.target.engine):
        result, twin = phases.finish(planned), eager(source, **members)
        found += [f"{name}/{error}" for name, tried in calls.items() for error in errors(twin, result, tried)]
    return [f"{labels[fault.partition('/')[0]]}: {fault}" for fault in found]


def left_in_float(planned, methods):
    """The ops that are not static and have no excuse. An op with a float input has that of an earlier one."""
    excuses = [*EXCUSES["all"], *EXCUSES.get(planned.target.name, ())]
    found, excused = [], set()
    for op in planned.plan.decisions.values():
        if op.method not in methods or op.scheme is Scheme.STATIC:
            continue
        if any(re.match(excuse, f"{op.kind.removeprefix('aten::')}: {op.reason}") for excuse in excuses):
            excused.add(op.method)
        elif str(op.reason) != "its input is in float" or op.method not in excused:
            found.append(f"{op.name} is {op.scheme}, as {op.reason}")
    return found


def errors(model, result, calls):
    """The results that are farther from the float model's than rounding explains."""

    def outputs(module):
        return {(*call.args[0].shape, f"y{n}"): y for call in calls for n, y in enumerate(call.on(module))}

    def rounded(seed):
        with rounding.seed(seed):
            return outputs(model)

    with Rounding() as rounding:
        calls[0].on(model)
    return beyond_rounding(outputs(model), outputs(result), rounded)


def images(axes):
    size = (6, 7, 8)[-axes:]
    batches = [(2,), (1,), (0,), ()]
    return [*((*batch, CHANNELS, *size) for batch in batches), (3, CHANNELS, *(9, 4, 5)[-axes:])]


def sweep_expressions(target, axes, expressions, **members):
    """Each expression is a method, which applies it to two quantized tensors in every layout."""
    cases = {}
    for expression in expressions:
        *statements, result = expression.split("; ")
        lines = ["p, q = self.first(x), self.second(x)"]
        for number, layout in enumerate(LAYOUTS):
            lines += [
                f"a, b = {layout.format('p')}, {layout.format('q')}",
                *statements,
                f"y{number} = {result}",
            ]
        cases[expression] = "".join(f"  {line}\n" for line in [*lines, "return y0, y1, y2, y3"])
    first, second = (CONV[axes](CHANNELS, CHANNELS, 1) for _ in range(2))
    second.weight.data *= 3
    return sweep(target, cases, images(axes), first=first, second=second, **members)


@weightless
@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
def test_elementwise_ops(target, axes):
    assert not sweep_expressions(target, axes, listed(ELEMENTWISE))


@weightless
def test_shape_ops_and_reductions(target, axes):
    orders = {"reverse": list(range(axes + 2))[::-1], "twice": [2] * (axes + 2)}
    assert not sweep_expressions(target, axes, listed(SHAPES), **orders)


@weightless
def test_norms(target, axes):
    kind = getattr(nn, f"BatchNorm{axes}d")
    norms = {
        "norm": batch_norm(kind, CHANNELS),
        "bare": batch_norm(kind, CHANNELS, affine=False),
        "flat": batch_norm(nn.BatchNorm1d, CHANNELS),
        "layer": nn.LayerNorm(CHANNELS),
        "gain": nn.LayerNorm(CHANNELS, bias=False),
        "group": nn.GroupNorm(2, CHANNELS),
        "instance": getattr(nn, f"InstanceNorm{axes}d")(CHANNELS, affine=True),
    }
    for parameter in nn.ModuleDict(norms).parameters():
        nn.init.uniform_(parameter, -1, 2)
    assert not sweep_expressions(target, axes, listed(NORMS), **norms)


@resampling
@pytest.mark.filterwarnings("ignore:Quantized Adaptive Average Pool 3D")
def test_pooling_and_resizing(target, axes):
    text = SPATIAL.replace("NEAREST", "torch._C._nn.upsample_nearestNd")
    text = text.replace("LINEAR", f"torch._C._nn.upsample_{('', 'bi', 'tri')[axes - 1]}linearNd")
    text = re.sub("N(?!one)", str(axes), text)
    expressions = [e for e in listed(text) if axes > 1 or not e.endswith("True, 3)")]
    assert not sweep_expressions(target, axes, expressions)


def test_the_sweep_sees_a_missing_kernel_and_a_wrong_range():
    def narrow(node, operand):
        return replace(operand, scale=operand.scale / 8)

    (hardswish,) = (entry for entry in table.op_defs() if entry.name == "hardswish")
    table.register(replace(hardswish, derive=narrow))
    portable = registry.find("portable")
    kernels = {key: kernel for key, kernel in portable.kernels.items() if key[0] != "group_norm"}
    registry.register(replace(portable, kernels=kernels))
    assert "no static kernel" in sweep_expressions("portable", 2, ["F.group_norm(a, 2)"])[0]
    assert "rounding explains" in sweep_expressions("portable", 2, ["F.hardswish(a)"])[0]


FUSED = """
    torch.relu(Y) | F.relu6(Y) | F.hardtanh(Y, -0.3, 0.4) | Y.clamp(min=0.2) | Y.clamp(max=-0.2) | Y.clamp(0.4, 0.1)
    F.hardswish(Y) | F.silu(Y) | Y + y | torch.relu(Y + y) | torch.relu(y + Y) | Y + y[..., :1]
"""


@weighted
def test_ops_that_fuse_onto_a_convolution(target, axes):
    """Each is last once, where a kernel may give floats, and once feeds another layer."""
    start = f"  assert x.dim() == {axes + 2}\n  y = self.first(x)\n"
    cases = {e: f"{start}  return {e}, self.first({e})" for e in listed(FUSED.replace("Y", "self.second(y)"))}
    layers = {name: CONV[axes](CHANNELS, CHANNELS, 3, padding=1) for name in ("first", "second")}
    assert not sweep(target, cases, images(axes), **layers)


def sweep_layers(target, layers, shapes):
    """Each layer is a method, which applies it in every layout that keeps the channels in place."""
    cases = {
        layer: f"  return self.layers[{i}](x), torch.relu(self.layers[{i}](x.flip(-1)[..., ::2]))"
        for i, layer in enumerate(layers)
    }
    return sweep(target, cases, shapes, layers=nn.ModuleList(layers))


@weighted
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_convolutions(target, axes):
    options = [
        {"kernel_size": 1},
        {"kernel_size": 1, "stride": 2, "bias": False},
        {"kernel_size": 1, "padding": 2},
        {"kernel_size": 3, "padding": 1},
        {"kernel_size": 3, "padding": 2, "dilation": 2, "stride": 2},
        {"kernel_size": (1, 3, 2)[-axes:], "padding": (0, 1, 1)[-axes:], "stride": (2, 1, 3)[-axes:]},
        {"kernel_size": 2, "padding": "same"},
        {"kernel_size": 3, "padding": 1, "padding_mode": "reflect"},
        {"kernel_size": 3, "padding": 1, "padding_mode": "circular"},
        *({"kernel_size": 3, "padding": 1, "groups": g, "stride": s} for g in (2, 4, 8) for s in (1, 2)),
        {"kernel_size": 5, "padding": 2, "groups": 8},
        {"kernel_size": 3, "padding": 2, "groups": 8, "dilation": 2},
        {"kernel_size": 3, "padding": 2, "groups": 8},
    ]
    layers = [CONV[axes](CHANNELS, outputs, **o) for o in options for outputs in (8, 16)]
    assert not sweep_layers(target, [*layers, CONV[axes](CHANNELS, 1, 3, padding=1)], images(axes))


@weighted
def test_transposed_convolutions(target, axes):
    options = [
        {"kernel_size": 2, "stride": 2},
        {"kernel_size": 4, "stride": 2, "padding": 1, "bias": False},
        {"kernel_size": 3, "stride": 2, "padding": 1, "output_padding": 1},
        {"kernel_size": 1, "stride": 3, "output_padding": 2},
        {"kernel_size": 3, "dilation": 2, "padding": 1, "groups": 2},
        {"kernel_size": (1, 3, 2)[-axes:], "stride": (2, 1, 3)[-axes:], "groups": 8},
    ]
    layers = [TRANSPOSED[axes](CHANNELS, outputs, **o) for o in options for outputs in (8, 16)]
    assert not sweep_layers(target, layers, images(axes))


def sweep_scheme(target, model, calls, calibration=None, **options):
    planned, _ = decided(model, calibration, target=target, **EVERY_LAYER, **options)
    assert planned.plan.quantized_share("weight_bytes") == 1
    return faults(planned, [call for call in calls if accepts(model, call)])


@pytest.mark.parametrize("scheme", ["static", "dynamic", "dynamic-per-row"])
@pytest.mark.parametrize(
    ("target", "quantized_dtypes"),
    [*((t, True) for t in TARGETS), *((t, False) for t in TARGETS if t == "server")],
)
def test_linear_layers(target, quantized_dtypes, scheme):
    sizes = [(1, 1), (3, 5), (8, 1), (33, 16), (64, 65)]
    layers = nn.ModuleList(nn.Linear(*size, bias=index % 2 == 0) for index, size in enumerate(sizes))
    source = "def forward(self, x):\n  ys: List[Tensor] = []\n  for layer in self.layers:\n"
    source += "    part = x[..., : layer.in_features]\n    ys += [layer(part), torch.relu(layer(part.contiguous()))]\n  return ys"
    inputs = [noise(*shape, 64) for shape in [(16,), (1,), (0,), (), (3, 5), (2, 0), (2, 3, 4)]]
    inputs += [noise(64, 9).t(), noise(4, 64, 3).transpose(1, 2), torch.zeros(2, 64), noise(64).expand(3, 64)]
    calls = [Call("forward", (x,), {}) for x in inputs]
    options = {"config": [Rule(scheme)], "quantized_dtypes": quantized_dtypes}
    assert not sweep_scheme(target, define(source, layers=layers), calls, inputs[:1], **options)


recurrent = pytest.mark.parametrize(
    ("target", "scheme"),
    [*((t, "dynamic") for t in TARGETS), *((t, "float16") for t in TARGETS if t in ("x86", "server"))],
)


@recurrent
def test_recurrent_layers(target, scheme):
    options = [{}, {"bias": False}, {"num_layers": 2, "bidirectional": True, "batch_first": True}]
    layers = nn.ModuleList(kind(8, 12, **o) for kind in (nn.LSTM, nn.GRU) for o in options)
    source = "".join(
        f"def case{i}(self, x):\n  return [self.layers[{i}](x)[0]]\n" for i in range(len(layers))
    )
    inputs = [
        noise(5, 3, 8),
        noise(1, 1, 8),
        noise(5, 8),
        noise(8, 3, 5).permute(2, 1, 0),
        noise(5, 0, 8),
        noise(0, 5, 8),
    ]
    calls = [Call(f"case{i}", (x,), {}) for i in range(len(layers)) for x in inputs]
    assert not sweep_scheme(target, define(source, layers=layers), calls, config=[Rule(scheme)])


@recurrent
def test_recurrent_cells(target, scheme):
    cells = {
        "lstm": nn.LSTMCell(8, 12),
        "gru": nn.GRUCell(8, 12, bias=False),
        "tanh": nn.RNNCell(8, 12),
        "relu": nn.RNNCell(8, 12, nonlinearity="relu"),
    }
    source = "def forward(self, x):\n  return [self.lstm(x, self.lstm(x))[1]"
    source += "".join(f", self.{name}(x, self.{name}(x))" for name in ("gru", "tanh", "relu")) + "]"
    calls = [Call("forward", (x,), {}) for x in (noise(3, 8), noise(8), noise(0, 8), noise(8, 3).t())]
    assert not sweep_scheme(target, define(source, **cells), calls, config=[Rule(scheme)])
