"""Every pass, and the order in which they run."""

from .accuracy.balance import balance_windows
from .accuracy.bias import correct_bias
from .accuracy.ranges import search_ranges
from .accuracy.rounding import compensate_rounding
from .accuracy.scaling import equalize_channels, smooth_activations
from .bridge import rewrites
from .calibration.observe import insert_observers
from .choosing.cost_model import apply_cost_model
from .choosing.pooled_convolutions import linearize_pooled_convolutions
from .choosing.protect import keep_scores_apart, protect_gradients, protect_ranges
from .choosing.schemes import choose_schemes
from .lowering.guard_gradients import guard_gradients
from .lowering.layout import preserve_layout
from .lowering.lower import lower
from .lowering.reference_graph import insert_quantization
from .lowering.round_weights import quantize_weights
from .measure.shadow import shadow
from .planning.fuse import fuse_composites
from .planning.passes import legalize, plan
from .program.runner import register_pass
from .simplify.canonicalize import canonicalize
from .simplify.dead_code import remove_dead_code
from .simplify.fold_batch_norm import fold_batch_norm
from .simplify.freeze import fold_constants, freeze
from .simplify.functionalize import functionalize

for _python_pass in (
    freeze,
    fold_constants,
    remove_dead_code,
    functionalize,
    canonicalize,
    fold_batch_norm,
    insert_observers,
    linearize_pooled_convolutions,
    search_ranges,
    choose_schemes,
    protect_gradients,
    protect_ranges,
    keep_scores_apart,
    apply_cost_model,
    equalize_channels,
    smooth_activations,
    fuse_composites,
    legalize,
    plan,
    quantize_weights,
    balance_windows,
    compensate_rounding,
    correct_bias,
    preserve_layout,
    guard_gradients,
    insert_quantization,
    lower,
    shadow,
):
    register_pass(_python_pass)
for _native_pass in (rewrites.cancel_requantization, rewrites.fuse_relu, rewrites.remove_copies):
    register_pass(_native_pass, native=True)

# Leaves the float results as they were, in the simplest graph.
SIMPLIFY = ("freeze", "canonicalize", "fold_batch_norm", "fold_constants")
# Calibration may have shown more batch norms to be foldable.
CHOOSE = (
    "fold_batch_norm",
    "linearize_pooled_convolutions",
    "search_ranges",
    "choose_schemes",
    "protect_gradients",
    "protect_ranges",
    "keep_scores_apart",
    "apply_cost_model",
)
PLAN = ("equalize_channels", "smooth_activations", "legalize", "plan")
ROUND = ("quantize_weights", "balance_windows", "compensate_rounding", "correct_bias")
REFERENCE = (*ROUND, "preserve_layout", "guard_gradients", "insert_quantization")
OPTIONAL = (
    "search_ranges",
    "protect_ranges",
    "keep_scores_apart",
    "equalize_channels",
    "smooth_activations",
    "balance_windows",
    "correct_bias",
    "compensate_rounding",
)
NATIVE = ("cancel_requantization", "fuse_relu", "remove_copies")
