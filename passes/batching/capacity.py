"""Estimates how much of a batch one group may hold, so that its tensors stay in the cache."""

import math

from ..backend.costs import Grouping
from ..ir import Node
from ..ops import geometry, table
from ..ops.traits import Trait
from ..program import Program
from ..quant.precision import Scheme
from .interpreter import nested
from .regions import Region

# Without calibration, a network's largest image is taken to have this many bytes for each input element.
_USUAL_GROWTH = 32
_FLOAT_BYTES = 4


def capacity(program: Program, region: Region, grouping: Grouping) -> int:
    """The most elements of the seed that a group may have."""
    layers = [each for node in region.nodes for each in nested(node) if table.has(each, Trait.WEIGHTED)]
    is_convolutional = 2 * sum(bool(geometry.spatial_axes(layer)) for layer in layers) > len(layers)
    limit = grouping.image_bytes if is_convolutional else grouping.row_bytes
    return max(int(limit / _growth(program, region.layer, layers)), 1)


def _growth(program: Program, first: Node, layers: list[Node]) -> float:
    """The bytes of the layers' largest result, for each element of the first layer's operand."""
    shapes, takes_image = program.statistics.shapes, bool(geometry.spatial_axes(first))
    features = _weight_size(first, 1) if first.kind == "aten::linear" else 1
    if (seen := shapes.get(first.name)) is not None:
        elements = math.prod(seen.input_shape if takes_image else (*seen.shape[:-1], features))
        largest = max(shapes[x.name].elements * _item_size(program, x) for x in layers if x.name in shapes)
        return max(largest, 1) / max(elements, 1)
    if takes_image:
        return _USUAL_GROWTH
    return _FLOAT_BYTES * max(_weight_size(x, table.describe(x).is_embedding) for x in layers) / features


def _weight_size(layer: Node, axis: int) -> int:
    return max((geometry.weight_shape(layer) or [1, 1])[axis], 1)


def _item_size(program: Program, layer: Node) -> int:
    decision = program.plan.decisions.get(layer.name)
    return 1 if decision and decision.scheme is Scheme.STATIC and decision.output else _FLOAT_BYTES
