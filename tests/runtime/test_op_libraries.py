"""Archives that call the ops of another library."""

import json
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from support import noise, script, sqnr
from torch import nn

import jitquant
from jitquant import ModelError, cli
from jitquant.runtime import libraries

DEFINITION = """
import torch

library = torch.library.Library("{name}", "DEF")
library.define("twice(Tensor x) -> Tensor")
library.impl("twice", lambda x: 2 * x, "CPU")
"""
# An op that is destroyed would leave graphs that point at it.
KEPT_ALIVE = []


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    KEPT_ALIVE.extend(sys.modules.values())


def archive_calling(op):
    """Writes m.pt, a linear layer followed by an op that this process lacks, and gives the layer."""
    layer = nn.Linear(16, 16)
    script(nn.Sequential(layer, nn.Tanh())).save("plain.pt")
    with zipfile.ZipFile("plain.pt") as plain, zipfile.ZipFile("m.pt", "w") as changed:
        for name in plain.namelist():
            if not name.endswith(".debug_pkl"):
                changed.writestr(name, plain.read(name).replace(b"torch.tanh(", f"ops.{op}(".encode()))
    return layer


def test_a_trusted_package_is_imported(monkeypatch):
    monkeypatch.setattr(libraries, "_TRUSTED_PACKAGES", ("trusted_ops",))
    layer, x = archive_calling("trusted_ops.twice"), noise(2, 16)
    with pytest.raises(ModelError, match=r"needs trusted_ops::twice.*Install.*No module named"):
        jitquant.load("m.pt")
    Path("trusted_ops.py").write_text(DEFINITION.format(name="trusted_ops"))
    monkeypatch.syspath_prepend(Path.cwd())
    torch.testing.assert_close(jitquant.load("m.pt")(x), 2 * layer(x))
    archive_calling("trusted_ops.thrice")
    with pytest.raises(ModelError, match=r"trusted_ops::thrice.*lacks the op"):
        jitquant.load("m.pt")


def test_an_archive_cannot_choose_what_is_imported():
    Path("other_ops.py").write_text("open('imported', 'w').close()")
    archive_calling("other_ops.twice")
    with pytest.raises(ModelError, match=r"m\.pt needs other_ops::twice.*--op-library"):
        jitquant.load("m.pt")
    assert not Path("imported").exists()


@pytest.mark.parametrize(("name", "source"), [("named_ops", "named_ops"), ("filed_ops", "./filed_ops.py")])
def test_the_option_loads_a_module_or_a_file(name, source):
    Path(f"{name}.py").write_text(DEFINITION.format(name=name))
    layer, x = archive_calling(f"{name}.twice"), noise(8, 16)
    np.save("x.npy", x.numpy())
    command = ["quantize", "m.pt", "--calibration", "x.npy", "--no-cost-model", "-o", "q.pt"]
    assert cli.main(command) == 2
    assert cli.main([*command, "--op-library", source]) == 0
    assert 30 < sqnr(2 * layer(x), jitquant.load("q.pt")(x)) < 90


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("absent.so", "no op library at absent.so"),
        ("absent", "No module named 'absent'"),
        ("junk.so", r"junk.so cannot be loaded"),
        ("junk.py", r"junk.py cannot be loaded"),
    ],
)
def test_a_library_that_cannot_be_loaded_is_named(source, message, capsys):
    for name in ("junk.so", "junk.py"):
        Path(name).write_text("neither code nor a library")
    assert cli.main(["inspect", "m.pt", "--json", "--op-library", source]) == 2
    assert message in json.loads(capsys.readouterr().out)["error"]
