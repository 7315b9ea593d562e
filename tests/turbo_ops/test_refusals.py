"""A wrong argument to an op of the kernel library is an error, and never a bad read."""

import contextlib
import re
from pathlib import Path

import pytest
import torch
from turbo_ops.cases import Draw
from turbo_ops.meanings import NarrowWeights, Weights

pytestmark = pytest.mark.usefixtures("kernel_library")

OPS = torch.ops.jitquant_turbo
ENDING = {"activation": "none", "alpha": 0.0, "beta": 0.0, "scale": 1.0, "zero_point": 0}


def levels(*shape, dtype=torch.uint8):
    return torch.ones(shape, dtype=dtype)


def weights(*shape, groups=1):
    return Weights(levels(*shape, dtype=torch.int8), torch.ones(shape[0]), torch.ones(shape[0]), groups)


def sound_calls():
    """For each op, keyword arguments that it takes."""
    image = {"x": levels(1, 4, 6, 6), "x_scale": 1.0, "x_zero_point": 0}
    window, out = {"stride": [1, 1], "padding": [0, 0]}, {"scale": 1.0, "zero_point": 0}
    group = levels(6, 1, dtype=torch.bfloat16)
    narrow = NarrowWeights(levels(6, 3), group, group, torch.ones(6), 6)
    matrix = {"packed": OPS.pack(*weights(6, 6))}
    rows = {**matrix, "factors": torch.ones(6), "rotated": True}
    layer = {**image, "packed": OPS.pack(*weights(8, 4, 3, 3)), **window, "dilation": [1, 1]}
    layer |= {"output_padding": None, **ENDING, "residual": levels(4), "gate": torch.ones(1, 4, 1, 1)}
    binary = {**image, "other": levels(6), "other_scale": 1.0, "other_zero_point": 0, **ENDING}
    pool = {**window, "size": [2, 2], "ceil_mode": False}
    return {
        "quantize": {"x": torch.ones(3), **out},
        "dequantize": {"x": levels(3), **out},
        "activate": image | ENDING,
        "add": binary,
        "multiply": binary,
        "affine": {**image, "gain": torch.ones(6), "bias": torch.ones(6), **ENDING},
        "lookup": {"x": levels(3), "table": levels(256)},
        "cat": {"parts": [levels(2, 3)] * 2, "scales": [1.0] * 2, "zero_points": [0] * 2, "dim": 0, **out},
        "max_pool": {"x": image["x"], **pool, "dilation": [1, 1]},
        "avg_pool": {**image, **pool, "count_include_pad": True, "divisor": None, **out},
        "adaptive_avg_pool": {**image, "size": [1, 1], **out},
        "resize": {**image, "size": [3, 3], "factors": None, "mode": "linear", "align_corners": False, **out},
        "pack": dict(zip(("weight", "scale", "bias", "groups"), weights(4, 2, 3, groups=2), strict=True)),
        "pack_4bit": dict(zip(("weight", "scale", "zero_point", "bias", "features"), narrow, strict=True)),
        "unpack": matrix,
        "unpack_4bit": {"packed": OPS.pack_4bit(*narrow)},
        "linear": {**image, **matrix, **ENDING, "residual": levels(6)},
        "convolution": layer,
        "convolution_with_mean": layer,
        "dynamic_linear": {"x": torch.ones(2, 6), **rows, "activation": "none", "alpha": 0.0, "beta": 0.0},
        "embedding": {"indices": torch.tensor([0, 5]), **rows},
    }


def assert_refused(name, arguments, change, match="jitquant: "):
    with pytest.raises((RuntimeError, ValueError), match=match):
        getattr(OPS, name)(**arguments | change)
        pytest.fail(f"{name} took {change}")


def spoiled(key, value):
    """Wrong values for an argument, whichever op it is of."""
    if key == "packed":
        return [value[:-1], value[:10], value[:0], value[1:], value.repeat(2), value * 0, value.float()]
    if isinstance(value, torch.Tensor):
        return [value.double(), value.short()]
    if key.endswith("scale"):
        return [0.0, -1.0, 1e-60, 1e60, torch.inf, torch.nan]
    lists = [[], [1, 1, 1], [-1, 1], [1, 2**62]] if key in ("size", "stride", "padding", "dilation") else []
    return (
        [-1, 256]
        if key.endswith("zero_point")
        else {"activation": ["swish"], "mode": ["cubic"]}.get(key, lists)
    )


