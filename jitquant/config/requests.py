"""Turns what the user configured into one request per op."""

from collections.abc import Sequence
from dataclasses import replace

from ..observers import HistogramObserver
from ..passes import Program
from ..passes.calibration.recorders import script
from ..passes.choosing.automatic import automatic_requests
from ..passes.errors import ConfigError
from ..passes.ir import Node
from ..passes.notices import notify
from ..passes.ops import channel_axes, table
from ..passes.ops.traits import Trait
from ..passes.planning.passes import target_of
from ..passes.quant.formats import FITTED_INT4
from ..passes.quant.request import Origin, Request, Scheme, weight_only_format
from . import Rule
from .forms import StockRule
from .qconfigs import to_request
from .rules import PER_ROW_SCHEMES, Catalog, is_qconfig

_FLOAT = Request(Scheme.FLOAT, origin=Origin.RULE, reason="the configuration leaves it in float")


def request_automatically(program: Program, calibrated: bool, rules: Sequence[Rule] = ()) -> None:
    """For ``quantize``: ops that no rule selects are automatic, and a mistaken rule is an error."""
    chosen, complaints = choose_rules(program, rules)
    if complaints:
        raise ConfigError("\n".join(complaints))
    automatic = _automatic(program, calibrated)
    program.requests.update(automatic)
    _request(program, chosen, calibrated, dynamic=False)
    for name, request in automatic.items():
        if not program.requests[name].literal:
            program.requests[name] = replace(program.requests[name], activation=request.activation)


def request_by_rules(program: Program, rules: Sequence[Rule], dynamic: bool) -> None:
    """For the drop-in functions: ops that no rule selects stay float, and a mistaken rule warns."""
    chosen, complaints = choose_rules(program, rules)
    for complaint in complaints:
        notify(complaint)
    _request(program, chosen, not dynamic, dynamic)


def choose_rules(program: Program, rules: Sequence[Rule]) -> tuple[dict[Node, Rule], list[str]]:
    """The last rule to select each op, and what is wrong with the rules that select none."""
    catalog, chosen, complaints = Catalog(program), {}, []
    for rule in rules:
        selected = catalog.select(rule)
        chosen.update(dict.fromkeys(selected, rule))
        if not selected and not isinstance(rule, StockRule) and (complaint := catalog.complaint(rule)):
            complaints.append(complaint)
    return chosen, complaints


def _automatic(program: Program, calibrated: bool) -> dict[str, Request]:
    return automatic_requests(program, script(HistogramObserver()) if calibrated else None)


def _request(program: Program, chosen: dict[Node, Rule], calibrated: bool, dynamic: bool) -> None:
    named = any(isinstance(rule.use, str) for rule in chosen.values())
    automatic = _automatic(program, calibrated) if named else {}
    qconfigs = {id(rule.use): rule.use for rule in chosen.values() if is_qconfig(rule.use)}
    literal = {key: to_request(qconfig, dynamic) for key, qconfig in qconfigs.items()}
    for node, rule in chosen.items():
        if rule.use is None:
            request = _FLOAT
        elif id(rule.use) in literal:
            request = literal[id(rule.use)]
        elif node.name in automatic:
            request = _by_name(rule, automatic[node.name], node)
        else:
            continue
        if request.scheme is Scheme.STATIC and not calibrated:
            raise ConfigError(
                f"{rule} asks for static quantization, which needs calibration data. Give some, or ask "
                'for "dynamic".'
            )
        program.requests[node.name] = request


def _by_name(rule: Rule, automatic: Request, node: Node) -> Request:
    if rule.use == "auto":
        return automatic
    # An embedding table has one 8-bit form, whatever the layers around it use.
    if rule.use == "weight-only" or (automatic.scheme is Scheme.WEIGHT_ONLY and rule.use != "float16"):
        return Request(Scheme.WEIGHT_ONLY, weight_format=weight_only_format(rule.bits), origin=Origin.RULE)
    if rule.use == "static":
        return replace(automatic, scheme=Scheme.STATIC, origin=Origin.RULE, reason="")
    per_row = rule.use in PER_ROW_SCHEMES
    return Request(
        Scheme.DYNAMIC if per_row else Scheme(rule.use),
        per_row=per_row,
        weight_format=FITTED_INT4 if rule.bits == 4 and channel_axes.is_linear(node) else None,
        origin=Origin.RULE,
        # A convolution on one pixel will become a linear layer.
        rotated=rule.use == "dynamic-rotated" and channel_axes.is_plain_layer(node),
        spares_convolutions=per_row and rule.use != "dynamic-per-sample",
    )


def scheme_name(scheme: Scheme, per_row: bool, rotated: bool, per_sample: bool) -> str | None:
    """What a rule uses to ask for this. ``per_sample`` is for a convolution."""
    if scheme is Scheme.FLOAT:
        return None
    if not per_row:
        return str(scheme)
    if per_sample:
        return "dynamic-per-sample"
    return "dynamic-rotated" if rotated else "dynamic-per-row"


def rules_for(program: Program) -> list[Rule]:
    """Rules that pin each layer to the scheme that it now has."""
    rules = []
    for node in program.walk():
        request, entry = program.requests.get(node.name), table.lookup(node)
        if request and entry and entry.weights and not request.literal and not entry.refusal(node):
            lacks_static = request.scheme is Scheme.STATIC and Scheme.STATIC not in entry.schemes
            scheme = entry.schemes[0] if lacks_static else request.scheme
            # A kernel that takes rows rotates them unasked.
            rotated = request.rotated and not target_of(program).takes_rows(entry.name, scheme)
            per_sample = request.per_sample and entry.has(Trait.RANGES_SAMPLES)
            use = scheme_name(scheme, request.per_row, rotated, per_sample)
            # No rule asks for a float path beside a static layer. It is chosen again.
            use = "auto" if channel_axes.falls_back(node, request) else use
            rules.append(Rule(use, name=node.name, bits=request.bits))
    return rules
