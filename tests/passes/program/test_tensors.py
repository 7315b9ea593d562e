"""Dtypes, memory formats, batch sizes and awkward ranges."""

import pytest
import torch
from sources import convs, define, linears
from support import noise, samples, script
from torch import nn

import jitquant
from jitquant.reports.summary import plan_of

IMAGES = (2, 4, 8, 8)


def returning(expression, **members):
    return define(f"def forward(self, x):\n  return {expression}", **members)


@pytest.mark.parametrize(
    "expression",
    [
        "self.a(x)",
        "self.b(torch.relu(self.a(x))) + x",
        "x + self.a(x)",
        "torch.sin(F.max_pool2d(self.a(x), 2))",
        "torch.cat([self.a(x), self.b(x)], 1)",
        "self.a(x).contiguous()",
        "self.a(x).contiguous(memory_format=torch.channels_last)",
        "self.up(x)",
        "F.interpolate(self.a(x), scale_factor=2.0)",
    ],
)
def test_results_keep_their_memory_format(quantize, expression):
    model = returning(expression, up=nn.ConvTranspose2d(4, 4, 2, 2), **convs(4))
    inputs = samples(*IMAGES, count=2)
    quantized = quantize(model, inputs)
    for x in (inputs[0], inputs[0].contiguous(memory_format=torch.channels_last)):
        want, got = model(x), quantized(x)
        torch.testing.assert_close(got, want, atol=0.15, rtol=0)
        assert got.stride() == want.stride()


@pytest.mark.parametrize(
    "view", ["permute(0, 2, 3, 1)", "transpose(1, 2)", "flatten(2)", "select(0, 1)[:, ::2]"]
)
def test_results_that_are_views_keep_their_strides(view):
    model, inputs = returning(f"self.a(x).{view}", **convs(4)), samples(*IMAGES, count=2)
    quantized = jitquant.quantize(model, inputs, cost_model=False)
    for x in (inputs[0], inputs[0].contiguous(memory_format=torch.channels_last)):
        torch.testing.assert_close(quantized(x), model(x), atol=0.1, rtol=0, check_stride=True)


def test_a_channels_last_model_gives_channels_last_results(quantize):
    model = script(nn.Sequential(*convs(4).values()).to(memory_format=torch.channels_last))
    inputs = samples(*IMAGES, count=2)
    assert quantize(model, inputs)(inputs[0]).stride() == model(inputs[0]).stride()


@pytest.mark.parametrize(
    "expression",
    [
        "self.head(F.max_pool2d(torch.relu(self.a(x)), 2).view(x.size(0), -1))",
        "torch.sin(self.a(x)).view(-1)",
        "self.a(x).view_as(x.flatten(1))",
        "self.a(x).as_strided([4, 4], [8, 1])",
        "self.a(x).transpose(1, 2)[1:].as_strided([4, 4], [8, 1])",
        "self.head(x.flatten(2))[1].t().as_strided([4, 4], [2, 1], 3)",
        "self.a(x)[:, 1:].permute(3, 2, 1, 0).stride()",
        "torch.view_as_real(torch.view_as_complex(self.a(x)[..., :2]))",
        "self.a(x).permute(0, 2, 3, 1).contiguous().view(-1, 4)",
        "self.a(x), self.a(x).is_contiguous(), self.a(x).stride()",
    ],
)
def test_ops_that_see_strides(check, expression):
    check(returning(expression, head=nn.Linear(64, 10), **convs(4)), samples(*IMAGES, count=4))


def test_integers_and_bools_stay_exact(check):
    source = """
        def forward(self, ids):
            joined = torch.cat([ids, ids + ids], 1).view(-1)
            odd = torch.cat([joined % 2 == 1, joined > 9])
            return self.a(self.table(torch.relu(joined))), joined * 1000003, odd, F.max_pool1d(ids.float(), 2)
    """
    check(
        define(source, table=nn.Embedding(64, 8), **linears()),
        [torch.randint(32, (4, 6)) for _ in range(4)],
        share=0.1,
    )


