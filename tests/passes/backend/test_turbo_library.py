"""Building, finding and loading the turbo target's kernel library."""

import dataclasses
import shutil
import sys

import pytest
import torch
from networks import cnn
from support import python, samples
from turbo_ops.versions import save_for_version

import jitquant
from jitquant import cli
from jitquant.passes import torchscript
from jitquant.passes.backend import turbo_library
from jitquant.passes.bridge import kernel_build, toolchain


@pytest.fixture
def result(tmp_path):
    """A turbo result, which is also saved as ``m.pt``, beside an input and its output in ``io.pt``."""
    inputs = samples(1, 3, 8, 8)
    result = jitquant.quantize(cnn(), inputs, target="turbo", cost_model=False)
    result.save(tmp_path / "m.pt")
    torch.save((inputs[0], result(inputs[0])), tmp_path / "io.pt")
    return result


def run_python(source, folder, **environment):
    done = python("-W", "ignore", "-c", f"import os; os.chdir({str(folder)!r})\n{source}", **environment)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


def test_the_command_prints_only_the_path(capsys):
    assert cli.main(["library"]) == 0
    assert capsys.readouterr().out == f"{turbo_library.path()}\n"
    assert torch.ops.jitquant_turbo.version() == turbo_library.VERSION


RUNS = """
from torch.jit._serialization import load
x, y = torch.load("io.pt")
assert torch.equal(load("m.pt")(x), y)
"""


@pytest.mark.parametrize(
    "start",
    [
        "import jitquant, torch",
        "import torch; torch.ops.load_library('twin.so'); import jitquant; jitquant.load('m.pt')",
        "import jitquant, torch; torch.ops.load_library('twin.so')",
    ],
)
def test_importing_makes_a_result_loadable_even_beside_a_copy_of_the_library(start, result, tmp_path):
    shutil.copy(turbo_library.path(), tmp_path / "twin.so")
    run_python(start + RUNS, tmp_path, CXX="absent")


WITHOUT_A_COMPILER = """
import os, pytest, torch, jitquant
assert not os.path.exists("cache")
model = torch.nn.Linear(8, 8)
for attempt in (lambda: jitquant.quantize(model, target="turbo"), lambda: jitquant.load("m.pt")):
    with pytest.raises(jitquant.ConfigError, match=r"no C.. compiler named absent. It needs GCC or Clang"):
        attempt()
assert "linear_dynamic" in str(jitquant.quantize(model, target="portable", cost_model=False).graph)
"""


def test_without_a_compiler_only_turbo_is_missing(result, tmp_path):
    run_python(WITHOUT_A_COMPILER, tmp_path, CXX="absent", JITQUANT_CACHE="cache")


def test_a_result_for_a_later_version_is_refused_by_torch_itself(result, tmp_path):
    save_for_version(result, tmp_path / "m.pt", 99)
    complaint = f"needs version 99 of the kernel library, but version {turbo_library.VERSION} is loaded"
    with pytest.raises(RuntimeError, match=complaint):
        torchscript.load(tmp_path / "m.pt")
    with pytest.raises(jitquant.ModelError, match=complaint):
        jitquant.load(tmp_path / "m.pt")


def test_an_older_library_that_is_already_loaded_is_refused(monkeypatch):
    turbo_library.LIBRARY.load()
    monkeypatch.setattr(turbo_library, "VERSION", 99)
    library = turbo_library.LIBRARY
    with pytest.raises(jitquant.ConfigError, match="jitquant needs 99"):
        dataclasses.replace(library, register_ops=lambda: library.register_ops()).load()


def test_a_build_is_named_by_its_sources_and_not_by_torch(tmp_path, monkeypatch):
    name = kernel_build.file_name()
    copy = shutil.copytree(toolchain.sources("kernels"), tmp_path / "kernels")
    monkeypatch.setattr(toolchain, "sources", lambda name: copy)
    monkeypatch.setattr(torch, "__version__", "0.0.1")
    assert kernel_build.file_name() == name
    (copy / "simd" / "plain.h").write_text("")
    assert kernel_build.file_name() != name


OLD_COMPILER = """
import pathlib, sys
if "-mavxvnni" in sys.argv:
    sys.exit("error: unrecognized command-line option")
if "-o" in sys.argv:
    objects = [pathlib.Path(name).read_text() for name in sys.argv if name.endswith(".o") and "-shared" in sys.argv]
    pathlib.Path(sys.argv[sys.argv.index("-o") + 1]).write_text("\\n".join([*objects, " ".join(sys.argv)]))
"""


def test_an_isa_that_the_compiler_lacks_is_left_out_with_a_notice(tmp_path, monkeypatch, capsys):
    (tmp_path / "compiler.py").write_text(OLD_COMPILER)
    monkeypatch.setenv("CXX", f"{sys.executable} -S {tmp_path / 'compiler.py'}")
    monkeypatch.delenv("JITQUANT_BUILD_SETS", raising=False)
    monkeypatch.setattr(kernel_build.platform, "machine", lambda: "x86_64")
    kernel_build.build(tmp_path / "library", tmp_path)
    assert "too old for avx_vnni" in capsys.readouterr().err
    words = (tmp_path / "library").read_text().split()
    sets = [word.removeprefix("-DJITQUANT_ISA_") for word in words if word.startswith("-DJITQUANT_ISA_")]
    assert sets == ["PLAIN", "AVX2", "AVX512_VNNI", "AMX"]
    assert {word for word in words if "WITHOUT" in word} == {"-DJITQUANT_WITHOUT_AVX_VNNI"}
    assert not [word for word in words if "rpath" in word]
    with pytest.raises(toolchain.BuildError, match="no kernels for avx_vnni"):
        kernel_build.build(tmp_path / "library", tmp_path, all_isas=True)
