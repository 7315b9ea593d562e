"""Every pass, and the order in which they run."""

from .accuracy.balance import balance_windows
from .accuracy.bias import correct_bias
from .accuracy.clipping import search_ranges
from .accuracy.error_compensation import compensate_rounding
from .accuracy.scaling import equalize_channels, smooth_activations, smooth_rotated_inputs
from .batching.group_loop import loop_over_groups
from .batching.group_samples import group_samples
from .batching.prune_rows import prune_rows
from .bridge import rewrites
from .calibration.observe import insert_observers
from .choosing.choose import (
    apply_cost_model,
    choose_schemes,
    keep_scores_apart,
    narrow_weights,
    protect_gradients,
    protect_inputs,
    protect_ranges,
    rotate_rows,
)
from .choosing.pixel_rows import linearize_pixel_rows
from .choosing.pooled_convolutions import linearize_pooled_convolutions
from .choosing.tied_embeddings import tie_tables
from .choosing.winograd import choose_winograd
from .lowering.guard_gradients import guard_gradients
from .lowering.guard_inputs import guard_inputs
from .lowering.layout import preserve_layout
from .lowering.leftovers import has_leftovers
from .lowering.lower import emit_kernels
from .lowering.quantize_weights import quantize_weights
from .lowering.reference_graph import insert_quantization
from .measure.influence import insert_gains
from .measure.shadow import dequantize_weights, shadow
from .measure.taps import insert_taps
from .planning.composites import fuse_composites, fuse_for_target
from .planning.passes import plan, target_of
from .program import Program
from .program.naming import name_new_ops, rename_ops
from .program.runner import PASSES, Compound, Pass, Rewrite, as_pass, register_pass
from .program.stages import Stage
from .quant.precision import Scheme
from .simplify.canonicalize import respell_ops
from .simplify.dead_code import remove_dead_code
from .simplify.fold_batch_norm import fold_batch_norm
from .simplify.freeze import fold_constants, freeze
from .simplify.functionalize import functionalize
from .simplify.open_attention import spell_out_attention
from .simplify.split_experts import split_experts
from .simplify.split_weights import split_shared_weights
from .targets.engines.onednn_fusions import reuse_dead_residuals
from .targets.rewrites.group_heads import group_heads
from .targets.rewrites.grow_caches import grow_caches
from .targets.rewrites.merge_linears import merge_linears
from .targets.rewrites.reuse_memory import reuse_memory
from .targets.rewrites.share_ranges import share_concatenated_ranges
from .targets.rewrites.simplify_masks import simplify_masks
from .targets.rewrites.simplify_sizes import simplify_sizes
from .targets.rewrites.transposed import rewrite_transposed_convolutions
from .targets.server.matmul import offer_matmul
from .targets.server.residuals import reuse_residuals
from .targets.turbo.absorb_views import absorb_views
from .targets.turbo.cached_attention import fuse_cached_attention
from .targets.turbo.chains import chain_convolutions
from .targets.turbo.conversions import absorb_conversions
from .targets.turbo.decoder_layers import fuse_decoder_layers
from .targets.turbo.excitation import keep_pooled_rows_flat
from .targets.turbo.join_linears import join_linears
from .targets.turbo.layouts import keep_channels_innermost
from .targets.turbo.pointwise import narrow_leaky_ranges
from .targets.turbo.shortlist import shortlist_head
from .targets.turbo.spatial import note_ranks
from .targets.turbo.tensor_lists import keep_lists_apart
from .targets.turbo.window_copies import save_window_copies
from .training.adopt import QatConversion


@Compound
def canonicalize(program: Program) -> list[Rewrite]:
    """Rewrite each op to its one spelling, and in-place ops to pure ones where that is safe."""
    return [spell_out_attention, split_experts, respell_ops, split_shared_weights, rename_ops]


@Compound
def legalize(program: Program) -> list[Rewrite]:
    """Reshape the float graph into forms that the target has good kernels for."""
    return [*target_of(program).before_planning, fuse_for_target, name_new_ops]


@Compound
def lower(program: Program) -> list[Rewrite]:
    """Emit the target's kernels, with weights packed ahead of time, and let the target tidy up."""
    target = target_of(program)
    if not target.lowers or not (program.plan.quantized() or program.plan.with_float_kernels()):
        return []
    return [emit_kernels, *target.after_lowering, remove_replaced_ops]


def remove_replaced_ops(program: Program) -> bool:
    """Remove what the kernels, and the target's tidying, have left unused."""
    # This has its own name, so that a user's pass after remove_dead_code never sees a lowered graph.
    return remove_dead_code(program)


def _register(*functions: Rewrite, needs: Stage | None = None) -> list[str]:
    return [register_pass(function, needs=needs).name for function in functions]


_register(freeze, fold_constants, remove_dead_code, functionalize, canonicalize, fold_batch_norm)
_register(insert_observers, linearize_pooled_convolutions, search_ranges, choose_schemes)
_register(protect_gradients, protect_ranges, linearize_pixel_rows, keep_scores_apart, protect_inputs)
_register(apply_cost_model, choose_winograd, tie_tables, rotate_rows, narrow_weights, smooth_rotated_inputs)
_register(equalize_channels, smooth_activations, fuse_composites, legalize, plan)
_register(quantize_weights, balance_windows, compensate_rounding, correct_bias, needs=Stage.PLANNED)
_register(prune_rows, group_samples, needs=Stage.PLANNED)
_register(preserve_layout, guard_gradients, guard_inputs, needs=Stage.PLANNED)
_register(insert_quantization, needs=Stage.WEIGHTS_QUANTIZED)
_register(lower, needs=Stage.REFERENCE)
_register(loop_over_groups)
_register(shadow, needs=Stage.PLANNED)
for _native_pass in (rewrites.cancel_requantization, rewrites.fuse_relu, rewrites.remove_copies):
    register_pass(_native_pass, native=True)

