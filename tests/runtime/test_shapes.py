"""Which shapes are timed."""

import random

import pytest
import torch

from jitquant.runtime.calls import Call
from jitquant.runtime.distinct_shapes import DistinctShapes, of_distinct_shapes, shapes_of


def call(*shape, method="forward"):
    return Call(method, (torch.rand(shape),), {})


@pytest.mark.parametrize(
    "order", [sorted, reversed, lambda sizes: random.Random(0).sample(sizes, len(sizes))]
)
def test_shapes_are_spread_from_least_to_greatest_in_any_order(order):
    chosen = of_distinct_shapes(call(length, 8) for length in order(range(1, 1025)))
    least, middle, greatest = (each.args[0].size(0) for each in chosen)
    assert (least, greatest) == (1, 1024)
    assert 28 <= middle <= 36


def test_one_shape_gives_a_copy_of_the_first_call():
    first = call(2, 3)
    expected = first.args[0].clone()
    shapes = DistinctShapes()
    for each in (first, call(2, 3)):
        shapes.add(each)
        each.args[0].zero_()
    (chosen,) = shapes.calls()
    assert torch.equal(chosen.args[0], expected)


def test_each_method_has_its_own_shapes_and_equal_sizes_may_differ():
    chosen = of_distinct_shapes([call(4, 4), call(0, 3, method="step"), call(2, 8), call(4, 4)])
    assert [(each.method, shapes_of(each)) for each in chosen] == [
        ("forward", ((2, 8),)),
        ("forward", ((4, 4),)),
        ("step", ((0, 3),)),
    ]
