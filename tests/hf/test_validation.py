"""A generator is validated on its logits, and the file that is written is run."""

import json

import pytest
import tiny_pretrained as tiny

from jitquant import cli
from jitquant.hf import generation
from jitquant.passes import flatten
from jitquant.passes.ir import Constant


def quantize(family, folder, capsys, *options):
    tiny.save(family, folder / "m")
    (folder / "a.txt").write_text("\n".join(tiny.sentences(4)))
    arguments = [
        "quantize",
        folder / "m",
        "--hf",
        "--json",
        "--no-cost-model",
        "-o",
        folder / "q.pt",
        *options,
    ]
    cli.main(list(map(str, arguments)))
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("family", [tiny.llama, tiny.t5])
def test_only_the_logits_are_validated_and_the_summary_gives_their_figures(family, tmp_path, capsys):
    report = quantize(family, tmp_path, capsys, "--calibration", tmp_path / "a.txt")
    ((output, figures),) = report["accuracy"].items()
    assert output == "forward['logits']" and 20 <= float(figures[0].removesuffix(" dB")) < 60
    assert "KL divergence" in figures[-1]


@pytest.mark.parametrize("calibrated", [True, False])
def test_a_faulty_wrapper_is_not_written(calibrated, tmp_path, capsys, monkeypatch):
    build = generation.generator_for

    def with_first_logits_for_last(pretrained, core):
        program = flatten(build(pretrained, core), ["_jitquant_manifest"], opaque=["core"])
        for node in program.methods["prompt"].body.walk():
            if node.kind == "aten::select" and node.const("index") == -1:
                node.set_arg("index", Constant(0))
            if node.kind == "aten::full":
                node.set_arg("fill_value", Constant(0))
        return program.to_module()

    monkeypatch.setattr(generation, "generator_for", with_first_logits_for_last)
    report = quantize(
        tiny.llama, tmp_path, capsys, *(["--calibration", tmp_path / "a.txt"] if calibrated else [])
    )
    assert report["exit_code"] and "against its own core" in str(report["error"])
    assert not (tmp_path / "q.pt").exists()
