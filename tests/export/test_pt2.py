"""The forms of a .pt2 file: a reference graph, turbo's kernels, and what is stored with them."""

import json

import pytest
import torch
from export.pt2_files import REFUSED, loaded, targets, written
from programs.pt2_trial import ROUTES, Pt2Trial
from support import EVERY_LAYER, batch_norm, noise, python, reload, samples, saved, script, sqnr
from torch import nn
from transformers_by_hand import WIDTH, Bert

import jitquant
from jitquant import ModelError, Rule, VerificationError, export_pt2
from jitquant.export import pt2
from jitquant.runtime import text_files

QD = "quantized_decomposed."


def convnet():
    stem = nn.Sequential(
        nn.Conv2d(3, 16, 3, 2, 1), batch_norm(nn.BatchNorm2d, 16), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    )
    return script(
        nn.Sequential(stem, nn.Conv2d(16, 16, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10))
    )


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.block = nn.Embedding(100, WIDTH), Bert(False)
        self.positions = nn.Parameter(noise(1, 24, WIDTH))

    def forward(self, tokens):
        return self.block(self.table(tokens) + self.positions[:, : tokens.size(1)])


def _weights(program):
    return [program.state_dict[spec.target] for spec in program.graph_signature.input_specs if spec.target]


def stored(program):
    return {name: (x.dtype, tuple(x.shape)) for name, x in program.state_dict.items() if x.dim() > 1}


def test_a_reference_graph_has_the_form_of_pytorch_2s_flow(tmp_path):
    inputs = samples(1, 3, 16, 16)
    result = reload(jitquant.quantize(convnet(), inputs, target="reference", **EVERY_LAYER))
    program, report = written(result, inputs, tmp_path)
    assert report.shapes == {"input": ["1..", 3, "1..", "1.."]}
    assert stored(program) == {
        "0.0.weight": (torch.int8, (16, 3, 3, 3)),
        "1.weight": (torch.int8, (16, 16, 1, 1)),
        "4.weight": (torch.int8, (10, 16)),
    }
    layers = [
        node
        for node in program.graph.nodes
        if str(node.target) in ("aten.conv2d.default", "aten.linear.default")
    ]
    assert [list(node.meta["nn_module_stack"].values())[-1][0] for node in layers] == ["0.0", "1", "4"]
    for x, weight in (node.args[:2] for node in layers):
        assert str(x.target) == QD + "dequantize_per_tensor.default" and x.args[-3:] == (
            -128,
            127,
            torch.int8,
        )
        assert str(x.args[0].target) == QD + "quantize_per_tensor.default"
        assert str(weight.target) == QD + "dequantize_per_channel.default"
    module = program.module()
    # An average of quantized values is often a tie, which the two may round apart.
    assert sqnr(result(x := noise(5, 3, 23, 9)), module(x)) > 35
    assert sqnr(result(x := noise(1, 3, 1, 1)), module(x)) > 100
    with pytest.raises(RuntimeError, match="NaN or infinity"):
        module(torch.full((1, 3, 8, 8), torch.nan))


def test_a_reference_file_runs_without_jitquant(tmp_path):
    inputs = samples(1, 3, 16, 16)
    result = jitquant.quantize(convnet(), inputs, target="reference", cost_model=False)
    export_pt2(result, tmp_path / "m.pt2", inputs)
    torch.save(x := noise(2, 3, 9, 12), tmp_path / "x.pt")
    code = """import os, sys, torch, torch.ao.quantization.fx._decomposed
os.chdir(sys.argv[1])
torch.save(torch.export.load("m.pt2").module()(torch.load("x.pt")), "y.pt")
assert "jitquant" not in sys.modules"""
    process = python("-c", code, tmp_path)
    assert not process.returncode, process.stderr
    assert sqnr(result(x), torch.load(tmp_path / "y.pt")) > 35


