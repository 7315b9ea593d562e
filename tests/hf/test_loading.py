"""What is read from a model's folder, and what is refused."""

import json
import re

import pytest
import tiny_pretrained as tiny
import torch
import transformers

from jitquant import JitquantWarning, ModelError, cli, hf
from jitquant.hf import encoders, inputs


def edit(file, **fields):
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))


def with_remote_code(**fields):
    def change(folder):
        (folder / "custom.py").write_text(f"open({str(folder / 'ran')!r}, 'w')\n")
        classes = ("AutoConfig", "AutoModel", "AutoModelForSequenceClassification")
        edit(folder / "config.json", auto_map=dict.fromkeys(classes, "custom.Custom"), **fields)

    return change


def with_step(cls, **config):
    def change(folder):
        with_remote_code()(folder)
        tiny.save_pooling(folder, {"pooling_mode": "mean"})
        steps = json.loads((folder / "modules.json").read_text())
        (folder / "modules.json").write_text(json.dumps([*steps, {"type": cls, "path": "last"}]))
        (folder / "last").mkdir()
        (folder / "last" / "config.json").write_text(json.dumps(config))

    return change


def remove(*patterns):
    return lambda folder: [file.unlink() for pattern in patterns for file in folder.glob(pattern)]


FAULTS = {
    "a type of its own": (with_remote_code(model_type="custom"), "model type 'custom'.*never runs"),
    "a class of its own": (with_remote_code(architectures=["Custom"]), "class 'Custom'.*never runs"),
    "a class that is no model": (with_remote_code(architectures=["pipeline"]), "class 'pipeline'"),
    "another head": (
        lambda f: edit(f / "config.json", architectures=["BertForMaskedLM"]),
        "no weights for cls",
    ),
    "quantized": (lambda f: edit(f / "config.json", quantization_config={"bits": 4}), "quantized already"),
    "no config": (remove("config.json"), "config.json"),
    "no weights": (remove("*.safetensors"), "cannot load .*model.safetensors"),
    "no tokenizer": (remove("tokenizer*"), "has no tokenizer"),
    "cut short": (lambda f: (f / "model.safetensors").write_bytes(b"\x10"), "cannot load"),
    "unknown pooling": (lambda f: tiny.save_pooling(f, {"pooling_mode": "median"}), "pooling mode: 'median'"),
    "a module of its own": (with_step("custom.Custom"), "class 'custom.Custom'.*never runs"),
    "an activation of its own": (
        with_step("sentence_transformers.models.Dense", activation_function="custom.Custom"),
        "class 'custom.Custom'.*never runs",
    ),
    "pooling of missing layers": (
        lambda f: (
            tiny.save_pooling(f, {"pooling_mode": "cls"}),
            edit(f / "config.json", num_hidden_layers=2),
        ),
        "no weights for encoder.layer.1",
    ),
}


@pytest.mark.parametrize("fault, message", FAULTS.values(), ids=FAULTS)
def test_a_folder_that_cannot_be_used(fault, message, tmp_path):
    tiny.save(tiny.classifier, tmp_path)
    fault(tmp_path)
    with pytest.raises(ModelError, match=message):
        hf.load(str(tmp_path))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("family", [tiny.classifier, tiny.embedder])
def test_a_config_cannot_name_a_kernel_to_download(family, tmp_path):
    tiny.save(family, tmp_path)
    with_remote_code(attn_implementation="someone/kernel", _attn_implementation="someone/kernel")(tmp_path)
    assert hf.load(str(tmp_path)).model.config._attn_implementation == "sdpa"
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("model", "If that is a Hugging Face model, add --hf"),
        ("someone/model", "add --hf"),
        ("lines.txt --hf", "is a file"),
        ("no/such/folder --hf", "neither a folder with a config.json nor a model"),
        ("model --hf --calibration absent.txt", "no file or folder of samples"),
        ("model --hf --calibration lines.txt --imagenet", "own processor prepares samples"),
        ("model --hf --calibration two.csv", "question.*answer"),
        ("model --hf --calibration images", "images"),
        ("m.pt --column text", "needs --hf"),
        ("model --hf -o model/config.json", "would be overwritten"),
    ],
)
def test_bad_commands(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    tiny.save(tiny.classifier, tmp_path / "model")
    tiny.save_data(tmp_path)
    (tmp_path / "two.csv").write_text("question,answer\nwho sat on the mat,a cat sat there\n")
    assert cli.main(["quantize", "-o", "out.pt", *arguments.split()]) == 2
    assert re.search(message, capsys.readouterr().err) and not (tmp_path / "out.pt").exists()


def test_two_columns_are_a_pair(tmp_path):
    tiny.save(tiny.classifier, tmp_path)
    (tmp_path / "two.csv").write_text("question,answer\nthe cat sat,on a mat\n")
    (batch,) = inputs.read(hf.load(str(tmp_path)), tmp_path / "two.csv", ["answer", "question"], None)
    assert batch["input_ids"].tolist() == [tiny.tokenizer()("on a mat the cat sat").input_ids]
    assert batch["token_type_ids"].tolist() == [[0, 0, 0, 1, 1, 1]]


def test_an_image_model_that_traces_at_one_size_takes_only_that(tmp_path):
    def padded_by_size():
        config = transformers.MobileNetV1Config(depth_multiplier=0.125, initializer_range=0.3)
        return transformers.MobileNetV1ForImageClassification(config), tiny.vit()[1]

    model, _ = tiny.save(padded_by_size, tmp_path)
    with pytest.warns(JitquantWarning, match=r"only images of the shape \[3, 16, 16\]"):
        traced = encoders.trace_encoder(hf.load(str(tmp_path)))
    images = torch.randn(3, 3, 16, 16)
    torch.testing.assert_close(traced(images)["logits"], model(images).logits)
    with pytest.raises(torch.jit.Error, match="takes no others"):
        traced(torch.randn(1, 3, 18, 18))
