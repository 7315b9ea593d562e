"""Moves range between activations and weights, channel by channel.

Dividing an activation's channel by s, and multiplying the weights that read it by s, changes no
float result. But one wide channel no longer sets the scale for all the others. ``factors`` picks s.

``equalize_channels`` folds the division into the layers that produce the activation, through any ops
that commute with it. ``smooth_activations`` serves the remaining linear layers with a multiply, and
``smooth_rotated_inputs`` makes the division a part of a layer's rotation.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from ..analysis import effects
from ..analysis.aliasing import Aliases
from ..analysis.disjoint_sets import DisjointSets
from ..ir import Builder, Constant, Node, Role, Value
from ..ir.data import identity
from ..ops import channel_axes, geometry, table
from ..ops.channel_axes import layer_axis
from ..ops.traits import Trait
from ..program import Program
from ..quant.precision import Precision, Scheme
from ..quant.request import IN_FLOAT, Request
from ..quant.rotation import Rotation
from ..quant.statistics import Statistics, is_result_key, op_of, operand_key, result_key
from ..reasons import Reason
from . import factors

_SMOOTHING = Request(Precision.FLOAT, reason=Reason("it smooths the input of the linear layers after it"))


@dataclass
class _Region:
    """Values that must be scaled alike, with the layers that produce them and that read them."""

    axis: int
    values: list[Value] = field(default_factory=list)
    producers: list[Node] = field(default_factory=list)
    readers: list[Node] = field(default_factory=list)


def equalize_channels(program: Program) -> bool:
    """Even out activation channels by rescaling the weights on both sides of them."""
    scaler, seen, changed = _Scaler(program), set[Value](), False
    for node in program.walk():
        if scaler.is_reader(node) and node.inputs[0] not in seen:
            region, is_closed = scaler.region(node)
            seen.update(region.values)
            if is_closed and (factor := factors.equalizing(region.readers, program)) is not None:
                for producer in region.producers:
                    scaler.divide_output(producer, factor)
                scaler.apply(region, factor)
                changed = True
    return changed


def smooth_activations(program: Program) -> bool:
    """Move the outliers of linear layers' inputs into their weights."""
    scaler, changed = _Scaler(program), False
    groups: dict[Hashable, list[Node]] = defaultdict(list)
    for node in program.walk():
        if not (channel_axes.is_linear(node) and scaler.is_reader(node)):
            continue
        precision, shapes = program.requests[node.name].precision, program.statistics.shapes.get(node.name)
        if precision.scheme is Scheme.DYNAMIC and not precision.is_rotated:
            # A layer that sees a single row is so quick that another op would slow it down.
            has_rows = shapes is not None and math.prod(shapes.input_shape[:-1]) > 1
            if has_rows and not scaler.aliases.is_written(node.inputs[0]):
                groups[node.inputs[0], node.block].append(node)
    for readers in groups.values():
        x, region = readers[0].inputs[0], _Region(-1, readers=readers)
        if (factor := factors.smoothing(readers, program)) is None:
            continue
        is_private = set(effects.data_users(x)) == set(readers)
        if is_private and scaler.is_producer(x.node, -1):
            scaler.divide_output(x.node, factor)
            region.values.append(x)
        elif is_private and (gain := _gain_of(x.node, factor, program)) is not None:
            divided = Constant(gain.data.detach() / factor.to(gain.data.dtype))
            x.node.set_input(x.node.inputs.index(gain), divided)
            region.values.append(x)
        else:
            dtype = readers[0].const("weight").dtype
            smoothed = Builder(readers[0]).op("aten::mul.Tensor", x, factor.reciprocal().to(dtype))
            smoothed.node.name = f"{readers[0].name}/smooth"
            smoothed.node.role = Role.SMOOTHING
            program.requests[smoothed.node.name] = _SMOOTHING
            x.replace_uses(smoothed, readers)
        scaler.apply(region, factor)
        changed = True
    return changed


def smooth_rotated_inputs(program: Program) -> bool:
    """Move the outliers of a rotated layer's input into its weight, if that lowers its error."""
    changed = False
    for ops in _with_one_rotation(program):
        if found := factors.best_rotation(ops, program):
            rotation, _ = found
            is_smoothed = rotation.factors is not Rotation.plain(len(rotation.factors)).factors
            for op in ops:
                request = program.requests[op.name]
                rescaled = request.rescaled or is_smoothed
                program.requests[op.name] = replace(request, rotation=rotation, rescaled=rescaled)
            changed = True
    return changed


