"""Compares each quantized op with its reference, and checks that every ISA gives the same bits."""

import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import python
from turbo_ops import reference_ops
from turbo_ops.cases import RandomArguments
from turbo_ops.float_cases import RandomFloatArguments
from turbo_ops.reference_ops import Int4Weights, Int8Weights, Unrounded, WinogradWeights

from jitquant.passes.backend import turbo_library
from jitquant.passes.ops.winograd import OUTPUT_STEP
from jitquant.passes.targets.turbo.winograd import packed_products

pytestmark = pytest.mark.usefixtures("kernel_library")

OPS = torch.ops.jitquant_turbo
COUNTS = {"convolution": 400, "linear": 100, "dynamic_linear": 150, "add": 80, "resize": 100}
COUNTS |= dict.fromkeys(["quantize", "dequantize", "activate", "multiply", "affine", "cat"], 40)
COUNTS |= dict.fromkeys(["max_pool", "avg_pool", "adaptive_avg_pool", "embedding", "shuffle_channels"], 60)
COUNTS |= dict.fromkeys(["float_depthwise", "expand_depthwise", "preactivated_convolution"], 150)
COUNTS |= dict.fromkeys(["winograd_convolution", "convolution_chain", "group_norm"], 40)
COUNTS |= dict.fromkeys(["global_average", "float_max_pool"], 40)
EXACT = ["convolution", "linear", "quantize", "activate", "add", "multiply", "affine", "cat", "avg_pool"]
NO_ACTIVATION = ("none", 0.0, 0.0)


def packed(argument):
    if isinstance(argument, list):
        return list(map(packed, argument))
    if isinstance(argument, WinogradWeights):
        return packed_products(*argument, OUTPUT_STEP)
    if isinstance(argument, Int8Weights):
        return OPS.pack(*argument)
    return OPS.pack_4bit(*argument) if isinstance(argument, Int4Weights) else argument


def call(name, arguments):
    return getattr(OPS, name)(*map(packed, arguments))


