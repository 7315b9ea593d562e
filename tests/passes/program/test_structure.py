"""Shared and computed weights, methods, hooks, classes, custom ops and containers."""

import enum
from typing import NamedTuple

import pytest
import torch
from sources import convs, define, linears
from support import EVERY_LAYER, batch_norm, noise, ops, python, reload, samples, saved, script, sqnr
from torch import Tensor, nn

import jitquant
from jitquant.passes import torchscript
from jitquant.reports.summary import plan_of

WIDE = 256


def test_one_layer_on_two_ranges(check):
    source = "def forward(self, small, large):\n  return self.a(small), self.a(large)"
    inputs = [(noise(16, 8) * 0.1, noise(16, 8) * 100) for _ in range(4)]
    check(define(source, a=nn.Linear(8, 8, bias=False)), inputs)


def test_one_module_under_two_names_and_an_unused_one(check):
    layer = nn.Linear(8, 8)
    source = "def forward(self, x):\n  return self.b(torch.relu(self.a(x)))"
    check(define(source, a=layer, b=layer, spare=nn.Linear(8, 8)), samples(16, 8))


def test_tied_embedding_and_head(check):
    table, head = nn.Embedding(32, 8), nn.Linear(8, 32, bias=False)
    head.weight = table.weight
    check(script(nn.Sequential(table, nn.Linear(8, 8), head)), [torch.randint(32, (4, 6))] * 2, share=0.5)


@pytest.mark.parametrize("layer", [nn.Linear(WIDE, WIDE), nn.Conv1d(WIDE, WIDE, 1)], ids=["linear", "conv"])
@pytest.mark.parametrize("target", ["auto", "portable"])
def test_a_weight_that_calls_and_methods_share_is_stored_once(layer, target):
    source = """
        def step(self, x):
            return torch.relu(self.a(x))

        def forward(self, x):
            return self.a(self.step(x) * 3.0)
    """
    model, inputs = define(source, a=layer), samples(1, WIDE, WIDE, count=2)
    quantized = jitquant.quantize(model, {"forward": inputs, "step": inputs}, target=target, **EVERY_LAYER)
    assert plan_of(quantized).quantized_share("weight_bytes") == 1
    assert len(saved(quantized)) < 0.35 * len(saved(model))
    assert sqnr(model(inputs[0]), reload(quantized)(inputs[0])) > 25


@pytest.mark.parametrize(
    "expression",
    [
        "F.linear(x, self.w * self.mask)",
        "F.linear(x, self.w + self.w[:, :2] @ self.w[:2])",
        "F.linear(x, torch.eye(8) + 0.1)",
        "F.linear(x, self.w[:4]) + F.linear(x, self.w)[:, 4:]",
        "x @ self.w + self.w[0]",
        "(self.w @ x.t()).t()",
        "torch.addmm(self.w[0], x, self.w, beta=2, alpha=0.5)",
        "F.linear(x, self.w, x[0])",
    ],
)
def test_computed_weights(check, expression):
    model = define(
        f"def forward(self, x):\n  return {expression}", w=nn.Parameter(noise(8, 8)), mask=noise(8, 8) > 0
    )
    check(model, samples(16, 8, count=4))


def test_a_weight_computed_from_the_input_stays_float(check):
    source = "def forward(self, x):\n  return F.linear(x, self.a(x))"
    quantized = check(define(source, **linears()), samples(16, 8))
    assert (
        str(plan_of(quantized).decisions["linear"].reason) == "its weight is computed or changed at run time"
    )


@pytest.mark.parametrize(
    "normalize", [nn.utils.parametrizations.weight_norm, nn.utils.parametrizations.spectral_norm]
)
def test_parametrized_weights(check, normalize):
    model = nn.Sequential(normalize(nn.Conv1d(4, 4, 3)), nn.ReLU(), nn.Conv1d(4, 4, 1)).eval()
    check(torchscript.trace(model, noise(2, 4, 16)), samples(2, 4, 16))


NORMS = {
    "residual": "y = self.b(torch.relu_(self.p(self.a(x)))); y += x; return torch.relu_(y)",
    "tapped": "y = self.a(x); return self.p(y), y",
    "one conv, two norms": "return self.p(self.a(x)), self.q(self.a(x[:, :, ::2]))",
    "one norm, two convs": "return self.p(self.a(x)), self.p(self.b(x))",
    "two norms in a row": "return self.q(self.p(self.a(x)))",
    "batch statistics": "return self.b(self.batch(self.a(x)))",
    "after the activation": "return self.p(torch.relu(self.a(x)))",
    "after a transposed conv": "return self.p(self.up(x))",
}


@pytest.mark.parametrize("name", NORMS)
def test_batch_norms(check, name):
    norms = {name: batch_norm(nn.BatchNorm2d, 4) for name in "pq"}
    norms["batch"] = batch_norm(nn.BatchNorm2d, 4, track_running_stats=False)
    body = "".join(f"  {line}\n" for line in NORMS[name].split("; "))
    model = define(
        f"def forward(self, x):\n{body}", up=nn.ConvTranspose2d(4, 4, 2, 2, groups=2), **convs(4), **norms
    )
    check(model, samples(2, 4, 8, 8, count=4))


def test_a_norm_over_the_positions_of_a_sequence_is_not_folded(check):
    check(script(nn.Sequential(nn.Linear(8, 8), batch_norm(nn.BatchNorm1d, 8))), samples(4, 8, 8))


CODEC = """
def encode(self, x):
    return torch.relu(self.a(x))

def decode(self, x):
    return self.b(x)
"""


def test_every_exported_method_is_quantized(check):
    quantized = check(
        define(CODEC + "def forward(self, x):\n    return self.encode(x)", **linears()), samples(16, 8)
    )
    assert not ops(quantized)["aten::linear"]


