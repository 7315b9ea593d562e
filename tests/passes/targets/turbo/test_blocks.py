import itertools
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from support import EVERY_LAYER, decided, noise, ops, reload, script, sqnr
from torch import nn
from transformers_by_hand import HEAD, T5, WIDTH, Bert, Gpt2, Llama, Torchs, Whisper, arguments

import jitquant
from jitquant import Rule
from jitquant.driver import diagnosis
from jitquant.passes import torchscript

# What runs only if a kernel declines a call, or if its block was not fused.
UNFUSED = {"softmax", "scaled_dot_product_attention", "matmul", "layer_norm", "rsqrt", "neg", "gelu", "tanh"}
ONLY_FLOAT_KERNELS = {"target": "turbo", "config": [Rule(None, op="linear")]}


def executed(model, *args):
    """How often a call runs each op, not counting those that other ops run."""
    with torch.jit.optimized_execution(False), torch.autograd.profiler.profile() as profile:
        model(*args)
    events = [event for event in profile.function_events if "::" in event.name]
    outermost = [event for event in events if event.cpu_parent is None or "::" not in event.cpu_parent.name]
    return Counter(event.name.partition("::")[2] for event in outermost)


def compiled(model, how, example):
    return script(model) if how == "script" else torchscript.trace(model.eval(), example, check_trace=False)


SPELLINGS = [
    *itertools.product([Bert, Gpt2, Llama], ["eager", "sdpa"], ["trace", "script"]),
    *((T5, "eager", how) for how in ("trace", "script")),
    *((family, "sdpa", "trace") for family in (Whisper, Torchs)),
    *((family, "eager", "script") for family in (Whisper, Torchs)),
]


@pytest.mark.filterwarnings("ignore:enable_nested_tensor is True")
@pytest.mark.parametrize(("family", "attention", "how"), SPELLINGS)
@torch.no_grad()
def test_a_family_runs_on_the_kernels_at_any_shape(family, attention, how):
    model = family(attention == "eager").eval()
    result = jitquant.quantize(compiled(model, how, arguments(family, 2, 5)), target="turbo", **EVERY_LAYER)
    result = reload(result)
    for shape in ((2, 5), (1, 1), (3, 37)):
        args = arguments(family, *shape)
        assert sqnr(model(*args), result(*args)) > 35
        counts = executed(result, *args)
        assert counts["attention_int16"] + counts["eager_attention_int16"] == (3 if family is Torchs else 1)
        assert not UNFUSED & counts.keys()
        if family is not Torchs:
            assert not {"transpose", "narrow", "contiguous", "floor_divide", "expand"} & counts.keys()


@pytest.mark.parametrize("family", [Bert, Gpt2, T5, Whisper, Llama])
@torch.no_grad()
def test_no_op_of_a_block_is_blamed_for_a_poor_output(family):
    model, samples = script(family(is_eager=True).eval()), [arguments(family, 2, 9) for _ in range(2)]
    dynamic = [Rule("dynamic", op="linear")]
    planned, calls = decided(model, samples, target="turbo", config=dynamic, **EVERY_LAYER)
    assert planned.plan.groups and diagnosis.kernel_faults(planned, calls) == []


@torch.no_grad()
def test_a_budget_can_raise_the_layers_of_a_block():
    model, samples = script(Llama(is_eager=True).eval()), [arguments(Llama, 2, 9) for _ in range(2)]
    options = {"target": "turbo", "cost_model": False}
    least = sqnr(model(*samples[0]), jitquant.quantize(model, samples, **options)(*samples[0])) + 3
    result = jitquant.quantize(model, samples, min_sqnr=least, **options)
    assert jitquant.explain(result).weight_share and sqnr(model(*samples[0]), result(*samples[0])) > least - 1


