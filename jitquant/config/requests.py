"""Turns what the user configured into one request per op."""

from collections.abc import Sequence
from dataclasses import replace

from ..observers import HistogramObserver
from ..passes import Program
from ..passes.choosing.choose import initial_requests
from ..passes.errors import ConfigError
from ..passes.ir import Node
from ..passes.notices import notify
from ..passes.ops import channel_axes, table
from ..passes.planning.float_kernels import float_kernel
from ..passes.planning.passes import target_of
from ..passes.quant.formats import SEARCHED_INT4
from ..passes.quant.precision import Precision, Scheme
from ..passes.quant.request import Origin, Request, weight_only_format
from ..passes.reasons import NO_REASON, Reason
from ..passes.torchscript import script
from . import Rule
from .forms import OptionalRule
from .qconfigs import to_request
from .rules import Catalog, is_qconfig

_FLOAT = Request(Precision.FLOAT, origin=Origin.RULE, reason=Reason("the configuration leaves it in float"))


def request_automatically(program: Program, calibrated: bool, rules: Sequence[Rule] = ()) -> None:
    """For ``quantize``: ops that no rule selects are automatic, and a mistaken rule is an error."""
    chosen, messages = choose_rules(program, rules)
    if messages:
        raise ConfigError("\n".join(messages))
    automatic = _automatic(program, calibrated)
    program.requests.update(automatic)
    _request(program, chosen, calibrated, dynamic=False)
    for name, request in automatic.items():
        if not program.requests[name].from_qconfig:
            program.requests[name] = replace(program.requests[name], activation=request.activation)


def request_by_rules(program: Program, rules: Sequence[Rule], dynamic: bool) -> None:
    """For the drop-in functions: ops that no rule selects stay float, and a mistaken rule warns."""
    chosen, messages = choose_rules(program, rules)
    for message in messages:
        notify(message)
    _request(program, chosen, not dynamic, dynamic)


def choose_rules(program: Program, rules: Sequence[Rule]) -> tuple[dict[Node, Rule], list[str]]:
    """The last rule to select each op, and an error message for each rule that selects none."""
    catalog, chosen, messages = Catalog(program), {}, []
    for rule in rules:
        selected = catalog.select(rule)
        chosen.update(dict.fromkeys(selected, rule))
        if not selected and not isinstance(rule, OptionalRule) and (message := catalog.why_unmatched(rule)):
            messages.append(message)
    return chosen, messages


def _automatic(program: Program, calibrated: bool) -> dict[str, Request]:
    return initial_requests(program, script(HistogramObserver()) if calibrated else None)


def _request(program: Program, chosen: dict[Node, Rule], calibrated: bool, dynamic: bool) -> None:
    named = any(isinstance(rule.use, str) for rule in chosen.values())
    automatic = _automatic(program, calibrated) if named else {}
    qconfigs = {id(rule.use): rule.use for rule in chosen.values() if is_qconfig(rule.use)}
    by_qconfig = {key: to_request(qconfig, dynamic) for key, qconfig in qconfigs.items()}
    for node, rule in chosen.items():
        if rule.use is None:
            request = _FLOAT
        elif id(rule.use) in by_qconfig:
            request = by_qconfig[id(rule.use)]
        elif node.name in automatic:
            request = _named_request(rule, automatic[node.name], node)
        else:
            continue
        if request.scheme is Scheme.STATIC and not calibrated:
            raise ConfigError(
                f"{rule} asks for static quantization, which needs calibration data. Give some, or ask "
                'for "dynamic".'
            )
        program.requests[node.name] = request


def _named_request(rule: Rule, automatic: Request, node: Node) -> Request:
    if rule.use == "auto":
        return automatic
    if rule.use == "float":
        return replace(_FLOAT, origin=Origin.FLOAT_RULE)
    # An embedding can only be weight-only, whatever the layers around it use.
    if rule.use == "weight-only" or (automatic.scheme is Scheme.WEIGHT_ONLY and rule.use != "float16"):
        return Request(Precision.WEIGHT_ONLY, weight_format=weight_only_format(rule.bits), origin=Origin.RULE)
    precision = Precision(rule.use)
    if precision.scheme is Scheme.STATIC:
        return replace(automatic, precision=precision, origin=Origin.RULE, reason=NO_REASON)
    # A later pass may turn a convolution into a linear layer, so convolutions keep the rotation.
    if precision is Precision.ROTATED and not channel_axes.is_plain_layer(node):
        precision = Precision.PER_ROW
    weight_format = SEARCHED_INT4 if rule.bits == 4 and channel_axes.is_linear(node) else None
    return Request(precision, weight_format=weight_format, origin=Origin.RULE)


def rule_name(precision: Precision) -> str | None:
    """The ``use`` of a rule for this precision. No rule names a float fallback, so "auto" picks it again."""
    names = {
        Precision.FLOAT: None,
        Precision.STATIC_WITH_FALLBACK: "auto",
        Precision.WEIGHT_ONLY_ROTATED: "weight-only",
    }
    return names.get(precision, precision.value)


def rules_for(program: Program) -> list[Rule]:
    """Rules that fix each layer at the precision that it now has."""
    rules, target = [], target_of(program)
    for node in program.walk():
        request, op_def = program.requests.get(node.name), table.lookup(node)
        if request and op_def and op_def.weights and not request.from_qconfig and not op_def.refusal(node):
            precision = request.precision
            if request.scheme is Scheme.STATIC and Scheme.STATIC not in op_def.schemes:
                precision = Precision(op_def.schemes[0])
            elif precision is Precision.ROTATED and target.takes_rows(op_def.name, Scheme.DYNAMIC):
                # This kernel always rotates. A recipe that asked for rotation would slow other targets down.
                precision = Precision.PER_ROW
            may_fuse = (
                precision is Precision.FLOAT and not request.is_left_alone and float_kernel(target, node)
            )
            rules.append(
                Rule("float" if may_fuse else rule_name(precision), name=node.name, bits=request.bits)
            )
    return rules
