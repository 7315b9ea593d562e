"""The planning pass."""

from ..backend.target import Target
from ..errors import ConfigError
from ..program import Program
from .float_kernels import plan_float_kernels
from .groups import plan_blocks
from .matcher import Matcher
from .other_weights import other_weight_bytes
from .planner import make_plan


def target_of(program: Program) -> Target:
    if program.target is None:
        raise ConfigError("This pass needs a target. Set program.target first.")
    return program.target


def plan_around_kernels(program: Program) -> None:
    """Once the quantized ops are settled, give kernels to float ops, and gather blocks."""
    matcher, target = Matcher(program), target_of(program)
    plan_float_kernels(matcher, target, program.plan)
    plan_blocks(matcher, target.blocks, program.plan)


def plan(program: Program) -> bool:
    """Decide each op's scheme, fusion group and qparams, or the reason that it stays float."""
    program.plan = make_plan(program, target_of(program))
    program.plan.other_weight_bytes = other_weight_bytes(program)
    plan_around_kernels(program)
    for decision in program.plan.quantized():
        for follower in decision.fused:
            program.requests.setdefault(follower, program.requests[decision.name])
    return True
