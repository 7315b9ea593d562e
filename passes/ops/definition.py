"""An op definition, which holds all that passes know of an op."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto

import torch

from ..ir import Builder, Constant, Node, Value
from ..quant.precision import Precision, Scheme
from ..quant.qparams import QParams
from .inference import DtypeRule, FeaturesRule, RankRule, WorkRule
from .traits import NO_TRAITS, Trait


class Worth(Enum):
    """When an op is worth running on 8-bit activations."""

    ALWAYS = auto()
    """Even if its input has to be quantized for it."""
    IF_ASKED = auto()
    """Always under a qconfig; otherwise as ``IF_PRODUCED``."""
    IF_AVAILABLE = auto()
    """If every operand is quantized already, whether for this op or for another."""
    IF_PRODUCED = auto()
    """If the operand comes from a quantized op, so that no float original exists."""


Derivation = Callable[[Node, QParams], QParams]


def shared(node: Node, operand: QParams) -> QParams:
    return operand


@dataclass(frozen=True)
class Op:
    """The definition of some float ops that are alike.

    ``operands`` are the positions of the activations; a list there stands for its items.
    ``weights`` name the arguments that must be constant. An op with no ``schemes`` is never quantized.
    ``derive`` gives the result's qparams from the operand's; without it the result is observed.
    ``fits`` says, from the operand's qparams, whether the derived ones can hold a node's result.
    ``refusal`` says why one node cannot be quantized on any target, and ``better_in_float`` why none is
    unless the user asks.

    ``rank``, ``dtype`` and ``features`` infer those of the first result: see ``inference``.
    ``multiply_adds`` counts those of a call; without it, each row of the input meets each weight once.
    ``float_call`` is the fixed time of a float call in microseconds, for a layer that the cost model prices.
    """

    name: str
    kinds: frozenset[str]
    overloads: tuple[str, ...] = ("",)
    worth: Worth = Worth.IF_PRODUCED
    operands: tuple[int, ...] = (0,)
    weights: tuple[str, ...] = ()
    schemes: tuple[Scheme, ...] = (Scheme.STATIC,)
    derive: Derivation | None = None
    refusal: Callable[[Node], str | None] = lambda node: None
    fits: Callable[[Node, QParams], bool] = lambda node, operand: True
    traits: Trait = NO_TRAITS
    better_in_float: str = ""
    rank: RankRule | None = None
    dtype: DtypeRule | None = None
    features: FeaturesRule | None = None
    multiply_adds: WorkRule | None = None
    float_call: float | None = None

    def has(self, traits: Trait) -> bool:
        """Whether the op has any of these traits."""
        return bool(self.traits & traits)

    @property
    def is_embedding(self) -> bool:
        """Whether the weight is an embedding table, so that weight-only is its first scheme."""
        return self.schemes[:1] == (Scheme.WEIGHT_ONLY,)

    def can_run_at(self, precision: Precision) -> bool:
        """Whether the op has a form at this precision. A convolution is dynamic only per sample."""
        if self.has(Trait.DYNAMIC_PER_SAMPLE) and precision.scheme is Scheme.DYNAMIC:
            return precision is Precision.PER_SAMPLE and Scheme.DYNAMIC in self.schemes
        return precision.scheme in self.schemes

    def activations(self, node: Node) -> list[Value]:
        values = [node.inputs[index] for index in self.operands]
        if values and (items := values[0].made_by("prim::ListConstruct")):
            return list(items.inputs)
        return values

    def set_activations(self, node: Node, values: Sequence[Value]) -> None:
        if self.operands and not node.inputs[self.operands[0]].is_tensor:
            values = [Builder(node).value(list(values))]
        for index, value in zip(self.operands, values, strict=True):
            node.set_input(index, value)

    def matrices(self, node: Node) -> list[torch.Tensor]:
        """The constant weights, without the biases that some ops list among them."""
        tensors = []
        for name in self.weights:
            if isinstance(value := node.arg(name), Constant):
                tensors += value.data if isinstance(value.data, list) else [value.data]
        return [tensor for tensor in tensors if tensor.dim() > 1]


def results(node: Node) -> list[Value]:
    """The tensors that a quantized op gives: its first result, or the parts of a list it returns."""
    first = node.outputs[0]
    if first.is_tensor:
        return [first]
    users = first.users
    is_unpacked = len(users) == 1 and users[0].kind == "prim::ListUnpack" and users[0].block is node.block
    return list(users[0].outputs) if is_unpacked else []
