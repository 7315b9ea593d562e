"""The entries of the ops that are never quantized, but of which passes know something.

They have no schemes, so no rule, plan or kernel names them. Each holds for all overloads of its ops.
"""

from collections.abc import Callable
from typing import Any

from . import inference
from .definition import Op
from .kinds import aten
from .quantized_ops import ACTIVATION, ARITHMETIC, UPSAMPLING, activation, arithmetic, copy, resampling
from .traits import NO_TRAITS, Trait

_PRODUCT = Trait.MATMUL | Trait.CENTRED


def _op_def_of(names: str, traits: Trait = NO_TRAITS, like: Callable[..., Op] = Op, **rules: Any) -> Op:
    return like(names.split()[0], aten(names), schemes=(), traits=traits, **rules)


OP_DEFS = (
    # Products and norms.
    _op_def_of("matmul bmm", _PRODUCT | Trait.RESETS_LAYOUT, multiply_adds=inference.matmul_work),
    _op_def_of("mm", Trait.RESETS_LAYOUT, multiply_adds=inference.matmul_work),
    _op_def_of("addmm", Trait.RESETS_LAYOUT),
    _op_def_of(
        "scaled_dot_product_attention", _PRODUCT | Trait.BOUNDED, multiply_adds=inference.attention_work
    ),
    _op_def_of("rms_norm", Trait.BOUNDED | Trait.CENTRED),
    # Activations.
    _op_def_of("relu6", ACTIVATION, activation),
    _op_def_of("mish", ACTIVATION | Trait.CURVE, activation),
    _op_def_of("selu celu prelu softplus", Trait.CURVE),
    _op_def_of("softmax", ACTIVATION | Trait.RESETS_LAYOUT | Trait.BOUNDED | Trait.SUMMARIZES, activation),
    _op_def_of("log_softmax", Trait.SUMMARIZES),
    _op_def_of("clamp_min clamp_max clip", Trait.CLAMPS | Trait.KEEPS_SMALL),
    # Arithmetic.
    _op_def_of("sub", ARITHMETIC, arithmetic),
    _op_def_of("div", ARITHMETIC | Trait.KEEPS_UNEVEN_CHANNELS, arithmetic),
    _op_def_of("rsub neg abs pow square sqrt hypot maximum complex", Trait.KEEPS_SMALL),
    _op_def_of("sin cos erf sign atan atan2 one_hot isin", Trait.BOUNDED),
    _op_def_of("log log2 log10", Trait.LOGARITHM | Trait.BOUNDED),
    _op_def_of("log1p logit special_logit atanh", Trait.LOGARITHM),
    _op_def_of("eq ne lt le gt ge logical_not", Trait.BOUNDED | Trait.NOT_DIFFERENTIABLE),
    _op_def_of("isnan isinf isfinite logical_and logical_or logical_xor any all", Trait.NOT_DIFFERENTIABLE),
    # Reductions and searches.
    _op_def_of("sum", Trait.REDUCES | Trait.SUMS),
    _op_def_of("norm linalg_norm linalg_vector_norm", Trait.SUMS),
    _op_def_of("amax amin", Trait.REDUCES),
    _op_def_of("argmax argmin", Trait.RETURNS_INDICES | Trait.REDUCES | Trait.NOT_DIFFERENTIABLE),
    _op_def_of("argsort nonzero", Trait.RETURNS_INDICES | Trait.NOT_DIFFERENTIABLE),
    _op_def_of("argwhere", Trait.RETURNS_INDICES),
    _op_def_of("multinomial bucketize searchsorted", Trait.NOT_DIFFERENTIABLE),
    # Resizing and picking.
    _op_def_of("upsample_bicubic2d", UPSAMPLING, resampling),
    _op_def_of("__interpolate", rank=inference.same_rank),
    _op_def_of("index index_select gather take masked_fill masked_select grid_sampler", Trait.GATHERS),
    _op_def_of("flip roll copy_", Trait.MOVES),
    _op_def_of("dropout", like=copy),
    # Conversions.
    _op_def_of(
        "to",
        Trait.MOVES | Trait.KEEPS_LAYOUT | Trait.READS_FIRST_ONLY,
        rank=inference.same_rank,
        dtype=inference.given_dtype,
    ),
    _op_def_of("quantize_per_tensor dequantize", Trait.KEEPS_LAYOUT, copy, dtype=None),
    _op_def_of("type_as expand_as reshape_as", Trait.READS_FIRST_ONLY),
    _op_def_of("item Float FloatImplicit", Trait.NOT_DIFFERENTIABLE),
    Op("data", frozenset({"prim::data", "prim::tolist"}), schemes=(), traits=Trait.NOT_DIFFERENTIABLE),
    # Strides.
    _op_def_of("view_as", Trait.SEES_STRIDES | Trait.READS_FIRST_ONLY),
    _op_def_of("view_as_complex", Trait.SEES_STRIDES | Trait.KEEPS_SMALL),
    _op_def_of("as_strided as_strided_ resize_ stride is_contiguous", Trait.SEES_STRIDES),
    # New tensors and containers.
    _op_def_of(
        "zeros_like ones_like empty_like rand_like randn_like new_zeros new_ones new_empty",
        Trait.READS_NO_ELEMENTS | Trait.BOUNDED,
    ),
    _op_def_of("full_like new_full", Trait.READS_NO_ELEMENTS),
    _op_def_of("append extend insert _set_item", Trait.STORES | Trait.MOVES),
    _op_def_of("__getitem__", Trait.MOVES | Trait.GATHERS),
)
