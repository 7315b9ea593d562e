"""Seeded calls of the float ops, and a reference implementation of each in torch's own ops."""

import math

import torch
import torch.nn.functional as F
from turbo_ops.cases import CHANNELS, RandomArguments

from jitquant.passes.ops import transformer_blocks as bodies

LENGTHS = (1, 1, 2, 3, 5, 6, 7, 13, 16, 17, 33, 70, 101)
FILLS = (-math.inf, -1e9, -1e4, torch.finfo(torch.float32).min)


class RandomFloatArguments(RandomArguments):
    """A method that has an op's name returns random arguments that the op must accept."""

    def heads(self, batch, heads, length, features, dense_rows=False):
        """An operand and its view: a tensor as it is, or one from whose columns the heads are cut."""
        if self.chance():
            x = self.floats(batch, heads, length, features)
            return x if dense_rows else self.strided(x), []
        start, width = self.randint(0, 9), heads * features
        shape = [batch, length, heads, features]
        shape[self.randint(0, 3)] = -1
        if self.chance(0.3):
            return self.strided(self.floats(batch * length, width)), [-1, 0, -1, *shape]
        x = self.floats(batch, length, start + width + self.randint(0, 3))
        return self.strided(x), [self.choice([2, -1]), start, width, *shape]

    def operands(self, sharing):
        """The query, key and value with their views, and the shape of the scores."""
        batch, key_heads = self.randint(1, 2), self.randint(1, 3)
        queries, keys, features = self.choice(LENGTHS), self.choice(LENGTHS), self.choice(CHANNELS)
        shared = self.choice([1, batch]), key_heads, keys
        query = self.heads(batch, key_heads * sharing, queries, features)
        cached = *self.heads(*shared, features), *self.heads(*shared, self.choice([features, *CHANNELS]))
        return (*query, *cached), [batch, key_heads * sharing, queries, keys]

    def mask_shape(self, scores):
        return [self.choice([1, size, size]) for size in scores[self.randint(0, 2) :]]

    def visible(self, scores):
        """A boolean mask that is random or, like a padding mask, a prefix. It may mask all keys of a query."""
        shape = self.mask_shape(scores)
        if self.chance():
            return self.strided(self.floats(*shape) > -0.5)
        return torch.arange(shape[-1]) < self.integers(0, shape[-1], [*shape[:-1], 1], torch.int64)

    def bias(self, scores, fills=FILLS):
        if self.chance(0.3):
            return self.strided(self.floats(*self.mask_shape(scores)) * 3)
        visible = self.visible(scores)
        # Added to a fill of moderate size, a score keeps too few bits for two orders of summation to agree.
        fill = self.choice(fills)
        if fill in (-1e4, -1e9):
            visible = visible | (torch.arange(visible.size(-1)) == 0)
        return self.strided(torch.where(visible, 0.0, fill))

    def merging(self, scores):
        return self.choice([None, [], [scores[0], scores[2], -1], [-1]])

    def attention(self):
        repeats, group = self.choice([1, 1, 2, 3]), self.choice([1, 1, 2])
        operands, scores = self.operands(repeats * group)
        mask = self.choice([None, self.visible(scores), self.bias(scores)])
        is_causal, scale = mask is None and self.chance(0.7), self.choice([None, 0.1, -0.3])
        return *operands, mask, is_causal, scale, group > 1, repeats, self.merging(scores)

    def eager_attention(self):
        repeats = self.choice([1, 1, 2])
        (query, query_view, key, key_view, *value), scores = self.operands(repeats)
        is_transposed = not key_view and self.chance()
        key = key.transpose(2, 3) if is_transposed else key
        masks = [None, self.choice([None, self.floats(*self.mask_shape(scores))]), None]
        if self.chance():
            masks[0] = self.bias(scores, FILLS[1:])
        elif self.chance():
            hidden = ~self.visible(scores)
            masks[2] = hidden & (torch.arange(hidden.size(-1)) > 0)
        settings = self.choice(FILLS), is_transposed, repeats, self.merging(scores)
        return query, query_view, key, key_view, *value, self.uniform(0.05, 0.4), *masks, *settings

    attention_int16, eager_attention_int16 = attention, eager_attention

    def rotary(self):
        shape = [*(self.randint(1, 4) for _ in range(3)), 2 * self.choice(CHANNELS)]
        tables = [self.floats(*self.broadcast_from(shape[:3]), shape[3]) for _ in range(2)]
        halving = self.choice([3, -1]), self.choice([None, shape[3] // 2])
        return *self.heads(*shape, dense_rows=True), *tables, *halving

    def append(self):
        batch, heads, features = self.randint(1, 3), self.randint(1, 3), self.choice(CHANNELS)
        cache = self.floats(batch, self.randint(0, 9), heads, features).transpose(1, 2)
        news = self.heads(batch, heads, self.randint(1, 5), features, dense_rows=True)
        return cache.contiguous() if self.chance() else cache, *news

    def normalize(self):
        shape = [*(self.randint(1, 5) for _ in range(self.randint(0, 2))), self.choice(CHANNELS)]
        shapes = [[*(self.choice([1, *[size] * 4]) for size in shape[:-1]), shape[-1]] for _ in range(2)]
        x, residual = (self.strided(self.floats(*each) * 2 + 1) for each in shapes)
        residual, is_centred = self.choice([None, residual]), self.chance()
        weight, bias = (self.choice([None, self.strided(self.floats(shape[-1]))]) for _ in range(2))
        settings = self.choice([1e-3, 0.1]), is_centred, residual is not None and self.chance()
        return x, residual, self.choice([[], shape[-1:]]), weight, bias if is_centred else None, *settings


def viewed(x, view):
    if not view:
        return x
    axis, start, width, *shape = view
    return (x if width == -1 else x.narrow(axis, start, width)).reshape(shape).transpose(1, 2)


def _operands(arguments, repeats):
    query, key, value = map(viewed, arguments[::2], arguments[1::2])
    if repeats == 1:
        return query, key, value
    return query, key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)


def _merged(y, shape):
    if shape is None:
        return y
    return y.transpose(1, 2).reshape(shape) if shape else y.transpose(1, 2)


def attention(*arguments):
    *operands, mask, is_causal, scale, enable_gqa, repeats, shape = arguments
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        return _merged(
            bodies.attention(*_operands(operands, repeats), mask, is_causal, scale, enable_gqa), shape
        )


def eager_attention(*arguments):
    *operands, scale, bias, second_bias, hidden, fill, is_transposed, repeats, shape = arguments
    query, key, value = _operands(operands, repeats)
    key = key if is_transposed else key.transpose(-1, -2)
    return _merged(
        bodies.eager_attention(query, key, value, scale, None, bias, second_bias, hidden, fill), shape
    )


attention_int16, eager_attention_int16 = attention, eager_attention


def rotary(x, view, *rest):
    return bodies.rotary(viewed(x, view), *rest)


def append(cache, x, view):
    return torch.cat([cache, viewed(x, view)], 2)


def normalize(x, residual, shape, weight, bias, eps, is_centred, keeps_sum):
    total = x if residual is None else x + residual
    y = (
        F.layer_norm(total, x.shape[-1:], weight, bias, eps)
        if is_centred
        else bodies.rms_norm(total, eps, weight)
    )
    return y, total if keeps_sum else None
