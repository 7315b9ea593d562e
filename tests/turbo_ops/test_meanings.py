"""Holds each op of the kernel library to its meaning, and each instruction set to the same bits."""

import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import python
from turbo_ops import meanings
from turbo_ops.cases import Draw
from turbo_ops.meanings import NarrowWeights, Rounded, Weights

from jitquant.passes.backend import turbo_library

pytestmark = pytest.mark.usefixtures("kernel_library")

OPS = torch.ops.jitquant_turbo
COUNTS = {"convolution": 400, "linear": 100, "dynamic_linear": 150, "add": 80, "resize": 100}
COUNTS |= dict.fromkeys(["quantize", "dequantize", "activate", "multiply", "affine", "lookup", "cat"], 40)
COUNTS |= dict.fromkeys(["max_pool", "avg_pool", "adaptive_avg_pool", "embedding", "shuffle_channels"], 60)
EXACT = ["convolution", "linear", "quantize", "activate", "add", "multiply", "affine", "cat", "avg_pool"]
PLAIN = ("none", 0.0, 0.0)


def packed(argument):
    if isinstance(argument, Weights):
        return OPS.pack(*argument)
    return OPS.pack_4bit(*argument) if isinstance(argument, NarrowWeights) else argument


def call(name, arguments):
    return getattr(OPS, name)(*map(packed, arguments))


