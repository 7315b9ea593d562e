"""Inserts observers, and takes them out again with what they saw.

    %y = aten::conv2d(%x, ...)        probes.0(%x)
    %z = aten::relu(%y)               %y = aten::conv2d(%x, ...)
                                      ledger(0, %y, %x)
                                      %z = aten::relu(%y)
                                      ledger(1, %z, %y)
                                      probes.1(%z)

``ledger`` is the shape log. Its calls also tie the manifest to the graph: row n describes the op whose result
is passed with index n. That survives saving and loading, which names and node attributes do not.
"""

import contextlib
import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from ..backend.reference_target import REFERENCE
from ..bridge.assembler import Slot, private_state
from ..bridge.source import Source
from ..errors import ModelError
from ..ir import Builder, Constant, Node, Value, constant, origins, types
from ..ir.data import memory_of
from ..notices import notify
from ..ops import table
from ..ops.definition import results
from ..planning.planner import make_plan
from ..program import Program, custom_calls, manifest, placement
from ..program.flatten import flatten
from ..quant import stored
from ..quant.plan import Plan
from ..quant.precision import Precision, Scheme
from ..quant.ranges import ObservedRange, Ranges
from ..quant.request import Request
from ..quant.statistics import Statistics, op_of, operand_key, result_key
from ..simplify.freeze import freeze
from ..torchscript import script
from . import probes
from .aggregates import recorders_of
from .attach import attach_profilers, read_profilers
from .recorders import SCOPE, call_module

_SHAPE_LOG = f"{SCOPE}.ledger"
# The parts of a manifest on which two shards must agree. A shard may lack "gauges" and "products".
_SETUP = ("classes", "custom", "folded", "initial", "profilers", "probes")


def insert_observers(program: Program) -> bool:
    """Make the program record the shapes and ranges that planning needs."""
    # Observe all that could be static, so that one calibration serves any choice of schemes.
    all_static = {
        name: request.at(Precision.STATIC) if request.activation and not request.from_qconfig else request
        for name, request in program.requests.items()
    }
    plan = make_plan(replace(program, requests=all_static), REFERENCE, before_calibration=True)
    nodes = [node for node in program.walk() if node.name and results(node)]
    content = {
        "classes": program.module_classes,
        "custom": program.custom,
        "folded": sorted(program.carried - program.preserved - program.used_state()),
        "initial": _remember_state(program),
        **_store_requests(program, nodes),
    }
    # This analyses the program, and would take each call of a recorder for a write.
    content |= attach_profilers(program, plan)
    _attach_shape_log(program, nodes)
    content["probes"] = _attach_probes(program, plan)
    encoded = manifest.encode(manifest.ModelKind.PREPARED, **content)
    program.state[manifest.ATTRIBUTE] = Slot(encoded, types.STR)
    program.carried |= {path for path in program.state if path.startswith(SCOPE)}
    return True


def movable_module(observed: Program, share_weights: bool = False) -> torch.jit.ScriptModule:
    """The prepared model of a program with observers, which runs on any device that it is moved to."""

    def shape_log_rows(build: Builder) -> Value:
        return build.attribute(build.state(_SHAPE_LOG, observed.state[_SHAPE_LOG].type), "rows", types.TENSOR)

    placement.follow_device(observed, shape_log_rows)
    return observed.to_module(share_weights)


def _remember_state(program: Program) -> list[str]:
    """Keep a copy of the state for the result to start from, as calibration changes it. Give its paths."""
    used = program.used_state()
    changing = memory_of([program.state[path].value for path in used])
    used |= {path for path in program.for_host if memory_of(program.state[path].value) & changing}
    initial = private_state({path: program.state[path] for path in sorted(used)})
    for index, slot in enumerate(initial.values()):
        program.state[f"{SCOPE}.initial.{index}"] = slot
    return list(initial)


@contextlib.contextmanager
def state_kept(prepared: torch.jit.ScriptModule) -> Iterator[None]:
    """Put the model's own state back afterwards, as it may hold a part of the last sample."""
    source, slots = Source(prepared), {}
    for path in manifest.read(prepared)["initial"]:
        home, _, name = path.rpartition(".")
        owner = source.members[home]
        if (type_ := source.attribute_types(owner).get(name)) is not None and types.is_data(type_):
            slots[path] = source.slot(owner, name, type_)
    before = private_state(slots)
    try:
        yield
    finally:
        for path, slot in before.items():
            home, _, name = path.rpartition(".")
            source.members[home].module.setattr(name, slot.value)