# The sequences hold these as functions, so a user's pass may take one's name and change nothing.
PARTS = (
    *_register(spell_out_attention, split_experts, respell_ops, split_shared_weights, rename_ops),
    *_register(
        rewrite_transposed_convolutions, merge_linears, share_concatenated_ranges, needs=Stage.UNPLANNED
    ),
    *_register(keep_pooled_rows_flat, note_ranks, narrow_leaky_ranges, needs=Stage.UNPLANNED),
    *_register(join_linears, simplify_sizes, simplify_masks, fuse_for_target, needs=Stage.UNPLANNED),
    *_register(name_new_ops),
    *_register(emit_kernels, needs=Stage.REFERENCE),
    *_register(reuse_residuals, reuse_dead_residuals, reuse_memory, offer_matmul, needs=Stage.LOWERED),
    *_register(group_heads, grow_caches, remove_replaced_ops, needs=Stage.LOWERED),
    *_register(fuse_cached_attention, fuse_decoder_layers, shortlist_head, needs=Stage.LOWERED),
    *_register(absorb_views, save_window_copies, keep_lists_apart, needs=Stage.LOWERED),
    *_register(absorb_conversions, keep_channels_innermost, chain_convolutions, needs=Stage.LOWERED),
    *_register(insert_taps, insert_gains, needs=Stage.PLANNED),
)

# Leaves the float results as they were, in the simplest graph.
SIMPLIFY = ("freeze", "canonicalize", "fold_batch_norm", "fold_constants")
OBSERVE = ("insert_observers",)
# Calibration may have shown more batch norms to be foldable.
CHOOSE = (
    "fold_batch_norm",
    "linearize_pooled_convolutions",
    "search_ranges",
    "choose_schemes",
    "protect_gradients",
    "protect_ranges",
    "linearize_pixel_rows",
    "keep_scores_apart",
    "protect_inputs",
    "apply_cost_model",
    "choose_winograd",
    "tie_tables",
    "rotate_rows",
    "narrow_weights",
)
PLAN = ("equalize_channels", "smooth_activations", "legalize", "smooth_rotated_inputs", "plan")
WEIGHTS = ("quantize_weights", "balance_windows", "compensate_rounding", "correct_bias")
_GRAPH = ("preserve_layout", "guard_gradients", "guard_inputs", "insert_quantization")
REFERENCE = (*WEIGHTS, *_GRAPH)
LOWER = ("lower",)
# As REFERENCE and LOWER, but the result computes only the rows that are read, and a batch in groups.
BATCHED = (*WEIGHTS, "prune_rows", "group_samples", *_GRAPH, *LOWER, "loop_over_groups")
NATIVE = ("cancel_requantization", "fuse_relu", "remove_copies")

# Those that a user may skip.
OPTIONAL = (
    "search_ranges",
    "protect_ranges",
    "keep_scores_apart",
    "protect_inputs",
    "choose_winograd",
    "rotate_rows",
    "equalize_channels",
    "smooth_activations",
    "smooth_rotated_inputs",
    "balance_windows",
    "correct_bias",
    "compensate_rounding",
    "prune_rows",
    "group_samples",
)

# Each of the following turns a planned program into one to measure, for validation and reports.
# The float graph as the passes have rewritten it.
REWRITTEN_FLOAT = ("preserve_layout",)
# The arithmetic of the result, without what hides its layout and guards its gradients.
SIMULATED = (*WEIGHTS, "insert_quantization", as_pass(dequantize_weights))
# Only lowering knows which kernel an op gets.
DRY_RUN = BATCHED
# The error of each op on exact inputs.
OWN_ERRORS = ("shadow", *SIMULATED)
# The sensitivity of the outputs to each op's quantization.
INFLUENCES = (as_pass(insert_gains), *SIMULATED)
# How far each kernel differs from the reference graph.
KERNEL_ERRORS = (*REFERENCE, "shadow", *LOWER, as_pass(dequantize_weights))
# The tensors around each op, in float and after all earlier quantization.
EXACT_TENSORS = (as_pass(insert_taps),)
QUANTIZED_TENSORS = (*EXACT_TENSORS, *SIMULATED)


def as_trained(simulates_all: bool) -> list[str | Pass]:
    """The passes that simplify and plan one program with fake-quantizers; see ``QatConversion``."""
    conversion = QatConversion(simulates_all)
    return [
        as_pass(conversion.fold_fake_quantizers),
        "freeze",
        "canonicalize",
        as_pass(conversion.stand_in_for_roundings),
        "functionalize",
        "fold_batch_norm",
        as_pass(conversion.adopt_learned_scales),
        "legalize",
        as_pass(conversion.plan_as_trained),
    ]


def native_passes(lowered: Program, always: bool) -> list[Pass]:
    """The C++ passes for a lowered program. Unless ``always``, there are none if none can fire."""
    # With no passes to run, the extension is neither built nor loaded.
    if not (always or has_leftovers(lowered)):
        return []
    plan = lowered.plan
    relus = [d for d in plan.decisions.values() if d.kind in ("aten::relu", "aten::relu_")]
    # fuse_relu must not fuse a ReLU that the plan leaves in float.
    keeps_a_relu = bool(plan.quantized()) and any(relu.scheme is Scheme.FLOAT for relu in relus)
    return [PASSES[name] for name in NATIVE if name != "fuse_relu" or not keeps_a_relu]
