import html
import json
import re

import pytest
import torch
from support import samples, script
from torch import nn
from torch.nn import functional

import jitquant
from jitquant.reports import comparison
from jitquant.reports.output_figures import Output, OutputMeter


@pytest.fixture(autouse=True)
def brief_timing(monkeypatch):
    monkeypatch.setattr(comparison, "_TIMING_SECONDS", 0.01)


def text_rows(result):
    lines = str(result).partition("\n\n")[0].splitlines()
    return [re.split(r"  +", line) for line in lines]


def page_rows(result, folder):
    result.save_report(folder / "report.html")
    table = re.search(r'id="outputs">(.*?)</table>', (folder / "report.html").read_text("utf-8"), re.DOTALL)[
        1
    ]
    rows = [re.findall(r"<t[hd][^>]*>([^<]*)</t[hd]>", row) for row in table.split("</tr>")[:-1]]
    return [list(map(html.unescape, row)) for row in rows]


class Named(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        hidden = self.body(x)
        return {"<i>logits": self.head(hidden), "last_hidden_state": hidden}


def test_the_figures_of_named_outputs(tmp_path):
    model, other = Named().eval(), Named().eval()
    other.load_state_dict({name: w + 0.1 * torch.randn_like(w) for name, w in model.state_dict().items()})
    inputs = [torch.randn(2, length, 8) for length in (3, 20, 7)]
    result = jitquant.compare(model, other, inputs, layers=False)
    logits, hidden = result.outputs
    with torch.no_grad():
        rows = torch.cat([x.flatten(0, 1) for x in inputs])
        (scores, vectors), (other_scores, other_vectors) = model(rows).values(), other(rows).values()

    kl = functional.kl_div(other_scores.log_softmax(1), scores.softmax(1), reduction="batchmean").item()
    agreement = (scores.argmax(1) == other_scores.argmax(1)).double().mean().item()
    assert (logits.kind, logits.cosine) == ("logits", None)
    assert (logits.kl, logits.top_agreement) == pytest.approx((kl, agreement), rel=1e-3)
    cosines = functional.cosine_similarity(vectors, other_vectors)
    assert (hidden.kind, hidden.kl) == ("embeddings", None)
    assert hidden.cosine == pytest.approx(cosines.mean().item(), abs=1e-5)
    assert hidden.worst_cosine == pytest.approx(cosines.min().item(), abs=1e-5)
    assert hidden.agreement is not None

    heading, first, second = text_rows(result)
    assert heading[3:] == ["agreement", "KL", "cosine", "worst cosine"]
    assert first[3:] == [f"{agreement:.1%}", f"{logits.kl:.2g}", "-", "-"]
    assert second[3:] == ["-", "-", f"{hidden.cosine:.5f}", f"{hidden.worst_cosine:.5f}"]
    assert page_rows(result, tmp_path)[1:] == [first, second]
    stored = result.to_json()["outputs"]
    assert (stored[0]["kl"], stored[1]["worst_cosine"]) == (logits.kl, hidden.worst_cosine)


class Unnamed(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.few, self.many = nn.Linear(8, 32), nn.Linear(32, 3), nn.Linear(32, 40)

    def forward(self, x):
        hidden = self.body(x).tanh()
        many = self.many(hidden)
        return self.few(hidden), many, hidden, many.softmax(1), hidden[:, :4], hidden.expand(1, 1, -1, -1)


def test_unnamed_outputs_are_told_by_what_computes_them():
    model = script(Unnamed())
    outputs = jitquant.compare(model, model, samples(2, 8, count=2), layers=False).outputs
    assert [output.kind for output in outputs] == ["logits", "logits", "embeddings", "", "", ""]
    assert [output.cosine is not None for output in outputs] == [False, True, True, False, False, False]


class Generator(nn.Module):
    def __init__(self, errors):
        super().__init__()
        self.errors = errors

    def forward(self, x):
        return x[0, 0], [x * (1 + error) for error in self.errors]


def test_a_cache_is_one_row_with_its_worst_figures(tmp_path):
    errors = [0.01] * 60
    errors[41] = 0.1
    result = jitquant.compare(
        Generator([0.0] * 60), Generator(errors), [torch.ones(1, 2, 3, 4)], layers=False
    )
    assert len(result.outputs) == len(result.to_json()["outputs"]) == 61
    _, first, cache = text_rows(result)
    assert (first[0], cache) == ("forward[0]", ["forward[1][{0..59}] (worst of 60)", "20.0 dB", "0.1", "-"])
    assert page_rows(result, tmp_path)[1:] == [first, cache]


def measured(name, *pairs):
    meter = OutputMeter(script(nn.Identity()))
    for expected, actual in pairs:
        meter.add("forward", {name: expected}, {name: actual})
    return meter.outputs()[0]


def test_rows_without_a_direction():
    expected = torch.tensor([[0, 0], [torch.nan, 1], [1, 0], [1, 0], [1, 0], [3, 4]])
    actual = torch.tensor([[1, 1], [1, 1], [0, 0], [torch.nan, 0], [2, 0], [4, 3]])
    output = measured("embedding", (torch.ones(0, 2), torch.ones(0, 2)), (expected, actual))
    assert (output.cosine, output.worst_cosine) == pytest.approx(((1 + 24 / 25) / 4, 0))


def test_a_changed_shape_is_wholly_wrong():
    pairs = (torch.ones(1, 4), torch.ones(1, 4)), (torch.ones(1, 4), torch.ones(2, 4))
    logits = measured("logits", *pairs)
    assert (logits.kl, logits.top_agreement, measured("embedding", *pairs).cosine) == (torch.inf, 0.5, 0.5)
    result = jitquant.Comparison(2, None, (logits,), (1, 1), (1, 1), 1, (), (), None)
    assert json.loads(json.dumps(result.to_json(), allow_nan=False))["outputs"][0]["kl"] is None


@pytest.mark.parametrize("shape", [(), (4, 1), (1, 3, 4, 4)])
def test_logits_with_no_classes_on_their_last_axis_have_no_divergence(shape):
    output = measured("logits", (torch.ones(shape), torch.zeros(shape)))
    assert output == Output("forward['logits']", 0, 1, None, 0)
