"""Compares each op's shape function with its kernel, and each exported overload with the plain one."""

import math

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext
from torch.utils._pytree import tree_leaves, tree_map_only
from turbo_ops import float_cases, test_float_ops, test_quantized_ops
from turbo_ops.cases import RandomArguments
from turbo_ops.float_cases import RandomFloatArguments
from turbo_ops.overloads import all_overloads
from turbo_ops.test_quantized_ops import packed

from jitquant.passes.backend import turbo_shapes

pytestmark = pytest.mark.usefixtures("kernel_library")

OPS = torch.ops.jitquant_turbo
# These give numbers or ranks that are in the data of a pack. A model calls them only when it is saved.
READ_PACKS = {"unpack", "unpack_4bit", "is_pair_safe", "weight_sizes"}
# Only a generator calls these, and no exported program holds one.
OF_GENERATORS = {"append_in_place", "truncate_caches", "select_caches", "cached_attention", "decoder_layers"}
OF_GENERATORS |= {"reorder_caches", "high_nibbles", "shortlisted_linear"}
TRACED = sorted(set(turbo_shapes.SHAPE_FUNCTIONS) - {"pack", "pack_4bit"})
EXPORTED = sorted(set(TRACED) - {"recurrent", "shuffle_channels", "rotary", "append"})


class Arguments(RandomFloatArguments):
    """Adds the ops that have no reference of their own."""

    def convolution_with_mean(self):
        arguments = list(self.convolution())
        arguments[11:13] = self.scale(0.04), self.zero_point()
        # The op averages an image, so the residual may not add an axis.
        return (
            arguments if len(arguments) == 13 or arguments[13].dim() <= arguments[0].dim() else arguments[:13]
        )

    def per_sample_convolution(self):
        while (layer := self.convolution())[7] is not None:
            pass
        x = self.strided(self.floats(*layer[0].shape))
        return x, *layer[3:7], 254.0, 1e-30, *layer[8:13], None, False

    def recurrent(self):
        state, gates = self.floats(self.randint(0, 3), 5), self.choice([3, 4])
        inputs = self.strided(self.floats(self.randint(1, 3), len(state), 5 * gates))
        return inputs, state, state if gates == 4 else None, self.weights((5 * gates, 5)), self.chance()


def cases(name, count=25):
    return [[packed(x) for x in getattr(Arguments(f"{name} {seed}"), name)()] for seed in range(count)]


def traced_call(name, arguments, dim_order=None):
    """The overload that a trace calls, and its keyword arguments."""
    packet = getattr(OPS, name)
    if name not in EXPORTED:
        return packet.default, {}
    named = turbo_shapes.by_name(packet.default, arguments, {})
    facts = {"weight_sizes": OPS.weight_sizes(named["packed"])} if "packed" in named else {}
    described = turbo_shapes.SHAPE_FUNCTIONS[name](**named, **facts)
    first = described[0] if isinstance(described, tuple) else described
    return packet.exported, facts | {"dim_order": dim_order or first.dim_order}


def faked(op, arguments, keywords=None):
    mode = FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True)
    fakes = tree_map_only(torch.Tensor, mode.from_tensor, list(arguments))
    with mode:
        return op(*fakes, **keywords or {})


def layouts(results, number=int):
    """All that a compiler relies on. The strides of an empty tensor, or of an axis of size 1, mean nothing."""

    def layout(x):
        shape, strides = [number(size) for size in x.shape], [number(step) for step in x.stride()]
        return (
            x.dtype,
            shape,
            [step for size, step in zip(shape, strides, strict=True) if size > 1 and all(shape)],
        )

    return [None if x is None else layout(x) for x in tree_leaves(results)]


def test_every_op_on_tensors_has_a_shape_function():
    on_tensors = [op for op in all_overloads() if "Tensor" in str(op._schema)]
    lacking = [
        op
        for op in on_tensors
        if torch._library.simple_registry.singleton.find(op.name()).fake_impl.kernel is None
    ]
    assert {op.overloadpacket.__name__ for op in lacking} == READ_PACKS | OF_GENERATORS
    assert (
        sorted(op.overloadpacket.__name__ for op in on_tensors if op._overloadname == "exported") == EXPORTED
    )


@pytest.mark.parametrize("name", TRACED)
def test_a_shape_function_describes_what_the_kernel_gives(name):
    for seed, arguments in enumerate(cases(name)):
        op, keywords = traced_call(name, arguments)
        plain, exported = getattr(OPS, name).default(*arguments), op(*arguments, **keywords)
        torch.testing.assert_close(exported, plain, rtol=0, atol=0)
        assert layouts(faked(op, arguments, keywords)) == layouts(exported) == layouts(plain), f"seed {seed}"
        if "weight_sizes" not in keywords:
            assert layouts(faked(getattr(OPS, name).default, arguments)) == layouts(plain), f"seed {seed}"


@pytest.mark.parametrize("name", TRACED)
def test_an_op_passes_torchs_own_check(name):
    """Among other things, no op writes to an argument or returns a view of one."""
    (arguments,) = cases(name, 1)
    op, keywords = traced_call(name, arguments)
    torch.library.opcheck(op, tuple(arguments), keywords, test_utils=["test_schema", "test_faketensor"])


@pytest.mark.parametrize("name", test_float_ops.COUNTS)
def test_a_shape_function_declines_the_sizes_and_dtypes_that_the_kernel_does(name):
    declined = 0
    for seed, arguments in enumerate(cases(name, 80)):
        rng = RandomArguments(seed)
        index = rng.randrange(len(arguments))
        wrong = arguments[index] = test_float_ops.corrupted(rng, arguments[index])
        if not isinstance(wrong, torch.Tensor) or wrong.isfinite().all():
            actual = layouts(getattr(OPS, name).default(*arguments))
            assert layouts(faked(getattr(OPS, name).default, arguments)) == actual, f"seed {seed}"
            declined += actual[0] is None
    assert declined > 5