@pytest.mark.parametrize("family", [Bert, Gpt2, T5, Whisper, Llama])
@torch.no_grad()
def test_the_float_kernels_alone_change_only_rounding(family):
    model = family(is_eager=family is not Bert).eval()
    result = jitquant.quantize(script(model), **ONLY_FLOAT_KERNELS)
    args = arguments(family, 3, 19)
    torch.testing.assert_close(result(*args), model(*args), rtol=1e-4, atol=2e-5)
    assert not UNFUSED & executed(result, *args).keys()


@torch.no_grad()
def test_a_decoding_step_runs_few_ops_and_copies_its_cache_once():
    model = Llama(is_eager=False).eval()
    result = jitquant.quantize(
        compiled(model, "trace", arguments(Llama, 1, 3)), target="turbo", **EVERY_LAYER
    )
    for cached in (0, 40):
        args = arguments(Llama, 1, 1, cached)
        assert sqnr(model(*args), result(*args)) > 35
        counts = executed(result, *args)
        layer = {"rotary": 2, "append": 2, "attention_int16": 1, "linear_block": 2, "dynamic_linear": 2}
        assert {name: counts[name] for name in layer} == layer
        # The one that is left joins the angles.
        assert (counts["cat"], counts["reshape"], counts["view"]) == (1, 0, 0)


@pytest.mark.parametrize("family", [Bert, Llama])
@torch.no_grad()
def test_calibration_may_make_the_layers_around_the_blocks_static(family):
    model, samples = family(is_eager=True).eval(), [arguments(family, 2, 9) for _ in range(4)]
    static = [Rule(jitquant.default_qconfig, op="linear")]
    result = jitquant.quantize(compiled(model, "trace", samples[0]), samples, target="turbo", config=static)
    args = arguments(family, 1, 20)
    assert sqnr(model(*args), result(*args)) > 20
    counts = executed(result, *args)
    assert counts["eager_attention_int16"] == 1 and counts["linear"] and not counts["softmax"]


