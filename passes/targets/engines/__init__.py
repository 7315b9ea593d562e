"""Targets made of ``quantized::`` ops, for one of torch's engines or for all of them.

Each module here takes the set of engines under which the result must be right, and gives kernels
that avoid the faults of every one.
"""

import platform
from dataclasses import replace
from functools import partial

from ...backend import embeddings
from ...backend.reference_target import RELU
from ...backend.target import Target
from ...ops import quantized_ops
from ...ops.traits import Trait
from ..rewrites.grow_caches import grow_caches
from ..rewrites.transposed import rewrite_transposed_convolutions
from . import convolutions, elementwise, layers, onednn_fusions, other_engines, spatial
from .slow_paths import costs_of

ENGINES = ("x86", "fbgemm", "onednn", "qnnpack")

# Torch has a form with ReLU of each kernel for these. What users register later adds none.
_TAKE_RELU = {op_def.name for op_def in quantized_ops.OP_DEFS if op_def.has(Trait.FUSES_RELU)}


def engine_target(name: str, on_arm: bool = True) -> Target:
    """The target for the engine ``name``, or for ``portable``, which covers Arm CPUs too if ``on_arm``."""
    # x86 hands each op to fbgemm or to oneDNN, depending on the CPU.
    engines = frozenset({"portable": ENGINES, "x86": ("fbgemm", "onednn")}.get(name, (name,)))
    is_arm = platform.machine().lower() in ("aarch64", "arm64")
    if (name == "portable" and on_arm) or (name == "onednn" and is_arm):
        engines |= {layers.ONEDNN_ON_ARM}
    kernels = {
        **embeddings.kernels(engines),
        **elementwise.kernels(engines),
        **spatial.kernels(engines),
        **convolutions.kernels(name, engines),
        **layers.kernels(name, engines),
    }
    kernels |= {key: replace(kernel, tails=RELU) for key, kernel in kernels.items() if key[0] in _TAKE_RELU}
    if name == "onednn":
        kernels |= onednn_fusions.fused(kernels)
    if name != "portable" or not on_arm:
        kernels = {key: other_engines.guarded(name, engines, key, each) for key, each in kernels.items()}
    keep = convolutions.has_transposed_kernel if name == "qnnpack" else None
    return Target(
        name,
        kernels,
        engine=None if name == "portable" else name,
        symmetric_weights=name in ("onednn", "portable"),
        costs=costs_of(engines),
        saturates=name != "qnnpack",
        before_planning=[partial(rewrite_transposed_convolutions, keep=keep)],
        after_lowering=[*([onednn_fusions.reuse_dead_residuals] if name == "onednn" else []), grow_caches],
    )