@pytest.mark.parametrize(
    ("options", "op", "dtype", "least"),
    [
        (
            {"config": [Rule("dynamic-per-row")]},
            QD + "choose_qparams_per_token_asymmetric.default",
            torch.int8,
            40,
        ),
        ({"config": {"": jitquant.default_dynamic_qconfig}}, QD + "choose_qparams.tensor", torch.int8, 60),
        ({"config": [Rule("float16")]}, "aten.to.dtype", torch.float16, 100),
        ({"config": [Rule("dynamic", bits=4)]}, QD + "dequantize_per_channel_group.default", torch.int8, 35),
    ],
    ids=["per row", "per tensor", "float16", "4 bits"],
)
def test_each_kind_of_linear_layer_keeps_its_narrow_weight(options, op, dtype, least, tmp_path):
    model = script(nn.Sequential(nn.Linear(80, 64)))
    result = jitquant.quantize(model, target="reference", cost_model=False, repair=False, **options)
    program, _ = written(result, [noise(2, 80)], tmp_path)
    assert targets(program)[op] == 1 and stored(program)["0.weight"][0] == dtype
    assert not any(x.dtype == torch.float32 and x.shape == (64, 80) for x in program.state_dict.values())
    assert sqnr(result(x := torch.randn(7, 80)), program.module()(x)) > least


@pytest.mark.parametrize("target", ["reference", "turbo"])
def test_an_encoder_takes_any_batch_and_lengths_up_to_its_limit(target, tmp_path):
    model, inputs = script(Encoder()), [torch.randint(100, (1, 8))]
    result = jitquant.quantize(model, target=target, cost_model=False)
    program, report = written(result, inputs, tmp_path)
    assert report.shapes == {"tokens": ["1..", "1..24"]}
    assert (torch.float32, (100, WIDTH)) not in stored(program).values()
    module = program.module()
    for shape in ((1, 1), (3, 1), (2, 24), (1, 13)):
        tokens = torch.randint(100, shape)
        assert sqnr(model(tokens), module(tokens)) > 30
        assert target != "turbo" or torch.equal(result(tokens), module(tokens))
    with pytest.raises(REFUSED):
        module(torch.randint(100, (1, 25)))
    # A compiler sees only the graph.
    with pytest.raises(RuntimeError, match=r"takes only sizes with.*tokens.* <= 24"):
        program.graph_module(*_weights(program), torch.randint(100, (1, 25)))


def test_files_and_the_manifest_are_kept_and_the_samples_are_not(tmp_path):
    inputs, files = samples(2, 16), {"vocab/words.txt": "é".encode(), "model.bin": b"\xff\0"}
    result = jitquant.quantize(script(nn.Linear(16, 8)), inputs, target="reference", cost_model=False)
    program, _ = written(result, inputs, tmp_path, extra_files=files)
    torch.export.load(tmp_path / "m.pt2", extra_files=(texts := {text_files.MANIFEST: ""}))
    found = text_files.decode(texts)
    assert json.loads(found.pop(text_files.MANIFEST))["plan"]["target"] == "reference"
    assert found == files
    assert torch.equal(program.example_inputs[0][0], torch.ones(2, 16))
    assert not any(node.meta.get("stack_trace") for node in program.graph.nodes)


def test_a_float_model_is_written_for_inference_and_left_as_it_was(tmp_path):
    model = convnet().train()
    before = saved(model)
    module = loaded(model, [noise(2, 3, 8, 8)], tmp_path)
    assert saved(model) == before
    assert sqnr(model.eval()(x := noise(1, 3, 11, 7)), module(x)) > 100


def test_another_targets_result_is_refused_with_the_remedy(tmp_path):
    result = jitquant.quantize(script(nn.Linear(16, 8)), target="portable", cost_model=False)
    with pytest.raises(ModelError, match=r'quantized::linear.*target="reference"'):
        export_pt2(result, tmp_path / "m.pt2", [noise(2, 16)])
    assert not list(tmp_path.iterdir())


def test_a_file_that_differs_is_not_kept(tmp_path, monkeypatch):
    def spoil(*arguments):
        program = export_with(*arguments)
        program.state_dict["weight"] = nn.Parameter(1.01 * program.state_dict["weight"])
        return program

    export_with, path = pt2.export_with, tmp_path / "m.pt2"
    monkeypatch.setattr(pt2, "export_with", spoil)
    path.write_bytes(b"earlier")
    with pytest.raises(VerificationError, match="other results"):
        export_pt2(script(nn.Linear(16, 8)), path, [noise(2, 16)])
    assert path.read_bytes() == b"earlier"


@pytest.mark.parametrize("seed", range(1, 1 + len(ROUTES)))
def test_a_random_programs_file_errs_only_by_quantization(seed):
    trial = Pt2Trial.of(seed)
    assert not trial.problems(), trial
