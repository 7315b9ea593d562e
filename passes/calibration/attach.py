"""Adds the recorders of per-channel and per-tensor statistics that the accuracy passes need."""

from collections.abc import Iterator, Mapping
from typing import Any

from ..analysis.flow import Flow
from ..bridge.assembler import Slot
from ..ir import Block, Builder, Constant, Node, Value
from ..notices import notify
from ..ops import table
from ..ops.channel_axes import channel_axis, is_dynamic_linear, is_linear, layer_axis
from ..ops.traits import Trait
from ..program import Program
from ..quant.plan import Plan
from ..quant.precision import Scheme
from ..quant.statistics import Statistics, operand_key, result_key
from ..range_analysis import joins, singularities
from ..torchscript import script
from . import aggregates, channel_stats, synthetic_rows, tensor_stats
from .grams import GramProfiler, has_gram, read_gram
from .recorders import SCOPE, call_module

_TENSOR_RECORDERS = f"{SCOPE}.gauges"
_HELD_OUT = "_held_out"


def attach_profilers(program: Program, plan: Plan) -> dict[str, Any]:
    """Profile each layer's input and each observed result. Return the manifest's entries for them."""
    nodes, measured = program.named_nodes(), list(_tensors_to_measure(program, plan))
    prototypes: dict[int, Slot] = {}
    by_value: dict[tuple[Value, str, Block, int], str] = {}
    by_key: dict[str, str] = {}
    grams: dict[str, str] = {}
    gram_paths: dict[str, str] = {}
    matmuls: dict[str, str] = {}

    def record(path: str, value: Value, axis: int, build: Builder) -> str:
        if axis not in prototypes:
            prototypes[axis] = Slot.of_module(script(channel_stats.Profiler(axis)))
        program.state[path] = prototypes[axis]
        call_module(program, build, path, value)
        return path

    def attach(key: str, tensor_key: str, value: Value, axis: int, build: Builder) -> None:
        # A value that is written to is quantized anew for each use, so each use has a profile.
        place = (value, tensor_key, build.anchor.block, axis)
        if place not in by_value:
            by_value[place] = record(f"{SCOPE}.profilers.{len(by_value)}", value, axis, build)
        by_key[key] = by_value[place]

    for decision in plan.quantized():
        node, last = nodes[decision.name], nodes[decision.last]
        if program.requests[decision.name].from_qconfig:
            continue
        if (axis := layer_axis(node)) is not None:
            key = operand_key(node.name, 0)
            attach(key, next(iter(decision.inputs), key), node.inputs[0], axis, Builder(node))
            if _is_compensated(node, program):
                # Linear layers with one input have one matrix.
                source = by_key[key] if is_linear(node) else node.name
                if source not in gram_paths:
                    gram_paths[source] = _attach_grams(program, node, f"{SCOPE}.grams.{len(grams)}")
                grams[node.name] = gram_paths[source]
        op_def = table.lookup(node)
        if decision.output and op_def and op_def.derive is None:
            if (axis := channel_axis(last.outputs[0])) is not None:
                attach(result_key(last.name), decision.output, last.outputs[0], axis, Builder.after(last))
        # The ReLU that a linear layer is fused with hides the power of its matmul's result.
        if is_dynamic_linear(node) and (key := result_key(node.name)) not in by_key:
            matmuls[key] = record(f"{SCOPE}.products.{len(matmuls)}", node.output, -1, Builder.after(node))
    tensor_paths = _attach_tensor_recorders(program, measured)
    return {"profilers": by_key, "products": matmuls, "grams": grams, "gauges": tensor_paths}


def _is_compensated(layer: Node, program: Program) -> bool:
    settings = program.settings
    has_few_bits = min(settings.weight_bits, program.requests[layer.name].bits) < 8
    return (
        (settings.grams or has_few_bits) and has_gram(layer) and "compensate_rounding" not in settings.skipped
    )


def _attach_grams(program: Program, layer: Node, path: str) -> str:
    for own_path, holds_out in ((path, False), (path + _HELD_OUT, True)):
        program.state[own_path] = Slot.of_module(script(GramProfiler(layer, holds_out)))
        call_module(program, Builder(layer), own_path, layer.inputs[0])
    return path


def _tensors_to_measure(program: Program, plan: Plan) -> Iterator[tuple[str, Value, Node]]:
    """The key, value and reader of each operand of a concatenation, an 8-bit add or a singularity."""
    automatic = {name for name, r in program.requests.items() if r.activation and not r.from_qconfig}
    if not automatic:
        return
    for node in program.walk():
        decision = plan.decisions.get(node.name)
        is_static = decision is not None and decision.scheme is Scheme.STATIC
        if node.name in automatic and (is_static or table.has(node, Trait.CONCATENATES)):
            for index, value in enumerate(joins.operands(node)):
                if not isinstance(value, Constant):
                    yield operand_key(node.name, index), value, node
    flow = Flow(program)
    for singularity in singularities.find_singularities(program):
        if singularities.layers_before(singularity, flow):
            yield singularity.key, singularity.operand, singularity.node


def _attach_tensor_recorders(program: Program, measured: list[tuple[str, Value, Node]]) -> dict[str, str]:
    if not measured:
        return {}
    prototype = Slot.of_module(script(tensor_stats.Gauge()))
    paths: dict[tuple[Value, Block], str] = {}
    for _, value, reader in measured:
        if (value, reader.block) not in paths:
            path = paths[value, reader.block] = f"{_TENSOR_RECORDERS}.{len(paths)}"
            program.state[path] = prototype
            call_module(program, Builder(reader), path, value)
    return {key: paths[value, reader.block] for key, value, reader in measured}


def read_profilers(program: Program, content: Mapping[str, Any], modules: Mapping[str, Any]) -> Statistics:
    """The statistics of a frozen program, with what the profilers hold."""
    profiled = content["profilers"] | content["products"]
    paths = {*profiled.values(), *content["grams"].values()}
    states = {path: aggregates.recorded(modules[path]) for path in paths}
    if omitted := sum("left_out" in state for state in states.values()):
        notify(
            f"A saved prepared model left out {omitted} of its {len(states)} statistics, as they came from "
            "so few rows that they would show the samples. The result may be less accurate than that of "
            "one run. Give each shard more samples, or merge the shards before saving."
        )
    read = {path: channel_stats.read_channel_stats(states[path]) for path in set(profiled.values())}
    grams = {}
    for path in set(content["grams"].values()):
        held_out = modules.get(path + _HELD_OUT)
        grams[path] = read_gram(states[path], {} if held_out is None else aggregates.recorded(held_out))
    tensor_paths = content["gauges"]
    of_tensors = {key: tensor_stats.read_tensor_stats(modules[path]) for key, path in tensor_paths.items()}
    statistics = Statistics(
        shapes=program.statistics.shapes,
        channel_stats={key: stats for key, path in profiled.items() if (stats := read[path])},
        tensor_stats={key: stats for key, stats in of_tensors.items() if stats is not None},
        grams={name: gram for name, path in content["grams"].items() if (gram := grams[path])},
    )
    by_key = {key: states[path] for key, path in content["profilers"].items()}
    return statistics.updated(rows=dict(synthetic_rows.of_layers(program, statistics, by_key)))
