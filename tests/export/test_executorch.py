"""tools/check-phones runs these, in an environment with ExecuTorch."""

import importlib.metadata
import importlib.util
import json
import os
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sources import define
from support import EVERY_LAYER, python, samples, script, sqnr
from torch import nn

import jitquant
from jitquant import cli
from jitquant.passes.errors import ConfigError, ModelError, VerificationError
from jitquant.reports.summary import plan_of


@pytest.fixture(scope="module")
def load():
    """Opens a file in ExecuTorch's runtime. Each export's child would otherwise take seconds to set it up."""
    if importlib.util.find_spec("executorch") is None and not os.environ.get("JITQUANT_NEEDS_EXECUTORCH"):
        pytest.skip("no ExecuTorch")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        xnnpack = importlib.import_module("executorch.backends.xnnpack.partition.xnnpack_partitioner")
        exported = torch.export.export(nn.ReLU(), (torch.ones(1),))
        importlib.import_module("executorch.exir").to_edge_transform_and_lower(
            exported, partitioner=[xnnpack.XnnpackPartitioner()]
        ).to_executorch()
        runtime = importlib.import_module("executorch.runtime").Runtime.get()

    def load(path, method="forward"):
        program = runtime.load_program(path)
        return lambda *args: program.load_method(method).execute(args)

    return load


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.pte"


class Mobile(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.expand = nn.Conv2d(3, 16, 3, 2, 1), nn.Conv2d(16, 32, 1)
        self.depthwise, self.gate = nn.Conv2d(32, 32, 3, 1, 1, groups=32), nn.Conv2d(32, 32, 1)
        self.project, self.twice = nn.Conv2d(32, 16, 1), nn.Conv2d(16, 16, 1)
        self.dense, self.head = nn.Conv2d(32, 16, 1), nn.Linear(16, 10, bias=False)

    def forward(self, x):
        x = F.hardswish(self.stem(x))
        y = F.relu(self.depthwise(F.relu6(self.expand(x))))
        y = y * F.hardsigmoid(self.gate(F.adaptive_avg_pool2d(y, 1)))
        x = F.max_pool2d(F.relu(self.project(y) + self.twice(x * 8)), 3, 2, 1)
        x = self.dense(torch.cat([self.twice(x), x], 1))
        return self.head(F.silu(x).mean([2, 3]))


def test_xnnpack_runs_all_of_an_image_model_at_any_smaller_size(load, path):
    model, inputs = script(Mobile()), samples(3, 3, 20, 24)
    config = [jitquant.Rule("dynamic-per-sample", path="dense")]
    quantized = jitquant.quantize(model, inputs, target="xnnpack", cost_model=False, config=config)
    precisions = {str(decision.precision) for decision in plan_of(quantized).quantized()}
    assert precisions >= {"static", "dynamic-per-sample", "dynamic-per-row"}
    report = jitquant.export_executorch(quantized, path, inputs, extra_files={"labels": b"cat"})
    assert (report.partitions, report.other_ops, report.size_bytes) == (1, {}, path.stat().st_size)
    assert report.shapes == {"x": ["1..3", 3, "1..20", "1..24"]}
    assert json.loads(load(path, "extra_files")()[0]) == {"labels": "cat"}
    run, x = load(path), inputs[0][:, :, :13, :18].contiguous()
    assert 25 < sqnr(model(x), run(x)[0]) < 60
    assert sqnr(quantized(x), run(x)[0]) > 35
    # Each sample has its own ranges.
    assert torch.equal(run(x[:1])[0], run(x)[0][:1])
    with pytest.raises(RuntimeError):
        run(torch.rand(4, 3, 20, 24))


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(2000, 32)
        self.layer = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)

    def forward(self, ids, mask):
        states = self.layer(self.words(ids), src_key_padding_mask=mask == 0)
        return {"states": states, "first": states[:, 0]}


def tokens(length):
    return torch.randint(2000, (1, length)), (torch.arange(length) < length - 1).long()[None]


def test_a_text_model_takes_the_length_of_its_longest_sample(load, path):
    model, inputs = script(Text()), [tokens(length) for length in (5, 5, 5, 5, 12, 7)]
    quantized = jitquant.quantize(model, inputs, target="xnnpack")
    report = jitquant.export_executorch(quantized, path, inputs)
    assert report.shapes == {"ids": [1, "1..12"], "mask": [1, "1..12"]}
    assert report.other_ops["aten::native_layer_norm"] == 2
    assert not [name for name in report.other_ops if "mm" in name or "quantize" in name]
    assert report.size_bytes < 2000 * 32 * 2
    sample = tokens(9)
    for expected, actual in zip(model(*sample).values(), load(path)(*sample), strict=True):
        assert 30 < sqnr(expected, actual) < 60