def test_a_wrong_dtype_grid_setting_or_pack_is_refused():
    for name, arguments in sound_calls().items():
        getattr(OPS, name)(**arguments)
        for key, value in arguments.items():
            for wrong in spoiled(key, value):
                assert_refused(name, arguments, {key: wrong})


def test_a_tensor_that_is_not_dense_and_on_the_cpu_is_refused():
    for name, arguments in sound_calls().items():
        for key, value in arguments.items():
            if isinstance(value, torch.Tensor):
                assert_refused(name, arguments, {key: value.to("meta")}, "(?i)meta")
                assert_refused(name, arguments, {key: value.to_sparse()}, "Sparse")


def test_arguments_that_do_not_fit_together_are_refused():
    calls = sound_calls()
    matrix, narrow, window = (calls[name]["packed"] for name in ("unpack", "unpack_4bit", "convolution"))
    changes = {
        "add": [{"other": levels(5)}],
        "affine": [{"gain": torch.ones(4)}, {"bias": torch.ones(4)}],
        "lookup": [{"table": levels(255)}],
        "cat": [{"dim": 2}, {"dim": -3}, {"scales": [1.0]}, {"parts": [levels(2, 3), levels(2, 4)]}],
        "max_pool": [{"size": [7, 1]}, {"padding": [2, 0]}, {"stride": [0, 1]}, {"x": levels(6, 6)}],
        "avg_pool": [{"divisor": 0}, {"x": levels(1, 4, 0, 6)}],
        "resize": [{"size": None}, {"factors": [2.0, 2.0]}, {"size": None, "factors": [torch.nan, 1.0]}],
        "pack": [
            {"groups": 3},
            {"groups": 0},
            {"bias": torch.ones(5)},
            {"weight": weights(4, 65_001).levels},
        ],
        "pack_4bit": [{"features": 7}, {"features": 0}, {"bias": torch.ones(5)}],
        "unpack": [{"packed": narrow}],
        "unpack_4bit": [{"packed": matrix}],
        "linear": [{"x": levels(2, 5)}, {"x": levels()}, {"packed": window}, {"packed": narrow}],
        "convolution": [
            *({"x": levels(*shape)} for shape in [(1, 3, 6, 6), (1, 4, 2, 6), (1, 1, 4, 6, 6)]),
            *({"output_padding": padding} for padding in ([1, 0], [0], [-1, 0])),
            *({"packed": matrix}, {"residual": levels(3)}, {"gate": torch.ones(1, 3, 1, 1)}),
        ],
        "convolution_with_mean": [{"scale": None}],
        "dynamic_linear": [{"x": torch.ones(7)}, {"factors": torch.ones(5)}, {"residual": torch.ones(5)}],
        "embedding": [{"indices": torch.tensor([6])}, {"indices": torch.tensor([-1])}, {"packed": window}],
    }
    for name, wrongs in changes.items():
        for change in wrongs:
            assert_refused(name, calls[name], change)


def test_a_pack_with_any_bit_of_its_header_flipped_is_refused_or_stays_in_bounds():
    arguments, draw, refused = sound_calls()["convolution"], Draw("header"), 0
    for byte in range(64):
        packed = arguments["packed"].clone()
        packed[byte] ^= 1 << draw.randrange(8)
        refused += 1
        with contextlib.suppress(RuntimeError, ValueError):
            OPS.convolution(**arguments | {"packed": packed})
            refused -= 1
    assert refused >= 55


def test_released_schemas_never_change():
    """A saved model calls its ops by these. A new op adds a line, and no line is ever edited."""
    pinned = (Path(__file__).parents[1] / "formats" / "turbo-schemas.txt").read_text().splitlines()
    names = [re.match(r"jitquant_turbo::(\w+)", line)[1] for line in pinned]
    assert [str(getattr(OPS, name).default._schema) for name in names] == pinned
    ops = torch._C._dispatch_get_all_op_names()
    assert {op.partition("::")[2] for op in ops if op.startswith("jitquant_turbo::")} == set(names)
