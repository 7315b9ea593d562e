"""tools/check-deployment builds the example and names it in RUN_MODEL."""

import os
import subprocess

import pytest
import torch
from networks import cnn
from support import samples, sqnr

import jitquant

RUN_MODEL = os.environ.get("RUN_MODEL")

pytestmark = pytest.mark.skipif(not RUN_MODEL, reason="the C++ example is not built")


@pytest.mark.parametrize("target", ["auto", "portable"])
def test_a_result_runs_in_libtorch(target, tmp_path):
    model, inputs = cnn(), samples(1, 3, 8, 8)
    quantized = jitquant.quantize(model, inputs, target=target, cost_model=False)
    assert jitquant.explain(quantized).mac_share == 1
    torch.jit.save(quantized, tmp_path / "m.pt")
    inputs[0].numpy().tofile(tmp_path / "x.f32")

    command = [RUN_MODEL, "m.pt", "x.f32", "1", "3", "8", "8"]
    printed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    scores = torch.zeros(1, 5)
    for index, value in map(str.split, printed.splitlines()):
        scores[0, int(index)] = float(value)
    assert sqnr(quantized(inputs[0]), scores) > 80
    assert sqnr(model(inputs[0]), scores) > 30


def test_it_links_no_python():
    libraries = subprocess.run(["ldd", RUN_MODEL], capture_output=True, text=True, check=True).stdout
    names = [line.split()[0] for line in libraries.splitlines()]
    assert "libtorch_cpu.so" in names
    assert not [name for name in names if "python" in name]
