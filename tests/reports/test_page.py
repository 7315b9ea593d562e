import html
import json
import os
import re
import shutil
import subprocess
from collections import OrderedDict

import pytest
from support import EVERY_LAYER, samples
from torch import nn

import jitquant
from jitquant import compare, explain
from jitquant.passes import torchscript

ODD_NAME = "<img src=x onerror='document,title=1'>\"</script>é"

# Runs after the page's own script, and leaves what it finds in the document.
PROBE = """<script>
const column = n => [...document.querySelectorAll("#ops tbody tr")].map(row => row.cells[n].dataset.value);
const sorted = n => (document.querySelectorAll("#ops th button")[n].click(), column(n));
const texts = selector => [...document.querySelectorAll(selector)].map(each => each.textContent);
const widths = selector => [...document.querySelectorAll(selector)].map(each => each.getBoundingClientRect().width);
document.body.textContent = JSON.stringify({
  title: document.title, first: document.querySelector("body > section").id, images: document.images.length,
  up: sorted(4), down: sorted(4), names: texts("article h3"), bars: widths(".track b"),
  histograms: widths(".histogram"), overflows: document.body.scrollWidth > innerWidth,
});
</script>"""


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    layers = OrderedDict({"a": nn.Linear(16, 16), ODD_NAME: nn.Linear(16, 16), "b": nn.Linear(16, 4)})
    inputs = samples(4, 16)
    model = torchscript.script(nn.Sequential(OrderedDict(**layers, scores=nn.Softmax(1))).eval())
    comparison = compare(model, jitquant.quantize(model, inputs, target="portable", **EVERY_LAYER), inputs)
    path = tmp_path_factory.mktemp("page") / "report.html"
    comparison.save_report(path, title="<b>&")
    return model, inputs, comparison, path


def test_the_page_needs_no_other_file(case):
    page = case[-1].read_text(encoding="utf-8")
    assert not re.search(r"<[^>]*\b(src|href)=|url\(|@import", page)
    assert "<img" not in page


def test_each_config_line_keeps_its_layer_in_float(case, tmp_path):
    model, inputs, comparison, path = case
    page = path.read_text(encoding="utf-8")
    rules, recipes = (re.findall(f'<code class="{kind}">(.*?)</code>', page) for kind in ("rule", "recipe"))
    for layer, rule, recipe in zip(comparison.worst_layers(), rules, recipes, strict=True):
        (tmp_path / "r.json").write_text(f'{{"format": 1, "rules": [{html.unescape(recipe)}]}}', "utf-8")
        config = [eval(html.unescape(rule))]
        assert jitquant.load_recipe(tmp_path / "r.json") == config
        ops = explain(model, inputs, config=config, target="portable", cost_model=False).ops
        assert [op.name for op in ops if op.weight_bytes and op.scheme == "float"] == [layer.name]


def test_the_verdict_follows_the_threshold(case, tmp_path):
    for threshold, word in ((5, "Passes"), (150, "Fails")):
        case[2].save_report(tmp_path / "r.html", min_sqnr=threshold)
        assert f"<strong>{word}" in (tmp_path / "r.html").read_text(encoding="utf-8")


def test_in_a_browser(case, tmp_path):
    browser = os.environ.get("CHROMIUM") or shutil.which("chromium")
    if browser is None:
        pytest.skip("no Chromium")
    *_, comparison, path = case
    probed = tmp_path / "probed.html"
    probed.write_text(path.read_text("utf-8").replace("</body>", f"{PROBE}</body>"), "utf-8")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --dump-dom"
    flags += " --no-sandbox" if hasattr(os, "geteuid") and os.geteuid() == 0 else ""
    command = [browser, *flags.split(), f"--user-data-dir={tmp_path / 'profile'}", probed.as_uri()]
    document = subprocess.run(command, capture_output=True, check=True, timeout=120).stdout.decode()
    seen = json.loads(html.unescape(re.search(r"<body>(.*)</body>", document, re.DOTALL)[1]))

    worst = comparison.worst_layers()
    own = [str(layer.own_sqnr) for layer in worst]
    assert (seen["title"], seen["first"], seen["images"], seen["overflows"]) == ("<b>&", "verdict", 0, False)
    assert seen["names"] == [layer.name for layer in worst]
    assert f"{ODD_NAME}:linear" in seen["names"]
    assert (seen["up"], seen["down"]) == ([*own, ""], [*reversed(own), ""])
    assert seen["bars"] == sorted(seen["bars"]) and seen["bars"][0] > 0
    assert len(seen["histograms"]) == 6 and min(seen["histograms"]) > 100
