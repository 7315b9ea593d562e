"""A wrong argument to an op of the kernel library is an error, and never a bad read."""

import contextlib
from pathlib import Path

import pytest
import torch
from turbo_ops.cases import RandomArguments
from turbo_ops.overloads import all_overloads
from turbo_ops.reference_ops import Int4Weights, Int8Weights

pytestmark = pytest.mark.usefixtures("kernel_library")

OPS = torch.ops.jitquant_turbo
POST_OPS = {"activation": "none", "alpha": 0.0, "beta": 0.0, "scale": 1.0, "zero_point": 0}


def quantized(*shape, dtype=torch.uint8):
    return torch.ones(shape, dtype=dtype)


def weights(*shape, groups=1):
    return Int8Weights(
        quantized(*shape, dtype=torch.int8), torch.ones(shape[0]), torch.ones(shape[0]), groups
    )


def valid_calls():
    """For each op, keyword arguments that it accepts."""
    image = {"x": quantized(1, 4, 6, 6), "x_scale": 1.0, "x_zero_point": 0}
    window, out = {"stride": [1, 1], "padding": [0, 0]}, {"scale": 1.0, "zero_point": 0}
    group = quantized(6, 1, dtype=torch.bfloat16)
    int4 = Int4Weights(quantized(6, 3), group, group, torch.ones(6), 6)
    matrix = {"packed": OPS.pack(*weights(6, 6))}
    rows = {**matrix, "factors": torch.ones(6), "rotated": True}
    layer = {**image, "packed": OPS.pack(*weights(8, 4, 3, 3)), **window, "dilation": [1, 1]}
    layer |= {"output_padding": None, **POST_OPS, "residual": quantized(4), "gate": torch.ones(1, 4, 1, 1)}
    binary = {**image, "other": quantized(6), "other_scale": 1.0, "other_zero_point": 0, **POST_OPS}
    block = {"x": torch.ones(2, 6), **rows, "residual": torch.ones(6), "eps": 0.1, "is_centred": True}
    block |= {"norm_weight": torch.ones(6), "norm_bias": torch.ones(6), "hidden_packed": matrix["packed"]}
    block |= {"hidden_factors": torch.ones(6), "hidden_rotated": True, "gated": False}
    pool = {**window, "size": [2, 2], "ceil_mode": False}
    pointwise = {"packed": OPS.pack(*weights(4, 4, 1, 1))}
    depthwise = {**image, "weight": torch.ones(3, 3, 4), "bias": torch.ones(4), **window, "dilation": [1, 1]}
    depthwise |= {**POST_OPS, "with_mean": False}
    first = {"first_activation": "none", "first_alpha": 0.0, "first_beta": 0.0}
    norm = {"parts": [quantized(1, 2, 6, 6)] * 2, "x_scale": 1.0, "x_zero_point": 0, "low": 0.0, "high": 1.0}
    norm |= {"gain": torch.ones(4), "bias": torch.ones(4), "activated_scale": 1.0, "activated_zero_point": 0}
    transformed = {"x": quantized(1, 32, 6, 6), "packed": OPS.pack(*weights(17 * 64, 32))}
    chain = {
        "tensors": [quantized(1, 2, 6, 6)] * 2 + [layer["packed"]],
        "dim": 1,
        "activations": "relu",
    }
    chain |= {"scales": [1.0] * 3, "zero_points": [0] * 3, "alphas": [0.0], "betas": [0.0]}
    chain |= {"windows": [8, 3, 3, 1, 1, 0, 0, 1, 1]}
    affine = {"weight": torch.ones(4), "bias": torch.ones(4)}
    return {
        "quantize": {"x": torch.ones(3), **out},
        "dequantize": {"x": quantized(3), **out},
        "activate": image | POST_OPS,
        "add": binary,
        "multiply": binary,
        "affine": {**image, "gain": torch.ones(6), "bias": torch.ones(6), **POST_OPS},
        "cat": {"parts": [quantized(2, 3)] * 2, "scales": [1.0] * 2, "zero_points": [0] * 2, "dim": 0, **out},
        "max_pool": {"x": image["x"], **pool, "dilation": [1, 1]},
        "float_max_pool": {"x": torch.ones(1, 4, 6, 6), **pool, "dilation": [1, 1]},
        "avg_pool": {**image, **pool, "count_include_pad": True, "divisor": None, **out},
        "adaptive_avg_pool": {**image, "size": [1, 1], **out},
        "resize": {**image, "size": [3, 3], "factors": None, "mode": "linear", "align_corners": False, **out},
        "pack": dict(zip(("weight", "scale", "bias", "groups"), weights(4, 2, 3, groups=2), strict=True)),
        "pack_4bit": dict(zip(("weight", "scale", "zero_point", "bias", "features"), int4, strict=True)),
        "unpack": matrix,
        "unpack_4bit": {"packed": OPS.pack_4bit(*int4)},
        "linear": {**image, **matrix, **POST_OPS, "residual": quantized(6)},
        "convolution": layer,
        "convolution_with_mean": layer,
        "float_depthwise": depthwise,
        "expand_depthwise": depthwise | pointwise | first,
        "preactivated_convolution": norm | pointwise | POST_OPS,
        "winograd_convolution": {**image, **transformed, "padding": [0, 0], **POST_OPS},
        "convolution_chain": chain | out,
        "global_average": {"x": torch.ones(1, 4, 6, 6), "axes": 2},
        "group_norm": {"x": torch.ones(1, 4, 6), "groups": 2, **affine, "eps": 0.1, **POST_OPS},
        "dynamic_linear": {"x": torch.ones(2, 6), **rows, "activation": "none", "alpha": 0.0, "beta": 0.0},
        "linear_block": {**block, "activation": "gelu", "alpha": 0.0, "beta": 0.0},
        "embedding": {"indices": torch.tensor([0, 5]), **rows},
    }


