import errno
import json
import os
import shlex
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from networks import cnn, tagger
from PIL import Image
from support import needs_engine, noise, python, sqnr

import jitquant
from jitquant import cli
from jitquant.passes import torchscript
from jitquant.runtime import archives

QUANTIZE = "quantize m.pt --calibration x.npy --no-cost-model"


@pytest.fixture(autouse=True)
def folder(seeded, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cnn().save("m.pt", _extra_files={"classes.txt": "cat"})
    np.save("x.npy", noise(6, 3, 8, 8).numpy())


@pytest.fixture
def run(capsys):
    """Runs a command with --json and checks its exit code."""

    def run(command, code=0):
        assert cli.main([*shlex.split(command), "--json"]) == code, capsys.readouterr().err
        out, err = capsys.readouterr()
        content = json.loads(out)
        assert (content["format"], content["exit_code"]) == (1, code)
        assert bool(err) == bool(code), err
        return content

    return run


def test_quantize_inspect_and_report(run):
    content = run(f"{QUANTIZE} -o q.pt --report r.html")
    x = noise(2, 3, 8, 8)
    assert sqnr(torchscript.load("m.pt")(x), torchscript.load("q.pt")(x)) > 30
    assert archives.extra_files(Path("q.pt"))["classes.txt"] == b"cat"
    assert content["size_bytes"] == [Path(name).stat().st_size for name in ("m.pt", "q.pt")]
    assert f"{content['comparison']['sqnr']:.1f} dB" in Path("r.html").read_text("utf-8")
    dry = run("inspect m.pt --calibration x.npy --no-cost-model")
    assert run("inspect q.pt")["ops"] == dry["ops"] == content["explanation"]["ops"]


def test_images_and_a_recipe(run):
    Path("photos").mkdir()
    for index in range(3):
        Image.fromarray(torch.randint(256, (12, 16, 3), dtype=torch.uint8).numpy()).save(
            f"photos/{index}.png"
        )
    jitquant.save_recipe([jitquant.Rule(None, path="stem")], "r.json")
    content = run("inspect m.pt --calibration photos --imagenet --resize 10 --crop 8x6 --config r.json")
    stem = content["ops"][0]
    assert (stem["scheme"], stem["macs"]) == ("float", 8 * 8 * 6 * 27)


def test_samples_for_another_method(run):
    tagger().save("t.pt")
    np.save("tokens.npy", np.ones((3, 6), np.int32))
    run("quantize t.pt -o q.pt --no-cost-model")
    content = run("compare t.pt q.pt --inputs encode=tokens.npy --no-layers")
    assert [output["name"] for output in content["outputs"]] == ["encode"]


def test_thresholds_set_the_exit_code(run):
    run(f"{QUANTIZE} -o q.pt")
    compare = "compare m.pt q.pt --inputs x.npy --no-layers"
    assert run(f"{compare} --min-sqnr 20 --min-agreement 0.5")["samples"] == 6
    assert run(f"{compare} --min-sqnr 150 --report r.html", code=1)["sqnr"] < 150
    assert "Fails" in Path("r.html").read_text("utf-8")


def test_planning_options_reach_the_planner(run):
    def schemes(options):
        ops = run(f"inspect m.pt --calibration x.npy {options}")["ops"]
        return [op["scheme"] for op in ops if op["weight_bytes"]]

    usual = schemes("--no-cost-model --effort high --skip-passes correct_bias --save-recipe r.json")
    assert "float" not in usual
    assert schemes("--config r.json") == usual
    assert "float" in schemes("--no-cost-model --min-sqnr 70")
    assert len(schemes("--tune")) == 3
    assert "Only the server" in run("inspect m.pt --target portable --no-quantized-dtypes", code=2)["error"]


def test_a_report_does_not_calibrate_again(run, caplog):
    caplog.set_level("INFO", "jitquant")
    run(f"{QUANTIZE} -o q.pt --report r.html")
    stages = [record.getMessage().partition(":")[0] for record in caplog.records]
    assert [stages.count(stage) for stage in ("calibration", "planning", "building")] == [1, 1, 1]


def test_verbose_logs_stages_and_then_passes():
    once, twice = (
        python("-m", "jitquant", *QUANTIZE.split(), "-o", "q.pt", flag).stderr for flag in ("-v", "-vv")
    )
    assert "jitquant: calibration: " in once
    assert "fold_batch_norm" in twice and "fold_batch_norm" not in once


def test_benchmark_takes_paths_and_any_iterable_of_samples():
    result = jitquant.benchmark(["m.pt", "m.pt"], (noise(n, 3, 8, 8) for n in (2, 1)), seconds=0.01)
    for model in result.models:
        assert [each["shapes"] for each in model["latency_by_shape"]] == [((2, 3, 8, 8),), ((1, 3, 8, 8),)]
    assert len(result.models) == 2 and "1.00x" in str(result)
    with pytest.raises(jitquant.ConfigError, match="list of paths"):
        jitquant.benchmark("m.pt", [noise(1, 3, 8, 8)])
    with pytest.raises(jitquant.CalibrationError, match="no samples"):
        jitquant.benchmark(["m.pt"], [])


def test_bench_profiles_each_archive(run):
    run(f"{QUANTIZE} -o q.pt --target portable")
    before, after = run("bench m.pt q.pt --seconds 0.01")["models"]
    assert 0 < after["p10_ms"] <= after["median_ms"] <= after["p90_ms"]
    assert {op["op"]: op["calls"] for op in before["ops"]}["aten::conv2d"] == 2
    assert {op["op"]: op["calls"] for op in after["ops"]}["quantized::conv2d_relu"] == 1
    assert sum(op["share"] for op in after["ops"]) == pytest.approx(1)
    assert "--shape" in run("bench m.pt", code=2)["error"]
    assert "raised on the input" in run("bench m.pt --shape 1,4,8,8", code=2)["error"]


def test_each_shape_is_timed(run, capsys):
    torch.save([noise(1, 3, side, side) for side in (12, 8, 12, 20)], "mixed.pt")
    content = run("quantize m.pt --calibration mixed.pt --no-cost-model -o q.pt --report r.html")
    shapes = [[[1, 3, side, side]] for side in (12, 8, 20)]
    timed = content["comparison"]["latency_by_shape"]
    assert [entry["shapes"] for entry in timed] == shapes
    assert timed[0]["latency_ms"] == content["comparison"]["latency_ms"]
    assert "forward(1x3x20x20)" in Path("r.html").read_text("utf-8")
    for inputs in ("--inputs mixed.pt", ""):
        for model in run(f"bench m.pt q.pt --seconds 0.01 {inputs}")["models"]:
            assert [entry["shapes"] for entry in model["latency_by_shape"]] == shapes
            assert model["latency_by_shape"][0]["median_ms"] == model["median_ms"]
    for command in ("bench m.pt q.pt --seconds 0.01", "compare m.pt q.pt --inputs mixed.pt --no-layers"):
        assert cli.main(command.split()) == 0
        assert "forward(1x3x20x20)" in capsys.readouterr().out


@needs_engine("qnnpack")
def test_exports(run):
    run(f"{QUANTIZE} -o q.pt --target qnnpack")
    content = run("export q.pt -o q.ptl --operators ops.yaml")
    assert Path("ops.yaml").read_text().splitlines() == [f"- {name}" for name in content["operators"]]
    assert "quantized::linear_dynamic" in content["operators"]
    assert run(f"{QUANTIZE} -o direct.ptl")["explanation"]["target"] == "qnnpack"
    assert run("inspect direct.ptl")["target"] == "qnnpack"
    run(f"{QUANTIZE} -o direct.onnx")
    run(f"{QUANTIZE} -o reference.pt --target reference")
    run("export reference.pt -o q.onnx --inputs x.npy")
    assert Path("q.onnx").stat().st_size == pytest.approx(Path("direct.onnx").stat().st_size, rel=0.05)


@pytest.mark.parametrize("target", ["auto", "turbo"])
def test_exports_for_torch_export(target, run):
    plan = run(f"{QUANTIZE} -o direct.pt2 --target {target}")["explanation"]
    assert plan["target"] == target.replace("auto", "reference")
    assert run("inspect direct.pt2")["target"] == plan["target"]
    run(f"{QUANTIZE} -o q.pt --target {plan['target']}")
    assert run("export q.pt -o q.pt2")["shapes"].popitem()[1][:2] == ["1..", 3]
    x = torch.rand(3, 3, 8, 8)
    for name in ("direct.pt2", "q.pt2"):
        files = {"classes.txt": ""}
        assert sqnr(jitquant.load("m.pt")(x), torch.export.load(name, extra_files=files).module()(x)) > 25
        assert "jitquant_shapes.json" in files and files["classes.txt"] == "cat"


def test_opt_runs_python_and_cpp_passes(run):
    _, _, fold, native = run("opt m.pt --passes freeze,canonicalize,fold_batch_norm,fuse_relu -o f.pt")[
        "passes"
    ]
    assert any(line.startswith("-") and "aten::batch_norm" in line for line in fold["diff"].splitlines())
    assert "aten::batch_norm" not in fold["ir"] + native["ir"]
    x = noise(1, 3, 8, 8)
    assert sqnr(torchscript.load("m.pt")(x), torchscript.load("f.pt")(x)) > 80
    content = run(
        "opt m.pt --planned --calibration x.npy --no-cost-model --passes quantize_weights,insert_quantization"
    )
    assert "aten::quantize_per_tensor" in content["passes"][-1]["diff"]
    names = [entry["name"] for entry in run("opt m.pt --passes freeze,canonicalize --parts")["passes"]]
    assert names.index("freeze") < names.index("respell_ops") < names.index("canonicalize")
    assert {"fuse_relu": "C++", "freeze": "Python"}.items() <= {
        (entry["name"], entry["language"]) for entry in run("opt --list")["passes"]
    }


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("inspect m.pt", "it needs calibration data"),
        ("compare m.pt m.pt --inputs x.npy", "exact"),
        ("bench m.pt --shape 1,3,8,8 --seconds 0.01", "aten::conv2d"),
        ("opt m.pt --passes freeze,freeze --diff", "# after freeze\n(no change)"),
    ],
)
def test_text_output(command, expected, capsys):
    assert cli.main(command.split()) == 0
    assert expected in capsys.readouterr().out


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("quantize absent.pt -o q.pt", "no model file"),
        ("quantize x.npy -o q.pt", "NumPy array"),
        ("quantize m.pt --calibration m.pt -o q.pt", "model, not data"),
        ("quantize m.pt --calibration absent -o q.pt", "no file or folder"),
        ("quantize m.pt --config x.npy -o q.pt", "not valid JSON"),
        ("quantize m.pt -o absent/q.pt", "folder that exists"),
        ("quantize m.pt -o ./m.pt", "would be overwritten"),
        ("quantize m.pt -o q.pt --report r.html", "give --calibration"),
        (f"{QUANTIZE} -o q.ptl --target fbgemm", "phone cannot run"),
        ("compare m.pt m.pt", "Give --inputs"),
        (f"{QUANTIZE} -o q.pt2 --target fbgemm", "--target reference"),
        ("export m.pt -o q.pt2 --named-outputs", "ends in .onnx"),
        ("export m.pt -o q.tflite", ".ptl or .onnx"),
        ("export m.pt -o q.onnx --shape 1,3,8,8", "has none"),
        ("opt m.pt --passes freez", "Did you mean: freeze"),
    ],
)
def test_bad_input_is_named_and_leaves_no_file(command, message, run):
    assert message in run(command, code=2)["error"]
    assert sorted(path.name for path in Path().iterdir()) == ["m.pt", "x.npy"]


