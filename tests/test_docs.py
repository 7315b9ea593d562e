"""The examples in the docs run, and their tables are those of the benchmark's results.

Pages are found by what they hold, so they may be renamed or moved.
"""

import inspect
import re
import shlex
from pathlib import Path

import pytest
import soundfile
import tiny_pretrained as tiny
import torch
from benchmarks import tables
from networks import Residual
from PIL import Image
from support import ROOT, noise

import jitquant
from jitquant import cli
from jitquant.passes import torchscript

PAGES = tables.pages()
# The tiny model that takes the place of each model on the hub.
STAND_INS = {
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": tiny.classifier,
    "sentence-transformers/all-MiniLM-L6-v2": tiny.embedder,
    "HuggingFaceTB/SmolLM2-135M-Instruct": tiny.chatting,
    "openai/whisper-tiny": tiny.timed_whisper,
}


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def on_pages(condition):
    pages = list(filter(condition, PAGES))
    assert pages, "no page has what this test checks"
    return pytest.mark.parametrize("page", pages, ids=name_of)


def blocks(page, language):
    return list(re.finditer(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE))


def commands(page):
    lines = [line for block in blocks(page, "sh") for line in block[1].splitlines()]
    return [shlex.split(line)[1:] for line in lines if line.startswith("jitquant ")]


def is_about_the_hub(command):
    return "--hf" in command or command[0] == "run"


def uses_the_hub(page):
    return any("--hf" in command for command in commands(page))


def run_commands(lines):
    """Make the samples that each command reads, as text or as photographs, and run it."""
    for line in lines:
        for option, path in zip(line, map(Path, line[1:]), strict=False):
            if option not in ("--calibration", "--inputs") or path.exists():
                continue
            if path.suffix:
                path.write_text("\n".join(tiny.sentences(4)))
            else:
                path.mkdir()
                Image.effect_noise((40, 30), 60).save(path / "a.jpg")
        assert cli.main(line) == 0, line


@on_pages(lambda page: blocks(page, "python") and not uses_the_hub(page))
@pytest.mark.parametrize("seed", [1, 2])
def test_python_examples(page, seed, tmp_path, monkeypatch):
    run_python(page, seed, tmp_path, monkeypatch)


@on_pages(uses_the_hub)
def test_pages_about_pretrained_models(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # A folder with a model's name takes the place of the hub.
    text = page.read_text("utf-8")
    for name in filter(text.__contains__, STAND_INS):
        tiny.save(STAND_INS[name], tmp_path / name)
    for name in re.findall(r'"(\w+\.txt)"', text):
        Path(name).write_text("\n".join(tiny.sentences(4)))
    Path("recordings").mkdir()
    for name, wave in zip(("talk.wav", "recordings/a.wav"), tiny.waves(2), strict=True):
        soundfile.write(name, wave, 16000)
    run_commands(filter(is_about_the_hub, commands(page)))
    for seed in (1, 2):
        run_python(page, seed, tmp_path, monkeypatch)


def run_python(page, seed, tmp_path, monkeypatch):
    # A reader sets no seed, so an example must not rest on a lucky one.
    torch.manual_seed(seed)
    # TorchScript reads source from a file. Each line keeps its number, so a failure points into the page.
    source = ""
    for block in blocks(page, "python"):
        source += "\n" * (block.string.count("\n", 0, block.start(1)) - source.count("\n")) + block[1]
    name = re.sub(r"\W", "_", f"{name_of(page)} {seed}")
    (tmp_path / f"{name}.py").write_text(source, "utf-8")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    for key, value in vars(__import__(name)).items():
        if key.startswith("test_"):
            value()


@on_pages(lambda page: any("dump=after" in block[1] for block in blocks(page, "python")))
def test_the_graphs_after_each_pass_are_real(page):
    scope = {}
    exec(next(block[1] for block in blocks(page, "python") if "dump=after" in block[1]), scope)
    graphs = [re.sub(r"0\.0\d+", "<scale>", text).strip() for text in scope["after"].values()]
    shown = [block[1].strip() for block in blocks(page, "text") if block[1].startswith("forward")]
    # The page leaves out the guard on gradients, which comes just before the return.
    graphs = [
        re.sub(r"(?s)  %\d+: int = prim::dtype\(%0\).*yield (%\d+)\n  return %\d+", r"  return \1", x)
        for x in graphs
    ]
    assert len(shown) == 4 and [graph for graph in shown if graph not in graphs] == []


@on_pages(lambda page: not all(map(is_about_the_hub, commands(page))))
def test_commands_on_archives(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = torchscript.trace(Residual().eval(), noise(1, 3, 8, 8))
    model.save("model.pt")
    # A page may go on from this result without making it.
    run_commands(["quantize model.pt --calibration photos --imagenet -o model.int8.pt".split()])
    run_commands(command for command in commands(page) if not is_about_the_hub(command))


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    if not (anchor and target.exists()):
        return target.exists()
    headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
    return anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_links_lead_somewhere():
    broken = [
        f"{name_of(page)}: {link}"
        for page in [*PAGES, ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md"]
        for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", page.read_text("utf-8"))
        if not leads_somewhere(page, link)
    ]
    assert not broken


@pytest.mark.parametrize(
    "patterns",
    [
        pytest.param([f"`{name}`" for name in inspect.signature(jitquant.Options).parameters], id="quantize"),
        pytest.param([rf"`{name}\b" for name in jitquant.__all__], id="jitquant"),
    ],
)
def test_one_page_has_every_public_name(patterns):
    texts = [page.read_text("utf-8") for page in PAGES]
    assert min(([each for each in patterns if not re.search(each, text)] for text in texts), key=len) == []


@on_pages(lambda page: "<!-- benchmark" in page.read_text("utf-8"))
def test_the_tables_are_those_of_the_results(page):
    text = page.read_text("utf-8")
    assert text == tables.filled(text, tables.read()), "run tools/benchmark --tables"


def test_every_table_is_shown():
    shown = {marks[2] for page in PAGES for marks in tables.MARKED.finditer(page.read_text("utf-8"))}
    assert shown == set(tables.TABLES)


@on_pages(lambda page: "<!-- benchmark: setup" in page.read_text("utf-8"))
def test_the_page_of_benchmarks_has_no_figure_outside_its_tables(page):
    prose = tables.MARKED.sub("", page.read_text("utf-8"))
    assert re.findall(r"\b\d[\d.,]* ?(?:%|(?:x|s|ms|µs|dB|MB|GB|times|seconds)\b)", prose) == []