def test_an_argument_that_is_sometimes_an_integer(check):
    model = define("def forward(self, x, y):\n  return self.a(x) + y, y + y, torch.cat([y, y])", **linears())
    check(model, [(x, x) for x in samples(16, 8)], [(noise(16, 8), torch.full((16, 8), 1000))])


def test_other_batch_sizes_empty_batches_and_unbatched_input(check):
    layers = (
        nn.Conv2d(4, 4, 3),
        nn.Hardswish(),
        nn.MaxPool2d(2),
        nn.AdaptiveAvgPool2d(2),
        nn.Flatten(-3),
        nn.Linear(16, 8),
    )
    inputs = [noise(8 * (index % 2), 4, 8, 8) for index in range(8)]
    check(script(nn.Sequential(*layers)), inputs, [inputs[1][:1], inputs[1][0], inputs[1].repeat(3, 1, 1, 1)])


def test_a_squeezed_batch_of_one(check):
    model = returning(
        "torch.sigmoid(self.a(x).squeeze() + self.b(x).squeeze())", a=nn.Linear(8, 1), b=nn.Linear(8, 1)
    )
    check(model, samples(16, 8), [noise(1, 8)])


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
def test_other_float_types(check, dtype):
    layers = nn.Conv1d(8, 8, 1), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 8), nn.LayerNorm(8), nn.Tanh()
    check(script(nn.Sequential(*layers).to(dtype)), [x.to(dtype) for x in samples(4, 8, 8)])


def test_a_float64_embedding_and_head_are_quantized_around_an_lstm_that_is_not(check):
    layers = nn.ModuleDict({"table": nn.Embedding(32, 8), "lstm": nn.LSTM(8, 4), "head": nn.Linear(4, 64)})
    model = returning("self.head(self.lstm(self.table(x))[0])", **layers.double())
    plan = plan_of(check(model, [torch.randint(32, (4, 6))], share=0.3))
    assert "only float32" in str(plan.decisions["lstm:lstm"].reason)
    assert (
        plan_of(jitquant.quantize(model, cost_model=False)).decisions["table:embedding"].scheme
        == "weight-only"
    )


@pytest.mark.parametrize(
    "expression",
    [
        "torch.add(self.a(x), self.b(x), alpha=-2)",
        "self.b(F.adaptive_max_pool2d(x, 1)) + self.a(x)",
        "torch.sigmoid(self.b(x.mean([2, 3], True))) * self.a(x)",
        "torch.cat([self.a(x), self.b(x * 100.0)], 1)",
        "torch.stack([self.a(x), self.b(x * 100.0)])",
        "self.a(torch.zeros_like(x)) + self.b(torch.full_like(x, 3.0))",
        "torch.softmax(self.a(x) + torch.full([8, 8], float('-inf')).triu(1), -1)",
        "torch.softmax(self.a(x).masked_fill(x > 1, -1e9), -1)",
        "F.hardswish(F.leaky_relu(self.b(F.relu6(self.a(x), True)), 0.1, True), True)",
        "F.prelu(self.a(x), torch.full([4], 0.25))",
    ],
)
def test_arithmetic_and_awkward_ranges(check, expression):
    check(returning(expression, **convs(4)), samples(*IMAGES, count=4))


def test_a_nearly_silent_first_batch(check):
    inputs = samples(16, 8)
    check(script(nn.Sequential(nn.Linear(8, 8))), [inputs[0] * 1e-9, *inputs])


def test_a_packed_sequence(check):
    source = """
        def forward(self, x, lengths):
            packed = torch.nn.utils.rnn.pack_padded_sequence(x, lengths, True, False)
            first, (_, memory) = self.lstm(packed)
            return torch.nn.utils.rnn.pad_packed_sequence(self.gru(first)[0], True)[0], memory
    """
    model = define(source, lstm=nn.LSTM(8, 12, bidirectional=True), gru=nn.GRU(24, 8, 2))
    check(model, [(noise(4, 6, 8), torch.randint(1, 7, (4,))) for _ in range(2)])


@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_an_lstm_with_projections_stays_float(check):
    model = returning("self.a(self.lstm(x)[0])", lstm=nn.LSTM(8, 12, proj_size=8), **linears())
    check(model, samples(4, 6, 8), share=0.05)