def assert_refused(name, arguments, change, match="jitquant: "):
    with pytest.raises((RuntimeError, ValueError), match=match):
        getattr(OPS, name)(**arguments | change)
        pytest.fail(f"{name} took {change}")


def invalid_values(key, value):
    """Invalid values for the argument of this name, in any op."""
    if key.endswith("packed"):
        return [value[:-1], value[:10], value[:0], value[1:], value.repeat(2), value * 0, value.float()]
    if isinstance(value, torch.Tensor):
        return [value.double(), value.short()]
    if key.endswith("scale"):
        return [0.0, -1.0, 1e-60, 1e60, torch.inf, torch.nan]
    lists = (
        [[], [1, 1, 1, 1], [-1, 1], [1, 2**62]] if key in ("size", "stride", "padding", "dilation") else []
    )
    return (
        [-1, 256]
        if key.endswith("zero_point")
        else {"activation": ["swish"], "mode": ["cubic"]}.get(key, lists)
    )


def test_a_wrong_dtype_qparam_setting_or_pack_is_refused():
    for name, arguments in valid_calls().items():
        getattr(OPS, name)(**arguments)
        for key, value in arguments.items():
            for wrong in invalid_values(key, value):
                assert_refused(name, arguments, {key: wrong})


def test_a_tensor_that_is_not_dense_and_on_the_cpu_is_refused():
    for name, arguments in valid_calls().items():
        for key, value in arguments.items():
            if isinstance(value, torch.Tensor):
                assert_refused(name, arguments, {key: value.to("meta")}, "(?i)meta")
                assert_refused(name, arguments, {key: value.to_sparse()}, "Sparse")


