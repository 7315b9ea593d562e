"""Smooths a rotated layer's input, where that lowers the error that is measured on synthetic rows.

Rotation evens out the features within a block, but rounding noise still grows with the norms of the
input and of the weight. Their product is least if each feature is as large in one as in the other. That
is best for the loudest rows, and may ruin the rest, so each row is measured against its own result.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..analysis.disjoint_sets import DisjointSets
from ..backend.rows import rounded_by_magnitude
from ..ir import Node
from ..ir.data import identity
from ..ops import channel_axes, table
from ..ops.traits import Trait
from ..program import Program
from ..quant.evidence import operand_key
from ..quant.formats import INT8, WeightFormat
from ..quant.limits import WEIGHT_LIMIT
from ..quant.request import Scheme
from ..quant.rotation import Basis, RotatedWeight
from ..quant.weights import GroupedWeight
from .trials import FEWEST_ROWS, TINY, correlation_gain, noise_share

# Half evens out the two, and less than that is safer.
_STRENGTHS = (0.25, 0.5)
# A feature that calibration found quiet may not stay so. None counts as less than this share of the median.
_QUIETEST = 0.25
_WORTHWHILE_ERROR = 0.9
_SAMPLED_OUTPUTS = 128


def smooth_rotated_inputs(program: Program) -> bool:
    """Move the outliers of a rotated layer's input into its weight, if its measured error falls."""
    changed = False
    for nodes in _with_one_basis(program):
        if trial := Trial.of(nodes, program):
            basis, _ = trial.best_basis()
            names = [node.name for node in nodes]
            program.evidence.bases |= dict.fromkeys(names, replace(basis, importance=trial.importance(basis)))
            if basis is not Basis.plain(len(basis.factors)):
                program.evidence.rescaled |= set(names)
            changed = True
    return changed


def _with_one_basis(program: Program) -> list[list[Node]]:
    """The rotated ops, grouped by their weight, and by their input where that is rotated ahead of them."""
    in_kernel = program.target is not None and program.target.takes_rows("linear", Scheme.DYNAMIC)
    sets, rotated = DisjointSets(), list[Node]()
    for node in program.walk():
        request = program.requests.get(node.name)
        if not (request and request.rotated and request.scheme in (Scheme.DYNAMIC, Scheme.WEIGHT_ONLY)):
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


@dataclass(frozen=True)
class Trial:
    """What it takes to measure the rounding of the weights of ops that share a basis, stacked as one.

    ``power`` and ``mean`` are those of each input feature. The mean is 0 unless the bias will be corrected.
    ``gain`` is the ``correlation_gain`` of a single layer, with which its error compares with another's.
    """

    weight: Tensor
    format: WeightFormat
    rows: Tensor
    power: Tensor
    mean: Tensor
    is_table: bool
    gain: float

    @classmethod
    def of(
        cls, nodes: Sequence[Node], program: Program, format: WeightFormat | None = None
    ) -> "Trial | None":
        """None unless calibration saw enough of the layers among these ops."""
        evidence = program.evidence
        seen = [n for n in nodes if n.name in evidence.rows and operand_key(n.name, 0) in evidence.profiles]
        if sum(len(evidence.rows[node.name]) for node in seen) < FEWEST_ROWS:
            return None
        profiles = [evidence.profiles[operand_key(node.name, 0)] for node in seen]
        format = format or program.requests[seen[0].name].weight_format or INT8
        is_corrected = format.fitted and len(nodes) == 1 and "correct_bias" not in program.options.skipped
        weights = {identity(node.const("weight")): node.const("weight").detach().float() for node in seen}
        return cls(
            torch.cat(list(weights.values())),
            format,
            torch.cat([evidence.rows[node.name] for node in seen]),
            torch.stack([profile.power for profile in profiles]).mean(0),
            profiles[0].mean * is_corrected,
            any(table.describe(node).is_table for node in nodes),
            correlation_gain(seen[0], program) if len(nodes) == 1 else 1.0,
        )

    def best_basis(self) -> tuple[Basis, float]:
        """The plain basis, or a smoothed one that is clearly better, and its error."""
        spread = (self.power - self.mean.square()).clamp(min=0).sqrt()
        ratio = _relative(torch.linalg.vector_norm(self.weight, dim=0)) / _relative(spread)
        smoothed = [Basis.smoothed(ratio**strength) for strength in _STRENGTHS]
        errors = [self.error(basis) for basis in smoothed]
        plain = Basis.plain(len(ratio))
        plain_error = self.error(plain)
        if min(errors) < _WORTHWHILE_ERROR * plain_error:
            return smoothed[errors.index(min(errors))], min(errors) / self.gain
        return plain, plain_error / self.gain

    def error(self, basis: Basis) -> float:
        """The mean over rows of the result's noise over its power. A table's own rows count too."""
        weight = self.weight[:: max(1, len(self.weight) // _SAMPLED_OUTPUTS)]
        top = min(WEIGHT_LIMIT, 2 ** (self.format.bits - 1) - 1)
        rounded = GroupedWeight.of(basis.of_weight(weight), self.format, top)
        restored = RotatedWeight(rounded, basis).dequantize()
        result = rounded_by_magnitude(basis.of_rows(self.rows), TINY) @ rounded.dequantize().t()
        error = noise_share(self.rows @ weight.t(), result - (restored - weight) @ self.mean)
        return error + noise_share(weight, restored) if self.is_table else error

    def importance(self, basis: Basis) -> Tensor | None:
        """The power of each rotated feature, with each row counting alike. Few rows tell it only roughly."""
        power = basis.of_rows(self.rows - self.mean).square()
        shares = (power / power.mean(1, keepdim=True).clamp(min=TINY)).mean(0)
        return shares + 0.25 if shares.isfinite().all() else None


def _relative(sizes: Tensor) -> Tensor:
    typical = sizes.median().clamp(min=1e-3 * float(sizes.max()) + TINY)
    return (sizes / typical).clamp(min=_QUIETEST)
