"""Each family of kernels goes through ``torch.export`` with the bits that it has in TorchScript."""

import math
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from networks import sentences, tagger
from support import EVERY_LAYER, python, reload, samples, script
from torch import nn
from transformers_by_hand import Bert, Gpt2, Llama, arguments
from turbo_graphs import assert_same_bits, exported, overloads

import jitquant
from jitquant.passes import torchscript
from jitquant.passes.backend import turbo_library

STORED = Path(__file__).parents[3] / "formats"


class Images(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.body = nn.Conv2d(3, 8, 3, 2, 1), nn.Conv2d(8, 8, 3, padding=1)
        self.gate, self.head = nn.Conv2d(8, 8, 1), nn.Conv2d(8, 8, 1)
        self.up = nn.ConvTranspose2d(16, 4, 2, 2)

    def forward(self, image):
        x = self.stem(image).clamp(max=1.0)
        y = F.silu(self.body(x))
        y = self.head(y * self.gate(F.adaptive_avg_pool2d(y, 1)).sigmoid()) + x
        small = F.max_pool2d(y, 2, ceil_mode=True)
        return self.up(torch.cat([y, F.interpolate(small, size=y.shape[2:])], 1))


def test_the_image_kernels_take_any_batch_and_image_size(tmp_path):
    inputs = samples(2, 3, 12, 16, count=2)
    result = jitquant.quantize(
        torchscript.trace(Images().eval(), inputs[0]), inputs, target="turbo", **EVERY_LAYER
    )
    module, called = exported(result, inputs, tmp_path)
    assert called >= overloads("quantize convolution convolution_with_mean max_pool resize cat")
    for shape in [(1, 3, 1, 1), (3, 3, 7, 2), (1, 3, 21, 30)]:
        assert_same_bits(module, result, torch.randn(shape))


class Residual(nn.Module):
    def __init__(self, convolution):
        super().__init__()
        self.first, self.second = convolution(3, 8, 3, padding=1), convolution(8, 8, 3, padding=1)

    def forward(self, x):
        y = self.first(x).relu()
        return self.second(y) + y


@pytest.mark.parametrize(("convolution", "axes"), [(nn.Conv1d, 1), (nn.Conv2d, 2)])
def test_a_range_for_each_sample_needs_no_loop(convolution, axes, tmp_path):
    inputs, config = samples(2, 3, *[6] * axes, count=2), {"": "dynamic-per-sample"}
    result = jitquant.quantize(
        script(Residual(convolution)), inputs, target="turbo", config=config, **EVERY_LAYER
    )
    module, called = exported(reload(result), inputs, tmp_path)
    assert called == overloads("per_sample_convolution")
    assert_same_bits(module, result, torch.randn(1, 3, *[5] * axes))
    x = torch.randn(4, 3, *[9] * axes)
    x[0], x[1, 0], x[2] = 0, math.inf, 1000 * x[2]
    assert_same_bits(module, result, x)
    assert module(x).isnan().flatten(1).all(1).tolist() == [False, True, False, False]
    pack, window = next(module.buffers()), [[1] * axes] * 3
    settings = *window, 254.0, 1e-30, "none", 0.0, 0.0, None, 0, None, False
    with pytest.raises((RuntimeError, ValueError), match="the layer takes 3 channels"):
        torch.ops.jitquant_turbo.per_sample_convolution(x[:, :2], pack, *settings)


def test_a_stored_result_with_a_loop_over_samples_runs_and_exports(tmp_path):
    result = jitquant.load(STORED / "turbo-per-sample.1.pt")
    means = result(torch.linspace(-1, 1, 96).view(2, 3, 4, 4)).mean((2, 3))[:, :3]
    expected = torch.tensor([[0.1138, 0.3086, 0.4382], [0.0565, 0.0127, 0.3321]])
    torch.testing.assert_close(means, expected, rtol=0, atol=1e-4)
    module, called = exported(result, samples(2, 3, 6, 6, count=2), tmp_path)
    assert called == overloads("per_sample_convolution")
    for batch in (1, 4):
        assert_same_bits(module, result, torch.randn(batch, 3, 9, 5))


def test_a_float_op_after_a_batch_of_signals_sums_in_the_same_order(tmp_path):
    model, inputs = nn.Sequential(nn.Conv1d(3, 16, 3), nn.AdaptiveAvgPool1d(1)), samples(4, 3, 50, count=2)
    config = {"0": "dynamic-per-sample", "1": None}
    result = jitquant.quantize(script(model), inputs, target="turbo", config=config, **EVERY_LAYER)
    assert_same_bits(exported(result, inputs, tmp_path)[0], result, torch.randn(5, 3, 90))


@pytest.mark.parametrize(
    ("family", "attention"), [(Bert, "attention"), (Gpt2, "eager_attention"), (Llama, "attention")]
)
def test_a_transformer_takes_any_length_and_values_that_its_kernels_decline(family, attention, tmp_path):
    example = arguments(family, 2, 5)
    traced = torchscript.trace(family(attention == "eager_attention").eval(), example, check_trace=False)
    result = jitquant.quantize(traced, target="turbo", **EVERY_LAYER)
    module, called = exported(result, [example], tmp_path)
    assert called >= overloads(f"dynamic_linear linear_block {attention}_int16")
    for shape in [(1, 1), (3, 37)]:
        assert_same_bits(module, result, *arguments(family, *shape))
    x, *cache = arguments(family, 2, 4)
    x[0, 1, 2] = math.nan
    torch.testing.assert_close(module(x, *cache), result(x, *cache), equal_nan=True)


def test_a_norm_of_a_sum_that_broadcasts_runs_on_the_kernel_for_any_batch(tmp_path):
    class Positions(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.norm = nn.Parameter(torch.randn(1, 5, 64)), nn.LayerNorm(64)

        def forward(self, x):
            return self.norm(x.cos() + self.table)

    result = jitquant.quantize(
        script(nn.Sequential(nn.Linear(8, 64), Positions())), target="turbo", **EVERY_LAYER
    )
    module, _ = exported(result, [torch.randn(2, 5, 8)], tmp_path)
    x = torch.randn(3, 5, 8)
    for batch in (x[:1], x):
        assert_same_bits(module, result, batch)
    assert torch.equal(result(x)[:1], result(x[:1]))


def test_attention_that_its_kernel_cannot_take_is_left_to_torch(tmp_path):
    class Attention(nn.Module):
        def forward(self, x):
            return F.scaled_dot_product_attention(x, x, x)

    result = jitquant.quantize(
        script(nn.Sequential(nn.Linear(8, 8), Attention())), target="turbo", **EVERY_LAYER
    )
    for shape, kernels in [((2, 3, 8), "dynamic_linear attention"), ((2, 2, 2, 3, 8), "dynamic_linear")]:
        module, called = exported(result, [torch.randn(shape)], tmp_path)
        assert called == overloads(kernels)
        assert_same_bits(module, result, torch.randn(shape))


def test_an_embedding_and_a_recurrent_layer_take_any_length(tmp_path):
    result = jitquant.quantize(tagger(), sentences(), target="turbo", **EVERY_LAYER)
    module, called = exported(result, sentences(), tmp_path)
    assert called == {"recurrent.default", *overloads("embedding dynamic_linear")}
    for shape in [(1, 1), (3, 11)]:
        assert_same_bits(module, result, torch.randint(50, shape), torch.ones(shape))


@pytest.mark.parametrize("name", ["turbo.1.pt", "turbo.frozen.1.pt"])
def test_a_result_of_an_earlier_release_exports(name, tmp_path):
    result = jitquant.load(STORED / name)
    module, called = exported(result, samples(2, 2, 4, 4, count=1), tmp_path)
    assert "convolution.exported" in called
    assert_same_bits(module, result, torch.randn(1, 2, 4, 4))


WITHOUT_JITQUANT = """
import sys, torch
torch.ops.load_library(sys.argv[1])
x, y = torch.load(sys.argv[3])
assert torch.equal(torch.export.load(sys.argv[2]).module()(x), y) and "jitquant" not in sys.modules
"""


def test_a_file_needs_only_the_kernel_library_and_compiles_in_one_graph(tmp_path):
    result, x = jitquant.load(STORED / "turbo.1.pt"), torch.randn(3, 2, 4, 4)
    module, _ = exported(result, [x[:2]], tmp_path)
    assert_same_bits(torch.compile(module, backend="aot_eager", fullgraph=True, dynamic=True), result, x)
    torch.save((x, result(x)), tmp_path / "case")
    done = python("-c", WITHOUT_JITQUANT, turbo_library.path(), tmp_path / "m.pt2", tmp_path / "case")
    assert done.returncode == 0, done.stderr
