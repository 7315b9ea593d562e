"""Rewrites of the float graph keep dtypes, shapes and values, as nothing checks them without samples."""

import pytest
import torch
from sources import define
from support import decided, noise, reload, script, sqnr
from torch import nn

import jitquant
from jitquant.driver import phases
from jitquant.passes import torchscript
from jitquant.reports.summary import plan_of

MEMBERS = {
    "wide": torch.zeros(8, dtype=torch.float64),
    "deep": torch.zeros(3, 1, 8),
    "half": torch.tensor(0.5, dtype=torch.float64),
    "vector": torch.ones(8),
    "window": torch.ones(2, 1, 2, 2),
    "pair": (1, 1),
    "flags": (True, True),
    "floats": (1.0, 1.0),
}


@pytest.mark.parametrize(
    "body",
    [
        "return self.a(x).clamp_(min=self.wide)",
        "return self.a(x).clamp_(max=self.wide if x.size(0) > 1 else None)",
        "return self.a(x).mean().add_(self.half)",
        "return self.a(x).add_(self.a(x).softmax(1, torch.float64))",
        "y = self.a(x).clamp(min=self.deep)\n  return y.sum(y.dim() - 1)",
        "return F.linear(x, self.vector).dim()",
        "y = self.a(x)\n  x.unsqueeze_(0)\n  return y.softmax(y.dim() - 2)",
        "y = x.relu()\n  z = y.relu_().unsqueeze_(0)\n  return y.sin().dim(), z.dim(), x.dim()",
        "return x.long() * self.half, x.sum() + self.half",
        "return F.max_pool2d(x[None].long(), 1) * self.half, F.max_pool2d(x[None].long(), 1).clamp(min=0.0)",
        "return F.linear(x[0], self.vector) * self.half",
        "return F.conv2d(x[None], self.window), self.pair if x.size(0) > 1 else (2, 2)",
        "return [x[0, 0].item()], self.pair, self.flags, self.floats",
    ],
)
def test_a_simplified_model_gives_the_same(body):
    model, x = define(f"def forward(self, x):\n  {body}", a=nn.Linear(8, 8), **MEMBERS), noise(5, 8)
    expected, actual = model(x.clone()), reload(phases.simplify(model).to_module())(x.clone())
    torch.testing.assert_close(actual, expected)
    assert [*map(type, torch.utils._pytree.tree_leaves(actual))] == [
        *map(type, torch.utils._pytree.tree_leaves(expected))
    ]


class Masked(nn.Linear):
    def forward(self, x):
        y, places = super().forward(x), torch.arange(x.size(2))
        mask = (places > places[:, None]) * -1e9
        return (
            nn.functional.scaled_dot_product_attention(y, y, y, mask),
            places / 2.5,
            places - 0.5,
            x.sum() + 1.5,
        )


@pytest.mark.parametrize("calibrated", [True, False])
def test_a_number_in_a_loaded_trace_promotes_as_a_number(calibrated):
    model, x = Masked(16, 16).eval(), noise(1, 2, 4, 16)
    loaded = reload(torchscript.trace(model, x))
    result = jitquant.quantize(loaded, [x] if calibrated else None, cost_model=False)
    with torch.jit.optimized_execution(False):
        torch.testing.assert_close(result(x), model(x), atol=0.05, rtol=0)
    assert "forward[3]" in str(jitquant.compare(loaded, result, [x]))


@pytest.mark.parametrize("shape", [(1, 5, 1), (2, 5, 3), (5, 1), (5,)])
def test_a_matmul_with_the_weight_on_the_left_keeps_its_strides(shape):
    model, x = define("def forward(self, x):\n  return self.w @ x", w=noise(24, 5)), noise(*shape)
    torch.testing.assert_close(phases.simplify(model).to_module()(x), model(x), check_stride=True)


class ManyViews(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(6, 6), nn.Linear(6, 6)

    def forward(self, x):
        y = self.a(x)
        for _ in range(1100):
            y = y.transpose(0, 1)
        return y @ self.b(x).t()


@pytest.mark.parametrize("calibrated", [True, False])
def test_a_chain_of_views_that_is_longer_than_the_stack_is_deep(calibrated):
    model, x = ManyViews().eval(), noise(4, 6)
    result = jitquant.quantize(torchscript.trace(model, x), [x] if calibrated else None, cost_model=False)
    with torch.jit.optimized_execution(False):
        assert plan_of(result).quantized() and sqnr(model(x), result(x)) > 20


@pytest.mark.parametrize("step", [1, -1])
def test_samples_of_mixed_rank_are_recorded_by_the_highest(step):
    model, inputs = script(nn.Conv2d(16, 32, 3)), [noise(16, 9, 9), noise(2, 16, 8, 7)][::step]
    run = decided(model, inputs, cost_model=False)[0].statistics.shapes["conv2d"]
    assert (run.ranks, run.input_shape, run.shape) == (range(3, 5), (2, 16, 8, 7), (2, 32, 6, 5))
    result = jitquant.quantize(model, inputs, cost_model=False)
    assert all(sqnr(model(x), result(x)) > 25 for x in inputs)


def test_shards_of_different_ranks_merge():
    model, inputs = script(nn.Conv2d(16, 32, 3)), [noise(16, 20, 20), noise(2, 16, 20, 20)]
    shards = [jitquant.prepare(model) for _ in inputs]
    for shard, x in zip(shards, inputs, strict=True):
        shard(x)
    jitquant.merge_calibration(*shards)
    assert sqnr(model(inputs[0]), jitquant.quantize(shards[0], cost_model=False)(inputs[0])) > 25


def test_a_sample_of_high_rank_keeps_its_width_and_its_size():
    model, x = script(nn.Linear(16, 8)), noise(2, 1, 2, 3, 1, 2, 5, 16)
    run = decided(model, [x], cost_model=False)[0].statistics.shapes["linear"]
    assert (len(run.shape), run.shape[-2:], run.input_shape[-1], run.elements) == (8, (5, 8), 16, 960)
    assert sqnr(model(x), jitquant.quantize(model, [x], cost_model=False)(x)) > 25


@pytest.mark.parametrize("has_last", [True, False])
def test_a_scripted_embedding_bag_takes_rows_or_offsets(has_last):
    model = script(nn.EmbeddingBag(10, 12, mode="mean", include_last_offset=has_last))
    result = jitquant.quantize(model, cost_model=False)
    assert plan_of(result).quantized()
    for arguments in [(torch.arange(6).view(2, 3),), (torch.arange(6), torch.tensor([0, 2, 6]))]:
        torch.testing.assert_close(result(*arguments), model(*arguments), atol=0.02, rtol=0)
