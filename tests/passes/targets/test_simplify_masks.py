import pytest
import torch
from batches import assert_same, in_float
from sources import define, eager
from support import noise, ops
from torch import nn

SOURCE = """
def forward(self, x, mask):
    batch, length = x.size(0), x.size(2)
    samples = torch.arange(batch).unsqueeze(1).unsqueeze(2).unsqueeze(3)
    queries = torch.arange(length).unsqueeze(0).unsqueeze(0).unsqueeze(-1)
    keys = (torch.arange(length) + {offset}).unsqueeze(0).unsqueeze(1).unsqueeze(2)
    spread = (({test}) & mask[{indices}].to(torch.bool)).expand(batch, -1, length, length)
    {statement}
    y = self.layer(x)
    return F.scaled_dot_product_attention(y, y, y, spread)
"""
PADDING = {"offset": 0, "test": "queries >= 0", "indices": "samples, keys", "statement": "pass"}


@pytest.mark.parametrize(
    "change",
    [
        {},
        {"offset": 1},
        {"test": "queries >= 1"},
        {"test": "queries >= keys"},
        {"indices": "keys, samples"},
        {"indices": "keys, keys"},
        {"statement": "mask.fill_(1)"},
    ],
    ids=str,
)
def test_only_a_plain_padding_mask_becomes_a_view(change):
    source, layer = SOURCE.format(**PADDING | change), nn.Linear(4, 4)
    result, _ = in_float(define(source, layer=layer), [(noise(3, 2, 5, 4), torch.ones(6, 6))])
    assert bool(ops(result)["aten::index"]) == bool(change)
    for shape in [(3, 5), (6, 6), (2, 5), (3, 4), (5,)]:
        x, mask = noise(3, 2, 5, 4), torch.randint(2, shape)
        assert_same(lambda x, mask: result(x, mask.clone()), eager_on_copies(source, layer), [(x, mask)])


def eager_on_copies(source, layer):
    return lambda x, mask: eager(source, layer=layer)(x, mask.clone())
