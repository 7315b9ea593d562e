"""Branches that repeat are saved once."""

import pytest
import torch
from sources import define
from support import noise, reload, script
from torch import nn

import jitquant
from jitquant import passes
from jitquant.passes.ir import outline
from jitquant.testing import graph_text


def stack(depth):
    layers = [layer for _ in range(depth) for layer in (nn.LayerNorm(64), nn.Linear(64, 64), nn.GELU())]
    return script(nn.Sequential(*layers))


def branches(model):
    return sum(
        len(model._c._get_method(name).graph.findAllNodes("prim::If")) for name in model._c._method_names()
    )


@pytest.mark.parametrize("target", ["server", "turbo"])
def test_a_deep_result_saves_no_more_branches_than_a_shallow_one(target, monkeypatch):
    model, x = stack(12), noise(5, 64)
    monkeypatch.setattr(outline, "_MAX_FLAT", 1000)
    options = {"target": target, "cost_model": False, "config": [jitquant.Rule("dynamic-per-row")]}
    result = reload(jitquant.quantize(model, **options))
    assert branches(result) <= branches(jitquant.quantize(stack(2), **options))
    monkeypatch.setattr(outline, "_MAX_FLAT", float("inf"))
    flat = reload(jitquant.quantize(model, **options))
    assert branches(flat) > 12
    assert graph_text(result) == graph_text(flat)
    for rows in (x, x[:1], x.clone().index_fill_(0, torch.tensor([2]), torch.nan)):
        torch.testing.assert_close(result(rows), flat(rows), rtol=0, atol=0, equal_nan=True)


BRANCH = """
    if x.size(0) > {rows}:
        x, y = x * {gain} + self.{bias}, x.flatten()[:{rows}]
        self.count += 1
    else:
        if x.size(0) == 1:
            raise ValueError("one row")
        x, y = torch.cat([x, x + self.{bias}]), y + (1, 2)[1]
    if y.size(0) > 1:
        kept.append(y.sum() + {gain})
"""


@pytest.mark.parametrize("rows", [1, 2, 3, 9])
def test_branches_keep_their_own_constants_state_and_errors(rows, monkeypatch):
    settings = [(2, 0.5, "a"), (5, 0.5, "b"), (3, -2.0, "a")]
    body = "".join(BRANCH.format(rows=n, gain=gain, bias=bias) for n, gain, bias in settings)
    source = (
        f"def forward(self, x):\n    y, kept = x[0], [x[0].sum()]\n{body}    return x, y, kept, self.count"
    )
    model, x = define(source, a=noise(4), b=noise(4), count=0), noise(rows, 4)
    monkeypatch.setattr(outline, "_MAX_FLAT", 0)
    rebuilt = reload(passes.flatten(model).to_module())
    assert branches(rebuilt) == branches(model) // 3
    if rows == 1:
        with pytest.raises(torch.jit.Error, match="one row"):
            rebuilt(x)
    else:
        for _ in range(2):
            torch.testing.assert_close(rebuilt(x), model(x), rtol=0, atol=0)
