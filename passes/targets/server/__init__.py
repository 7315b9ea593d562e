"""The fastest stock kernels on x86-64: oneDNN's, on plain ``uint8`` tensors.

Only ops that gain from 8 bits have kernels here. The rest run in float, which costs little,
because oneDNN can give float results at no charge.
"""

import platform

from ...backend import embeddings
from ...backend.costs import Costs, Grouping
from ...backend.deployment import THIS_TORCH, Runtime
from ...backend.target import Target
from ...errors import ConfigError
from ...ir import signatures
from ...quant.precision import Scheme
from ..engines import engine_target
from ..engines.slow_paths import onednn_slow_path
from ..rewrites.group_heads import group_heads
from ..rewrites.grow_caches import grow_caches
from ..rewrites.merge_linears import merge_linears
from ..rewrites.reuse_memory import reuse_memory
from ..rewrites.share_ranges import share_concatenated_ranges
from ..rewrites.simplify_masks import simplify_masks
from ..rewrites.simplify_sizes import simplify_sizes
from . import conversions, convolution, linear, matmul, movement, onednn, per_sample, residuals

OLDEST_TORCH = (2, 7)
NAMESPACES = ("onednn",)

_BORROWED = ("recurrent", "recurrent_cell")
_GROUPING = Grouping(row_bytes=4 * 2**20, image_bytes=16 * 2**20, spare_rows=40)


def is_available() -> bool:
    return platform.machine().lower() in ("x86_64", "amd64") and bool(
        signatures.find("onednn::qconv_pointwise")
    )


def server_target(runtime: Runtime = THIS_TORCH) -> Target:
    if not is_available():
        raise ConfigError('The server target needs torch with oneDNN on x86-64. Use "portable" or "qnnpack".')
    portable, fbgemm = engine_target("portable", on_arm=False), engine_target("fbgemm")
    borrowed = {
        (name, scheme): kernel
        for (name, scheme), kernel in portable.kernels.items()
        if name in _BORROWED and (runtime.quantized_dtypes or scheme is not Scheme.DYNAMIC)
    }
    # On x86 these are fbgemm's under any engine, and check their own indices.
    borrowed |= embeddings.kernels(frozenset({"fbgemm"}))
    halves = {key: kernel for key, kernel in fbgemm.kernels.items() if key[1] is Scheme.FLOAT16}
    per_tensor = portable.kernels["linear", Scheme.DYNAMIC] if runtime.quantized_dtypes else None
    kernel, oldest = (onednn.SINCE_2_8, (2, 8)) if runtime.has((2, 8)) else (onednn.SINCE_2_7, OLDEST_TORCH)
    layers = {
        **convolution.kernels(kernel),
        **per_sample.kernels(kernel),
        **linear.kernels(kernel, per_tensor),
    }
    return Target(
        "server",
        {**borrowed, **halves, **layers, **movement.kernels()},
        engine="x86",
        call_time=50.0,
        symmetric_weights=True,
        before_planning=[
            *portable.before_planning,
            merge_linears,
            share_concatenated_ranges,
            simplify_sizes,
            simplify_masks,
        ],
        after_lowering=[
            residuals.reuse_residuals,
            reuse_memory,
            matmul.offer_matmul,
            group_heads,
            grow_caches,
        ],
        conversions=(conversions.quantize, conversions.dequantize),
        costs=Costs(slow_path=onednn_slow_path, grouping=_GROUPING),
        namespaces=NAMESPACES,
        oldest_torch=oldest,
        quantized_dtypes=runtime.quantized_dtypes,
    )