def test_ops_that_are_planned_in_float_run_in_float(load, path):
    source = """
    def forward(self, x):
      y, z = self.a(x), self.b(x * 3)
      return self.c(torch.cat([y, z], 1)), self.d(y - z), self.up(y), self.line(z.flatten(2)), y
    """
    layers = {
        "a": nn.Conv2d(4, 4, 1),
        "b": nn.Conv2d(4, 4, 1),
        "c": nn.Conv2d(8, 4, 1),
        "d": nn.Conv2d(4, 4, 1),
    }
    model = define(source, **layers, up=nn.ConvTranspose2d(4, 3, 3, 2, 1, 1), line=nn.Conv1d(4, 4, 3))
    inputs = samples(1, 4, 3, 3)
    quantized = jitquant.quantize(model, inputs, target="xnnpack", **EVERY_LAYER)
    assert plan_of(quantized).quantized_share("weight_bytes") == 1
    assert jitquant.export_executorch(quantized, path, inputs).other_ops == {}
    for expected, actual in zip(quantized(inputs[0]), load(path)(inputs[0]), strict=True):
        assert sqnr(expected, actual) > 35


def test_what_executorch_would_mistake_or_fail_on_is_respelled(load, path):
    source = """
    def forward(self, x):
      y, lines = self.a(x.mul_(2)), self.b(x).flatten(2)
      rows, lines = self.rows(y.permute(0, 2, 3, 1)), self.c(self.c(torch.relu(self.line(lines))))
      return torch.nn.functional.pad(y.clone(), [1, 2]), lines, rows, torch.max_pool2d(y, [2]).max(1)[0]
    """
    layers = {name: (nn.Conv2d if name in "ab" else nn.Conv1d)(4, 4, 1) for name in ("a", "b", "c", "line")}
    model, inputs = define(source, **layers, rows=nn.Linear(4, 4)), samples(1, 4, 2, 2)
    config = [jitquant.Rule(None, path="line"), jitquant.Rule("dynamic-per-row", path="rows")]
    quantized = jitquant.quantize(model, inputs, target="xnnpack", config=config, **EVERY_LAYER)
    left = jitquant.export_executorch(quantized, path, inputs).other_ops
    assert left == {"aten::max": 1, "aten::mul": 1, "aten::view_copy": 1}
    for expected, actual in zip(quantized(inputs[0].clone()), load(path)(inputs[0]), strict=True):
        assert sqnr(expected, actual) > 35


def test_a_dynamic_layer_with_one_weight_scale_runs_in_xnnpack(load, path):
    model, inputs = script(nn.Sequential(nn.Linear(16, 8))), samples(1, 16)
    quantized = jitquant.quantize(model, target="xnnpack", config={"": jitquant.default_dynamic_qconfig})
    assert jitquant.export_executorch(quantized, path, inputs).other_ops == {}
    assert 30 < sqnr(model(inputs[0]), load(path)(inputs[0])[0]) < 60


def test_an_axis_stays_fixed_where_xnnpack_needs_that(load, path):
    model, x = script(nn.Sequential(nn.Upsample(scale_factor=2.0, mode="bilinear"))), torch.rand(1, 1, 1, 8)
    report = jitquant.export_executorch(model, path, [x])
    assert (report.shapes, report.other_ops) == ({"input": [1, 1, 1, 8]}, {})
    assert sqnr(model(x), load(path)(x)[0]) > 100


def test_a_branch_on_sizes_fixes_its_axis(load, path):
    model = define("def forward(self, x):\n  return x * 2 if x.size(1) > 3 else x * 3")
    assert jitquant.export_executorch(model, path, [torch.rand(1, 16)]).shapes == {"x": [1, 16]}
    with pytest.raises(ModelError, match="samples of one size"):
        jitquant.export_executorch(model, path, [torch.rand(1, 16), torch.rand(1, 12)])