def _with_one_rotation(program: Program) -> list[list[Node]]:
    """The rotated ops, grouped by their weight, and by their input where that is rotated ahead of them."""
    in_kernel = program.target is not None and program.target.takes_rows("linear", Scheme.DYNAMIC)
    sets, rotated = DisjointSets(), list[Node]()
    for node in program.walk():
        if not program.requests.get(node.name, IN_FLOAT).precision.is_rotated:
            continue
        if table.has(node, Trait.LAYER) and not channel_axes.is_linear(node):
            continue
        for weight in table.describe(node).matrices(node):
            rotated.append(node)
            sets.merge([node, identity(weight)])
            if not in_kernel:
                sets.merge([node, (node.inputs[0], weight.shape[1])])
    groups: dict[Hashable, list[Node]] = defaultdict(list)
    for node in rotated:
        groups[sets.find(node)].append(node)
    return list(groups.values())


def _gain_of(node: Node, factor: Tensor, program: Program) -> Constant | None:
    """The constant of a multiplication that scales each channel, like the last op of an RMS norm."""
    if (node.kind, node.overload) != ("aten::mul", "Tensor") or _has_qconfig(node, program):
        return None
    constants = (x for x in node.inputs if isinstance(x, Constant) and x.data.is_floating_point())
    return next((gain for gain in constants if gain.data.shape == factor.shape), None)


def _has_qconfig(node: Node, program: Program) -> bool:
    return program.requests.get(node.name, IN_FLOAT).from_qconfig


