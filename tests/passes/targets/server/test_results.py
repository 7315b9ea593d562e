"""What a result of the server target holds, and where it runs."""

import copy
import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from server_models import CONV, STATIC, Residual, conv, lowered
from support import noise, ops, python, reload, samples, saved, script, sqnr
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import jitquant
from jitquant import Rule
from jitquant.extend import Kernel, Trap
from jitquant.passes.targets import server
from jitquant.reports.summary import plan_of

pytestmark = pytest.mark.skipif(not server.is_available(), reason="needs oneDNN on x86-64")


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


RUN = """
import sys, torch
from torch.jit._serialization import load
torch.save(load(sys.argv[1])(torch.load(sys.argv[2])), sys.argv[2])
"""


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


def test_a_middling_layer_with_one_row_gets_the_kernel_with_the_least_set_up():
    result = lowered(nn.Sequential(nn.Linear(384, 384)), samples(1, 384), cost_model=True)
    (decision,) = plan_of(result).quantized()
    with Watcher() as watcher:
        result(noise(1, 384))
    assert decision.precision.is_per_row and "quantized" in watcher.ops and "onednn" not in watcher.ops


def test_a_registered_kernel_is_kept_without_quantized_dtypes():
    jitquant.extend.register_kernel("server", "linear", Kernel("mine", None, [Trap("it is mine", bool)]))
    options = {"config": STATIC, "quantized_dtypes": False}
    result = lowered(nn.Sequential(nn.Linear(8, 8), nn.ReLU()), samples(4, 8), **options)
    assert str(plan_of(result).decisions["0:linear"].reason) == "it is mine"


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


@pytest.mark.parametrize("bias", [True, False])
def test_a_float16_layer_takes_two_bytes_a_weight_in_the_file(bias):
    model = script(nn.Sequential(nn.Linear(256, 512, bias), nn.ReLU()))
    result, packed_by_torch = (
        jitquant.quantize(model, target=target, config=[Rule("float16")]) for target in ("server", "fbgemm")
    )
    assert len(saved(result)) < 2.1 * 256 * 512 < len(saved(packed_by_torch)) / 1.9
    x = noise(3, 256)
    for each in (result, reload(result), reload(reload(result)), copy.deepcopy(result)):
        assert torch.equal(each(x), packed_by_torch(x))
