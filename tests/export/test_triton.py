"""A folder for Triton keeps that server's rules, and gives the model's results."""

from pathlib import Path

import pytest
import tiny_pretrained as tiny
import torch
from support import noise, samples, script, sqnr
from torch import Tensor, nn
from triton_rules import Backend

import jitquant
from jitquant import ConfigError, JitquantWarning, ModelError, cli

pytestmark = pytest.mark.usefixtures("kernel_library")


def exported(family, target, folder, *options):
    model, tokenizer = family()
    settings = {"processor": tokenizer, "target": target, "cost_model": False, "repair": False}
    stand_in = jitquant.quantize_pretrained(model, tiny.sentences(4), **settings)
    stand_in.save(folder / "m.pt")
    assert (
        cli.main(["export", str(folder / "m.pt"), "-o", str(folder / "models/m"), "--triton", *options]) == 0
    )
    texts = tiny.sentences(5, seed=1, longest=30)
    batch = dict(tokenizer(texts, padding=True, return_tensors="pt"))
    requests = [{name: x[rows] for name, x in batch.items()} for rows in (slice(2), slice(2, 5))]
    return stand_in.script_module, Backend(folder / "models/m"), batch, requests


@pytest.mark.parametrize("target", ["auto", "turbo"])
def test_a_classifier_serves_joined_requests_of_any_length(target, tmp_path):
    result, backend, batch, requests = exported(tiny.classifier, target, tmp_path, "--max-batch-size", "8")
    assert backend.max_batch_size == 8 and backend.ports["output"] == {"logits__0": (torch.float32, [3])}
    assert torch.equal(result(**batch)["logits"], torch.cat([x["logits__0"] for x in backend(*requests)]))
    files = {}
    jitquant.load(tmp_path / "models/m/1/model.pt", extra_files=files)
    assert "tokenizer.json" in files
    with pytest.raises(ModelError, match="is an export"):
        jitquant.load_pretrained(tmp_path / "models/m/1/model.pt")


@pytest.mark.parametrize("family, target", [(tiny.llama, "turbo"), (tiny.bart, "auto")])
def test_a_generator_serves_its_tokens(family, target, tmp_path):
    result, backend, batch, requests = exported(family, target, tmp_path, "--max-new-tokens", "5")
    expected = result.generate(**batch, max_new_tokens=5)
    assert torch.equal(expected, torch.cat([x["tokens__0"] for x in backend(*requests)]))


class Nested(nn.Module):
    def forward(
        self, x: Tensor, bias: Tensor | None = None, scale: float = 2.0
    ) -> tuple[dict[str, Tensor], list[Tensor], Tensor | None]:
        y = x * scale if bias is None else x * scale + bias.unsqueeze(1)
        return {'a__1" } name: "\n': y}, [y.sum(1), y > 0], bias


def test_nested_results_odd_keys_and_plain_arguments(tmp_path):
    export = jitquant.export_triton(Nested(), tmp_path / 'm"', [(noise(2, 3), noise(2), 3.0)])
    backend, x, bias = Backend(tmp_path / 'm"'), noise(4, 5), noise(4)
    assert export.inputs == ("x", "bias") and export.outputs[0] == "output_0_a_1_name__0"
    (response,) = backend({"x": x, "bias": bias})
    y = x * 3 + bias[:, None]
    assert all(map(torch.equal, response.values(), (y, y.sum(1), y > 0, bias))) and len(response) == 4
    with pytest.raises(ModelError, match="scale must be"):
        jitquant.export_triton(Nested(), tmp_path / "n", [(x, bias, 1.0), (x, bias, 2.0)])


class OverTime(nn.Module):
    def forward(self, x):
        return x.cumsum(0)


class Pooled(nn.Module):
    def forward(self, x):
        return x.mean(0)


@pytest.mark.parametrize("model", [OverTime(), Pooled()])
def test_rows_that_depend_on_each_other_are_not_batched(model, tmp_path):
    with pytest.warns(JitquantWarning, match="batching is off"):
        jitquant.export_triton(model, tmp_path / "m", samples(1, 4, count=2))
    backend, x = Backend(tmp_path / "m"), noise(6, 4)
    assert backend.max_batch_size == 0 and torch.equal(backend({"x": x})[0]["output__0"], model(x))


def test_a_folder_is_replaced_whole_or_not_at_all(tmp_path, monkeypatch):
    folder, x, (first, second) = tmp_path / "m", noise(2, 4), (script(nn.Linear(4, n)) for n in (3, 5))
    jitquant.export_triton(first, folder, [x])
    rename = Path.rename

    def failing(path, to):
        if path.suffix == ".partial":
            raise KeyboardInterrupt
        return rename(path, to)

    with monkeypatch.context() as patches, pytest.raises(KeyboardInterrupt):
        patches.setattr(Path, "rename", failing)
        jitquant.export_triton(second, folder, [x])
    assert sqnr(first(x), Backend(folder)({"input": x})[0]["output__0"]) > 100
    jitquant.export_triton(second, folder, [x])
    assert Backend(folder).ports["output"]["output__0"][1] == [5] and list(tmp_path.iterdir()) == [folder]
    with pytest.raises(ConfigError, match="is an input"):
        jitquant.export_triton(folder / "1/model.pt", folder, [x])
    (folder / "labels.txt").write_text("mine")
    with pytest.raises(ConfigError, match="would be lost"):
        jitquant.export_triton(first, folder, [x])


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("-o out --triton --max-new-tokens 3", "only to a generator"),
        ("-o out --triton --max-batch-size -1", "number of rows"),
        ("-o out.onnx --max-batch-size 4", "only with --triton"),
        ("-o out.ptl --triton --bundle-inputs", "applies only"),
        ("-o m.pt --triton", "a file has that name"),
        ("-o out --triton", "qnnpack engine"),
    ],
)
def test_bad_commands(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    model = script(nn.Linear(4, 3))
    (jitquant.quantize(model, target="qnnpack", cost_model=False) if "engine" in message else model).save(
        "m.pt"
    )
    assert cli.main(["export", "m.pt", "--shape", "1,4", *arguments.split()]) == 2
    assert message in capsys.readouterr().err and [path.name for path in tmp_path.iterdir()] == ["m.pt"]
