"""An op that a user registers is treated as its siblings are, by every pass."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from support import STATIC_INPUTS, samples
from torch import nn

import jitquant
from jitquant import ConfigError, extend
from jitquant.extend import Op, Trait
from jitquant.passes import torchscript
from jitquant.passes.ops import float_ops, quantized_ops

LIBRARY = torch.library.Library("twins", "FRAGMENT")
for schema, function in {
    "relu(Tensor self) -> Tensor": F.relu,
    "silu(Tensor self) -> Tensor": F.silu,
    "mish(Tensor self) -> Tensor": F.mish,
    "linear(Tensor input, Tensor weight, Tensor? bias) -> Tensor": F.linear,
}.items():
    LIBRARY.impl(LIBRARY.define(schema), function, "CompositeExplicitAutograd")


class Net(nn.Module):
    """Its hidden channels are uneven, so what passes know of its ops decides how they are quantized."""

    def __init__(self, linear, activation):
        super().__init__()
        torch.manual_seed(0)
        self.linear, self.activation = linear, activation
        self.first, self.norm, self.second = nn.Linear(64, 64), nn.BatchNorm1d(64), nn.Linear(64, 64)
        self.norm.weight.data = torch.logspace(-0.75, 0.75, 64)
        self.second.weight.data /= self.norm.weight.data

    def forward(self, x):
        hidden = self.norm(self.linear(x, self.first.weight, self.first.bias))
        return self.linear(self.activation(hidden), self.second.weight, self.second.bias)


def outcome(model, **options):
    """The plan, without the ops' names, and the quantized model's result."""
    torch.manual_seed(1)
    data = samples(32, 64)
    result = jitquant.quantize(torchscript.trace(model.eval(), data[0]), data, target="reference", **options)
    plan = [(op.scheme, op.reason, op.macs) for op in jitquant.explain(result).ops]
    return plan, result(data[0]).tolist()


def register_twin(name, **changes):
    sibling = extend.find_entry(f"aten::{name}")
    kinds = frozenset({f"twins::{name}"})
    extend.register_op(dataclasses.replace(sibling, **{"name": f"twin_{name}", "kinds": kinds} | changes))


@pytest.mark.parametrize("cost_model", [False, True])
def test_a_layer_is_folded_equalized_priced_and_quantized_as_its_sibling_is(cost_model):
    expected = outcome(Net(F.linear, F.relu), cost_model=cost_model)
    register_twin("linear")
    assert outcome(Net(torch.ops.twins.linear, F.relu), cost_model=cost_model) == expected
    register_twin("linear", traits=Trait(0))
    assert outcome(Net(torch.ops.twins.linear, F.relu), cost_model=cost_model) != expected


def test_an_activation_protects_uneven_channels_as_its_sibling_does():
    options = {"cost_model": False, **STATIC_INPUTS}
    expected = outcome(Net(F.linear, F.silu), **options)
    register_twin("silu")
    assert outcome(Net(F.linear, torch.ops.twins.silu), **options) == expected
    register_twin("silu", traits=Trait(0))
    assert outcome(Net(F.linear, torch.ops.twins.silu), **options) != expected


@pytest.mark.filterwarnings("error:.*autograd kernel")
def test_a_definition_without_schemes_informs_passes_and_no_rule():
    _, expected = outcome(Net(F.linear, F.mish), cost_model=False)
    assert outcome(Net(F.linear, torch.ops.twins.mish), cost_model=False)[1] != expected
    register_twin("mish")
    plan, result = outcome(Net(F.linear, torch.ops.twins.mish), cost_model=False)
    assert result == expected
    assert ("float", "twins::mish has no 8-bit form", 0) in plan
    with pytest.raises(ConfigError, match="no entry 'twin_mish'"):
        extend.register_kernel("server", "twin_mish", extend.Kernel("none", print))


def test_a_definition_says_why_it_is_better_in_float():
    register_twin("relu", better_in_float="we said so")
    plan, _ = outcome(Net(F.linear, torch.ops.twins.relu), cost_model=False)
    assert ("float", "we said so", 0) in plan


class AsksForARank(nn.Module):
    def forward(self, x):
        return torch.ops.twins.silu(x.reshape(2, -1)).dim()


def test_a_definitions_rule_proves_a_rank():
    def asks():
        program = jitquant.passes.flatten(torchscript.script(AsksForARank()))
        jitquant.passes.run(program, ["freeze"])
        assert program.to_module()(torch.ones(4)) == 2
        return "aten::dim" in str(program)

    assert asks()
    register_twin("silu")
    assert not asks()


def test_a_users_definition_covers_only_the_overloads_that_it_names():
    extend.register_op(Op("smaller", frozenset({"aten::fmin"}), traits=Trait.KEEPS_SMALL))
    assert extend.find_entry("aten::fmin").has(Trait.KEEPS_SMALL)
    with pytest.raises(ConfigError, match="no entry for"):
        extend.find_entry("aten::fmin.out")


def test_another_overload_keeps_the_shape_rules_but_no_promise_about_values():
    view, reinterpreted = extend.find_entry("aten::view"), extend.find_entry("aten::view.dtype")
    assert view.has(Trait.MOVES) and not reinterpreted.has(Trait.MOVES)
    assert reinterpreted.has(Trait.SEES_STRIDES) and not reinterpreted.schemes


def test_a_definition_for_a_known_op_keeps_what_was_known():
    extend.register_op(Op("mish", frozenset({"aten::mish"})))
    assert extend.find_entry("aten::mish").has(Trait.CURVE)
    assert extend.find_entry("aten::mish").rank is extend.find_entry("aten::silu").rank


def test_no_float_definition_hides_another():
    quantized = {kind for op_def in quantized_ops.OP_DEFS for kind in op_def.kinds}
    in_float = [kind for op_def in float_ops.OP_DEFS for kind in op_def.kinds]
    assert len(set(in_float) - quantized) == len(in_float)


@pytest.mark.parametrize(
    ("traits", "message"), [({Trait.CURVE}, "joined by"), (Trait.LAYER, "named weight and bias")]
)
def test_traits_that_cannot_hold_are_refused(traits, message):
    with pytest.raises(ConfigError, match=message):
        register_twin("silu", traits=traits)