@pytest.mark.parametrize(
    "command",
    [
        "quantize m.pt -o link.pt",
        "quantize link.pt -o m.pt",
        "quantize m.pt -o hard.pt",
        "quantize m.pt -o q.pt --save-recipe q.pt",
        "quantize m.pt --calibration samples -o samples/deep/a.pt",
        "quantize m.pt --calibration samples -o samples/new.pt",
        "quantize m.pt --calibration forward=samples -o x.npy",
        "inspect m.pt --config r.json --save-recipe r.json",
        "opt m.pt --planned --config r.json -o r.json",
        "compare m.pt m.pt --inputs samples --report samples/deep/a.pt",
        "export m.pt -o q.ptl --inputs x.npy --operators x.npy",
    ],
)
def test_an_output_among_the_inputs_is_refused(command, run):
    def files():
        return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}

    Path("samples/deep").mkdir(parents=True)
    torch.save(noise(2, 3, 8, 8), "samples/deep/a.pt")
    Path("samples/linked.npy").symlink_to("../x.npy")
    Path("link.pt").symlink_to("m.pt")
    Path("hard.pt").hardlink_to("m.pt")
    jitquant.save_recipe([], "r.json")
    before = files()
    assert "Choose another output" in run(command, code=2)["error"]
    assert files() == before