def test_arguments_that_do_not_fit_together_are_refused():
    calls = valid_calls()
    matrix, int4, window = (calls[name]["packed"] for name in ("unpack", "unpack_4bit", "convolution"))
    unlike_parts = [], [(1, 2, 6, 6)], [(4, 6, 6)], [(1, 2, 6, 6), (1, 2, 6, 5)], [(1, 2, 6, 6), (2, 2, 6, 6)]
    changes = {
        "add": [{"other": quantized(5)}],
        "affine": [{"gain": torch.ones(4)}, {"bias": torch.ones(4)}],
        "cat": [{"dim": 2}, {"dim": -3}, {"scales": [1.0]}, {"parts": [quantized(2, 3), quantized(2, 4)]}],
        "max_pool": [{"size": [7, 1]}, {"padding": [2, 0]}, {"stride": [0, 1]}, {"x": quantized(6, 6)}],
        "avg_pool": [{"divisor": 0}, {"x": quantized(1, 4, 0, 6)}],
        "resize": [{"size": None}, {"factors": [2.0, 2.0]}, {"size": None, "factors": [torch.nan, 1.0]}],
        "pack": [
            {"groups": 3},
            {"groups": 0},
            {"bias": torch.ones(5)},
            {"weight": weights(4, 65_001).quantized},
        ],
        "pack_4bit": [{"features": 7}, {"features": 0}, {"bias": torch.ones(5)}],
        "unpack": [{"packed": int4}],
        "unpack_4bit": [{"packed": matrix}],
        "linear": [{"x": quantized(2, 5)}, {"x": quantized()}, {"packed": window}, {"packed": int4}],
        "convolution": [
            *({"x": quantized(*shape)} for shape in [(1, 3, 6, 6), (1, 4, 2, 6), (1, 1, 4, 6, 6)]),
            *({"output_padding": padding} for padding in ([1, 0], [0], [-1, 0])),
            *({"packed": matrix}, {"residual": quantized(3)}, {"gate": torch.ones(1, 3, 1, 1)}),
        ],
        "convolution_with_mean": [{"scale": None}],
        "float_depthwise": [
            *({"weight": torch.ones(shape)} for shape in [(3, 3, 5), (4,), (), (7, 7, 4), (0, 3, 4)]),
            *({"bias": torch.ones(5)}, {"with_mean": True}, {"stride": [1, 129]}),
        ],
        "expand_depthwise": [{"packed": pack} for pack in (window, matrix, OPS.pack(*weights(5, 4, 1, 1)))],
        "preactivated_convolution": [
            *({"parts": [quantized(*shape) for shape in shapes]} for shapes in unlike_parts),
            *({"packed": window}, {"gain": torch.ones(5)}, {"bias": torch.ones(5)}, {"low": 2.0}),
        ],
        "winograd_convolution": [
            *({"x": quantized(*shape)} for shape in [(1, 64, 6, 6), (1, 32, 2, 6), (32, 6)]),
            *({"packed": pack} for pack in (window, matrix, int4, OPS.pack(*weights(64, 32)))),
        ],
        "convolution_chain": [
            *({"tensors": [*(quantized(*shape) for shape in shapes), window]} for shapes in unlike_parts),
            {"tensors": [window]},
            *({key: []} for key in ("scales", "zero_points", "windows", "alphas", "betas")),
            *({"windows": [*first, 1, 0, 0, 1, 1]} for first in ([7, 3, 3, 1], [8, 3, 1, 1], [8, 3, 3, 0])),
            *(
                {"tensors": [quantized(1, 2, 6, 6)] * 2 + [matrix]},
                {"activations": ""},
                {"dim": 2},
                {"scales": [1.0, 1.0, 0.0]},
            ),
        ],
        "global_average": [{"axes": 0}, {"axes": 4}, {"x": torch.ones(1, 4, 0, 6)}],
        "group_norm": [{"groups": 3}, {"groups": 0}, {"x": torch.ones(4)}, {"weight": torch.ones(5)}],
        "dynamic_linear": [{"x": torch.ones(7)}, {"factors": torch.ones(5)}, {"residual": torch.ones(5)}],
        "linear_block": [
            *(
                {key: torch.ones(5)}
                for key in "x factors residual norm_weight norm_bias hidden_factors".split()
            ),
            *(
                {key: pack}
                for key in ("packed", "hidden_packed")
                for pack in (window, OPS.pack(*weights(5, 5)))
            ),
            *({"eps": None}, {"hidden_packed": None}, {"gated": True}),
        ],
        "embedding": [{"indices": torch.tensor([6])}, {"indices": torch.tensor([-1])}, {"packed": window}],
    }
    for name, wrongs in changes.items():
        for change in wrongs:
            assert_refused(name, calls[name], change)


def test_a_pack_with_any_bit_of_its_header_flipped_is_refused_or_stays_in_bounds():
    arguments, rng, refused = valid_calls()["convolution"], RandomArguments("header"), 0
    for byte in range(64):
        packed = arguments["packed"].clone()
        packed[byte] ^= 1 << rng.randrange(8)
        refused += 1
        with contextlib.suppress(RuntimeError, ValueError):
            OPS.convolution(**arguments | {"packed": packed})
            refused -= 1
    assert refused >= 55


def test_released_schemas_never_change():
    """A saved model calls its ops by these. A new op adds a line, and no line is ever edited."""
    pinned = (Path(__file__).parents[1] / "formats" / "turbo-schemas.txt").read_text().splitlines()
    assert sorted(str(op._schema) for op in all_overloads()) == pinned