def _store_requests(program: Program, nodes: list[Node]) -> dict[str, Any]:
    observers: dict[int, str] = {}
    requests: dict[str, int] = {}

    def keep(observer: torch.jit.ScriptModule) -> str:
        path = observers.setdefault(id(observer), f"{SCOPE}.observers.{len(observers)}")
        program.state[path] = Slot.of_module(observer)
        return path

    def number_of(request: Request | None) -> int | None:
        if request is None:
            return None
        return requests.setdefault(json.dumps(stored.write_request(request, keep)), len(requests))

    ops = [[n.name, n.kind, n.path, n.origin, n.rank, number_of(program.requests.get(n.name))] for n in nodes]
    return {"ops": ops, "requests": [json.loads(text) for text in requests]}


def _attach_shape_log(program: Program, nodes: list[Node]) -> None:
    program.state[_SHAPE_LOG] = Slot.of_module(script(probes.Ledger(len(nodes))))
    for index, node in enumerate(nodes):
        result = results(node)[0]
        first = node.inputs[0] if node.inputs else result
        operand = first if first.is_tensor and not isinstance(first, Constant) else result
        call_module(program, Builder.after(result.node), _SHAPE_LOG, index, result, operand)


def _attach_probes(program: Program, plan: Plan) -> dict[str, str]:
    """Return the probe that covers each operand and result. A shared tensor has one probe."""
    nodes = program.named_nodes()
    prototypes: dict[int, Slot] = {}
    by_tensor: dict[str, str] = {}
    by_key: dict[str, str] = {}

    def attach(tensor_key: str, value: Value, build: Builder, *candidates: str) -> None:
        requests = filter(None, map(program.requests.get, candidates))
        observer = next(request.activation for request in requests if request.activation)
        if id(observer) not in prototypes:
            prototypes[id(observer)] = Slot.of_module(script(probes.probe_for(observer)))
        path = by_tensor[tensor_key] = f"{SCOPE}.probes.{len(by_tensor)}"
        program.state[path] = prototypes[id(observer)]
        call_module(program, build, path, value)

    for decision in plan.decisions.values():
        node = nodes[decision.name]
        op_def = table.lookup(node)
        if decision.scheme is not Scheme.STATIC or op_def is None:
            continue
        for index, (tensor_key, value) in enumerate(
            zip(decision.inputs, op_def.activations(node), strict=True)
        ):
            key = operand_key(decision.name, index)
            # A result whose qparams are derived is not observed, unless a layer may need that.
            if tensor_key == key or (tensor_key not in by_tensor and op_def.weights):
                attach(tensor_key, value, Builder(node), decision.name)
            if tensor_key in by_tensor:
                by_key[key] = by_tensor[tensor_key]
        # A lone leaky_relu keeps its operand's range, but onednn can fuse it and then needs its result's.
        may_fuse = op_def.name == "leaky_relu" and node.inputs[0].made_by("aten::linear")
        if op_def.derive is None or may_fuse:
            last, key = nodes[decision.last], result_key(decision.last)
            attach(key, last.outputs[0], Builder.after(last), decision.last, decision.name)
            by_key[key] = by_tensor[key]
    return by_key


def setup_of(prepared: torch.jit.ScriptModule) -> dict[str, Any]:
    """What a prepared model records, and for which requests. Models with equal setups can be merged."""
    content = manifest.read(prepared)
    requests = [stored.read_request(row, observer_at=str) for row in content["requests"]]
    ops = [(*op[:5], None if op[5] is None else requests[op[5]]) for op in content["ops"]]
    # Layers with one input may share a Gram matrix, which is then that of the first.
    return {"ops": ops, "grams": list(content["grams"])} | {
        part: content.get(part) or None for part in _SETUP
    }


