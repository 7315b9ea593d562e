"""Files of torch.export: loading them, the commands that take them, and those that are refused."""

import importlib
import json
import re
import zipfile

import numpy as np
import pytest
import torch
from exported_programs import FREE, assert_same, exported, written
from sources import eager
from support import EVERY_LAYER, noise, op_library, ops, python, samples, sqnr
from torch import nn

import jitquant
from jitquant import ModelError
from jitquant.cli import main

GRAPH = "models/model.json"


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    source = "def forward(self, x):\n  return self.layers(x) + torch.arange(4, device=x.device)"
    return eager(source, layers=nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4)))


@pytest.fixture(scope="module")
def file(model, tmp_path_factory):
    """It is known by its content, not by its suffix."""
    program = exported(model, x=noise(2, 8), free={"x": {0: FREE}})
    return written(program, tmp_path_factory.mktemp("pt2") / "model.bin", extra_files={"note.txt": "hello"})


def edited(file, path, edit):
    """A copy in which ``edit`` has changed each member, given its name and its bytes."""
    with zipfile.ZipFile(file) as source, zipfile.ZipFile(path, "w") as copy:
        for name in source.namelist():
            copy.writestr(name, edit(name.partition("/")[2], source.read(name)))
    return path


def replacing(old, new, member=GRAPH):
    return lambda name, content: re.sub(old, new, content) if name == member else content


def test_load_gives_the_programs_module(model, file):
    x, extra = noise(5, 8), {}
    assert torch.equal(jitquant.load(file, extra_files=extra)(x=x), model(x))
    assert extra == {"note.txt": b"hello"}
    with file.open("rb") as stream:
        assert isinstance(jitquant.load(stream), torch.fx.GraphModule)


def test_the_commands_take_a_file(model, file, tmp_path, capsys):
    data, result = tmp_path / "x.npy", tmp_path / "result.pt"
    np.save(data, noise(16, 8).numpy())
    for command, text in [
        (
            ["quantize", file, "--calibration", data, "-o", result, "--no-cost-model"],
            "on calibration samples",
        ),
        (["compare", file, result, "--inputs", data], "layers.0:linear"),
        (["inspect", file, "--calibration", data], "layers.2:linear"),
        (["opt", file, "--passes", "freeze"], "aten::linear(%"),
        (["bench", file, result, "--shape", "3,8", "--seconds", "0.01"], "aten::linear"),
    ]:
        assert main(list(map(str, command))) == 0
        assert text in capsys.readouterr().out
    x, extra = noise(3, 8), {}
    assert sqnr(model(x), jitquant.load(result, extra_files=extra)(x)) > 30
    assert extra["note.txt"] == b"hello"


@pytest.mark.parametrize("is_string", [False, True])
def test_a_file_from_a_gpu_is_loaded_on_the_cpu(model, file, tmp_path, is_string):
    def on_gpu(name, content):
        if is_string:
            record = b'{"as_device": {"type": "cpu", "index": null}}'
            content = content.replace(record, b'{"as_string": "cuda:0"}')
        return content.replace(b'{"type": "cpu", "index": null}', b'{"type": "cuda", "index": 0}')

    moved, data = edited(file, tmp_path / "gpu.pt2", on_gpu), samples(2, 8)
    assert b'"cuda"' in moved.read_bytes()
    assert_same(model(data[0]), jitquant.load(moved)(x=data[0]))
    assert sqnr(model(data[0]), jitquant.quantize(moved, data, **EVERY_LAYER)(data[0])) > 30


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (replacing(rb'"major": \d+', b'"major": 99'), "was saved by torch .* in a format"),
        (replacing(rb"aten\.relu\.", b"aten.relu9."), "needs aten::relu9.*saved by torch"),
        (replacing(rb"aten\.relu\.", b"mine.relu."), "needs mine::relu.*--op-library"),
        (replacing(rb"builtins\.dict", b"mine.Inputs"), "a mine.Inputs.*Import the module"),
        (replacing(rb"(?s).{40}\Z", b""), "cannot be loaded"),
        (
            replacing(
                b'"use_pickle": false', b'"use_pickle": true', "data/weights/model_weights_config.json"
            ),
            "pickled",
        ),
    ],
    ids=["newer", "newer op", "custom op", "class", "bad graph", "pickled weight"],
)
def test_a_file_that_cannot_be_loaded_says_why(file, tmp_path, edit, message):
    with pytest.raises(ModelError, match=message):
        jitquant.load(edited(file, tmp_path / "model.pt2", edit))


