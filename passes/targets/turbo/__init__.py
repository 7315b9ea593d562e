"""Kernels of our own, from ``csrc/kernels``, on plain ``uint8`` tensors.

A result needs that library at run time, so ``auto`` never picks this target.
"""

from ...backend.costs import Costs
from ...backend.deployment import THIS_TORCH, Runtime
from ...backend.target import Target
from . import calls

# The first version with the stable ABI that the library registers its ops through.
OLDEST_TORCH = (2, 10)
NAMESPACES = (calls.NAMESPACE,)


def turbo_target(runtime: Runtime = THIS_TORCH) -> Target:
    """The target. Its library is neither built nor loaded until a program is lowered."""
    return Target(
        "turbo",
        {},
        symmetric_weights=True,
        saturates=False,
        call_time=3.0,
        conversions=(calls.quantize, calls.dequantize),
        before_planning=[],
        after_lowering=[],
        costs=Costs(),
        oldest_torch=OLDEST_TORCH,
        quantized_dtypes=False,
        namespaces=NAMESPACES,
    )