@pytest.mark.parametrize("name", sorted(set(test_float_ops.COUNTS) & set(EXPORTED)))
def test_an_exported_overload_computes_the_values_that_the_kernel_declines(name):
    for seed, arguments in enumerate(cases(name)):
        x = arguments[0] = arguments[0].clone()
        x[(-1,) * (x.dim() - 1)] = math.nan
        assert tree_leaves(getattr(OPS, name).default(*arguments))[0] is None
        op, keywords = traced_call(name, arguments)
        actual = op(*arguments, **keywords)
        test_float_ops.assert_same(actual, getattr(float_cases, name)(*arguments), f"seed {seed}")
        assert layouts(actual) == layouts(faked(op, arguments, keywords)), f"seed {seed}"


def test_the_plain_overload_of_a_layer_has_the_sizes_in_its_pack_as_unknowns():
    weights = packed(RandomArguments(0).weights((6, 4, 3, 3)))
    x, window = torch.zeros(2, 4, 5, 5, dtype=torch.uint8), ([1, 1], [0, 0], [1, 1], None)
    y = faked(OPS.convolution.default, [x, 1.0, 0, weights, *window, "none", 0.0, 0.0, None, 0])
    assert [type(size) for size in y.shape] == [int, *[torch.SymInt] * 3]
    assert (y.dtype, y.stride(1)) == (torch.float32, 1)


def test_an_exported_overload_enforces_what_it_is_told():
    x, weights = torch.randn(2, 3, 4), packed(RandomArguments(0).weights((10, 4)))
    arguments = x, weights, None, False, *test_quantized_ops.NO_ACTIVATION
    y = OPS.dynamic_linear.exported(*arguments, weight_sizes=[10, 4], dim_order=[2, 0, 1])
    assert y.stride() == (3, 1, 6)
    assert torch.equal(y, OPS.dynamic_linear(*arguments))
    with pytest.raises(
        (RuntimeError, ValueError), match=r"weights of sizes \[12, 4\], but was given \[10, 4\]"
    ):
        OPS.dynamic_linear.exported(*arguments, weight_sizes=[12, 4], dim_order=[0, 1, 2])
    for order in ([0, 1], [0, 1, 1], [0, 1, 3], [-1, 0, 1]):
        with pytest.raises((RuntimeError, ValueError), match="dim_order must list each axis"):
            OPS.dynamic_linear.exported(*arguments, weight_sizes=[10, 4], dim_order=order)


def image_ops(x, weights):
    """A strided convolution, whose output sizes may be 1, and the ops that follow one."""
    window, epilogue = ([2, 2], [1, 1], [1, 1], None), ("relu", 0.0, 0.0, 0.1, 3)
    facts = {"weight_sizes": [8, 4, 3, 3], "dim_order": [0, 2, 3, 1]}
    layer = OPS.quantize(x, 0.1, 3), 0.1, 3, weights, *window, *epilogue
    y, mean = OPS.convolution_with_mean.exported(*layer, **facts)
    y = OPS.convolution.exported(*layer, y, 0.1, 3, **facts)
    gated = OPS.multiply(mean, 0.0, 0, y, 0.1, 3, *epilogue)
    pooled = OPS.max_pool(
        OPS.cat([gated, y], [0.1] * 2, [3] * 2, 1, 0.1, 3), [3, 3], [2, 2], [1, 1], [1, 1], True
    )
    resized = OPS.resize(pooled, 0.1, 3, None, [2.0, 2.0], "nearest", False, None, 0)
    return mean, gated, pooled, resized


def text_ops(x, _):
    batch, length, _ = x.shape
    heads = x, [-1, 4, 8, batch, length, -1, 4]
    mask, shape = x[:, None, None, :, 0] > 0, [batch, length, -1]
    y = OPS.attention.exported(*heads * 3, mask, False, None, False, 1, shape, dim_order=[0, 1, 2])
    return OPS.normalize.exported(y, x[..., :8], [8], None, None, 1e-5, True, True, dim_order=[0, 1, 2])


@pytest.mark.parametrize(
    ("function", "example", "others"),
    [
        (image_ops, (2, 4, 9, 12), [(1, 4, 1, 1), (3, 4, 2, 17)]),
        (text_ops, (2, 5, 12), [(1, 1, 12), (3, 9, 12)]),
    ],
)
def test_free_sizes_stay_free_down_to_one(function, example, others):
    weights, shape_env = packed(RandomArguments(0).weights((8, 4, 3, 3))), ShapeEnv()
    free = [
        DimDynamic.STATIC if size == other else DimDynamic.DYNAMIC
        for size, other in zip(example, others[0], strict=True)
    ]
    mode = FakeTensorMode(shape_env=shape_env, static_shapes=True)
    x = mode.from_tensor(
        torch.empty(example), static_shapes=False, symbolic_context=StatelessSymbolicContext(free)
    )
    fake_weights = mode.from_tensor(weights)
    with mode:
        results = function(x, fake_weights)
    assert [guard.expr for guard in shape_env.guards] == []
    for shape in others:
        values = {
            size.node.expr: n for size, n in zip(x.shape, shape, strict=True) if not isinstance(size, int)
        }
        assert len(values) == free.count(DimDynamic.DYNAMIC)

        def number(size, values=values):
            return size if isinstance(size, int) else int(size.node.expr.subs(values))

        assert layouts(results, number) == layouts(function(torch.randn(shape), weights))
