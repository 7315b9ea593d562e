"""``script``, ``trace`` and ``load``."""

import io
import warnings

import pytest
import torch
from networks import mlp
from support import noise
from torch import nn

import jitquant


class Unscriptable(nn.Module):
    def forward(self, *inputs):
        return {"sum": sum(inputs)}


def test_script_compiles_modules_functions_and_classes_in_silence():
    def doubled(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model, x = mlp(), noise(2, 16)
        scripted = jitquant.script(model)

        @jitquant.script
        class Doubler:
            def __init__(self):
                pass

            def apply(self, x: torch.Tensor) -> torch.Tensor:
                return doubled(x)

        @jitquant.script
        def use(x: torch.Tensor) -> torch.Tensor:
            return Doubler().apply(x)

    assert isinstance(scripted, torch.jit.ScriptModule) and jitquant.script(scripted) is scripted
    assert torch.equal(scripted(x), model(x)) and torch.equal(use(x), 2 * x)


def test_what_does_not_script_can_be_traced():
    with pytest.raises(jitquant.ModelError, match=r"this Unscriptable.*jitquant\.trace"):
        jitquant.script(Unscriptable())
    traced, x = jitquant.trace(Unscriptable(), (noise(2), noise(2)), strict=False), noise(3)
    assert torch.equal(traced(x, x)["sum"], 2 * x)


@pytest.mark.parametrize("given", [str, lambda path: path, lambda path: io.BytesIO(path.read_bytes())])
def test_load_opens_a_float_archive_with_its_extra_files(given, tmp_path):
    model, x, stored = mlp(), noise(2, 16), {"labels.txt": b"cat", "words/vocab.bin": b"\xff\0"}
    model.save(tmp_path / "m.pt", _extra_files=stored)
    files = {}
    assert torch.equal(jitquant.load(given(tmp_path / "m.pt"), extra_files=files)(x), model(x))
    assert files == stored


@pytest.mark.parametrize(
    ("source", "message"),
    [(io.BytesIO(), "The file is empty"), (io.StringIO("text"), "binary file"), (3, "not as int")],
)
def test_load_refuses_what_is_no_archive(source, message):
    with pytest.raises(jitquant.ModelError, match=message):
        jitquant.load(source)