@pytest.mark.parametrize("is_eager", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@torch.no_grad()
def test_a_declined_call_runs_as_it_was_written(is_eager, dtype):
    model = Llama(is_eager).to(dtype).eval()
    model.attend.is_eager &= dtype is torch.float32
    result = jitquant.quantize(script(model), **ONLY_FLOAT_KERNELS)
    x, keys, values = (tensor.to(dtype) for tensor in arguments(Llama, 2, 9))
    keys[0, 1, 2, 3] = torch.nan
    torch.testing.assert_close(
        result(x, keys, values), model(x, keys, values), equal_nan=True, rtol=1e-4, atol=2e-5
    )
    assert {"softmax", "scaled_dot_product_attention"} & executed(result, x, keys, values).keys()


class Windows(nn.Module):
    """Attention in the windows of shifted images, as Swin has it."""

    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.bias = nn.Parameter(torch.randn(1, 4, 9, 9))

    def forward(self, x, mask, by_window: list[int], shape: list[int]):
        qkv = self.qkv(x).reshape(x.size(0), 9, 3, 4, -1).permute(2, 0, 3, 1, 4)
        scores = qkv[0] @ qkv[1].transpose(-2, -1) / 3.0 + self.bias
        scores = (scores.view(by_window) + mask).view(shape)
        return self.out((scores.softmax(-1) @ qkv[2]).transpose(1, 2).reshape(x.shape))


@pytest.mark.parametrize(
    ("mask_shape", "by_window", "shape", "is_taken"),
    [
        ((1, 2, 1, 9, 9), [3, 2, 4, 9, 9], [-1, 4, 9, 9], True),
        ((1, 6, 1, 9, 9), [-1, 6, 4, 9, 9], [6, 4, 9, 9], True),
        ((3, 1, 1, 9, 9), [3, 2, 4, 9, 9], [-1, 4, 9, 9], False),
        ((1, 2, 1, 9, 9), [4, 2, 3, 9, 9], [-1, 4, 9, 9], False),
        ((1, 2, 1, 3, 27), [3, 2, 4, 3, 27], [-1, 4, 9, 9], False),
        ((8, 1, 1), [3, 8, 9, 9], [-1, 4, 9, 9], False),
    ],
)
@torch.no_grad()
def test_window_attention_runs_on_the_kernel_if_its_views_split_only_the_batch(
    mask_shape, by_window, shape, is_taken
):
    model = script(Windows())
    result = reload(jitquant.quantize(model, target="turbo", **EVERY_LAYER))
    args = noise(6, 9, WIDTH), torch.where(noise(*mask_shape) > 0.5, -100.0, 0.0), by_window, shape
    assert sqnr(model(*args), result(*args)) > 35
    assert executed(result, *args)["softmax"] == (not is_taken)


class BiasedInPlace(Windows):
    """It adds its bias as MPNet does."""

    def forward(self, x):
        qkv = self.qkv(x).reshape(x.size(0), 9, 3, 4, -1).permute(2, 0, 3, 1, 4)
        scores = qkv[0] @ qkv[1].transpose(-2, -1) / 3.0
        scores += self.bias
        return self.out((scores.softmax(-1) @ qkv[2]).transpose(1, 2).reshape(x.shape))


@torch.no_grad()
def test_attention_that_adds_its_bias_in_place_runs_on_the_kernel():
    model, x = script(BiasedInPlace()), noise(2, 9, WIDTH)
    result = jitquant.quantize(model, target="turbo", **EVERY_LAYER)
    assert sqnr(model(x), result(x)) > 35 and not executed(result, x)["softmax"]


class Encoder(Bert):
    def forward(self, x, visible):
        q, k, v = (self.heads(layer(x), x) for layer in (self.q, self.k, self.v))
        x = self.first(x + self.merged(self.attend(q, k, v, visible[:, None, None]), x))
        return self.second(x + self.down(F.gelu(self.up(x))))


@pytest.mark.parametrize("is_eager", [True, False])
@torch.no_grad()
def test_a_sample_has_the_same_bits_alone_and_in_a_padded_batch_on_any_threads(is_eager):
    lengths = torch.tensor([1, 2, 5, 17, 70, 300])
    x, visible = noise(6, 300, WIDTH), torch.arange(300) < lengths[:, None]
    traced = compiled(Encoder(is_eager), "trace", (x[:2, :9], visible[2:4, :9]))
    result, threads = jitquant.quantize(traced, target="turbo", **EVERY_LAYER), torch.get_num_threads()
    try:
        torch.set_num_threads(2)
        together = result(x, visible)
    finally:
        torch.set_num_threads(threads)
    for index, length in enumerate(lengths):
        alone = result(x[index, None, :length], visible[index, None, :length])
        assert torch.equal(alone[0], together[index, :length])


class Tiled(nn.Module):
    """Its copies of the heads come in another order than those of grouped attention."""

    def forward(self, q, k):
        batch, heads, length, features = k.shape
        k = k.unsqueeze(1).expand(batch, 2, heads, length, features).reshape(batch, -1, length, features)
        return F.scaled_dot_product_attention(q, k, k)


class Lengthened(nn.Module):
    """It expands as grouped attention does, but its copies become more positions."""

    def forward(self, q, k):
        batch, heads, length, features = k.shape
        k = k.unsqueeze(2).expand(batch, heads, 2, length, features).reshape(batch, 1, -1, features)
        return F.scaled_dot_product_attention(q, k, k)


class Interleaved(nn.Module):
    def forward(self, q, k):
        k = k.repeat_interleave(2, 1)
        return F.scaled_dot_product_attention(q, k, k, is_causal=True)


class WrittenBetween(nn.Module):
    def forward(self, q, k):
        k = k + 0
        copy = k.repeat_interleave(2, 1)
        k.mul_(2)
        return F.scaled_dot_product_attention(q, copy, copy) + k.sum()


class UsedTwice(nn.Module):
    def forward(self, q, k):
        y = F.scaled_dot_product_attention(q, k, k, enable_gqa=True)
        return y.transpose(1, 2).reshape(-1, 48).cos().sum() + y


class Split(nn.Module):
    def forward(self, q, k):
        first, second = q.split(6, 3)
        return F.gelu(first) * first.size(3) + second.size(-1) + second.size(2)


class Chunked(nn.Module):
    def forward(self, q, k):
        first, second = q.chunk(2, -1)
        return torch.cat([-second, first], -1) * k[:, :1].sin() + q * k[:, :1].cos()


class Unswapped(nn.Module):
    def forward(self, q, k):
        first, _ = q.chunk(2, -1)
        return q * k[:, :1].cos() + torch.cat([-first, first], -1) * k[:, :1].sin() + F.gelu(q)


class UnevenHalves(nn.Module):
    def forward(self, q, k):
        return q * k[:, :1].cos() + torch.cat([-q[..., 4:], q[..., :4]], -1) * k[:, :1].sin()


@pytest.mark.parametrize(
    ("block", "runs", "spares"),
    [
        (Tiled, "reshape", "scaled_dot_product_attention"),
        (Lengthened, "reshape", "scaled_dot_product_attention"),
        (Interleaved, "attention", "repeat_interleave"),
        (WrittenBetween, "repeat_interleave", "scaled_dot_product_attention"),
        (UsedTwice, "transpose", "scaled_dot_product_attention"),
        (Split, "activate", "gelu"),
        (Chunked, "rotary", "neg"),
        (Unswapped, "activate", "rotary"),
        (UnevenHalves, "neg", "activate"),
    ],
)
def test_only_what_means_the_same_is_left_to_a_kernel(block, runs, spares):
    result = jitquant.quantize(script(block()), target="turbo")
    args = torch.randn(2, 4, 9, HEAD), torch.randn(2, 2, 9, HEAD)
    torch.testing.assert_close(result(*args), block()(*args), rtol=1e-4, atol=2e-5)
    counts = executed(result, *args)
    assert counts[runs] and not counts[spares]


def test_a_trace_is_left_with_no_arithmetic_on_tensors_of_sizes():
    traced = compiled(Llama(is_eager=True), "trace", arguments(Llama, 1, 3))
    assert ops(traced)["aten::floor_divide"]
    assert not {"aten::floor_divide", "aten::Int"} & ops(jitquant.quantize(traced, target="turbo")).keys()


class Weights(nn.Module):
    def forward(self, x):
        shares = (x @ x.transpose(-1, -2) * 0.1).softmax(-1)
        return shares @ x, shares


def test_explain_names_the_blocks_and_says_why_another_was_not_fused():
    plan = jitquant.explain(compiled(Llama(is_eager=True), "trace", arguments(Llama, 1, 3)), target="turbo")
    kernels = Counter(op.kernel.partition("::")[2] for op in plan.ops if op.kernel and op.fused)
    assert (kernels["eager_attention_int16"], kernels["rotary"], kernels["normalize"]) == (1, 2, 0)
    assert {op.kernel for op in plan.ops if "rms_norm" in op.name} == {"jitquant_turbo::linear_block"}
    assert {op.reason for op in plan.ops if "expand" in op.name} == {
        "jitquant_turbo::eager_attention_int16 takes it in"
    }
    reasons = [op.reason for op in jitquant.explain(script(Weights()), target="turbo").ops]
    assert "not fused as eager_attention: the result of softmax is used elsewhere too" in "".join(reasons)


def test_a_gradient_through_a_float_kernel_is_an_error():
    result = jitquant.quantize(script(nn.LayerNorm(WIDTH)), target="turbo")
    x = torch.randn(3, WIDTH, requires_grad=True)
    with pytest.raises(RuntimeError, match="heaviside"):
        result(x).sum().backward()