class _Scaler:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.aliases = Aliases(program)
        weights = (node.const("weight") for node in program.walk() if table.has(node, Trait.LAYER))
        self.uses = Counter(identity(weight) for weight in weights if weight is not ...)

    def is_layer(self, node: Node) -> bool:
        """Whether the op's weight may be rescaled. One that several ops share must stay one tensor."""
        op_def = table.lookup(node)
        if not channel_axes.is_plain_layer(node) or op_def is None or op_def.refusal(node):
            return False
        return not _has_qconfig(node, self.program) and self.uses[identity(node.const("weight"))] <= 1

    def is_reader(self, node: Node) -> bool:
        return self.is_layer(node) and operand_key(node.name, 0) in self.program.statistics.channel_stats

    def is_producer(self, node: Node, axis: int) -> bool:
        if node.kind == "aten::layer_norm":
            is_affine = all(isinstance(node.const(name), Tensor) for name in ("weight", "bias"))
            return axis == -1 and is_affine and not _has_qconfig(node, self.program)
        return self.is_layer(node) and layer_axis(node) == axis

    def region(self, reader: Node) -> tuple[_Region, bool]:
        """The region of a layer's input, and whether every way in and out of it is a layer."""
        axis = layer_axis(reader)
        assert axis is not None
        region, pending, is_closed = _Region(axis), [reader.inputs[0]], True
        seen: set[Value] = set()
        while pending:
            if (value := pending.pop()) in seen:
                continue
            seen.add(value)
            region.values.append(value)
            is_closed &= not self.aliases.is_written(value)
            if self.is_producer(value.node, axis):
                region.producers.append(value.node)
            elif self.commutes(value.node, axis):
                pending += [operand for operand in value.node.inputs if operand.is_tensor]
            else:
                is_closed = False
            read_axis = -1 if value.made_by("aten::flatten") else axis
            for user in effects.data_users(value):
                if self.is_reader(user) and layer_axis(user) == read_axis:
                    region.readers.append(user)
                elif self.commutes(user, axis):
                    pending.append(user.outputs[0])
                else:
                    is_closed = False
        widths = {layer.const("weight").shape[1] * geometry.groups(layer) for layer in region.readers}
        for producer in region.producers:
            widths.add(producer.const("weight").shape[-1 if producer.kind == "aten::layer_norm" else 0])
        return region, is_closed and len(widths) == 1

    def commutes(self, node: Node, axis: int) -> bool:
        """Whether scaling the channels of the op's operands scales its result alike."""
        has_constant = any(isinstance(value, Constant) and value.is_tensor for value in node.inputs)
        if has_constant or _has_qconfig(node, self.program):
            return False
        if node.kind == "aten::flatten":
            pool = node.inputs[0].made_by("aten::adaptive_avg_pool2d")
            is_global = pool is not None and pool.const("output_size") == [1, 1]
            is_vector = is_global and node.const("start_dim") == 1
            return is_vector and axis == -3 and all(map(channel_axes.is_linear, node.output.users))
        if table.has(node, Trait.RESAMPLES):
            return axis == -1 - geometry.spatial_axes(node)
        return table.has(node, Trait.COMMUTES_WITH_SCALING)

    def divide_output(self, producer: Node, factor: Tensor) -> None:
        weight, bias = producer.const("weight"), producer.const("bias")
        gain = factor.reciprocal().to(weight.dtype)
        is_norm = producer.kind == "aten::layer_norm"
        scaled = weight * gain if is_norm else channel_axes.scale_output_channels(producer, gain)
        producer.set_arg("weight", Constant(scaled))
        self.mark_rescaled([producer.name])
        if bias is not None:
            producer.set_arg("bias", Constant(bias * gain))

    def apply(self, region: _Region, factor: Tensor) -> None:
        gain, keys = factor.reciprocal(), list(_keys(region))
        for reader in region.readers:
            reader.set_arg("weight", Constant(_scale_input_channels(reader, factor)))
        self.program.statistics = _rescaled(self.program.statistics, region.readers, keys, gain)
        self.mark_rescaled(map(op_of, keys))
        self.renew_ranges(keys)

    def mark_rescaled(self, names: Iterable[str]) -> None:
        requests = self.program.requests
        requests.update({name: replace(requests[name], rescaled=True) for name in names if name in requests})

    def renew_ranges(self, keys: Sequence[str]) -> None:
        """Set the ranges of rescaled tensors to min and max with headroom, as the histograms are stale."""
        ranges, channel_stats = self.program.ranges, self.program.statistics.channel_stats
        old = {key: ranges.pop(key) for key in keys if key in ranges}
        new = {
            key: seen.with_limits(*(factors.HEADROOM * end for end in channel_stats[key].limits))
            for key, seen in old.items()
            if key in channel_stats and seen.finite
        }
        # An operand may share the range of an earlier result, which then covers both. The reverse does not
        # hold, as a pool in between narrows the range.
        results = {old[key]: seen for key, seen in new.items() if is_result_key(key)}
        ranges.update(new | {key: results[seen] for key, seen in old.items() if seen in results})


def _rescaled(
    statistics: Statistics, readers: Sequence[Node], keys: Sequence[str], gain: Tensor
) -> Statistics:
    """The statistics once the channels of the tensors that these layers read are multiplied by ``gain``."""

    def per_tap(width: int) -> Tensor:
        return gain.repeat_interleave(width // len(gain))

    names = {reader.name for reader in readers}
    stats = {key: statistics.channel_stats[key] for key in keys if key in statistics.channel_stats}
    scaled = {key: x.scaled(gain) if x.mean.shape == gain.shape else None for key, x in stats.items()}
    rows = {op: x * per_tap(x.shape[1]) for op, x in statistics.rows.items() if op in names}
    grams = {op: x.scaled(per_tap(x.columns[-1].stop)) for op, x in statistics.grams.items() if op in names}
    return statistics.updated(channel_stats=scaled, rows=rows, grams=grams)


def _keys(region: _Region) -> Iterable[str]:
    yield from (operand_key(reader.name, 0) for reader in region.readers)
    for value in region.values:
        yield result_key(value.node.name)
        for user in value.users:
            if user not in region.readers:
                yield operand_key(user.name, user.inputs.index(value))


def _scale_input_channels(layer: Node, factor: Tensor) -> Tensor:
    weight: Tensor = layer.const("weight").detach()
    groups = len(factor) // weight.shape[1]
    shape: Sequence[int] = (groups, 1, -1, *[1] * (weight.dim() - 2))
    return (torch.unflatten(weight, 0, (groups, -1)) * factor.to(weight.dtype).view(shape)).flatten(0, 1)
