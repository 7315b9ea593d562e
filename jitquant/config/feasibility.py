"""Checks the requests against what the target can run, before any time goes into calibration."""

from collections import defaultdict
from collections.abc import Iterator

from torch.jit import ScriptModule

from ..passes import Program
from ..passes.backend.target import Candidate, Target
from ..passes.errors import ConfigError
from ..passes.ir import Node
from ..passes.notices import notify
from ..passes.ops import table
from ..passes.ops.definition import Op
from ..passes.quant import observer_traits
from ..passes.quant.formats import SEARCHED_INT4
from ..passes.quant.precision import Scheme
from ..passes.quant.request import Request
from .qconfigs import check_has_qparams


def check_requests(program: Program, target: Target) -> None:
    """Refuse requests that the target cannot come close to, and warn of those that it will adapt."""
    notices: dict[str, list[str]] = defaultdict(list)
    for node in program.walk():
        request, op_def = program.requests.get(node.name), table.lookup(node)
        if op_def is None or request is None or request.is_automatic:
            continue
        if op_def.name == "linear" and request.weight_format == SEARCHED_INT4 and target.has_kernels:
            check_linear_bits(target, request.bits, f"The rule for {node.name}")
        if op_def.can_run_at(request.precision) or (request.scheme is Scheme.STATIC and op_def.weights):
            try:
                for notice in _adaptations(node, op_def, request, target):
                    notices[notice].append(node.name)
            except ConfigError as error:
                raise ConfigError(f"The qconfig for {node.name} cannot be used. {error}") from None
    for notice, names in notices.items():
        notify(f"{notice} This concerns {len(names)} op(s), such as {names[0]}.")


def check_linear_bits(target: Target, bits: int, asked_by: str) -> None:
    """Refuse a target that has no kernel for linear layers with weights of this bit width."""
    if target.format_with(bits, "linear", Scheme.DYNAMIC) is None:
        raise ConfigError(
            f"{asked_by} needs a kernel for linear layers with {bits}-bit weights, and the {target.name} "
            'target has none. Use target="turbo".'
        )


def _adaptations(node: Node, op_def: Op, request: Request, target: Target) -> Iterator[str]:
    scheme = request.scheme
    if request.activation is not None and scheme in op_def.schemes and op_def.derive is None:
        check_has_qparams(request.activation, "activation")
        if target.has_kernels and observer_traits.channel_axis(request.activation) is not None:
            raise ConfigError(
                f"The {target.name} target's kernels take one scale per activation tensor, not a "
                'per-channel observer. Only target="reference" has per-channel activations.'
            )
        if target.lowers and observer_traits.is_signed(request.activation):
            yield f"The {target.name} target takes unsigned activations, so qint8 is shifted to quint8."
    has_integer_weights = scheme in (Scheme.STATIC, Scheme.DYNAMIC) and not op_def.is_embedding
    if request.weight is not None and op_def.weights and has_integer_weights:
        check_has_qparams(request.weight, "weight")
        _check_weight_axis(node, op_def, request, target)
        limits = target.weight_limits(op_def.name, scheme)
        if limits.ranges_can_saturate(_qvalue_count(request.activation), _qvalue_count(request.weight)):
            yield (
                "Full 8-bit activations times full 8-bit weights can saturate on x86 CPUs without VNNI, "
                "and give wrong results. Use reduce_range=True in one of the two observers."
            )
        if limits.symmetric and observer_traits.is_affine(request.weight):
            raise ConfigError(
                f"The {target.name} target's kernels take only weights with a symmetric qscheme."
            )
    if scheme is not Scheme.STATIC and not op_def.refusal(node):
        if reason := _why_unsupported(node, op_def, request, target):
            yield f"The {target.name} target cannot run {scheme} here, so it stays float: {reason}."


def _qvalue_count(observer: ScriptModule | None) -> int:
    low, high = getattr(observer, "quant_min", None), getattr(observer, "quant_max", None)
    return 0 if low is None or high is None else int(high - low + 1)


def _check_weight_axis(node: Node, op_def: Op, request: Request, target: Target) -> None:
    if (axis := observer_traits.channel_axis(request.weight)) is None:
        return
    for rank in {matrix.dim() for matrix in op_def.matrices(node)}:
        if not -rank <= axis < rank:
            raise ConfigError(f"Its weight has {rank} axes, so there is no ch_axis {axis}.")
        if target.has_kernels and axis % rank != 0:
            raise ConfigError(
                f"The {target.name} target's kernels take per-channel weight scales on axis 0 only, not "
                f'on axis {axis}. Only target="reference" takes any axis.'
            )


def _why_unsupported(node: Node, op_def: Op, request: Request, target: Target) -> str | None:
    """Why the target refuses a scheme that needs no calibration."""
    kernel = target.kernels.get((op_def.name, request.scheme))
    if kernel is None:
        return "it has no such kernel"
    if op_def.weights and (reason := target.format_refusal(op_def.name, request)):
        return reason
    return kernel.refusal(Candidate(node, request))
