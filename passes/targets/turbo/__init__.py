"""Kernels of our own, from ``csrc/kernels``, on plain ``uint8`` tensors.

A result needs that library at run time, so ``auto`` never picks this target.
"""

from functools import partial

from ...backend.costs import Convolution, Costs, Grouping
from ...backend.deployment import THIS_TORCH, Runtime
from ...backend.target import Target
from ...backend.turbo_library import LIBRARY
from ..rewrites.share_ranges import share_concatenated_ranges
from ..rewrites.simplify_masks import simplify_masks
from ..rewrites.simplify_sizes import simplify_sizes
from ..rewrites.transposed import rewrite_transposed_convolutions
from . import (
    depthwise,
    dynamic_linear,
    excitation,
    layers,
    linear_blocks,
    norms,
    per_sample,
    pointwise,
    preactivation,
    recurrent,
    schemas,
    spatial,
    transformer,
)
from .absorb_views import absorb_views
from .cached_attention import fuse_cached_attention
from .chains import chain_convolutions
from .conversions import absorb_conversions
from .decoder_layers import fuse_decoder_layers
from .join_linears import join_linears
from .layouts import keep_channels_innermost
from .shortlist import shortlist_head
from .tensor_lists import keep_lists_apart
from .window_copies import save_window_copies

# The first version with the stable ABI that the library registers its ops through.
OLDEST_TORCH = (2, 11)
NAMESPACES = (schemas.NAMESPACE,)

_FAMILIES = (layers, per_sample, depthwise, pointwise, spatial, norms, dynamic_linear, transformer, recurrent)

_NR = 16


def _unused_lanes(conv: Convolution) -> float:
    """What a convolution with very few outputs loses, as each pixel takes a whole NR block of them."""
    if conv.groups * conv.outputs >= _NR // 4:
        return 0.0
    return conv.pixels * (0.01 + _NR * conv.inputs * conv.taps / 100e3)


def _float_depthwise(conv: Convolution) -> float:
    return conv.multiply_adds / 40e3 + conv.pixels * conv.groups / 6e3


_COSTS = Costs(
    multiply_adds_per_microsecond=100e3,
    dynamic_call=3.0,
    row_ranges=0.0,
    conversion_call=2.0,
    conversions_per_microsecond=5e3,
    outputs_per_microsecond=5e3,
    sample_ranges=15.0,
    takes_one_sample=True,
    slow_path=_unused_lanes,
    float_depthwise=_float_depthwise,
    grouping=Grouping(row_bytes=4 * 2**20, image_bytes=8 * 2**20, spare_rows=12),
    fewest_channels={"aten::upsample_bilinear2d": 8, "aten::upsample_nearest2d": 4, "aten::avg_pool2d": 4},
)


def turbo_target(runtime: Runtime = THIS_TORCH) -> Target:
    """The target. Its library is neither built nor loaded until a program is lowered."""
    return Target(
        "turbo",
        {key: kernel for family in _FAMILIES for key, kernel in family.kernels().items()},
        symmetric_weights=True,
        saturates=False,
        call_time=3.0,
        conversions=(schemas.quantize, schemas.dequantize),
        before_planning=[
            partial(rewrite_transposed_convolutions, keep=layers.has_transposed_kernel),
            excitation.keep_pooled_rows_flat,
            spatial.note_ranks,
            pointwise.narrow_leaky_ranges,
            share_concatenated_ranges,
            join_linears,
            simplify_sizes,
            simplify_masks,
        ],
        after_lowering=[
            absorb_conversions,
            keep_channels_innermost,
            chain_convolutions,
            absorb_views,
            fuse_cached_attention,
            fuse_decoder_layers,
            shortlist_head,
            save_window_copies,
            keep_lists_apart,
        ],
        costs=_COSTS,
        oldest_torch=OLDEST_TORCH,
        quantized_dtypes=False,
        namespaces=NAMESPACES,
        library=LIBRARY,
        keeps_levels=excitation.is_gated,
        simulates_in_float=True,
        blocks=[excitation.BLOCK, depthwise.BLOCK, preactivation.BLOCK, linear_blocks.BLOCK],
    )
