"""Decomposes torch's fused attention ops, which hide their linear layers from the planner.

    %y = aten::_transformer_encoder_layer_fwd(%x, ...)     %1 = aten::linear(%x, Wqkv, b)
                                                           %2 = aten::scaled_dot_product_attention(...)
                                                           ...

A scripted layer holds the fused op as a fast path beside a plain one, so the fast path is disabled.
A trace holds only the fused op, which is spelled out. The nested tensors with which an encoder
skips padding suit only the fused op, so they become dense tensors with a mask.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ..bridge.source import join
from ..ir import Builder, Constant, Node, Value, constant, types
from ..ir.patterns import op, operand
from ..program import Program
from .freeze import fold_constants

_ATTENTION = "aten::_native_multi_head_attention"
_LAYER = "aten::_transformer_encoder_layer_fwd"
_NEST = "aten::_nested_tensor_from_mask"
_UNNEST = "aten::to_padded_tensor"

# The fused ops' code for a mask of shape (batch, keys).
_KEY_PADDING = 1


def spell_out_attention(program: Program) -> bool:
    """Replace torch's fused attention and encoder layers by the ops that they stand for."""
    changed = False
    for method in program.methods.values():
        nodes = list(method.body.walk())
        fused = [node for node in nodes if node.kind in (_ATTENTION, _LAYER)]
        regions = [_nested_region(node, nodes) for node in nodes if _makes_nested(node)]
        if not fused or None in regions:
            continue
        for region in filter(None, regions):
            region.make_dense()
        for node in fused:
            changed |= _disable_fast_path(node) or _spell_out(node)
    if changed:
        fold_constants(program)
    return changed


def _disable_fast_path(fused: Node) -> bool:
    """Disable the fast path that leads to the op, if any. Torch guards one by ``if not reason_string``."""
    guards = [
        block.owner
        for block in fused.block.scopes()
        if block.owner and block.owner.path == fused.path and block is block.owner.blocks[0]
        if _tests_for_empty_string(block.owner.inputs[0])
    ]
    for guard in guards:
        guard.set_input(0, Constant(False))
    return bool(guards)


_IS_EMPTY = op("aten::__not__", op("aten::gt", op("aten::len", operand("text")), 0))


def _tests_for_empty_string(condition: Value) -> bool:
    found = _IS_EMPTY.first(condition)
    return found is not None and bool(found["text"].type == types.STR)


@dataclass
class _NestedRegion:
    """The code from ``nest`` to ``unnest``. A trace's ``layers`` are known; a script's take their
    mask from ``mask``, which is None beside a nested tensor, in the branch result ``mask_index``."""

    nest: Node
    unnest: Node
    layers: list[Node]
    mask: Value | None = None
    mask_index: int = 0

    def make_dense(self) -> None:
        dense = self.nest.inputs[0]
        padding = Builder(self.nest).inline(_padding_mask, dense, self.nest.arg("mask"))
        if self.mask is not None:
            self.nest.block.end.set_input(self.mask_index, padding)
        for layer in self.layers:
            layer.set_arg("mask", padding)
            layer.set_arg("mask_type", Constant(_KEY_PADDING))
        self.nest.replace_with(dense)
        y, fill, size = self.unnest.inputs
        self.unnest.replace_with(Builder(self.unnest).inline(_filled, y, self.mask or padding, fill, size))


def _makes_nested(node: Node) -> bool:
    return node.kind.startswith("aten::_nested") and any(value.is_tensor for value in node.outputs)


def _nested_region(nest: Node, nodes: list[Node]) -> _NestedRegion | None:
    """The region, if it is the one that ``nn.TransformerEncoder`` makes."""
    if nest.kind != _NEST:
        return None
    if nest.output.users == [nest.block.end]:
        return _scripted_region(nest, nodes[nodes.index(nest) :])
    layers, users = [], nest.output.users
    while len(users) == 1 and users[0].kind == _LAYER and _can_spell_out(users[0]):
        layers.append(users[0])
        users = users[0].output.users
    return _NestedRegion(nest, users[0], layers) if [user.kind for user in users] == [_UNNEST] else None


def _scripted_region(nest: Node, later: list[Node]) -> _NestedRegion | None:
    unnest = next((node for node in later if node.kind == _UNNEST and node.path == nest.path), None)
    blanks = [index for index, value in enumerate(nest.block.results) if constant(value) is None]
    if unnest is None or nest.block.owner is None or len(blanks) != 1:
        return None
    mask = nest.block.owner.outputs[blanks[0]]
    while (block := mask.node.block) not in unnest.block.scopes():
        if block.owner is None or mask not in block.results:
            return None
        mask = block.owner.outputs[block.results.index(mask)]
    return _NestedRegion(nest, unnest, [], mask, blanks[0])


def _padding_mask(x: Tensor, present: Tensor) -> Tensor:
    """A nested tensor takes as many leading positions as are present, wherever those were."""
    is_padding = torch.arange(x.size(1)) >= present.sum(1, keepdim=True)
    return torch.zeros_like(is_padding, dtype=x.dtype).masked_fill(is_padding, -math.inf)


def _filled(y: Tensor, padding: Tensor | None, fill: float, size: list[int] | None) -> Tensor:
    assert padding is not None
    y = y.masked_fill((padding != 0).unsqueeze(2), fill)
    return y[:, : int((padding == 0).sum(1).max())] if size is None else y


