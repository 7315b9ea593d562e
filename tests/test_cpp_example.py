"""tools/check-deployment builds the example and names it in RUN_MODEL."""

import os
import shutil
import subprocess

import pytest
import torch
from networks import cnn
from support import samples, sqnr
from turbo_ops.versions import save_for_version

import jitquant
from jitquant.passes.backend import turbo_library

RUN_MODEL = os.environ.get("RUN_MODEL")

pytestmark = pytest.mark.skipif(not RUN_MODEL, reason="the C++ example is not built")


def serve(model, x, folder, *options):
    torch.jit.save(model, folder / "m.pt")
    x.numpy().tofile(folder / "x.f32")
    command = [RUN_MODEL, *options, "m.pt", "x.f32", *map(str, x.shape)]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


@pytest.mark.parametrize("target", ["auto", "portable", "turbo"])
def test_a_result_runs_in_libtorch(target, tmp_path):
    model, inputs = cnn(), samples(1, 3, 8, 8)
    quantized = jitquant.quantize(model, inputs, target=target, cost_model=False)
    assert jitquant.explain(quantized).mac_share == 1
    options = []
    if target == "turbo":
        options = ["--library", shutil.copy(turbo_library.path(), tmp_path / "kernels.so")]

    done = serve(quantized, inputs[0], tmp_path, *options)
    assert done.returncode == 0, done.stderr
    scores = torch.zeros(1, 5)
    for index, value in map(str.split, done.stdout.splitlines()):
        scores[0, int(index)] = float(value)
    assert sqnr(quantized(inputs[0]), scores) > 80
    assert sqnr(model(inputs[0]), scores) > 30


def test_a_turbo_result_says_which_library_it_lacks(tmp_path):
    (x,) = samples(1, 3, 8, 8, count=1)
    result = jitquant.quantize(cnn(), [x], target="turbo", cost_model=False)
    assert "Unknown builtin op: jitquant_turbo::require_version" in serve(result, x, tmp_path).stderr
    save_for_version(result, tmp_path / "m.pt", 99)
    command = [RUN_MODEL, "--library", turbo_library.path(), "m.pt", "x.f32", *map(str, x.shape)]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1 and "needs version 99 of" in done.stderr


def test_neither_it_nor_the_kernel_library_links_python():
    for binary in (RUN_MODEL, turbo_library.path()):
        libraries = subprocess.run(["ldd", binary], capture_output=True, text=True, check=True).stdout
        names = [line.split()[0] for line in libraries.splitlines()]
        assert "libtorch_cpu.so" in names
        assert not [name for name in names if "python" in name]