def test_a_truncated_file_and_a_compiled_package_are_refused(file, tmp_path):
    path = tmp_path / "model.pt2"
    path.write_bytes(file.read_bytes()[:-200])
    with pytest.raises(ModelError, match="cut short"):
        jitquant.quantize(path)
    with zipfile.ZipFile(path, "w") as package:
        package.writestr("model/archive_format", "pt2")
        package.writestr("model/data/aotinductor/model/model.wrapper.so", "")
    with pytest.raises(ModelError, match="AOTInductor package, which holds machine code and no graph"):
        jitquant.quantize(path)
    with pytest.raises(ModelError, match="AOTInductor package that cannot be loaded"):
        jitquant.load(path)


def test_python_objects_among_the_example_inputs_are_not_unpickled(file, tmp_path):
    torch.save(((), {"x": np.ones(3)}), inputs := tmp_path / "inputs.pt")
    swap = replacing(rb"(?s)\A.*", lambda _: inputs.read_bytes(), "data/sample_inputs/model.pt")
    with pytest.raises(ModelError, match=r"pickled Python objects \(its example inputs\).*torch.export.load"):
        jitquant.load(edited(file, tmp_path / "model.pt2", swap))


def test_a_custom_op_stays_in_the_result(tmp_path):
    library = op_library("read_pt2")
    library.define("twice(Tensor x) -> Tensor")
    library.impl("twice", lambda x: x * 2, "CompositeExplicitAutograd")
    source = "def forward(self, x):\n  return torch.ops.read_pt2.twice(self.layer(x))"
    model, data = eager(source, layer=nn.Linear(8, 8).requires_grad_(False)), samples(2, 8)
    result = jitquant.quantize(written(exported(model, data[0]), tmp_path / "model.pt2"), data, **EVERY_LAYER)
    assert sqnr(model(data[0]), result(data[0])) > 30


def test_a_program_with_quantize_ops_is_not_quantized_again(tmp_path):
    importlib.import_module("torch.ao.quantization.fx._decomposed")

    source = """
    def forward(self, x):
        ops, settings = torch.ops.quantized_decomposed, (0.02, 0, -128, 127, torch.int8)
        return ops.dequantize_per_tensor(ops.quantize_per_tensor(x, *settings), *settings)
    """
    data = samples(2, 8)
    path = written(exported(eager(source), data[0]), tmp_path / "model.pt2")
    with pytest.raises(ModelError, match="quantized already"):
        jitquant.quantize(path, data)
    assert 35 < jitquant.compare(nn.Identity(), path, data).sqnr < 50


def test_a_hugging_face_model_needs_no_import_and_gives_a_dict(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 50, "dim": 32, "hidden_dim": 32, "n_layers": 1, "n_heads": 2}
    model = transformers.DistilBertForSequenceClassification(transformers.DistilBertConfig(**sizes))
    inputs = {"input_ids": torch.randint(50, (2, 6)), "attention_mask": torch.ones(2, 6).long()}
    program = exported(model, form="decomposed", free={name: {0: FREE, 1: FREE} for name in inputs}, **inputs)
    path = written(program, tmp_path / "model.pt2")
    batch = {"input_ids": torch.randint(50, (3, 9)), "attention_mask": torch.ones(3, 9).long().tril(4)}
    result = jitquant.quantize(path, [batch], target="turbo", cost_model=False)
    assert ops(result)["jitquant_turbo::attention_int16"] == 1
    assert sqnr(model(**batch).logits, result(**batch)["logits"]) > 20
    child = python("-m", "jitquant", "inspect", path, "--json")
    assert "pre_classifier:linear" in [op["name"] for op in json.loads(child.stdout)["ops"]]


@pytest.mark.parametrize("target", ["turbo", "reference"])
def test_a_result_in_a_file_is_explained_compared_and_timed(model, file, tmp_path, target):
    data, path, extra = samples(2, 8), tmp_path / "result.pt2", {}
    result = jitquant.quantize(file, data, target=target, **EVERY_LAYER)
    jitquant.export_pt2(result, path, data, extra_files={"table": b"\0\xff"})
    assert sqnr(result(data[0]), jitquant.load(path, extra_files=extra)(data[0])) > 60
    assert extra == {"table": b"\0\xff"}
    assert str(jitquant.explain(path)) == str(jitquant.explain(result))
    comparison = jitquant.compare(file, path, data)
    assert comparison.sqnr == pytest.approx(sqnr([*map(model, data)], [*map(result, data)]), abs=0.1)
    assert [layer.name for layer in comparison.layers][:1] == ["layers.0:linear"]
    timed = jitquant.benchmark([file, path], data, seconds=0.01).models
    assert any(op["op"].startswith(("jitquant_turbo::", "quantized_decomposed::")) for op in timed[1]["ops"])
    with pytest.raises(ModelError, match="quantized already"):
        jitquant.quantize(path, data)
