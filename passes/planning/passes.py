from ..backend.target import Target
from ..errors import ConfigError
from ..program import Program
from .float_kernels import plan_float_kernels
from .fuse import fuse_for_target
from .planner import make_plan


def target_of(program: Program) -> Target:
    if program.target is None:
        raise ConfigError("This pass needs a target. Set program.target first.")
    return program.target


def legalize(program: Program) -> bool:
    """Reshape the float graph into forms that the target has good kernels for."""
    changed = any([rewrite(program) for rewrite in target_of(program).before_planning])
    changed |= fuse_for_target(program)
    program.name_nodes()
    return changed


def plan(program: Program) -> bool:
    """Decide each op's scheme, fusion group and qparams, or the reason that it stays float."""
    program.plan = make_plan(program, target_of(program))
    plan_float_kernels(program, target_of(program), program.plan)
    for decision in program.plan.quantized():
        for follower in decision.fused:
            program.requests.setdefault(follower, program.requests[decision.name])
    return True