def test_a_model_without_forward():
    model, inputs = define(CODEC, **convs(4)), samples(2, 4, 8, 8)
    quantized = reload(jitquant.quantize(model, {"encode": inputs, "decode": inputs}, cost_model=False))
    assert not ops(quantized)["aten::conv2d"]
    for method in ("encode", "decode"):
        assert sqnr(*(getattr(m, method)(inputs[0]) for m in (model, quantized))) > 25
    with pytest.raises(ValueError, match="forward"):
        jitquant.quantize_dynamic_jit(model, {"": jitquant.default_dynamic_qconfig})


def test_preserved_attributes_stay_live():
    model = define(
        "def forward(self, x):\n  return self.a(x) * self.gain", **linears(), gain=2.0, labels=["a", "b"]
    )
    quantized = reload(jitquant.quantize(model, preserved_attrs=["gain", "labels"], cost_model=False))
    model.gain = quantized.gain = -5.0
    x = noise(16, 8)
    assert quantized.labels == ["a", "b"]
    assert sqnr(model(x), quantized(x)) > 30


def test_defaults_and_keyword_arguments():
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.a = nn.Linear(8, 8)

        def forward(
            self, x: Tensor, gain: float = 2.0, shift: Tensor | None = None, axes: tuple[int, int] = (0, 1)
        ):
            y = self.a(x).transpose(axes[0], axes[1]) * gain
            return y if shift is None else y + shift

    model, x = script(Scaled()), noise(8, 8)
    quantized = reload(jitquant.quantize(model, [{"x": x}], cost_model=False))
    for options in ({}, {"shift": x}, {"gain": -1.0, "axes": (0, 0)}):
        assert sqnr(model(x, **options), quantized(x, **options)) > 30


def halve_input(module, inputs: tuple[Tensor]) -> tuple[Tensor]:
    return (inputs[0] / 2,)


def negate_output(module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    return inputs[0] - output


@pytest.mark.parametrize("path", ["", "0"])
def test_hooks(check, path):
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    model.get_submodule(path).register_forward_pre_hook(halve_input)
    model.get_submodule(path).register_forward_hook(negate_output)
    check(script(model), samples(16, 8))


class Prediction(NamedTuple):
    scores: Tensor
    parts: list[Tensor]
    extra: Tensor | None


class Containers(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = linears().values()

    def forward(self, named: dict[str, Tensor], rest: list[Tensor], offset: Tensor | None) -> Prediction:
        scores = self.a(named["query"])
        if offset is not None:
            scores = scores + offset
        return Prediction(scores, [self.b(torch.cat(rest)), rest[0]], offset)


def test_container_arguments_and_a_named_tuple(check):
    inputs = [
        ({"query": noise(16, 8)}, samples(16, 8, count=1 + i % 3), noise(8) if i % 2 else None)
        for i in range(4)
    ]
    quantized = check(reload(script(Containers())), inputs)
    assert quantized(*inputs[0])._fields == Prediction._fields


class Mode(enum.Enum):
    PLAIN = 1
    NEGATED = 2


@torchscript.script
class Average:
    def __init__(self, total: Tensor):
        self.total = total
        self.count = 0

    def add(self, x: Tensor) -> Tensor:
        self.total = self.total + x
        self.count += 1
        return self.total / self.count


class UsesClasses(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = linears().values()
        self.lasting = Average(torch.zeros(8))
        self.mode = Mode.NEGATED

    def forward(self, x: Tensor) -> Tensor:
        local = Average(self.a(x))
        local.total.relu_()
        y = self.b(self.lasting.add(local.add(x)))
        return -y if self.mode == Mode.NEGATED else y


def test_classes_and_enums(check):
    check(script(UsesClasses()), samples(16, 8, count=4))


def test_classes_whose_source_is_gone(tmp_path):
    model, x = script(UsesClasses()), noise(16, 8)
    model.save(tmp_path / "float.pt")
    torch.save(x, tmp_path / "x.pt")
    code = """
import sys, torch, jitquant
folder = sys.argv[1]
jitquant.quantize(f"{folder}/float.pt", [torch.load(f"{folder}/x.pt")] * 2, cost_model=False).save(f"{folder}/int8.pt")
"""
    finished = python("-c", code, tmp_path)
    assert finished.returncode == 0, finished.stderr
    quantized = torchscript.load(tmp_path / "int8.pt")
    assert plan_of(quantized).quantized_share("weight_bytes") == 1
    assert all(sqnr(model(x), quantized(x)) > 25 for _ in range(2))


LIBRARY = torch.library.Library("jitquant_tests", "DEF")
LIBRARY.define("first_half(Tensor x) -> Tensor")
LIBRARY.impl("first_half", lambda x: x.view(-1)[: x.numel() // 2].clone(), "CPU")
LIBRARY.define("negate(Tensor(a!) x) -> ()")
LIBRARY.impl("negate", lambda x: (x.neg_(), None)[1], "CPU")


def test_custom_ops_see_floats_in_the_layout_that_they_did(check):
    source = """
        def forward(self, x):
            y = self.a(x)
            before = self.b(y)
            torch.ops.jitquant_tests.negate(y)
            return before, torch.ops.jitquant_tests.first_half(self.b(y))
    """
    check(define(source, **convs(4)), samples(2, 4, 8, 8))


class CallsPython(nn.Module):
    @torch.jit.ignore
    def helper(self, x: Tensor) -> Tensor:
        return x

    def forward(self, x: Tensor) -> Tensor:
        return self.helper(x)


def test_a_call_into_python_is_refused_with_a_remedy():
    with pytest.raises(ValueError, match="calls back into Python"):
        jitquant.quantize(script(CallsPython()))