def test_a_full_disk_is_named():
    pytest.importorskip("resource")
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))"
    program = f"import sys, jitquant.cli; {limit}; sys.exit(jitquant.cli.main())"
    jitquant.quantize("m.pt")  # Builds the C++ rewrites while there is room.
    done = python("-c", program, *QUANTIZE.split(), "-o", "q.pt")
    assert done.returncode == 2
    assert f"{os.strerror(errno.EFBIG)}: 'q.pt'" in done.stderr
    assert sorted(path.name for path in Path().iterdir()) == ["m.pt", "x.npy"]


@pytest.mark.parametrize(
    ("accident", "code"), [(KeyboardInterrupt(), 130), (OSError(errno.ENOSPC, "No space left"), 2)]
)
def test_an_accident_leaves_the_earlier_output_whole(accident, code, run, monkeypatch):
    def fail(descriptor):
        raise accident

    Path("q.pt").write_text("earlier")
    monkeypatch.setattr(os, "fsync", fail)
    run("quantize m.pt -o q.pt", code)
    assert Path("q.pt").read_text() == "earlier"
    assert sorted(path.name for path in Path().iterdir()) == ["m.pt", "q.pt", "x.npy"]


@pytest.mark.parametrize("command", ["quantize", "inspect", "compare", "bench", "export", "opt"])
def test_help_has_an_example_and_the_exit_codes(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main([command, "--help"])
    text = capsys.readouterr().out
    assert f"  jitquant {command} " in text and "exit codes:" in text and "--json" in text


def test_a_real_process_keeps_stderr_clean(run):
    run(f"{QUANTIZE} -o q.pt --target portable")
    done = python("-m", "jitquant", "bench", "q.pt", "--seconds", "0.01", "--json")
    assert (done.returncode, done.stderr) == (0, "")
    assert json.loads(done.stdout)["models"][0]["model"] == "q.pt"


class Talkative(torch.nn.Conv2d):
    def forward(self, x):
        warnings.warn("It always says this.", stacklevel=1)
        return torch.conv2d(x, self.weight)


@pytest.mark.filterwarnings("always:It always says")
def test_a_repeated_warning_is_shown_once(capsys):
    jitquant.script(Talkative(3, 8, 3)).save("m.pt")
    assert cli.main([*QUANTIZE.split(), "-o", "q.pt"]) == 0
    assert capsys.readouterr().err.count("It always says this.") == 1
