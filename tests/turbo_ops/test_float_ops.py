"""Compares each float op with its reference. An op must accept valid calls, and decline any that it would get wrong."""

import functools
import math

import pytest
import torch
from support import noise, sqnr
from turbo_ops import float_cases
from turbo_ops.float_cases import RandomFloatArguments

pytestmark = pytest.mark.usefixtures("kernel_library")

OPS = torch.ops.jitquant_turbo
COUNTS = {"attention": 300, "eager_attention": 200, "rotary": 60, "append": 40, "normalize": 120}
COUNTS |= {"attention_int16": 150, "eager_attention_int16": 100}


@functools.cache
def cases(name):
    return [getattr(RandomFloatArguments(f"{name} {seed}"), name)() for seed in range(COUNTS[name])]


def assert_same(actual, expected, title="", name=""):
    atol = 3e-3 if name.endswith("int16") else 3e-5
    torch.testing.assert_close(
        actual, expected, rtol=1e-4, atol=atol, equal_nan=True, msg=lambda text: f"{title}: {text}"
    )


@pytest.mark.parametrize("name", COUNTS)
def test_an_op_matches_its_reference(name):
    for seed, arguments in enumerate(cases(name)):
        actual = getattr(OPS, name)(*arguments)
        assert_same(actual, getattr(float_cases, name)(*arguments), f"seed {seed}", name)


def corrupted(rng, argument):
    """The argument with another shape, type or setting, or with a value that is not finite."""
    if isinstance(argument, list):
        return [size + rng.choice([0, 0, 0, 1, -1, 2**62]) for size in argument]
    if type(argument) is int:
        return rng.choice([-1, 0, argument + 1])
    if not isinstance(argument, torch.Tensor) or not argument.numel():
        return argument
    if argument.is_floating_point() and rng.chance():
        wild = rng.choice([math.nan, math.inf, -math.inf])
        return (
            argument.flatten()
            .index_fill(0, torch.tensor(rng.randrange(argument.numel())), wild)
            .view(argument.shape)
        )
    axis = rng.randrange(argument.dim())
    longer = torch.cat([argument, argument], axis)
    return rng.choice([argument.double(), argument[None], argument[0], longer, argument.narrow(axis, 0, 0)])


@pytest.mark.parametrize("name", COUNTS)
def test_a_corrupted_call_is_declined_or_right(name):
    declined = 0
    for seed, arguments in enumerate(cases(name) * 2):
        rng, arguments = RandomFloatArguments(seed), list(arguments)
        index = rng.randrange(len(arguments))
        arguments[index] = corrupted(rng, arguments[index])
        actual = getattr(OPS, name)(*arguments)
        if actual is None or (isinstance(actual, tuple) and actual[0] is None):
            declined += 1
        else:
            assert_same(actual, getattr(float_cases, name)(*arguments), f"seed {seed}", name)
    assert declined > COUNTS[name] // 3


@pytest.mark.parametrize("op", ["attention", "attention_int16"])
@pytest.mark.parametrize("queries", [1, 20])
def test_a_key_under_a_mask_counts_if_its_score_makes_up_for_that(queries, op):
    query, key, value = torch.ones(1, 1, queries, 8), torch.zeros(1, 1, 80, 8), torch.randn(1, 1, 80, 8)
    key[0, 0, -1] = 1300.0
    mask = torch.where(torch.arange(80) < 3, 0.0, -1e4)[None]
    y = getattr(OPS, op)(query, [], key, [], value, [], mask, False, 1.0, False)
    assert_same(y, value[:, :, -1:].expand_as(y))


@pytest.mark.parametrize("suffix", ["", "_int16"])
@pytest.mark.parametrize("queries", [1, 20])
def test_a_query_that_sees_no_key_gives_zeros_or_is_declined(queries, suffix):
    attention, eager_attention = getattr(OPS, f"attention{suffix}"), getattr(OPS, f"eager_attention{suffix}")
    query, key = torch.randn(1, 2, queries, 8), torch.randn(1, 2, 40, 8)
    operands, hidden = (query, [], key, [], key, []), torch.ones(queries, 40, dtype=torch.bool)
    assert torch.equal(attention(*operands, ~hidden, False, None, False), torch.zeros_like(query))
    for fill in (-math.inf, -1e9, 0.0):
        assert eager_attention(*operands, 1.0, None, None, hidden, fill, False) is None


@pytest.mark.parametrize(("length", "magnitude"), [(50, 1e-9), (50, 1e9), (50, 1e20), (3000, 1.0)])
def test_16_bit_attention_is_accurate_for_any_length_and_values_of_any_size(length, magnitude):
    query, key, value = noise(3, 1, 2, length, 32)
    # The first key takes most of the weight, and adds little.
    key[..., 0, :], value[..., 0, :] = query.mean(2) + 1, 1e-3
    arguments = query[:, :, :40] + 1, [], key, [], value * magnitude, [], None, False, None, False, 1, None
    expected = float_cases.attention(*arguments).double()
    assert sqnr(expected / magnitude, OPS.attention_int16(*arguments).double() / magnitude) > 65


@pytest.mark.parametrize("is_additive", [False, True])
def test_queries_that_repeat_a_mask_share_its_span_only_until_it_changes(is_additive):
    query, key, value = noise(3, 1, 2, 40, 16)
    visible = torch.arange(40) < torch.tensor([5, 39, 40, 20]).repeat_interleave(10)[:, None]
    mask = torch.where(visible, 0.0, -1e9) if is_additive else visible
    arguments = query, [], key, [], value, [], mask, False, None, False, 1, None
    assert_same(OPS.attention_int16(*arguments), float_cases.attention(*arguments), name="int16")


@pytest.mark.parametrize("op", ["attention", "attention_int16"])
@pytest.mark.parametrize("length", [1, 2, 17, 70])
def test_a_lone_query_has_the_same_bits_with_masked_keys_after_its_own(op, length):
    query, key, value = noise(3, 2, 2, 100, 24)
    visible = torch.arange(100) < torch.tensor([length, 100]).view(2, 1, 1, 1)
    attend, query = getattr(OPS, op), query[:, :, :1]
    padded = attend(query, [], key, [], value, [], visible, False, None, False)
    alone = attend(
        query[:1], [], key[:1, :, :length], [], value[:1, :, :length], [], None, False, None, False
    )
    assert torch.equal(alone, padded[:1])


def test_a_layer_norm_is_accurate_when_the_variance_is_small_beside_the_mean():
    x = 1e4 + torch.randn(5, 300) / 100
    y, _ = OPS.normalize(x, None, [300], None, None, 1e-12, True, False)
    assert_same(y, torch.layer_norm(x.double(), [300], eps=1e-12).float())
