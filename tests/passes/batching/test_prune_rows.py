import batches
import pytest
import torch
from batches import TARGETS, WIDTH, assert_same, encoder, in_float, odd_texts, shapes_given_to, texts
from sources import define, eager, listed
from support import noise, reload, script
from torch import nn

import jitquant
from jitquant.passes.batching import regions

small_groups = batches.small_groups
pytestmark = pytest.mark.usefixtures("small_groups")

ONLY_PRUNING = {"skip_passes": ["group_samples"]}


def rows_in_layers(result, *inputs):
    """How many rows each float linear layer gets."""
    return [shapes[1][0] for shapes in shapes_given_to("aten::addmm", result, *inputs)]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("row", ["[:, 0]", "[:, -1]", "[:, :1]", "[:, -1:]", ".transpose(0, 1)[0]"])
def test_the_last_layers_and_queries_compute_one_row(row, target):
    scripted, model = encoder(f"F.gelu(self.norm(x + self.head(x))){row}")
    result, notes = in_float(scripted, [texts(5, 3)], target, **ONLY_PRUNING)
    assert f"only the {'last' if '-1' in row else 'first'} row in 2 layer(s), from out:linear on" in notes
    assert rows_in_layers(result, *texts(9, 4, 6)) == [27, 3, 3]
    assert_same(result, model, odd_texts())


@pytest.mark.parametrize(
    "ending",
    listed("""
        self.head(x)[:, 1] | self.head(x)[:, :2] | y = self.head(x); y[:, 0] + y[:, -1] | y = self.head(x); y[:, 0], y
        self.head(x).softmax(1)[:, 0] | self.head(x).cumsum(1)[:, -1] | self.head(x).roll(1, 1)[:, 0]
        y = self.head(x); y[:, 0] / y.size(1) | y = self.head(x); y[:, 0] * y.numel() | self.head(x).flip(1)[:, 0]
        y = self.head(x); z = y[:, 0]; y.mul_(2.0); z | self.head(x).reshape(x.size(0), 8, -1)[:, :, 0]
    """),
)
def test_all_rows_are_computed_if_more_than_one_matters(ending):
    scripted, model = encoder(ending)
    result, _ = in_float(scripted, [texts(5, 3)], **ONLY_PRUNING)
    assert rows_in_layers(result, *texts(9, 4, 6)) == [27] * 3
    assert_same(result, model, odd_texts())


@pytest.mark.parametrize("row", [0, -1])
def test_a_causal_query_keeps_its_place(row):
    scripted, model = encoder(f"x[:, {row}]", "F.scaled_dot_product_attention(q, k, v, is_causal=True)")
    result, _ = in_float(scripted, [texts(5, 3)], **ONLY_PRUNING)
    assert rows_in_layers(result, *texts(9, 4)) == [18, 2]
    assert_same(result, model, odd_texts())


def test_input_of_another_rank_gets_the_whole_computation():
    source = "def forward(self, x, bias):\n  return self.b(self.a(x) + bias)[:, 0]"
    layers = {name: nn.Linear(WIDTH, WIDTH) for name in "ab"}
    result, notes = in_float(define(source, **layers), [(noise(2, 5, 8), noise(5, 8))], **ONLY_PRUNING)
    assert "only the first row in 2 layer(s)" in notes
    shapes = [((3, 4, 8), bias) for bias in ((4, 8), (8,), (), (3, 1, 8), (2, 3, 4, 8))]
    shapes += [
        ((4, 8), (8,)),
        ((2, 3, 4, 8), (4, 8)),
        ((3, 1, 8), (4, 8)),
        ((0, 4, 8), (8,)),
        ((3, 4, 8), (5, 8)),
    ]
    assert_same(result, eager(source, **layers), [(noise(*x), torch.randn(bias)) for x, bias in shapes])


def test_rows_are_followed_through_torchs_attention_which_merges_them_with_the_batch():
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 16, batch_first=True)
    source = "def forward(self, x):\n  return self.layer(self.a(x))[:, 0]"
    members = {"a": nn.Linear(WIDTH, WIDTH), "layer": layer.eval()}
    traced = jitquant.trace(eager(source, **members), noise(2, 5, 8), check_trace=False)
    result, notes = in_float(traced, [noise(2, 5, 8)], **ONLY_PRUNING)
    assert "only the first row in 3 layer(s)" in notes
    assert_same(result, eager(source, **members), [(noise(*shape, 8),) for shape in ((3, 7), (1, 1), (4, 4))])


@pytest.mark.parametrize("precision", ["static", "dynamic-per-row"])
def test_quantized_layers_give_the_same_rows(precision):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = nn.Linear(16, 32), nn.Linear(32, 16)

        def forward(self, x):
            return (x + self.b(self.a(x).relu()))[:, -1]

    model, options = (
        script(Model()),
        {"target": "turbo", "config": [jitquant.Rule(precision)], "repair": False},
    )
    samples = [noise(2, 6, 16)]
    pruned, whole = (
        reload(jitquant.quantize(model, samples, skip_passes=skipped, **options))
        for skipped in (["group_samples"], ["group_samples", "prune_rows"])
    )
    assert "only the last row in 2 layer(s)" in repr(jitquant.explain(pruned))
    assert torch.equal(pruned(x := noise(3, 9, 16)), whole(x))


def test_a_small_model_is_left_as_it_is(monkeypatch):
    monkeypatch.setattr(regions, "MIN_MULTIPLY_ADDS", 10_000)
    model = encoder("self.head(x)[:, 0]")[0]
    assert [bool(in_float(model, [texts(length, 3)])[1]) for length in (5, 50)] == [False, True]
