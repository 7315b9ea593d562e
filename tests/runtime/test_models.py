import zipfile

import numpy as np
import onnx
import pytest
import safetensors.torch
import torch
from networks import mlp
from support import needs_engine, noise, samples, saved, sqnr
from torch import nn

import jitquant
from jitquant import ModelError
from jitquant.passes import torchscript
from jitquant.runtime import archives


def as_onnx(model, path):
    onnx.save(onnx.helper.make_model(onnx.helper.make_graph([], "g", [], [])), path, format="protobuf")


def as_array(model, path):
    with path.open("wb") as file:
        np.save(file, np.ones(3))


OLD = {"_use_new_zipfile_serialization": False}


@pytest.mark.parametrize(
    ("save", "message"),
    [
        (lambda m, p: torch.save(m.state_dict(), p), "state dict.*load the weights"),
        (lambda m, p: torch.save({"epoch": 1, "model": m.state_dict()}, p, **OLD), "state dict"),
        (lambda m, p: safetensors.torch.save_file(m.state_dict(), p), "state dict"),
        (lambda m, p: torch.save(m, p), "pickled Python model.*jitquant.trace"),
        (lambda m, p: torch.save(m, p, **OLD), "pickled Python model"),
        (as_onnx, "ONNX model"),
        (as_array, "NumPy array"),
        (lambda m, p: p.write_bytes(saved(torchscript.script(m))[:900]), "cut short"),
        (lambda m, p: p.write_text("version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
        (lambda m, p: p.write_text("hello"), "not a TorchScript archive"),
        (lambda m, p: p.touch(), "is empty"),
        (lambda m, p: None, "no model file"),
    ],
)
def test_what_is_no_archive_is_recognised_by_its_content(save, message, tmp_path):
    save(nn.Linear(2, 2), tmp_path / "model.pt")
    with pytest.raises(ModelError, match=message):
        jitquant.quantize(tmp_path / "model.pt")


def test_weights_that_fail_their_checksum_are_refused(tmp_path):
    model = mlp()
    weight = next(model.parameters()).detach().numpy().tobytes()
    (tmp_path / "m.pt").write_bytes(saved(model).replace(weight, bytes(len(weight))))
    with pytest.raises(ModelError, match=r"m\.pt is cut short or damaged.*CRC"):
        jitquant.quantize(tmp_path / "m.pt")


def rewritten(model, path, edit):
    model.save(path.with_suffix(".source"))
    with zipfile.ZipFile(path.with_suffix(".source")) as old, zipfile.ZipFile(path, "w") as new:
        for name in old.namelist():
            if (content := edit(name, old.read(name))) is not None:
                new.writestr(name, content)
    return path


class Offset(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(16, 16)

    def forward(self, x):
        return self.layer(x + torch.ones(x.size(0), 1, device=x.device))


def test_an_archive_traced_on_a_gpu_runs(tmp_path):
    def on_gpu(name, content):
        if name.endswith(".py"):
            return content.replace(b'device("cpu")', b'device("cuda:0")')
        return content.replace(b"X\x03\0\0\0cpu", b"X\x06\0\0\0cuda:0") if name.endswith(".pkl") else content

    x = noise(2, 16)
    model = torchscript.trace(Offset().eval(), x)
    path = rewritten(model, tmp_path / "gpu.pt", on_gpu)
    assert "cuda:0" in torchscript.load(path, "cpu").code
    assert torch.equal(archives.load(path)(x), model(x))
    assert sqnr(model(x), jitquant.quantize(path, samples(2, 16), cost_model=False)(x)) > 25


def test_an_archive_in_an_old_format_runs(tmp_path):
    def as_version_3(name, content):
        if name.endswith(("byteorder", "serialization_id", ".debug_pkl")):
            return None
        return b"3\n" if name.endswith("/version") else content

    model, x = mlp(), noise(2, 16)
    path = rewritten(model, tmp_path / "old.pt", as_version_3)
    assert sqnr(model(x), jitquant.quantize(path, cost_model=False)(x)) > 25


@needs_engine("qnnpack")
def test_a_result_is_loaded_under_its_own_engine(tmp_path):
    model, inputs = mlp(), samples(8, 16)
    qconfig = jitquant.get_default_qconfig("qnnpack")
    jitquant.quantize(model, inputs, target="qnnpack", config={"": qconfig}).save(tmp_path / "q.pt")
    assert sqnr(model(inputs[0]), archives.load(tmp_path / "q.pt")(inputs[0])) > 25