@functools.cache
def cases(name, exact=False):
    return [
        getattr(RandomArguments(f"{name} {seed}", exact), name)()
        for seed in range(COUNTS[name] // (1 + exact))
    ]


def assert_matches(actual, expected, tolerance, title=""):
    """``tolerance`` is relative to the largest value, as sums cancel."""
    if isinstance(actual, tuple):
        assert (actual[1] is None) == (expected[1] is None), title
        for index in range(1 + (actual[1] is not None)):
            assert_matches(actual[index], expected[index], tolerance, title)
        return
    is_quantized = isinstance(expected, Unrounded)
    exact = expected.rounded() if is_quantized else expected
    assert actual.shape == exact.shape, title
    assert actual.dtype == (torch.uint8 if exact.dtype == torch.uint8 else torch.float32), title
    if not tolerance or not actual.numel():
        assert torch.equal(actual, exact.to(actual.dtype)), title
    elif is_quantized:
        wanted = (expected.scaled + expected.zero_point).clamp(0, 255)
        # An activation function with a quantized output is accurate only to one part in 10^4.
        assert (actual - wanted).abs().max() <= 0.5 + 1e-4 * (100 + expected.scaled.abs().max()), title
    else:
        assert (actual - exact.double()).abs().max() <= tolerance * (1 + exact.double().abs().max()), title


@pytest.mark.parametrize("name", COUNTS)
def test_an_op_matches_its_reference(name):
    for seed, arguments in enumerate(cases(name)):
        assert_matches(call(name, arguments), getattr(reference_ops, name)(*arguments), 1e-5, f"seed {seed}")


@pytest.mark.parametrize("name", EXACT)
def test_sums_are_exact_and_ties_round_to_even(name):
    for seed, arguments in enumerate(cases(name, exact=True)):
        assert_matches(call(name, arguments), getattr(reference_ops, name)(*arguments), 0, f"seed {seed}")


@pytest.mark.parametrize("name", reference_ops.ACTIVATIONS)
def test_an_activation_is_accurate_at_any_magnitude(name):
    far = torch.logspace(-30, 30, 61)
    x = torch.cat([torch.linspace(-12, 12, 2001), far, -far])
    arguments = (x, 1.0, 0, name, 0.5, 2.0, None, 0)
    torch.testing.assert_close(
        OPS.activate(*arguments).double(), reference_ops.activate(*arguments), rtol=1e-5, atol=1e-5
    )


def test_values_far_out_of_range_are_clamped():
    x = torch.tensor([-torch.inf, -1e30, -3e9, -7e4, 7e4, 3e9, 1e30, torch.inf])
    assert OPS.quantize(x, 1.0, 100).tolist() == [0] * 4 + [255] * 4


def worst_cases():
    """The longest filters, with the largest products, and pairs of weights on both sides of the 16-bit limit."""
    for pair in ((127, 127), (-128, -128), (127, 1), (127, 2), (-128, 0), (-128, -1), (127, -128)):
        for value, zero_point in ((255, 0), (0, 255)):
            x, weight = (
                torch.full((3, 65_000), value, dtype=torch.uint8),
                torch.tensor(pair, dtype=torch.int8),
            )
            weights = Int8Weights(weight.repeat(2, 32_500), torch.ones(2), torch.zeros(2))
            yield "linear", (x, 1.0, zero_point, weights, *NO_ACTIVATION, None, 0)
            image = x[0, : 17 * 36].view(1, 17, 6, 6)
            weights = Int8Weights(weight.view(2, 1).repeat(17, 1, 2, 3), torch.ones(17), torch.zeros(17), 17)
            yield (
                "convolution",
                (image, 1.0, zero_point, weights, [1, 1], [1, 1], [1, 1], None, *NO_ACTIVATION, None, 0),
            )


def large_cases():
    """Enough work to be split among threads, and into blocks."""
    rng = RandomArguments("large")
    image, post_ops = rng.operand([2, 40, 45, 47]), ("relu", 0.0, 0.0, 0.04, 3)
    for shape, groups in (((72, 40, 3, 3), 1), ((130, 40, 1, 1), 1), ((40, 1, 5, 5), 40)):
        yield "convolution", (*image, rng.weights(shape, groups), [1, 1], [0, 0], [1, 1], None, *post_ops)
    depthwise = rng.floats(5, 5, 40), rng.floats(40), [1, 1], [2, 2], [1, 1], *post_ops[:3], None, 0, True
    yield "float_depthwise", (*image, *depthwise)
    yield "expand_depthwise", (*image, rng.weights((40, 40, 1, 1)), "silu", 0.0, 0.0, *depthwise)
    yield "add", (*image, *rng.operand([40, 1, 1]), *post_ops)
    yield "max_pool", (image[0], [3, 3], [2, 2], [1, 1], [1, 1], False)
    yield "adaptive_avg_pool", (*image, [1, 1], None, 0)
    yield "resize", (*image, None, [2.0, 2.0], "linear", False, 0.04, 3)
    for rows in (1, 3, 150):
        yield "linear", (*rng.operand([rows, 700]), rng.weights((900, 700)), *post_ops)
        # Rows of whole numbers whose largest is 127 have no ties.
        x = rng.integers(-127, 127, (rows, 700), torch.float32).index_fill(1, torch.tensor(0), 127)
        for _ in range(3):
            yield "dynamic_linear", (x, rng.matrix(900, 700), None, False, *NO_ACTIVATION)


def test_nothing_saturates():
    for name, arguments in worst_cases():
        assert_matches(call(name, arguments), getattr(reference_ops, name)(*arguments), 0, name)


def test_large_calls_match_their_references():
    for name, arguments in large_cases():
        assert_matches(call(name, arguments), getattr(reference_ops, name)(*arguments), 1e-5, name)


def test_a_row_that_is_not_finite_gives_nan_and_spares_the_others():
    rng = RandomArguments("not finite")
    for weights in (rng.matrix(20, 70) for _ in range(6)):
        x = rng.floats(4, 70)
        clean = call("dynamic_linear", (x, weights, None, True, *NO_ACTIVATION))
        x[0, 69], x[2, 3] = torch.nan, torch.inf
        result = call("dynamic_linear", (x, weights, None, True, *NO_ACTIVATION))
        assert result[::2].isnan().all() and torch.equal(result[1::2], clean[1::2])


def test_a_float_max_pool_passes_nan_on():
    for position in range(4):
        x = torch.ones(1, 3, 4)
        x[0, 1, position] = torch.nan
        assert OPS.float_max_pool(x, [4], [1], [0], [1], False).isnan().flatten().tolist() == [
            False,
            True,
            False,
        ]


def test_a_linear_block_gives_what_its_ops_give():
    for seed in range(120):
        arguments = [packed(argument) for argument in RandomArguments(seed).linear_block()]
        x, *last, residual, eps, is_centred, weight, bias = arguments[:9]
        hidden = arguments[9:]
        if eps is not None and x.numel():
            x, _ = OPS.normalize(
                x.flatten(0, -2) if x.dim() > 2 else x, None, [], weight, bias, eps, is_centred, False
            )
            x = x.view(arguments[0].shape)
        if hidden[0] is not None:
            x = OPS.dynamic_linear(x, *hidden)
        expected = OPS.dynamic_linear(x, *last, *NO_ACTIVATION, False, residual)
        # A block's GELU has low precision, so a few hidden values round the other way.
        assert_matches(OPS.linear_block(*arguments), expected, 0.01 * (hidden[3] == "gelu"), f"seed {seed}")


def test_a_fused_gate_and_a_fused_mean_match_the_separate_ops():
    for seed in range(40):
        rng = RandomArguments(f"gate {seed}")
        batch, channels, size = rng.randint(1, 3), rng.randint(1, 40), rng.choice([1, 1, 3])
        x, qparams = rng.operand([batch, channels, 5, 7]), (0.013, rng.zero_point())
        gate = rng.floats(*rng.choice([(batch, channels, 1, 1), (batch, channels, 1, 1), (5, 1)])).sigmoid()
        shape, groups = rng.choice([((21, channels, size, size), 1), ((channels, 1, size, size), channels)])
        layer = (packed(rng.weights(shape, groups)), [rng.randint(1, 2)] * 2, [size // 2] * 2, [1, 1], None)
        layer += (*rng.activation(), 0.04, 90)
        product = OPS.multiply(*x, gate, 1.0, 0, *NO_ACTIVATION, *qparams)
        gating = {"gate": gate, "gated_scale": qparams[0], "gated_zero_point": qparams[1]}
        quantized, mean = OPS.convolution_with_mean(*x, *layer, **gating)
        assert torch.equal(quantized, OPS.convolution(product, *qparams, *layer))
        assert torch.equal(quantized, OPS.convolution(*x, *layer, **gating))
        assert_matches(mean, reference_ops.dequantize(quantized, 0.04, 90).mean((2, 3), keepdim=True), 1e-6)


def test_unpacking_gives_the_arguments_back():
    calls = cases("convolution")[:100] + cases("embedding")
    for weights in (x for arguments in calls for x in arguments if isinstance(x, Int8Weights | Int4Weights)):
        unpack = OPS.unpack if isinstance(weights, Int8Weights) else OPS.unpack_4bit
        torch.testing.assert_close(unpack(packed(weights)), tuple(weights), rtol=0, atol=0)


def every_call():
    calls = [(name, arguments) for name in COUNTS for arguments in cases(name)]
    calls += [("linear_block", RandomArguments(seed).linear_block()) for seed in range(30)]
    calls += [("attention_int16", RandomFloatArguments(seed).attention()) for seed in range(40)]
    return [
        (name, list(map(packed, arguments))) for name, arguments in (*calls, *worst_cases(), *large_cases())
    ]


def tensors(results):
    return [x for x in (results if isinstance(results, tuple) else [results]) if x is not None]


def bits(results):
    return [x.contiguous().numpy().tobytes() for x in tensors(results)]


REPLAYS = """
import sys, torch
library, calls, wanted, threads = sys.argv[1:]
torch.ops.load_library(library)
torch.set_num_threads(int(threads))
ops = torch.ops.jitquant_turbo
assert (ops.instruction_set(), ops.thread_count()) == (wanted, int(threads))
for index, (name, arguments, expected) in enumerate(torch.load(calls)):
    results = getattr(ops, name)(*arguments)
    for actual, wanted in zip(results if isinstance(results, tuple) else [results], expected):
        assert actual.contiguous().numpy().tobytes() == wanted.numpy().tobytes(), (index, name)
"""


def test_every_instruction_set_gives_the_same_bits_on_two_threads(tmp_path):
    calls = [(name, arguments, tensors(call(name, arguments))) for name, arguments in every_call()]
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
        quantized = torch.randint(-128, 128, (outputs, 1001), dtype=torch.int8, generator=generator)
        pack = OPS.pack(quantized, torch.ones(outputs), torch.zeros(outputs), 1)
        if index % 3:
            kept.append((quantized, pack))
    for quantized, pack in kept:
        assert torch.equal(OPS.unpack(pack)[0], quantized)
