"""The entries of the ops that are never quantized, but of which passes know something.

They have no schemes, so no rule, plan or kernel names them. Each holds for all overloads of its ops.
"""

from collections.abc import Callable
from typing import Any

from . import inference
from .entry import Op
from .kinds import aten
from .quantized_ops import ACTIVATION, ARITHMETIC, UPSAMPLING, activation, arithmetic, copy, resampling
from .traits import NO_TRAITS, Trait

_PRODUCT = Trait.PRODUCT | Trait.CENTRED


def _entry(names: str, traits: Trait = NO_TRAITS, like: Callable[..., Op] = Op, **rules: Any) -> Op:
    return like(names.split()[0], aten(names), schemes=(), traits=traits, **rules)


ENTRIES = (
    # Products and norms.
    _entry("matmul bmm", _PRODUCT | Trait.RESETS_LAYOUT, multiply_adds=inference.product_work),
    _entry("mm", Trait.RESETS_LAYOUT, multiply_adds=inference.product_work),
    _entry("addmm", Trait.RESETS_LAYOUT),
    _entry("scaled_dot_product_attention", _PRODUCT | Trait.BOUNDED, multiply_adds=inference.attention_work),
    _entry("rms_norm", Trait.BOUNDED | Trait.CENTRED),
    # Activations.
    _entry("relu6", ACTIVATION, activation),
    _entry("mish", ACTIVATION | Trait.CURVE, activation),
    _entry("selu celu prelu softplus", Trait.CURVE),
    _entry("softmax", ACTIVATION | Trait.RESETS_LAYOUT | Trait.BOUNDED | Trait.SUMMARIZES, activation),
    _entry("log_softmax", Trait.SUMMARIZES),
    _entry("clamp_min clamp_max clip", Trait.CLAMPS | Trait.KEEPS_SMALL),
    # Arithmetic.
    _entry("sub", ARITHMETIC, arithmetic),
    _entry("div", ARITHMETIC | Trait.KEEPS_UNEVEN_CHANNELS, arithmetic),
    _entry("rsub neg abs pow square sqrt hypot maximum complex", Trait.KEEPS_SMALL),
    _entry("sin cos erf sign atan atan2 one_hot isin", Trait.BOUNDED),
    _entry("log log2 log10", Trait.LOGARITHM | Trait.BOUNDED),
    _entry("log1p logit special_logit atanh", Trait.LOGARITHM),
    _entry("eq ne lt le gt ge logical_not", Trait.BOUNDED | Trait.HAS_NO_SLOPE),
    _entry("isnan isinf isfinite logical_and logical_or logical_xor any all", Trait.HAS_NO_SLOPE),
    # Reductions and searches.
    _entry("sum", Trait.REDUCES | Trait.SUMS),
    _entry("norm linalg_norm linalg_vector_norm", Trait.SUMS),
    _entry("amax amin", Trait.REDUCES),
    _entry("argmax argmin", Trait.GIVES_POSITIONS | Trait.REDUCES | Trait.HAS_NO_SLOPE),
    _entry("argsort nonzero", Trait.GIVES_POSITIONS | Trait.HAS_NO_SLOPE),
    _entry("argwhere", Trait.GIVES_POSITIONS),
    _entry("multinomial bucketize searchsorted", Trait.HAS_NO_SLOPE),
    # Resizing and picking.
    _entry("upsample_bicubic2d", UPSAMPLING, resampling),
    _entry("__interpolate", rank=inference.same_rank),
    _entry("index index_select gather take masked_fill masked_select grid_sampler", Trait.GATHERS),
    _entry("flip roll copy_", Trait.MOVES),
    _entry("dropout", like=copy),
    # Conversions.
    _entry(
        "to",
        Trait.MOVES | Trait.KEEPS_LAYOUT | Trait.READS_FIRST_ONLY,
        rank=inference.same_rank,
        dtype=inference.given_dtype,
    ),
    _entry("quantize_per_tensor dequantize", Trait.KEEPS_LAYOUT, copy, dtype=None),
    _entry("type_as expand_as reshape_as", Trait.READS_FIRST_ONLY),
    _entry("item Float FloatImplicit", Trait.HAS_NO_SLOPE),
    Op("data", frozenset({"prim::data", "prim::tolist"}), schemes=(), traits=Trait.HAS_NO_SLOPE),
    # Strides.
    _entry("view_as", Trait.SEES_STRIDES | Trait.READS_FIRST_ONLY),
    _entry("view_as_complex", Trait.SEES_STRIDES | Trait.KEEPS_SMALL),
    _entry("as_strided as_strided_ resize_ stride is_contiguous", Trait.SEES_STRIDES),
    # New tensors and containers.
    _entry(
        "zeros_like ones_like empty_like rand_like randn_like new_zeros new_ones new_empty",
        Trait.READS_NO_ELEMENTS | Trait.BOUNDED,
    ),
    _entry("full_like new_full", Trait.READS_NO_ELEMENTS),
    _entry("append extend insert _set_item", Trait.STORES | Trait.MOVES),
    _entry("__getitem__", Trait.MOVES | Trait.GATHERS),
)