def _can_spell_out(fused: Node) -> bool:
    if fused.overload or (fused.const("mask") is not None and fused.const("mask_type") is None):
        return False
    if fused.kind == _LAYER:
        return all(fused.const(name) is not ... for name in ("use_gelu", "norm_first"))
    return not fused.outputs[1].users or fused.const("need_weights") is True


def _spell_out(fused: Node) -> bool:
    if not _can_spell_out(fused):
        return False
    before = fused.prev
    Builder(fused).inline(_require_dense, fused.inputs[0])
    results = [_encoder_layer(fused)] if fused.kind == _LAYER else _multi_head_attention(fused)
    fused.share_origin(before)
    fused.replace_with(*results)
    return True


def _require_dense(x: Tensor) -> None:
    if x.is_nested:
        raise ValueError("quantized attention takes a padded tensor and a mask, not a nested tensor")


def _multi_head_attention(fused: Node) -> list[Value]:
    build, heads = Builder(fused), fused.arg("num_head")
    query, key, value = _project(build, fused, fused.inputs[:3], heads)
    visible = build.inline(_visible_keys, fused.arg("mask"), fused.arg("mask_type"))
    if fused.outputs[1].users:
        weights = build.inline(_attention_weights, query, key, visible)
        mixed = build.op("aten::matmul", weights, value)
        weights = build.inline(_mean_over_heads, weights, fused.arg("average_attn_weights"))
    else:
        weights = mixed = build.op("aten::scaled_dot_product_attention", query, key, value, visible)
    return [_output_projection(build, fused, mixed), weights]


def _encoder_layer(fused: Node) -> Value:
    def within(name: str) -> Builder:
        build = Builder(fused)
        build.path = join(fused.path, name)
        return build

    def attend(x: Value) -> Value:
        build = within("self_attn")
        heads = _project(build, fused, (x, x, x), fused.arg("num_heads"))
        visible = build.inline(_visible_keys, fused.arg("mask"), fused.arg("mask_type"))
        mixed = build.op("aten::scaled_dot_product_attention", *heads, visible)
        return _output_projection(build, fused, mixed)

    def linear(x: Value, number: int) -> Value:
        weight, bias = fused.arg(f"ffn_weight_{number}"), fused.arg(f"ffn_bias_{number}")
        return within(f"linear{number}").op("aten::linear", x, weight, bias)

    def feed_forward(x: Value) -> Value:
        activation = "aten::gelu" if fused.const("use_gelu") else "aten::relu"
        return linear(Builder(fused).op(activation, linear(x, 1)), 2)

    def norm(x: Value, number: int) -> Value:
        affine = fused.arg(f"norm_weight_{number}"), fused.arg(f"norm_bias_{number}")
        return within(f"norm{number}").op(
            "aten::layer_norm", x, [fused.arg("embed_dim")], *affine, fused.arg("eps")
        )

    x, build = fused.inputs[0], Builder(fused)
    for number, block in enumerate((attend, feed_forward), 1):
        if fused.const("norm_first"):
            x = build.op("aten::add.Tensor", x, block(norm(x, number)))
        else:
            x = norm(build.op("aten::add.Tensor", x, block(x)), number)
    return x


def _project(build: Builder, fused: Node, inputs: tuple[Value, ...], heads: Value) -> list[Value]:
    """Query, key and value, each as (batch, head, position, feature)."""

    def thirds(packed: Value, axis: int) -> list[Value]:
        parts = build.op("aten::chunk", packed, 3, axis)
        return build.node("prim::ListUnpack", [parts], [types.TENSOR] * 3).outputs

    weight, bias = fused.arg("qkv_weight"), fused.arg("qkv_bias")
    if len(set(inputs)) == 1:
        projected = thirds(build.op("aten::linear", inputs[0], weight, bias), -1)
    else:
        layers = zip(inputs, thirds(weight, 0), thirds(bias, 0), strict=True)
        projected = [build.op("aten::linear", *layer) for layer in layers]
    return [build.inline(_split_heads, x, heads) for x in projected]


def _output_projection(build: Builder, fused: Node, mixed: Value) -> Value:
    merged = build.inline(_merge_heads, mixed)
    return build.op("aten::linear", merged, fused.arg("proj_weight"), fused.arg("proj_bias"))


def _split_heads(x: Tensor, heads: int) -> Tensor:
    return torch.unflatten(x, 2, [heads, -1]).transpose(1, 2)


def _merge_heads(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2)


def _visible_keys(mask: Tensor | None, mask_type: int | None) -> Tensor | None:
    """The fused ops hide a key wherever the mask is not zero, even if it is a float."""
    if mask is None:
        return None
    is_key_padding = mask_type is not None and mask_type == 1
    return (mask == 0)[:, None, None, :] if is_key_padding else mask == 0


def _attention_weights(query: Tensor, key: Tensor, visible: Tensor | None) -> Tensor:
    scores = query @ key.transpose(2, 3) / math.sqrt(query.size(3))
    if visible is not None:
        scores = scores.masked_fill(~visible, -math.inf)
    return F.softmax(scores, -1)


def _mean_over_heads(shares: Tensor, wanted: bool) -> Tensor:
    return shares.mean(1) if wanted else shares
