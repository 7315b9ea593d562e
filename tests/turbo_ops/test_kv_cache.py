"""A KV cache that grows in place behaves as one that is copied."""

import copy
import io
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import noise, sqnr

pytestmark = pytest.mark.usefixtures("kernel_library")

OPS = torch.ops.jitquant_turbo
EMPTY = torch.zeros(2, 3, 0, 20)


def appended(cache, x, may_narrow=True):
    return OPS.append_in_place(cache, x, [], may_narrow)


def shares_memory(first, second):
    return first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_every_earlier_cache_stays_valid_and_few_are_copies(dtype):
    x, caches = noise(2, 3, 300, 20), [EMPTY]
    for part in x.split(3, 2):
        caches.append(appended(caches[-1], part, dtype == torch.float16))
    for index, cache in enumerate(caches[1:], 1):
        assert torch.equal(cache, x[:, :, : 3 * index].to(dtype))
    assert len({cache.untyped_storage().data_ptr() for cache in caches[1:]}) == 5


def test_a_second_continuation_leaves_the_first_alone():
    start, parts = (
        appended(EMPTY, noise(2, 3, 4, 20)),
        [torch.full((2, 3, 1, 20), float(n)) for n in range(8)],
    )
    with ThreadPoolExecutor(4) as pool:
        branches = list(pool.map(lambda part: appended(start, part), parts))
    assert all(torch.equal(y, torch.cat([start, x.half()], 2)) for x, y in zip(parts, branches, strict=True))
    assert sum(shares_memory(start, branch) for branch in branches) == 1


def saved_and_loaded(x):
    torch.save(x, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()))


@pytest.mark.parametrize(
    ("change", "is_shared"),
    [
        (lambda x: x[:, :, 2:], True),
        (lambda x: x[:, :, :-1], False),
        (lambda x: x[1:], False),
        (lambda x: x[:1], False),
        (lambda x: x[:, 1:], False),
        (lambda x: x[..., 4:], False),
        (lambda x: x.flip(0), False),
        (lambda x: x[:1].expand_as(x), False),
        (torch.clone, False),
        (torch._lazy_clone, False),
        (copy.deepcopy, False),
        (saved_and_loaded, False),
    ],
)
def test_any_view_or_copy_of_a_cache_can_be_appended_to(change, is_shared):
    whole = appended(EMPTY, noise(2, 3, 5, 20))
    before, cache = whole.clone(), change(whole)
    x = noise(*cache.shape[:2], 2, cache.size(3))
    grown = appended(cache, x)
    assert torch.equal(grown, torch.cat([cache, x.half()], 2)) and torch.equal(whole, before)
    assert shares_memory(grown, whole) == is_shared


def test_a_sliding_window_bounds_the_memory():
    cache = EMPTY
    for _ in range(500):
        cache = appended(cache[:, :, -7:], torch.ones(2, 3, 1, 20))
    assert cache.untyped_storage().nbytes() < 80 * cache[:, :, :1].nbytes


@pytest.mark.parametrize("value", [7e4, -torch.inf, torch.nan])
def test_a_value_that_float16_cannot_hold_makes_the_cache_float32(value):
    start, x = appended(EMPTY, noise(2, 3, 4, 20)), noise(2, 3, 1, 20)
    x[1, 2, 0, 19] = value
    for cache in (start, EMPTY):
        grown = appended(appended(cache, x), x * 0.1)
        torch.testing.assert_close(grown, torch.cat([cache, x, x * 0.1], 2), rtol=0, atol=0, equal_nan=True)


def test_truncating_lets_the_next_append_overwrite():
    x = noise(2, 3, 6, 20)
    (short,) = OPS.truncate_caches([appended(EMPTY, x)], 2)
    grown = appended(short, -x)
    assert torch.equal(grown, torch.cat([x[:, :, :4], -x], 2).half()) and shares_memory(grown, short)
    for caches, count in (([x], 7), ([x], -1), ([x[0]], 1), ([x.long()], 1)):
        with pytest.raises((RuntimeError, ValueError), match="jitquant: a cache"):
            OPS.truncate_caches(caches, count)


def test_spare_positions_hold_nothing_of_earlier_results():
    for _ in range(3):
        appended(EMPTY, torch.full((2, 3, 400, 20), 5.0))
    cache = appended(EMPTY, torch.ones(2, 3, 390, 20))
    everything = torch.empty(0, dtype=torch.float16).set_(cache.untyped_storage())[32:]
    assert everything.unique().tolist() == [0, 1]


@pytest.mark.parametrize("positions", [1, 8, 9, 40])
@pytest.mark.parametrize("dtypes", ["half half", "half float"])
def test_attention_reads_a_cache_in_float16(positions, dtypes):
    query = noise(2, 6, positions, 20)
    key, value = (noise(2, 3, 50, 20).to(getattr(torch, name)) for name in dtypes.split())
    actual = OPS.attention_int16(query, [], key, [], value, [], None, False, None, True)
    expected = torch.nn.functional.scaled_dot_product_attention(
        query, key.float(), value.float(), enable_gqa=True
    )
    assert sqnr(expected, actual) > 60


@pytest.mark.parametrize("rows", [[1, 1, 0], []])
def test_selected_sequences_are_copies_that_grow_in_place(rows):
    rows, x = torch.tensor(rows, dtype=torch.long), noise(2, 3, 5, 20)
    caches = [appended(EMPTY, x), x, x.transpose(2, 3).contiguous().transpose(2, 3)]
    for cache, selected in zip(caches, OPS.select_caches(caches, rows), strict=True):
        assert torch.equal(selected, cache[rows]) and not shares_memory(selected, cache)
        assert not len(rows) or shares_memory(appended(selected, x[rows]), selected)
    with pytest.raises((RuntimeError, ValueError), match="has none at 2"):
        OPS.select_caches(caches, torch.tensor([2]))


@pytest.mark.parametrize("rows", [[0, 1, 2, 3], [1, 2, 3, 0], [0, 0, 1, 1], [3, 3, 3, 2]])
@pytest.mark.parametrize("count", [0, 2, 9])
def test_reordering_overwrites_only_the_last_positions(rows, count):
    rows, x = torch.tensor(rows), noise(4, 3, 5, 20)
    grown, first = appended(torch.zeros(4, 3, 0, 20), x), max(5 - count, 0)
    caches = [grown, x.clone(), x.transpose(2, 3).contiguous().transpose(2, 3), x[:1].expand_as(x)]
    expected = [torch.cat([cache[:, :, :first], cache[rows, :, first:]], 2) for cache in caches]
    reordered = OPS.reorder_caches(caches, rows, count)
    assert all(map(torch.equal, reordered, expected)) and shares_memory(appended(reordered[0], x), grown)


def test_rows_that_do_not_fit_a_cache_are_refused():
    for rows, count in (([0], 1), ([0, 2], 1), ([-1, 0], 1), ([0, 1], -1)):
        with pytest.raises((RuntimeError, ValueError), match="jitquant: "):
            OPS.reorder_caches([noise(2, 3, 5, 20)], torch.tensor(rows), count)