def test_the_models_checks_of_values_stay(load, path):
    source = """
    def forward(self, x, factor: float):
      assert bool((x > 0).all()), "negative"
      assert bool((x < 9).all()), "large"
      return x * factor
    """
    jitquant.export_executorch(define(source), path, [(torch.ones(1), 2.0)])
    assert load(path)(torch.tensor([3.0]), 2.0)[0].tolist() == [6.0]
    for bad in (-1.0, 10.0):
        with pytest.raises(RuntimeError):
            load(path)(torch.tensor([bad]), 2.0)


def test_an_op_without_a_kernel_is_refused_by_its_path(load, path):
    inner = define("def forward(self, x):\n  return torch.lgamma(x)")
    with pytest.raises(ModelError, match=r"no kernel for aten::lgamma in 1\.0\."):
        jitquant.export_executorch(
            script(nn.Sequential(nn.ReLU(), nn.Sequential(inner))), path, [torch.ones(1)]
        )
    assert not path.exists()


@pytest.mark.parametrize(
    "run, words",
    [(lambda runner, arguments: [arguments[0] * 2], "other results"), (lambda *_: os.abort(), "crashed")],
)
def test_a_file_that_fails_in_the_runtime_is_not_written(load, path, monkeypatch, run, words):
    run.__module__, run.__qualname__ = "jitquant.export.executorch_session", "_Runner.run"
    monkeypatch.setattr("jitquant.export.executorch_session._Runner.run", run)
    path.write_bytes(b"old")
    with pytest.raises(VerificationError, match=words):
        jitquant.export_executorch(script(nn.Sequential(nn.ReLU())), path, [torch.ones(1)])
    assert path.read_bytes() == b"old"


def test_the_command_prints_only_its_summary(load, path, tmp_path):
    model = script(nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.Linear(64, 8)))
    model.save(archive := str(tmp_path / "model.pt"))
    np.save(data := tmp_path / "samples.npy", x := torch.randn(8, 64).numpy())
    done = python("-m", "jitquant", "quantize", archive, "--calibration", str(data), "-o", str(path))
    assert (done.returncode, done.stderr) == (0, "")
    first, *lines = done.stdout.splitlines()
    assert first.endswith("for ExecuTorch")
    assert lines[-3:] == [
        "XNNPACK runs 2 of 3 ops, in 2 partition(s)",
        "ExecuTorch's own kernels run 1 native_layer_norm",
        "it takes input [1, 64]",
    ]
    x = torch.from_numpy(x[:1])
    assert 30 < sqnr(model(x), load(path)(x)[0]) < 60


def installed(monkeypatch, torch_version, executorch_version):
    def version(name, real=importlib.metadata.version):
        if name == "executorch" and executorch_version is None:
            raise importlib.metadata.PackageNotFoundError(name)
        return executorch_version if name == "executorch" else real(name)

    monkeypatch.setattr(torch, "__version__", torch_version)
    monkeypatch.setattr(importlib.metadata, "version", version)


@pytest.mark.parametrize(
    "versions, words",
    [
        (("2.14.1", None), r"extra is missing.*executorch==1\.5\.\*"),
        (("2.13.0+cpu", "1.5.1"), r"1\.5 is installed.*executorch==1\.4\.\*"),
        (("2.16.0", "1.6.0"), r"torch 2\.16, .* newer ExecuTorch .* Use torch 2\.13 to 2\.15"),
    ],
)
def test_the_release_is_checked_before_any_work(versions, words, path, monkeypatch, capsys):
    installed(monkeypatch, *versions)
    with pytest.raises(ConfigError, match=words):
        jitquant.export_executorch("absent.pt", path, [])
    assert cli.main(["quantize", "absent.pt", "--calibration", "absent.npy", "-o", str(path)]) != 0
    assert "ExecuTorch" in capsys.readouterr().err


def test_other_targets_and_state_are_refused(path, monkeypatch):
    model, inputs = script(nn.Sequential(nn.Linear(4, 4))), samples(1, 4)
    reference = jitquant.quantize(model, inputs, target="reference")
    counter = define("def forward(self, x):\n  return self.total.add_(x)", total=torch.zeros(1, 4))
    installed(monkeypatch, "2.14.1", "1.5.1")
    with pytest.raises(ModelError, match=r'quantized for reference.*target="xnnpack"'):
        jitquant.export_executorch(reference, path, inputs)
    with pytest.raises(ModelError, match="keeps total"):
        jitquant.export_executorch(counter, path, inputs)