@functools.cache
def cases(name, exact=False):
    return [getattr(Draw(f"{name} {seed}", exact), name)() for seed in range(COUNTS[name] // (1 + exact))]


def assert_means(actual, meaning, tolerance, title=""):
    """``tolerance`` is relative to the largest value, as sums cancel."""
    is_rounded = isinstance(meaning, Rounded)
    exact = meaning.levels() if is_rounded else meaning
    assert actual.shape == exact.shape, title
    assert actual.dtype == (torch.uint8 if exact.dtype == torch.uint8 else torch.float32), title
    if not tolerance or not actual.numel():
        assert torch.equal(actual, exact.to(actual.dtype)), title
    elif is_rounded:
        wanted = (meaning.steps + meaning.zero_point).clamp(0, 255)
        # A curve whose result is rounded to levels is right only to one part in 10^4.
        assert (actual - wanted).abs().max() <= 0.5 + 1e-4 * (100 + meaning.steps.abs().max()), title
    else:
        assert (actual - exact.double()).abs().max() <= tolerance * (1 + exact.double().abs().max()), title


@pytest.mark.parametrize("name", COUNTS)
def test_an_op_gives_its_meaning(name):
    for seed, arguments in enumerate(cases(name)):
        assert_means(call(name, arguments), getattr(meanings, name)(*arguments), 1e-5, f"seed {seed}")


@pytest.mark.parametrize("name", EXACT)
def test_sums_are_exact_and_ties_go_to_the_even_level(name):
    for seed, arguments in enumerate(cases(name, exact=True)):
        assert_means(call(name, arguments), getattr(meanings, name)(*arguments), 0, f"seed {seed}")


@pytest.mark.parametrize("name", meanings.ACTIVATIONS)
def test_an_activation_is_accurate_at_any_magnitude(name):
    far = torch.logspace(-30, 30, 61)
    x = torch.cat([torch.linspace(-12, 12, 2001), far, -far])
    arguments = (x, 1.0, 0, name, 0.5, 2.0, None, 0)
    torch.testing.assert_close(
        OPS.activate(*arguments).double(), meanings.activate(*arguments), rtol=1e-5, atol=1e-5
    )


def test_what_is_far_off_the_grid_takes_its_nearest_end():
    x = torch.tensor([-torch.inf, -1e30, -3e9, -7e4, 7e4, 3e9, 1e30, torch.inf])
    assert OPS.quantize(x, 1.0, 100).tolist() == [0] * 4 + [255] * 4


def worst_cases():
    """The longest filters, with the largest products, and pairs on both sides of what 16 bits hold."""
    for pair in ((127, 127), (-128, -128), (127, 1), (127, 2), (-128, 0), (-128, -1), (127, -128)):
        for level, zero_point in ((255, 0), (0, 255)):
            x, weight = (
                torch.full((3, 65_000), level, dtype=torch.uint8),
                torch.tensor(pair, dtype=torch.int8),
            )
            weights = Weights(weight.repeat(2, 32_500), torch.ones(2), torch.zeros(2))
            yield "linear", (x, 1.0, zero_point, weights, *PLAIN, None, 0)
            image = x[0, : 17 * 36].view(1, 17, 6, 6)
            weights = Weights(weight.view(2, 1).repeat(17, 1, 2, 3), torch.ones(17), torch.zeros(17), 17)
            yield (
                "convolution",
                (image, 1.0, zero_point, weights, [1, 1], [1, 1], [1, 1], None, *PLAIN, None, 0),
            )


def large_cases():
    """Enough work to be split among threads, and into blocks."""
    draw = Draw("large")
    image, finish = draw.operand([2, 40, 45, 47]), ("relu", 0.0, 0.0, 0.04, 3)
    for shape, groups in (((72, 40, 3, 3), 1), ((130, 40, 1, 1), 1), ((40, 1, 5, 5), 40)):
        yield "convolution", (*image, draw.weights(shape, groups), [1, 1], [0, 0], [1, 1], None, *finish)
    yield "add", (*image, *draw.operand([40, 1, 1]), *finish)
    yield "max_pool", (image[0], [3, 3], [2, 2], [1, 1], [1, 1], False)
    yield "adaptive_avg_pool", (*image, [1, 1], None, 0)
    yield "resize", (*image, None, [2.0, 2.0], "linear", False, 0.04, 3)
    for rows in (1, 3, 150):
        yield "linear", (*draw.operand([rows, 700]), draw.weights((900, 700)), *finish)
        # Rows of whole numbers whose largest is 127 have no ties.
        x = draw.integers(-127, 127, (rows, 700), torch.float32).index_fill(1, torch.tensor(0), 127)
        for _ in range(3):
            yield "dynamic_linear", (x, draw.matrix(900, 700), None, False, *PLAIN)


def test_nothing_saturates():
    for name, arguments in worst_cases():
        assert_means(call(name, arguments), getattr(meanings, name)(*arguments), 0, name)


def test_large_calls_give_their_meaning():
    for name, arguments in large_cases():
        assert_means(call(name, arguments), getattr(meanings, name)(*arguments), 1e-5, name)


def test_a_row_that_is_not_finite_gives_nan_and_spares_the_others():
    draw = Draw("not finite")
    for weights in (draw.matrix(20, 70) for _ in range(6)):
        x = draw.floats(4, 70)
        clean = call("dynamic_linear", (x, weights, None, True, *PLAIN))
        x[0, 69], x[2, 3] = torch.nan, torch.inf
        result = call("dynamic_linear", (x, weights, None, True, *PLAIN))
        assert result[::2].isnan().all() and torch.equal(result[1::2], clean[1::2])


def test_a_gate_is_a_product_and_a_mean_is_that_of_the_levels():
    for seed in range(40):
        draw = Draw(f"gate {seed}")
        batch, channels, size = draw.randint(1, 3), draw.randint(1, 40), draw.choice([1, 1, 3])
        x, grid = draw.operand([batch, channels, 5, 7]), (0.013, draw.zero_point())
        gate = draw.floats(*draw.choice([(batch, channels, 1, 1), (batch, channels, 1, 1), (5, 1)])).sigmoid()
        shape, groups = draw.choice([((21, channels, size, size), 1), ((channels, 1, size, size), channels)])
        layer = (packed(draw.weights(shape, groups)), [draw.randint(1, 2)] * 2, [size // 2] * 2, [1, 1], None)
        layer += (*draw.activation(), 0.04, 90)
        product = OPS.multiply(*x, gate, 1.0, 0, *PLAIN, *grid)
        gating = {"gate": gate, "gated_scale": grid[0], "gated_zero_point": grid[1]}
        levels, mean = OPS.convolution_with_mean(*x, *layer, **gating)
        assert torch.equal(levels, OPS.convolution(product, *grid, *layer))
        assert torch.equal(levels, OPS.convolution(*x, *layer, **gating))
        assert_means(mean, meanings.dequantize(levels, 0.04, 90).mean((2, 3), keepdim=True), 1e-6)


def test_unpacking_gives_the_arguments_back():
    calls = cases("convolution")[:100] + cases("embedding")
    for weights in (x for arguments in calls for x in arguments if isinstance(x, Weights | NarrowWeights)):
        unpack = OPS.unpack if isinstance(weights, Weights) else OPS.unpack_4bit
        torch.testing.assert_close(unpack(packed(weights)), tuple(weights), rtol=0, atol=0)


def every_call():
    calls = [(name, arguments) for name in COUNTS for arguments in cases(name)]
    return [
        (name, list(map(packed, arguments))) for name, arguments in (*calls, *worst_cases(), *large_cases())
    ]


def bits(tensor):
    return tensor.contiguous().numpy().tobytes()


REPLAYS = """
import sys, torch
library, calls, wanted, threads = sys.argv[1:]
torch.ops.load_library(library)
torch.set_num_threads(int(threads))
ops = torch.ops.jitquant_turbo
assert ops.instruction_set() == wanted
for index, (name, arguments, expected) in enumerate(torch.load(calls)):
    assert getattr(ops, name)(*arguments).contiguous().numpy().tobytes() == expected.numpy().tobytes(), (index, name)
"""


def test_every_instruction_set_gives_the_same_bits_on_two_threads(tmp_path):
    calls = [(name, arguments, call(name, arguments).contiguous()) for name, arguments in every_call()]
    torch.save(calls, tmp_path / "calls.pt")
    assert OPS.instruction_sets()[0] == "plain"
    for name in OPS.instruction_sets():
        done = python(
            "-c", REPLAYS, turbo_library.path(), tmp_path / "calls.pt", name, 2, JITQUANT_MAX_ISA=name
        )
        assert done.returncode == 0, f"{name}: {done.stderr}"


def test_many_threads_may_call_at_once():
    calls = every_call()[::4]

    def run_all(_):
        return [bits(call(*item)) for item in calls]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run_all, range(4))) == [run_all(0)] * 4


def test_large_packs_outlive_those_that_shared_their_memory():
    generator = torch.Generator().manual_seed(0)
    kept = []
    # Together they fill more than one slab, and the last has one of its own.
    for index, outputs in enumerate([4000] * 10 + [9000]):
        levels = torch.randint(-128, 128, (outputs, 1001), dtype=torch.int8, generator=generator)
        pack = OPS.pack(levels, torch.ones(outputs), torch.zeros(outputs), 1)
        if index % 3:
            kept.append((levels, pack))
    for levels, pack in kept:
        assert torch.equal(OPS.unpack(pack)[0], levels)
