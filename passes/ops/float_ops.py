"""The definitions of ops that are never quantized, but that passes need to know about.

They have no schemes, so no rule, plan or kernel names them. Each holds for all overloads of its ops.
"""

from collections.abc import Callable
from typing import Any

from ..ir import namespaces
from . import inference
from .definition import Op
from .kinds import aten
from .quantized_ops import ACTIVATION, ARITHMETIC, UPSAMPLING, activation, arithmetic, copy, resampling
from .traits import NO_TRAITS, Trait

_MATMUL = Trait.MATMUL | Trait.CENTRED

# These mark the ends of the code for one group of samples, until that is put into a loop.
FIRST_SAMPLE, GROUP_RESULT = (f"{namespaces.PLACEHOLDERS}::{x}" for x in ("first_sample", "group_result"))


def _float_op(names: str, traits: Trait = NO_TRAITS, like: Callable[..., Op] = Op, **rules: Any) -> Op:
    return like(names.split()[0], aten(names), schemes=(), traits=traits, **rules)


OP_DEFS = (
    # Matmuls and norms.
    _float_op(
        "matmul bmm",
        _MATMUL | Trait.RESETS_LAYOUT,
        multiply_adds=inference.matmul_work,
        dtype=inference.float_dtype,
    ),
    _float_op("mm", Trait.RESETS_LAYOUT, multiply_adds=inference.matmul_work),
    _float_op("addmm", Trait.RESETS_LAYOUT),
    _float_op(
        "scaled_dot_product_attention", _MATMUL | Trait.BOUNDED, multiply_adds=inference.attention_work
    ),
    _float_op("rms_norm", Trait.BOUNDED | Trait.CENTRED),
    # Activations.
    _float_op("relu6", ACTIVATION, activation),
    _float_op("mish", ACTIVATION | Trait.CURVE, activation),
    _float_op("selu celu prelu softplus", Trait.CURVE),
    _float_op("softmax", ACTIVATION | Trait.RESETS_LAYOUT | Trait.BOUNDED | Trait.SUMMARIZES, activation),
    _float_op("log_softmax", Trait.SUMMARIZES),
    _float_op("clamp_min clamp_max clip", Trait.CLAMPS | Trait.KEEPS_SMALL),
    # Arithmetic.
    _float_op("sub", ARITHMETIC, arithmetic),
    _float_op("div", ARITHMETIC | Trait.KEEPS_UNEVEN_CHANNELS, arithmetic),
    _float_op("rsub neg abs pow square sqrt hypot maximum complex", Trait.KEEPS_SMALL),
    _float_op("sin cos erf sign atan atan2 one_hot isin", Trait.BOUNDED),
    _float_op("log log2 log10", Trait.LOGARITHM | Trait.BOUNDED),
    _float_op("log1p logit special_logit atanh", Trait.LOGARITHM),
    _float_op("eq ne lt le gt ge logical_not", Trait.BOUNDED | Trait.NOT_DIFFERENTIABLE),
    _float_op("isnan isinf isfinite logical_and logical_or logical_xor any all", Trait.NOT_DIFFERENTIABLE),
    # Reductions and searches.
    _float_op("sum", Trait.REDUCES | Trait.SUMS),
    _float_op("norm linalg_norm linalg_vector_norm", Trait.SUMS),
    _float_op("amax amin", Trait.REDUCES),
    _float_op("argmax argmin", Trait.RETURNS_INDICES | Trait.REDUCES | Trait.NOT_DIFFERENTIABLE),
    _float_op("argsort nonzero", Trait.RETURNS_INDICES | Trait.NOT_DIFFERENTIABLE),
    _float_op("argwhere", Trait.RETURNS_INDICES),
    _float_op("multinomial bucketize searchsorted", Trait.NOT_DIFFERENTIABLE),
    # Resizing and indexing.
    _float_op("upsample_bicubic2d", UPSAMPLING, resampling),
    _float_op("__interpolate", rank=inference.same_rank),
    _float_op("index index_select gather take masked_fill masked_select grid_sampler", Trait.GATHERS),
    _float_op("flip roll copy_", Trait.MOVES),
    _float_op("dropout", like=copy),
    # Conversions.
    _float_op(
        "to",
        Trait.MOVES | Trait.KEEPS_LAYOUT | Trait.READS_FIRST_ONLY,
        rank=inference.same_rank,
        dtype=inference.given_dtype,
    ),
    _float_op("quantize_per_tensor dequantize", Trait.KEEPS_LAYOUT, copy, dtype=None),
    _float_op("type_as expand_as reshape_as", Trait.READS_FIRST_ONLY),
    _float_op("item Float FloatImplicit", Trait.NOT_DIFFERENTIABLE),
    Op("data", frozenset({"prim::data", "prim::tolist"}), schemes=(), traits=Trait.NOT_DIFFERENTIABLE),
    # Strides.
    _float_op("view_as", Trait.SEES_STRIDES | Trait.READS_FIRST_ONLY),
    _float_op("view_as_complex", Trait.SEES_STRIDES | Trait.KEEPS_SMALL),
    _float_op("as_strided as_strided_ resize_ stride is_contiguous", Trait.SEES_STRIDES),
    # New tensors and containers.
    _float_op(
        "zeros_like ones_like empty_like rand_like randn_like new_zeros new_ones new_empty",
        Trait.READS_NO_ELEMENTS | Trait.BOUNDED,
    ),
    _float_op("full_like new_full", Trait.READS_NO_ELEMENTS),
    _float_op("append extend insert _set_item", Trait.STORES | Trait.MOVES),
    _float_op("__getitem__", Trait.MOVES | Trait.GATHERS),
    # Groups of samples.
    Op("first_sample", frozenset({FIRST_SAMPLE}), schemes=()),
    Op("group_result", frozenset({GROUP_RESULT}), schemes=(), traits=Trait.READS_FIRST_ONLY),
)
