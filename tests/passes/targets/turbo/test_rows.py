"""Dynamic linear layers and tables on the turbo target."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import noise, ops, reload, saved, script, sqnr
from torch import nn

import jitquant
from jitquant import Rule, passes
from jitquant.passes import torchscript
from jitquant.reports.summary import plan_of

LINEAR = "jitquant_turbo::dynamic_linear"


def turbo(model, calibration=None, **options):
    return jitquant.quantize(model, calibration, target="turbo", cost_model=False, **options)


class Layers(nn.Module):
    def __init__(self, body, width=100):
        super().__init__()
        self.a, self.b, self.norm = nn.Linear(width, width), nn.Linear(width, width), nn.LayerNorm(width)
        self.wide, self.body = nn.Linear(width, 2 * width, bias=False), body

    def forward(self, x):
        return self.body(self, x)


def decomposed_gelu(x):
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def as_gpt2(m, x):
    y = torch.addmm(m.a.bias, x.view(-1, x.size(-1)), m.a.weight).view(x.size()[:-1] + (100,))
    return decomposed_gelu(y)


def chunked(m, x):
    gate, up = m.wide(x).chunk(2, -1)
    return up * F.silu(gate)


def up_first(m, x):
    up = m.b(x)
    return up * F.gelu(m.a(x))


ONE_CALL = {
    "plain": lambda m, x: m.a(x),
    "leaky": lambda m, x: F.leaky_relu(m.a(x), 0.3),
    "clamp": lambda m, x: m.a(x).clamp(max=0.2),
    "activation and residual": lambda m, x: x + torch.tanh(m.a(x)),
    "gated and residual": lambda m, x: F.silu(m.a(x)) * m.b(x) + x,
    "up first": up_first,
    "chunked": chunked,
    "gpt2": as_gpt2,
}


def executed(model, *arguments):
    with torch.profiler.profile() as profile:
        model(*arguments)
    return [e.name for e in profile.events() if e.cpu_parent is not None and e.cpu_parent.name == "forward"]


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("name", ONE_CALL)
def test_a_layer_and_its_epilogue_are_one_call_that_matches_the_reference_graph(name, bits):
    model = torchscript.trace(Layers(ONE_CALL[name]), noise(2, 3, 100))
    config = [Rule("dynamic", op="linear", bits=bits)]
    result, reference = reload(turbo(model, config=config)), turbo(model, config=config, debug=True)
    ran = executed(result, noise(2, 3, 100))
    arithmetic = {f"aten::{op}" for op in "add mul silu gelu tanh clamp leaky_relu".split()}
    assert ran.count(LINEAR) == 1 and not arithmetic & set(ran)
    for x in (noise(1, 1, 100), noise(3, 7, 100)):
        assert sqnr(reference(x), result(x)) > 55 and sqnr(model(x), result(x)) > (35 if bits == 8 else 16)


@pytest.mark.parametrize(
    "body",
    [
        lambda m, x: m.a(x) + m.b(x),
        lambda m, x: (y := m.a(x)) + F.relu(y),
        lambda m, x: torch.add(m.a(x), x, alpha=2),
        lambda m, x: F.silu(y := m.a(x)) * m.b(x) + y,
        lambda m, x: m.a(x)[:, :1] + m.b(x.mean(1, keepdim=True)).expand(-1, 3, -1),
        lambda m, x: m.a(x[:, :1]) + x,
        lambda m, x: torch.ops.aten.elu(m.a(x), 1.0, 2.0, 3.0),
        lambda m, x: m.a(x).clamp(min=torch.linspace(-1, 1, 100)),
        lambda m, x: m.a(z := x * 2) + z[:1].mul_(3),
    ],
)
def test_what_is_near_an_epilogue_stays_right(body):
    model, x = torchscript.trace(Layers(body), noise(2, 3, 100)), noise(2, 3, 100)
    assert sqnr(model(x), turbo(model)(x)) > 35


def swiglu(m, x):
    gate, up = m.wide(x).chunk(2, -1)
    return m.b(F.silu(gate) * up)


@pytest.mark.parametrize(
    ("body", "width", "calls"),
    [
        (lambda m, x: m.a(m.norm(x)), 100, "linear_block"),
        (lambda m, x: x + m.b(F.gelu(m.a(m.norm(x)))), 100, "linear_block"),
        (lambda m, x: m.b(m.a(F.rms_norm(x, [100])).relu()), 100, "linear_block"),
        (lambda m, x: m.a(y := m.norm(x)).view(y.size(0), -1), 100, "linear_block"),
        (lambda m, x: swiglu(m, m.norm(x)), 48, "linear_block"),
        (lambda m, x: swiglu(m, x), 100, "dynamic_linear dynamic_linear"),
        (lambda m, x: (y := m.norm(x)) + m.b(m.a(y).relu()), 100, "normalize linear_block"),
        (lambda m, x: (y := m.a(x).relu()) + m.b(y), 100, "dynamic_linear dynamic_linear"),
        (lambda m, x: m.b((y := m.a(x)).relu()).view(y.size(0), -1), 100, "dynamic_linear dynamic_linear"),
        (lambda m, x: m.b(m.a(x).relu()).tanh(), 100, "dynamic_linear dynamic_linear"),
        (lambda m, x: m.a(F.layer_norm(x, [3, 100])), 100, "normalize dynamic_linear"),
        (lambda m, x: m.a(F.layer_norm(x, [100], x[0, 0])), 100, "dynamic_linear"),
    ],
)
def test_a_norm_and_a_hidden_layer_join_the_layer_that_alone_reads_them(body, width, calls):
    model, x = torchscript.trace(Layers(body, width), noise(2, 3, width)), noise(40, 3, width)
    result = reload(turbo(model))
    ran = executed(result, x)
    assert " ".join(name.partition("::")[2] for name in ran if "turbo" in name) == calls
    assert "aten::linear" not in ran and ("aten::layer_norm" not in ran or "linear_block" not in calls)
    assert sqnr(turbo(model, debug=True)(x), result(x)) > 45 and sqnr(model(x), result(x)) > 30


def test_a_block_gives_nan_for_a_row_that_is_not_finite_and_spares_the_others():
    body = Layers(lambda m, x: m.b(F.gelu(m.a(m.norm(x)))))
    x = noise(4, 100)
    result = turbo(torchscript.trace(body, x))
    expected = result(x)
    x[1, 50], x[2, 0], expected[1:3] = math.inf, math.nan, math.nan
    torch.testing.assert_close(result(x), expected, rtol=0, atol=0, equal_nan=True)


class Sum(nn.Linear):
    def forward(self, x, other):
        return other + F.linear(x, self.weight, self.bias)


@pytest.mark.parametrize("other", [noise(8, 5).t(), noise(5, 8).double(), torch.arange(8), torch.tensor(2.0)])
def test_a_sum_keeps_the_dtype_and_strides_that_its_other_operand_gives_it(other):
    model, x = script(Sum(8, 8)), noise(5, 8)
    expected, actual = model(x, other), turbo(model)(x, other)
    assert (actual.dtype, actual.stride()) == (expected.dtype, expected.stride())
    assert sqnr(expected, actual) > 35


def test_a_sum_before_a_norm_goes_to_the_layer_unless_a_rule_leaves_it():
    model = torchscript.trace(Layers(lambda m, x: m.norm(x + m.a(x))), noise(3, 100))
    assert plan_of(turbo(model)).decisions["a:linear"].fused == ["add"]
    assert plan_of(turbo(model, config=[Rule(None, op="add")])).decisions["a:linear"].fused == []


def test_layers_that_share_an_input_are_one_call_and_dynamic_even_with_data():
    model = torchscript.trace(Layers(lambda m, x: m.a(x) @ m.b(x).t()), noise(3, 100))
    result = turbo(model, [noise(3, 100)])
    assert ops(result)[LINEAR] == 1 and sqnr(model(x := noise(5, 100)), result(x)) > 33


def test_the_cost_model_knows_that_a_call_is_cheap():
    assert ops(jitquant.quantize(script(nn.Linear(64, 64)), [noise(1, 64)], target="turbo"))[LINEAR] == 1


def test_a_dynamic_qconfig_gets_row_ranges_and_no_rotation():
    model, x = script(nn.Linear(8, 8)), noise(2, 8) * torch.tensor([[1e-3], [1e3]])
    result = turbo(model, config={"": jitquant.default_dynamic_qconfig})
    (decision,) = plan_of(result).quantized()
    assert (
        decision.precision.is_per_row
        and not decision.precision.is_rotated
        and sqnr(model(x)[0], result(x)[0]) > 60
    )


def test_a_half_model_keeps_its_dtype():
    model = torchscript.trace(Layers(ONE_CALL["gated and residual"]).bfloat16(), noise(2, 100).bfloat16())
    actual = turbo(model)(x := noise(3, 100).bfloat16())
    assert actual.dtype == torch.bfloat16 and sqnr(model(x), actual) > 35


def test_rows_that_are_too_long_stay_float():
    assert "over 65,000" in repr(
        jitquant.explain(script(nn.Linear(65_001, 1)), target="turbo", cost_model=False)
    )


class Tied(nn.Module):
    def __init__(self, tie):
        super().__init__()
        self.table, self.hidden, self.head = nn.Embedding(2000, 96), nn.Linear(96, 96), nn.Linear(96, 2000)
        self.head.weight = tie(self.table.weight)

    def forward(self, ids):
        return self.head(self.hidden(self.table(ids)))


TIES = {
    "shared": lambda weight: weight,
    "equal": lambda weight: nn.Parameter(weight.clone()),
    "transposed": lambda weight: nn.Parameter(weight.t().contiguous().t()),
}


@pytest.mark.parametrize(
    ("tie", "options"),
    [
        ("shared", {"weight_bits": 4}),
        ("equal", {"config": [Rule("dynamic", bits=4)]}),
        ("transposed", {}),
        ("equal", {"skip_passes": ["rotate_rows"]}),
    ],
)
def test_a_tied_embedding_is_stored_once(tie, options):
    model, ids = reload(script(Tied(TIES[tie]))), torch.randint(2000, [2, 20])
    result = reload(turbo(model, [ids], **options))
    packs = [path for path in passes.flatten(result).used_state() if path.startswith("_packed")]
    assert len(packs) == 2 and len(saved(result)) < 1.3 * 2000 * 96
    assert sqnr(model(ids), result(ids)) > 16
    assert sqnr(turbo(model, [ids], debug=True, **options)(ids), result(ids)) > 50


def test_an_embedding_takes_any_indices_and_keeps_its_padding_row():
    model = script(nn.Embedding(9, 7, padding_idx=2))
    result = turbo(model)
    for ids in (torch.tensor(3), torch.zeros(0, 2, dtype=torch.int32), torch.arange(9).view(3, 3).t()):
        assert result(ids).shape == model(ids).shape and torch.allclose(result(ids), model(ids), atol=0.04)
    assert ops(result)["jitquant_turbo::embedding"] == 1 and not result(torch.tensor([2])).any()
    with pytest.raises((IndexError, RuntimeError)):
        result(torch.tensor([9]))


def test_a_bag_runs_on_torchs_kernel():
    model, ids = script(nn.EmbeddingBag(9, 8)), torch.randint(9, [3, 4])
    result = turbo(model)
    assert ops(result)["quantized::embedding_bag_byte_rowwise_offsets"] and sqnr(model(ids), result(ids)) > 35
