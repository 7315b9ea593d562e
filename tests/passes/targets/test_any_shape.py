"""The forms that keep a result fast at shapes that calibration did not see. The benchmark times them."""

import copy
from pathlib import Path

import pytest
import torch
from support import (
    STATIC_INPUTS,
    after,
    decided,
    needs_engine,
    noise,
    ops,
    python,
    reload,
    samples,
    saved,
    script,
    sqnr,
)
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils._python_dispatch import TorchDispatchMode

import jitquant
from jitquant import Rule
from jitquant.driver import diagnosis
from jitquant.passes import torchscript
from jitquant.passes.backend.packing import using_engine
from jitquant.passes.bridge import holders
from jitquant.passes.quant.weight_limits import pair_bound
from jitquant.passes.quant.weights import QuantizedWeight
from jitquant.passes.targets import server
from jitquant.passes.targets.engines import stable_layout
from jitquant.passes.targets.server import packed_weights
from jitquant.reports.summary import plan_of

pytestmark = pytest.mark.skipif(not server.is_available(), reason="needs oneDNN on x86-64")

CONV, MATMUL = "onednn::qconv_pointwise", "onednn::qlinear_pointwise"
CPU_INFO = Path("/proc/cpuinfo")


def yes() -> bool:
    return True


def no() -> bool:
    return False


@pytest.fixture
def cpu(monkeypatch):
    """Makes results take the paths of another CPU, all of which are right on this one."""

    def pretend(vnni, wide=False):
        monkeypatch.setattr(packed_weights, "_has_vnni", yes if vnni else no)
        monkeypatch.setattr(packed_weights, "_has_wide_vectors", yes if wide else no)
        holders._type_of.cache_clear()

    yield pretend
    holders._type_of.cache_clear()


