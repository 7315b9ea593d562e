"""Runs consecutive layers of a decoder in one call, if they differ only in their weights and caches.

    %h = linear_block(%x, ...)
    %a, %keys, %values = cached_attention(%h, ...)          %y, %caches = decoder_layers(%x, ...)
    %r = dynamic_linear(%a, ..., residual=%x)
    %y = linear_block(%r, ..., residual=%r)

In a small model, a fifth of a step would go to passing tensors from op to op.
"""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch

from ...analysis import effects
from ...analysis.flow import are_read_after
from ...analysis.sizes import is_size_of
from ...ir import Builder, Constant, Node, Value, constant, types
from ...ir.data import identity
from ...program import Program
from . import caches, transformer
from .dynamic_linear import LINEAR, LINEAR_BLOCK

_FEED_FORWARD_SETTINGS = ("eps", "is_centred", "activation", "alpha", "beta", "gated")
_ATTENTION_SETTINGS = ("mask", "scale", "cos", "sin")


class _Layer(NamedTuple):
    """``branch`` gives the results of ``attention``, or else torch's."""

    projection: Node
    attention: Node
    branch: Node
    output: Node
    feed_forward: Node
    head_dim: int

    @property
    def x(self) -> Value:
        return self.projection.arg("x")

    @property
    def settings(self) -> list[Value]:
        """The last arguments of the kernel, which all its layers share."""
        own = map(self.feed_forward.arg, _FEED_FORWARD_SETTINGS)
        return [*own, Constant(self.head_dim), *map(self.attention.arg, _ATTENTION_SETTINGS)]

    @property
    def tensors(self) -> list[Value]:
        return [
            *self.of_linears("packed"),
            self.attention.arg("key_cache"),
            self.attention.arg("value_cache"),
        ]

    def of_linears(self, name: str) -> list[Value]:
        """An argument of each of the four linear layers."""
        last = self.feed_forward
        return [self.projection.arg(name), self.output.arg(name), last.arg(f"hidden_{name}"), last.arg(name)]

    def of_norms(self, name: str) -> list[Any]:
        return [self.projection.const(name), self.feed_forward.const(name)]

    @property
    def form(self) -> Hashable:
        """What is equal for layers that one call can run."""
        shared = tuple(identity(x.data) if isinstance(x, Constant) else x for x in self.settings)
        widths = tuple(len(constant(factors)) for factors in self.of_linears("factors"))
        return shared, widths, _columns(self.attention, self.x), self.feed_forward.const("norm_bias") is None


def fuse_decoder_layers(program: Program) -> bool:
    """Have one kernel run a decoder's layers, where they are pre-norm and fully quantized."""
    runs: list[list[_Layer]] = []
    for layer in filter(None, map(_layer_ending_in, program.walk())):
        previous = runs[-1][-1] if runs else None
        if previous is not None and _follows(layer, previous):
            runs[-1].append(layer)
        else:
            runs.append([layer])
    changes = [_fuse(run) for run in runs]
    return any(changes)


def _layer_ending_in(feed_forward: Node) -> _Layer | None:
    if feed_forward.kind != LINEAR_BLOCK or feed_forward.arg("residual") is not feed_forward.arg("x"):
        return None
    output = feed_forward.arg("x").made_by(LINEAR)
    branch = output.arg("x").node if output else None
    attention = transformer.call_behind(branch, [caches.CACHED_ATTENTION]) if branch else None
    projection = attention.arg("query").made_by(LINEAR_BLOCK) if attention else None
    if not (output and branch and attention and projection):
        return None
    columns = _columns(attention, projection.arg("x"))
    if columns is None:
        return None
    layer = _Layer(projection, attention, branch, output, feed_forward, head_dim=columns[-1])
    return layer if _has_plain_linears(layer) and _has_plain_attention(layer) else None


def _columns(attention: Node, x: Value) -> tuple[int, int, int] | None:
    """The widths of the queries, of the keys and values that follow them, and of one head."""
    parts = []
    for name in ("query", "key", "value"):
        view = _items(attention.arg(f"{name}_view"))
        if (
            attention.arg(name) is not attention.arg("query")
            or len(view) != 7
            or not _are_sizes(view[3:5], x)
        ):
            return None
        parts.append([constant(view[index]) for index in (0, 1, 2, 6)])
    queries, keys, head_dim = parts[0][2], parts[1][2], parts[0][3]
    if not all(isinstance(size, int) and size > 0 for size in (queries, keys, head_dim)):
        return None
    wanted = [(0, queries), (queries, keys), (queries + keys, keys)]
    return (queries, keys, head_dim) if parts == [[-1, *each, head_dim] for each in wanted] else None


def _items(sizes: Value) -> Sequence[Value]:
    return sizes.node.inputs if sizes.made_by("prim::ListConstruct") else ()


def _are_sizes(sizes: Sequence[Value], x: Value) -> bool:
    return all(is_size_of(size, x, axis) for axis, size in enumerate(sizes))


def _has_plain_linears(layer: _Layer) -> bool:
    projection, _, branch, output, feed_forward, _ = layer
    norms = [[node.const(name) for name in ("eps", "is_centred")] for node in (projection, feed_forward)]
    return (
        all(constant(is_rotated) is True for is_rotated in layer.of_linears("rotated"))
        and (projection.const("hidden_packed"), projection.const("residual")) == (None, None)
        and (output.const("activation"), output.const("gated")) == ("none", False)
        and (output.arg("x"), output.arg("residual")) == (branch.outputs[0], layer.x)
        and effects.data_users(branch.outputs[0]) == [output]
        and effects.data_users(output.output) == [feed_forward]
        and norms[0] == norms[1]
        and all(weight is not None for weight in layer.of_norms("norm_weight"))
        and len({bias is None for bias in layer.of_norms("norm_bias")}) == 1
    )


def _has_plain_attention(layer: _Layer) -> bool:
    attention, shape = layer.attention, _items(layer.attention.arg("shape"))
    fallback = {attention, *layer.branch.blocks[1].walk()}
    return (
        len(shape) == 3
        and _are_sizes(shape[:2], layer.x)
        and attention.const("is_quantized_next") is True
        and attention.const("axis") in (-1, 3)
        and attention.const("half") in (None, layer.head_dim // 2)
        and fallback.issuperset(effects.data_users(layer.projection.output))
    )


def _follows(layer: _Layer, previous: _Layer) -> bool:
    is_private = set(effects.data_users(layer.x)) == {layer.projection, layer.output}
    return layer.x is previous.feed_forward.output and is_private and layer.form == previous.form


def _fuse(run: Sequence[_Layer]) -> bool:
    last = run[-1].feed_forward
    grown = [cache for layer in run for cache in layer.branch.outputs[1:]]
    if not are_read_after(grown, last):
        return False
    factors = torch.stack([torch.cat(list(map(constant, layer.of_linears("factors")))) for layer in run])
    norms = [
        None
        if last.const(name) is None
        else torch.stack([torch.stack(layer.of_norms(name)) for layer in run])
        for name in ("norm_weight", "norm_bias")
    ]
    build = Builder.after(last)
    y, longer = build.invoke(
        caches.DECODER_LAYERS,
        run[0].x,
        [tensor for layer in run for tensor in layer.tensors],
        factors,
        *norms,
        *run[0].settings,
    ).outputs
    unpacked = build.node("prim::ListUnpack", [longer], [types.TENSOR] * len(grown)).outputs
    for old, new in zip([last.output, *grown], [y, *unpacked], strict=True):
        old.replace_uses(new)
    return True
