"""The rewrites that trim a decoding step on the server target."""

import pytest
import torch
import torch.nn.functional as F
from support import noise, ops, script, sqnr
from torch import nn

import jitquant
from jitquant.passes import torchscript
from jitquant.passes.targets import server

pytestmark = pytest.mark.skipif(not server.is_available(), reason="needs oneDNN on x86-64")


class SharedHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.query = nn.Linear(8, 8)

    def repeated(self, x):
        batch, groups, length, width = x.size()
        return x[:, :, None].expand(batch, groups, 3, length, width).reshape(batch, 3 * groups, length, width)

    def forward(self, x, keys, values, mask):
        return F.scaled_dot_product_attention(self.query(x), self.repeated(keys), self.repeated(values), mask)


class InterleavedHeads(SharedHeads):
    def repeated(self, x):
        return x.repeat_interleave(3, 1)


@pytest.mark.parametrize("heads", [SharedHeads, InterleavedHeads])
@pytest.mark.parametrize(
    ("batch", "queries", "mask", "copies"),
    [
        (2, 1, (2, 1, 1, 5), 0),
        (2, 1, (1, 5), 0),
        (2, 1, (2, 6, 1, 5), 2),
        (2, 3, (3, 5), 2),
        (1, 1, (1, 5), 2),
    ],
)
def test_a_decoding_step_does_not_copy_shared_heads(heads, batch, queries, mask, copies):
    model = script(heads())
    arguments = noise(2, 6, queries, 8), noise(batch, 2, 5, 8), noise(batch, 2, 5, 8), noise(*mask)
    result, reference = (jitquant.quantize(model, cost_model=False, debug=debug) for debug in (False, True))
    with torch.profiler.profile(record_shapes=True) as profile:
        y = result(*arguments)
    clones = [event for event in profile.events() if event.name == "aten::clone"]
    assert sum(len(event.input_shapes[0]) == 5 for event in clones) == copies
    assert y.shape == (2, 6, queries, 8) and sqnr(reference(*arguments), y) > 45


class Halves(nn.Linear):
    def forward(self, x):
        y, end = super().forward(x)[:, :], x.size(0)
        end += 1
        return y[: (x.size(0) * 3 - 9) // 2, : x.size(1) // 2 + 1], y[: end // 2], y * (x.size(0) * 0.5)


def test_a_trace_does_its_arithmetic_on_sizes_with_integers():
    model = Halves(8, 8)
    result = jitquant.quantize(
        torchscript.trace(model, noise(4, 8)), cost_model=False, skip_passes="rotate_rows"
    )
    assert (ops(result)["aten::floordiv"], ops(result)["aten::floor_divide"]) == (2, 1)
    assert all(sqnr(model(x), result(x)) > 35 for x in (noise(1, 8), noise(2, 8), noise(7, 8)))


def test_a_trace_with_static_layers_computes_its_sizes_as_integers_too():
    model, x = Halves(8, 8), noise(64, 8)
    result = jitquant.quantize(
        torchscript.trace(model, x), [x], config=[jitquant.Rule("static")], cost_model=False
    )
    assert (ops(result)["aten::floordiv"], ops(result)["aten::floor_divide"]) == (2, 1)
    assert sqnr(model(x[:7]), result(x[:7])) > 30