def read_observers(prepared: torch.jit.ScriptModule, preserved: Sequence[str] = ()) -> Program:
    """The float program of a prepared model, with its requests and its statistics."""
    content = manifest.read(prepared)
    if manifest.kind_of(prepared) is not manifest.ModelKind.PREPARED:
        raise ModelError("This model has no observers. Pass it through prepare_jit first.")
    if folded := [name for name in preserved if name in content["folded"]]:
        notify(
            f"{', '.join(folded)} will be kept, but prepare_jit has built its value into the graph, so "
            "changing it will have no effect. jitquant.quantize(preserved_attrs=...) keeps it live."
        )
    modules = dict(prepared.named_modules(remove_duplicate=False))
    recorders = dict(recorders_of(prepared))
    initial = {f"{SCOPE}.initial.{index}": path for index, path in enumerate(content["initial"])}
    program = flatten(prepared, [*initial, *preserved], [*recorders, *content["custom"]])
    for copy_path, path in initial.items():
        program.state[path] = program.state.pop(copy_path)
        program.preserved.remove(copy_path)

    _restore_ops(program, content, modules)
    freeze(program)
    read_statistics(program, prepared)
    return program


def read_statistics(program: Program, prepared: torch.jit.ScriptModule) -> None:
    """Give a float program the statistics and ranges that its prepared form has recorded."""
    content, modules = manifest.read(prepared), dict(prepared.named_modules(remove_duplicate=False))
    shapes = zip((op[0] for op in content["ops"]), probes.read_shape_log(modules[_SHAPE_LOG]), strict=True)
    seen = {path: probes.read_probe(modules[path]) for path in set(content["probes"].values())}
    program.statistics = Statistics(shapes={name: seen for name, seen in shapes if seen})
    program.ranges = Ranges({key: seen[path] for key, path in content["probes"].items()})
    _start_from_min_max(program)
    program.statistics = read_profilers(program, content, modules)
    _share_with_helper_methods(program)


def _restore_ops(program: Program, content: dict[str, Any], modules: dict[str, Any]) -> None:
    requests = [stored.read_request(row, modules.__getitem__) for row in content["requests"]]
    for node in program.walk():
        node.name = node.origin = ""
    for call in program.walk():
        receiver = call.inputs[0].node.attrs.get("path", "") if call.kind == "prim::CallMethod" else ""
        if receiver == _SHAPE_LOG:
            name, kind, path, origin, rank, request = content["ops"][constant(call.inputs[1])][:6]
            node = call.inputs[2].node
            node = node.inputs[0].node if node.kind == "prim::ListUnpack" else node
            if kind == custom_calls.KIND:
                node = custom_calls.from_call(node)
            if node.kind == kind:
                node.name, node.path, node.origin, node.rank = name, path, origin, rank
                if request is not None:
                    program.requests[name] = requests[request]
        if receiver.startswith(SCOPE):
            call.erase()
    for node in list(program.walk()):
        read = node.inputs[0].made_by("prim::GetAttr") if node.kind == "prim::device" else None
        if read is not None and read.inputs[0].node.attrs.get("path") == _SHAPE_LOG:
            placement.stay_on_cpu(node.output)
    program.name_nodes()


def _share_with_helper_methods(program: Program) -> None:
    """Let a public method that calibration ran only through another use the ranges seen there.

    Only a method with convolutions does so. Linear layers are safer run dynamically.
    """
    shapes = program.statistics.shapes
    ran: dict[str, list[str]] = defaultdict(list)
    for node in program.walk():
        if node.origin and node.name in shapes:
            ran[node.origin].append(node.name)
    called = {origins.method(origin) for origin in ran}
    for method_name, method in program.methods.items():
        nodes = [node for node in method.body.walk() if node.name]
        if method_name not in called or any(node.name in shapes for node in nodes):
            continue
        if any(node.kind.startswith("aten::conv") for node in nodes):
            for node in nodes:
                if len(sources := ran.get(node.origin, [])) == 1:
                    _copy_statistics(program, sources[0], node.name)


def _copy_statistics(program: Program, source: str, destination: str) -> None:
    program.statistics = program.statistics.updated(shapes={destination: program.statistics.shapes[source]})
    program.move_result(source, destination)
    if (seen := program.ranges.get(operand_key(source, 0))) is not None:
        program.ranges[operand_key(destination, 0)] = seen


def _start_from_min_max(program: Program) -> None:
    """Start the range of each tensor without a qconfig at its min and max."""
    owners: dict[ObservedRange, str] = {}
    for key, seen in program.ranges.items():
        owners.setdefault(seen, op_of(key))
    plain = {
        seen: seen.with_limits(min(float(seen.observer.min_val), 0), max(float(seen.observer.max_val), 0))
        for seen, owner in owners.items()
        if (request := program.requests.get(owner))
        and not request.from_qconfig
        and hasattr(seen.observer, "counts")
    }
    program.ranges.update({key: plain[seen] for key, seen in program.ranges.items() if seen in plain})
