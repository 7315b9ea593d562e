import json

import pytest
import torch
from support import needs_engine, reload
from torch import nn

import jitquant
from jitquant.passes.program import migrations
from jitquant.passes.quant import stored
from jitquant.passes.quant.formats import AFFINE_INT4, AFFINE_INT8, FLOAT16, INT8, WeightFormat
from jitquant.passes.quant.precision import Precision
from jitquant.passes.quant.request import Request
from jitquant.passes.quant.weights import GroupedWeight
from jitquant.reports.summary import plan_of


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("group_size", [None, 1, 5, 16, 1000])
@pytest.mark.parametrize("shape", [(3, 32), (4, 3, 3, 3)])
def test_each_group_is_quantized_by_its_own_range(shape, group_size, symmetric):
    rows = torch.randn(shape).flatten(1)
    rows *= torch.logspace(-3, 3, rows.shape[1])
    rows[0] = 0
    weight = GroupedWeight.of(rows.view(shape), WeightFormat(4, group_size, symmetric), 7)
    assert weight.shape == shape
    assert -8 + symmetric <= weight.levels.min() and weight.levels.max() <= 7
    errors, size = (weight.dequantize().flatten(1) - rows).abs(), group_size or rows.shape[1]
    for group, error in zip(rows.split(size, 1), errors.split(size, 1), strict=True):
        span = group.amax(1).clamp(min=0) - group.amin(1).clamp(max=0)
        step = group.abs().amax(1) / 7 if symmetric else span / 15
        assert (error.amax(1) <= 0.501 * step).all()


@pytest.mark.parametrize("weight_format", [None, AFFINE_INT4, INT8, AFFINE_INT8, WeightFormat(4, 32)])
def test_a_request_keeps_its_format(weight_format):
    request = Request(Precision.WEIGHT_ONLY, weight_format=weight_format)
    row = json.loads(json.dumps(stored.write_request(request, str)))
    assert stored.read_request(row, str) == request


class Embeddings(nn.Module):
    def __init__(self):
        super().__init__()
        self.narrow, self.wide = nn.Embedding(10, 8), nn.Embedding(10, 8)
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, indices):
        return self.second(self.first(self.narrow(indices) + self.wide(indices)))


@needs_engine("fbgemm")
def test_a_plan_gives_its_formats_even_as_the_first_release_wrote_it():
    uses = [("weight-only", "narrow", 4), ("dynamic", "first", 8), ("float16", "second", 8)]
    rules = [jitquant.Rule(use, path=name, bits=bits) for use, name, bits in uses]
    plan = plan_of(reload(jitquant.quantize(Embeddings().eval(), target="fbgemm", config=rules)))
    columns = ["name", "kind", "path", "method", "scheme", "kernel", "weight_bytes"]
    rows = [[getattr(decision, name) for name in columns] for decision in plan.decisions.values()]
    older = {"plan": {"target": "fbgemm", "columns": columns, "decisions": rows, "sites": {}}}
    for each in (plan, stored.read_plan(migrations.manifest_from_format_1(older)["plan"])):
        formats = [decision.weight_format for decision in each.decisions.values()]
        assert formats == [AFFINE_INT4, AFFINE_INT8, None, INT8, FLOAT16]


def test_compare_measures_a_4_bit_embedding_that_has_no_kernel_at_4_bits():
    model, indices = Embeddings().eval(), [torch.arange(10)]
    rules = [jitquant.Rule("weight-only", path="narrow", bits=4)]
    result = jitquant.quantize(model, target="reference", config=rules)
    layers = {layer.name: layer for layer in jitquant.compare(model, result, indices, layers=True).layers}
    assert layers["narrow:embedding"].own_sqnr < 35 < layers["wide:embedding"].own_sqnr
