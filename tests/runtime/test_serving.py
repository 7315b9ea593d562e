"""A result in a process that lives long, and forks."""

import os
import sys
from pathlib import Path

import pytest
import torch
from support import noise, python, samples
from torch import nn

import jitquant

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")

LOADERS = {
    "jitquant": "import jitquant; model = jitquant.load(path)",
    "torch, and a first call": "import jitquant; model = load(path); model(x)",
    "without jitquant": "with ThreadPoolExecutor(1) as pool: model = pool.submit(load, path).result()",
}
FORKS = """
import os, signal, sys, torch
from concurrent.futures import ThreadPoolExecutor
from torch.jit._serialization import load
path, (x, y) = sys.argv[1], torch.load(sys.argv[2])
torch.set_num_threads(2)
{}
if os.fork() == 0:
    signal.alarm(30)
    os._exit(0 if torch.allclose(model(x), y, atol=1e-3) and torch.get_num_threads() == 2 else 1)
assert os.wait()[1] == 0, "the worker hangs, or is wrong"
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork")
@pytest.mark.parametrize(
    ("target", "loader"),
    [("turbo", "jitquant"), ("portable", "torch, and a first call"), *(("server", name) for name in LOADERS)],
)
def test_a_worker_that_is_forked_after_loading_runs(target, loader, tmp_path):
    model, data = (
        nn.Sequential(nn.Conv2d(64, 128, 3), nn.ReLU(), nn.Conv2d(128, 128, 3)),
        samples(1, 64, 32, 32),
    )
    result = jitquant.quantize(model.eval(), data[:2], target=target)
    result.save(tmp_path / "m.pt")
    torch.save((data[0], result(data[0])), tmp_path / "x.pt")
    done = python("-c", FORKS.format(LOADERS[loader]), tmp_path / "m.pt", tmp_path / "x.pt")
    assert done.returncode == 0, done.stderr


class TwoMethods(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(64, 64)

    def forward(self, x):
        return self.layer(x)

    @torch.jit.export
    def twice(self, x):
        return self.layer(self.layer(x))


@pytest.mark.parametrize("method", ["forward", "twice"])
def test_a_loaded_result_bypasses_the_optimizer(method, tmp_path):
    result, x = jitquant.quantize(TwoMethods().eval(), cost_model=False), noise(4, 64)
    result.save(tmp_path / "m.pt")
    loaded = jitquant.load(tmp_path / "m.pt")

    def is_profiled(model):
        y = model(x) if method == "forward" else model.twice(x=x)
        return y, "prim::profile" in str(torch.jit.last_executed_optimized_graph())

    (want, before), (got, after) = is_profiled(result), is_profiled(loaded)
    assert before and not after and torch.equal(want, got)
    assert torch._C._get_graph_executor_optimize()
    assert getattr(loaded, method).schema.name == method


@on_linux
def test_a_dropped_pack_is_unmapped_while_its_neighbours_stay(kernel_library):
    def is_mapped(address):
        ranges = [line.split()[0].split("-") for line in Path("/proc/self/maps").read_text().splitlines()]
        return any(int(start, 16) <= address < int(end, 16) for start, end in ranges)

    ops, weight = torch.ops.jitquant_turbo, torch.randint(-64, 64, (512, 512), dtype=torch.int8)
    packs = [ops.pack(weight, torch.ones(512), torch.zeros(512), 1) for _ in range(3)]
    address = packs[1].data_ptr()
    assert is_mapped(address)
    del packs[1]
    assert not is_mapped(address)
    assert all(torch.equal(ops.unpack(pack)[0], weight) for pack in packs)