class Watcher(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.kinds = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.kinds.append(op._schema.name)
        return op(*args, **(kwargs or {}))


def kinds_run(model, x):
    with Watcher() as watcher:
        model(x)
    return watcher.kinds


def quantized(model, data, **options):
    options = {"cost_model": False, "repair": False, **options}
    assert diagnosis.kernel_faults(*decided(script(model), data, **options)) == []
    return reload(jitquant.quantize(model.eval(), data, **options))


class Bottleneck(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Conv2d(8, 40, 1, 2), nn.Conv2d(40, 40, 1)
        self.c, self.d = nn.Conv2d(40, 40, 1, padding=1), nn.Conv2d(40, 40, 1)

    def forward(self, x):
        x = self.a(x).relu()
        return self.d(nn.functional.silu(self.c(torch.relu(self.b(x) + x)))).clamp(-0.2, 0.2)


@pytest.mark.parametrize(
    ("model", "seen", "others", "config"),
    [
        (Bottleneck, (2, 8, 6, 6), [(1, 8, 1, 1), (3, 8, 5, 2), (8, 3, 3), (0, 8, 4, 4)], []),
        (lambda: nn.Sequential(nn.Conv1d(8, 40, 1, 3), nn.ReLU()), (2, 8, 9), [(1, 8, 1), (0, 8, 4)], []),
        (lambda: nn.Sequential(nn.Conv3d(8, 40, 1), nn.ReLU()), (2, 8, 3, 3, 3), [(1, 8, 1, 2, 3)], []),
        (lambda: nn.Linear(8, 40), (2, 5, 8), [(8,), (3, 8), (0, 2, 8)], [Rule("static")]),
        (lambda: nn.Linear(8, 40), (2, 5, 8), [(8,), (3, 8), (0, 2, 8)], [Rule("dynamic-per-row")]),
    ],
)
def test_with_vnni_a_pointwise_layer_is_a_matmul(cpu, model, seen, others, config):
    model, data, results = model(), samples(*seen), {}
    for vnni in (False, True):
        cpu(vnni)
        results[vnni] = quantized(model, data, config=config)
    assert MATMUL not in kinds_run(results[False], data[0]) and CONV not in kinds_run(results[True], data[0])
    for x in (data[0], *(noise(*shape) for shape in others)):
        assert results[True](x).shape == model(x).shape
        assert sqnr(results[False](x), results[True](x)) > 50 and sqnr(model(x), results[True](x)) > 25
    with pytest.raises((RuntimeError, torch.jit.Error)):
        results[True](noise(*(2 * size for size in seen)))


@pytest.mark.parametrize(
    ("vnni", "wide", "outputs", "needs_plain"),
    [(False, False, 48, False), (True, False, 64, True), (True, True, 64, False), (True, True, 40, True)],
)
def test_with_vnni_another_shape_gets_the_plain_weight(cpu, vnni, wide, outputs, needs_plain):
    cpu(vnni, wide)
    model, data, x = nn.Conv2d(8, outputs, 3, padding=1), samples(1, 8, 6, 6), noise(2, 8, 5, 9)
    result = quantized(model, data)
    assert "aten::to_mkldnn" not in kinds_run(result, data[0])
    assert ("aten::to_mkldnn" in kinds_run(result, x)) == needs_plain
    assert sqnr(model(x), result(x)) > 30


class Summed(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Conv2d(8, 48, 3, padding=1), nn.Conv2d(48, 48, 3, padding=1)

    def forward(self, x):
        x = self.a(x).relu()
        return torch.relu(self.b(x) + x)


@pytest.mark.parametrize(
    ("model", "axes"),
    [
        (lambda: nn.Conv1d(8, 48, 3, 2, 2, 2), 1),
        (lambda: nn.Conv1d(8, 96, 2, groups=2), 1),
        (lambda: nn.Conv2d(8, 96, (1, 3), groups=2), 2),
        (lambda: nn.Conv2d(8, 80, 1, groups=2), 2),
        (lambda: nn.Conv3d(8, 48, 2), 3),
        (lambda: nn.Conv3d(8, 96, 2, groups=2), 3),
        (Summed, 2),
    ],
)
def test_the_plain_weight_gives_what_the_packed_one_does(cpu, model, axes):
    model, data, x = model(), samples(2, 8, *[5] * axes), noise(1, 8, *[7] * axes)
    results = []
    for vnni in (False, True):
        cpu(vnni)
        results.append(quantized(model, data))
    assert "aten::to_mkldnn" in kinds_run(results[1], x) and torch.equal(results[0](x), results[1](x))


PROBE = """
from jitquant.passes.targets.server import packed_weights
print(packed_weights._has_vnni(), packed_weights._has_wide_vectors())
"""


@pytest.mark.skipif(not CPU_INFO.exists(), reason="needs Linux's list of the CPU's features")
@pytest.mark.parametrize(
    ("cap", "vnni_flags", "wide_flags"),
    [
        # With AVX-512, oneDNN has the kernels that pick layouts by shape even where the CPU lacks VNNI.
        ("DEFAULT", {"avx_vnni", "avx512bw"}, {"avx512bw"}),
        ("AVX2_VNNI", {"avx_vnni"}, set()),
        ("AVX2", set(), set()),
    ],
)
def test_the_probes_agree_with_linux_about_this_cpu(cap, vnni_flags, wide_flags):
    """oneDNN reads its cap once, so each needs a process. A cap makes this CPU stand in for a lesser one."""
    flags = set(CPU_INFO.read_text().split())
    done = python("-c", PROBE, ONEDNN_MAX_CPU_ISA=cap)
    assert done.stdout.split() == [str(bool(flags & vnni_flags)), str(bool(flags & wide_flags))], done.stderr


@pytest.mark.parametrize("target", ["server", "portable"])
def test_one_row_takes_the_fused_kernel(target):
    model = nn.Sequential(nn.Linear(256, 512, bias=False), nn.ReLU(), nn.Linear(512, 256)).eval()
    result = jitquant.quantize(model, target=target, cost_model=False)
    assert len(saved(result)) < 1.25 * 2 * 256 * 512
    for loaded in (reload(result), copy.deepcopy(result), reload(torchscript.freeze(result.eval()))):
        assert "aten::amax" not in kinds_run(loaded, noise(1, 1, 256))
        assert "aten::amax" in kinds_run(loaded, noise(2, 1, 256))
        for x in (noise(1, 1, 256), noise(256), noise(1, 256) * 1e4, noise(3, 256)):
            assert sqnr(model(x), loaded(x)) > 33


@pytest.mark.parametrize("target", ["server", "portable"])
def test_one_small_row_keeps_its_precision(target):
    model, x = nn.Linear(64, 64, bias=False), noise(1, 64) * 1e-4
    assert sqnr(model(x), jitquant.quantize(model, target=target, cost_model=False)(x)) > 35


@pytest.mark.parametrize("target", ["server", "portable"])
@pytest.mark.parametrize("rows", [1, 8])
def test_an_outlier_row_spares_its_batch(target, rows):
    model = nn.Sequential(nn.Linear(512, 512), nn.GELU(), nn.Linear(512, 512)).eval()
    data = [torch.randn(rows, 512) * gain for gain in (0.1, 0.3, 1.0, 1.0, 1.0, 8.0)]
    result, x = jitquant.quantize(model, data, target=target, repair=False), torch.randn(8, 512)
    x[0, 0] = 1000
    assert plan_of(result).quantized() and sqnr(model(x)[1:], result(x)[1:]) > 25


LAYOUT_CHANGING = {
    "pointwise": (lambda: nn.Conv2d(32, 192, 1), (2, 32, 5, 5), 0),
    "strided and padded": (lambda: nn.Conv2d(32, 256, 1, 2, 1, bias=False), (2, 32, 5, 5), 0),
    "grouped pointwise": (lambda: nn.Conv1d(64, 320, 1, groups=2), (2, 64, 7), 0),
    "windowed": (lambda: nn.Conv2d(16, 96, 3, padding=1), (2, 16, 5, 5), 2),
    "grouped": (lambda: nn.Conv1d(64, 80, 3, groups=2), (2, 64, 7), 2),
    "volume": (lambda: nn.Conv3d(16, 48, 2), (2, 16, 3, 3, 3), 2),
}


@pytest.mark.parametrize("name", LAYOUT_CHANGING)
@needs_engine("qnnpack")
def test_portable_convolutions_need_no_other_layout(name):
    layer, shape, convolutions = LAYOUT_CHANGING[name]
    model, data = nn.Sequential(layer(), nn.ReLU()), samples(*shape)
    result = quantized(model, data, target="portable")
    counts = ops(result)
    assert sum(count for kind, count in counts.items() if kind.startswith("quantized::conv")) == convolutions
    others = [noise(1, shape[1], *(size + 3 for size in shape[2:])), data[0][0]]
    for engine in ("x86", "onednn", "qnnpack"):
        with using_engine(engine):
            loaded = reload(result)
            assert all(sqnr(model(x), loaded(x)) > 30 for x in (data[0], *others))
            assert loaded(data[0][:0]).shape == model(data[0][:0]).shape


def test_a_second_layout_takes_little_room_in_the_file():
    model = nn.Sequential(nn.Conv2d(64, 384, 3), nn.ReLU())
    result = quantized(model, samples(1, 64, 4, 4), target="portable", **STATIC_INPUTS)
    assert len(saved(result)) < 1.2 * model[0].weight.numel()


def test_under_x86_such_a_convolution_goes_to_fbgemm():
    model, data = nn.Sequential(nn.Conv2d(32, 192, 1), nn.ReLU()), samples(2, 32, 5, 5)
    result = quantized(model, data, target="x86")
    (conv,) = (node for node in after(result, "freeze").walk() if node.kind == "quantized::conv2d_relu")
    assert conv.const("packed_weight").weight().q_per_channel_zero_points().count_nonzero() == 1
    assert sqnr(model(data[0]), result(data[0])) > 30


def test_a_moved_zero_point_changes_no_value_and_cannot_saturate():
    qvalues = torch.tensor([[127, 1, -127, -1], [64, 64, 0, 0]], dtype=torch.int8)[:, :, None, None]
    weight = QuantizedWeight(qvalues, torch.tensor([0.5]), torch.tensor([0]), None)
    moved = stable_layout.with_a_zero_point(weight)
    assert moved.zero_point.tolist() == [0, -1] and torch.equal(moved.dequantize(), weight.dequantize())
    assert pair_bound(moved.levels.float()).max() <= 128


class Recurrent(nn.Module):
    """Takes a batch of sequences, and gives results with the batch first."""

    def __init__(self, kind):
        super().__init__()
        self.kind = kind
        self.lstm = nn.LSTM(16, 16, 2, batch_first=True, bidirectional=True)
        self.gru, self.cell = nn.GRU(16, 16), nn.LSTMCell(16, 16)

    def forward(self, x):
        if self.kind == "lstm":
            y, (_, state) = self.lstm(x)
            return y, state.transpose(0, 1)
        if self.kind == "gru":
            y, state = self.gru(x.transpose(0, 1))
            return y.transpose(0, 1), state.transpose(0, 1)
        if self.kind == "packed":
            packed, state = self.gru(pack_padded_sequence(x, torch.tensor([5, 4, 4, 2]), True))
            return pad_packed_sequence(packed, True)[0], state.transpose(0, 1)
        return self.cell(x[:, 0])


@pytest.mark.parametrize("kind", ["lstm", "gru", "packed", "cell"])
@pytest.mark.parametrize("target", ["server", "portable"])
def test_a_recurrent_layer_gives_a_sample_the_same_result_in_any_batch(kind, target):
    model, x = script(Recurrent(kind)), noise(4, 5, 16)
    result, outlier = reload(jitquant.quantize(model, target=target)), x.clone()
    outlier[1, 0, 0], outlier[2] = 1e4, 7 * x[2]
    assert plan_of(result).quantized()
    for expected, actual, beside_outlier in zip(model(x), result(x), result(outlier), strict=True):
        assert sqnr(expected, actual) > 35 and torch.equal(actual[[0, 3]], beside_outlier[[0, 3]])
