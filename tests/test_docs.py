"""The examples in the docs run."""

import inspect
import re
import shlex

import pytest
import tiny_pretrained as tiny
import torch
from networks import Residual
from PIL import Image
from support import ROOT, noise

import jitquant
from jitquant import cli
from jitquant.passes import torchscript

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
WITH_COMMANDS = ("quickstart", "command-line", "reports", "deployment")
WITH_PRETRAINED = {"hugging-face": tiny.classifier, "generators": tiny.llama}


def blocks(page, language):
    return list(re.finditer(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE))


def commands(page):
    lines = [line for block in blocks(page, "sh") for line in block[1].splitlines()]
    return [shlex.split(line)[1:] for line in lines if line.startswith("jitquant ")]


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if blocks(page, "python") and page.stem not in WITH_PRETRAINED],
    ids=lambda page: page.name,
)
@pytest.mark.parametrize("seed", [1, 2])
def test_python_examples(page, seed, tmp_path, monkeypatch):
    run_python(page, seed, tmp_path, monkeypatch)


@pytest.mark.parametrize("name, family", WITH_PRETRAINED.items())
def test_pages_about_pretrained_models(name, family, tmp_path, monkeypatch):
    page = ROOT / "docs" / f"{name}.md"
    monkeypatch.chdir(tmp_path)
    # A folder with a model's name takes the place of the hub.
    tiny.save(family, tmp_path / commands(page)[0][1])
    for file in ("reviews.csv", "other_reviews.txt", "prompts.txt"):
        (tmp_path / file).write_text("\n".join(tiny.sentences(4)))
    for command in commands(page):
        assert cli.main(command) == 0, command
    run_python(page, 1, tmp_path, monkeypatch)


def run_python(page, seed, tmp_path, monkeypatch):
    # A reader sets no seed, so an example must not rest on a lucky one.
    torch.manual_seed(seed)
    # TorchScript reads source from a file. Each line keeps its number, so a failure points into the page.
    source = ""
    for block in blocks(page, "python"):
        source += "\n" * (block.string.count("\n", 0, block.start(1)) - source.count("\n")) + block[1]
    name = f"{page.stem.replace('-', '_')}_page_{seed}"
    (tmp_path / f"{name}.py").write_text(source, "utf-8")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    for key, value in vars(__import__(name)).items():
        if key.startswith("test_"):
            value()


def test_the_architecture_page_shows_the_real_graphs():
    page, scope = ROOT / "docs" / "architecture.md", {}
    exec(blocks(page, "python")[0][1], scope)
    graphs = [re.sub(r"0\.0\d+", "<scale>", text).strip() for text in scope["after"].values()]
    shown = [block[1].strip() for block in blocks(page, "text") if block[1].startswith("forward")]
    # The page leaves out the guard on gradients, which comes just before the return.
    graphs = [
        re.sub(r"(?s)  %\d+: int = prim::dtype\(%0\).*yield (%\d+)\n  return %\d+", r"  return \1", x)
        for x in graphs
    ]
    assert len(shown) == 4 and [graph for graph in shown if graph not in graphs] == []


def test_commands(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torchscript.trace(Residual().eval(), noise(1, 3, 8, 8)).save("model.pt")
    for folder in ("photos", "other_photos"):
        (tmp_path / folder).mkdir()
        Image.effect_noise((40, 30), 60).save(f"{folder}/a.jpg")
    lines = [command for name in WITH_COMMANDS for command in commands(ROOT / "docs" / f"{name}.md")]
    assert len(lines) >= 8
    for line in lines:
        assert cli.main(line) == 0, line


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    if not (anchor and target.exists()):
        return target.exists()
    headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
    return anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_links_lead_somewhere():
    broken = [
        f"{page.name}: {link}"
        for page in PAGES
        for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", page.read_text("utf-8"))
        if not leads_somewhere(page, link)
    ]
    assert not broken


def test_the_api_page_names_each_argument_of_quantize():
    page = (ROOT / "docs" / "api.md").read_text("utf-8")
    assert [name for name in inspect.signature(jitquant.quantize).parameters if f"`{name}`" not in page] == []


def test_the_api_page_names_everything_public():
    page = (ROOT / "docs" / "api.md").read_text("utf-8")
    assert [name for name in jitquant.__all__ if not re.search(rf"`{name}\b", page)] == []
