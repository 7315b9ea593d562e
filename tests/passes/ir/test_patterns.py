import pytest
import torch

from jitquant.passes.ir import reader
from jitquant.passes.ir.patterns import Miss, either, known, op, operand
from jitquant.passes.ir.rewrite_rules import RewriteRules


def gated(a, b):
    return torch.sigmoid(a) * (b + 2)


def weighted(a, b):
    return torch.add(a.relu(), b, alpha=2)


def twice(a, b):
    return a.relu() + b.relu()


def root_of(function):
    return reader.read_function(function).results[0].node


def test_operands_commute_and_are_found_by_name():
    root = root_of(gated)
    (found,) = ((known("n") + operand("b")).named("sum") * op("aten::sigmoid", operand("a"))).find(root)
    assert [found["a"], found["b"]] == root.block.parameters
    assert (found.const("n"), found["sum"], found.root, len(found.nodes)) == (2, root.inputs[1], root, 3)


def test_an_argument_that_is_left_out_must_have_its_default():
    relu, other, root = op("aten::relu", operand("a")), operand("b"), root_of(weighted)
    assert not list((relu + other).find(root))
    assert list(op("aten::add", relu, other, ...).find(root))
    assert not list(op("aten::add", other, relu, alpha=2).find(root))


def test_a_pattern_that_is_used_twice_is_one_value():
    relu = op("aten::relu", ...)
    assert not list((relu + relu).find(root_of(twice)))
    assert len(list((relu + op("aten::relu", ...)).find(root_of(twice)))) == 2


GATE = either(op("aten::tanh", ...), op("aten::sigmoid", ...))


@pytest.mark.parametrize(
    ("pattern", "reason"),
    [
        (GATE * (operand("b") + 3), "aten::add has 2 in place of 3"),
        (GATE * (operand("b") + 2).where(lambda value: False, "it is unwanted"), "it is unwanted"),
        (GATE * (operand("b") + 2), "the rule declines"),
    ],
)
def test_a_rule_that_does_not_fire_says_why(pattern, reason):
    rules, misses = RewriteRules(), []
    rules.matching(pattern)(lambda context, found: Miss("the rule declines"))
    assert rules.apply(None, root_of(gated), misses) is None
    assert [str(miss.reason) for miss in misses] == [reason]


def test_the_first_rule_that_fires_wins():
    rules = RewriteRules()
    for kind, result in (
        ("aten::add", "sum"),
        ("aten::mul", None),
        ("aten::mul", "one"),
        ("aten::mul", "two"),
    ):
        rules.on(kind)(lambda context, node, result=result: result)
    assert rules.apply(None, root_of(gated)) == "one"
