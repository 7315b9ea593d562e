"""Every pass, and the order in which they run."""

from .bridge import native
from .runner import register_pass
from .transforms.canonicalize import canonicalize
from .transforms.dead_code import remove_dead_code
from .transforms.fold_batch_norm import fold_batch_norm
from .transforms.freeze import fold_constants, freeze
from .transforms.functionalize import functionalize
from .transforms.layout import preserve_layout
from .transforms.lower import lower
from .transforms.observe import insert_observers
from .transforms.plan import legalize, plan
from .transforms.quantize_weights import quantize_weights
from .transforms.reference import insert_quantization
from .transforms.shadow import shadow

for _python_pass in (
    freeze,
    fold_constants,
    remove_dead_code,
    functionalize,
    canonicalize,
    fold_batch_norm,
    insert_observers,
    legalize,
    plan,
    quantize_weights,
    preserve_layout,
    insert_quantization,
    lower,
    shadow,
):
    register_pass(_python_pass)
for _native_pass in (native.cancel_requantization, native.fuse_relu, native.remove_copies):
    register_pass(_native_pass, native=True)

# Leaves the float results as they were, in the simplest graph.
SIMPLIFY = ("freeze", "canonicalize", "fold_batch_norm", "fold_constants")
# Calibration may have shown more batch norms to be foldable.
PLAN = ("fold_batch_norm", "legalize", "plan")
REFERENCE = ("quantize_weights", "preserve_layout", "insert_quantization")
NATIVE = ("cancel_requantization", "fuse_relu", "remove_copies")
