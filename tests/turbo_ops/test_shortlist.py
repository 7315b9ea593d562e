"""A head that computes only its best logits exactly."""

import pytest
import torch
from support import noise

pytestmark = pytest.mark.usefixtures("kernel_library")

OPS = torch.ops.jitquant_turbo


def head(outputs, features):
    levels = (noise(outputs, features) * 35).round().clamp(-128, 127).to(torch.int8)
    packed = OPS.pack(levels, torch.rand(outputs) / 100 + 0.01, noise(outputs), 1)
    return packed, torch.rand(features) + 0.5, True, OPS.high_nibbles(packed)


def in_full(x, layer):
    return OPS.dynamic_linear(x, *layer[:3], "none", 0.0, 0.0)


@pytest.mark.parametrize(("rows", "features"), [(1, 256), (3, 100), (8, 67)])
@pytest.mark.parametrize("best", [1, 40])
def test_the_best_logits_are_exact_and_the_others_are_upper_bounds(rows, features, best):
    layer, x = head(20_003, features), noise(rows, features)
    exact, found = in_full(x, layer), OPS.shortlisted_linear(x, *layer, best, None)
    assert all(map(torch.equal, found.topk(best), exact.topk(best)))
    assert (found >= exact).all()
    assert (found == exact).float().mean() < (0.2 if (rows, best) == (1, 1) else 1)


def test_excluded_outputs_do_not_count_among_the_best():
    layer, x = head(5000, 64), noise(1, 64)
    exact = in_full(x, layer)
    banned = exact.topk(1000).indices[0]
    found = OPS.shortlisted_linear(x, *layer, 3, torch.cat([banned, torch.tensor([-1, 5000])]))
    assert all(map(torch.equal, *(y.index_fill(1, banned, -torch.inf).topk(3) for y in (found, exact))))


@pytest.mark.parametrize(("rows", "best"), [(9, 1), (0, 1), (2, 100)])
def test_many_rows_or_a_long_list_give_every_logit(rows, best):
    layer, x = head(70, 32), noise(rows, 32)
    assert torch.equal(OPS.shortlisted_linear(x, *layer, best, None), in_full(x, layer))


def test_a_row_that_is_not_finite_gives_nan_alone():
    layer, x = head(300, 32), noise(2, 32)
    x[0, 5] = torch.inf
    found = OPS.shortlisted_linear(x, *layer, 1, None)
    assert found[0].isnan().all() and found[1].max() == in_full(x, layer)[1].max()


def test_arguments_that_do_not_fit_are_refused():
    (*layer, nibbles), x = head(300, 32), noise(1, 32)
    for wrong in ((nibbles[1:], 1, None), (nibbles, 0, None), (nibbles, 1, torch.ones(2))):
        with pytest.raises((RuntimeError, ValueError), match="jitquant: "):
            OPS.shortlisted_linear(x, *layer, *wrong)
    with pytest.raises((RuntimeError, ValueError), match="8-bit weights of a linear layer"):
        OPS.high_nibbles(OPS.pack(torch.ones(4, 4, 1, 1, dtype=torch.int8), torch.ones(4), torch.ones(4), 1))
