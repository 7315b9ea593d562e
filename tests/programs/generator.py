"""Draws programs with branches, loops, views, writes, state and containers, and the calls to try them on.

A program has a stem, a body that keeps the shape, and heads that change it in any way. In a template,
``{a}`` and ``{b}`` are variables, ``{x}`` is the operand, and the other fields are ``_Fields``' methods.
"""

import math
import random
from dataclasses import dataclass

import torch
from sources import listed
from support import batch_norm, noise
from torch import nn

NAMES = ("p", "q", "r")

EXPRESSIONS = """
    self.conv({a}) | self.conv({a}) | F.conv{n}d({a}, {same_conv}) | F.conv{n}d({a}, {same_conv})
    torch.relu(F.conv{n}d({a}, {same_conv})) | torch.relu(F.conv{n}d({a}, {same_conv}) + {b})
    F.linear({a}.movedim(1, -1), {linear}).movedim(-1, 1) | ({a}.transpose(1, -1) @ {matrix}).transpose(1, -1)
    self.norm(F.conv{n}d({a}, {same_conv})) | self.norm({a}) | F.group_norm({a}, 2)
    F.conv{n}d({a}, self.conv.weight, None, 1, "same") | F.avg_pool{n}d(F.conv_transpose{n}d({a}, {doubling}), 2)
    {a} + {b} | {a} * torch.sigmoid({b}) | {a} - {b} | {a} + 0.5 | {a} * -0.5 | {a} + {b}.mean({space}, True)
    {a}.mean({space}, True) * {b} | {a}[:, :1] + {b} | {a}[:1] * torch.tanh({b})
    torch.relu({a}) | F.relu6({a}) | F.hardswish({a}) | F.silu({a}) | torch.tanh({a}) | torch.sin({a})
    F.leaky_relu({a}, {slope}) | {a}.clamp({limits}) | F.dropout({a}, 0.5, False)
    F.max_pool{n}d({a}, 3, 1, 1) | F.avg_pool{n}d(F.pad({a}, [1, 1] * {n}), 3, 1)
    F.interpolate(F.adaptive_avg_pool{n}d({a}, {few}), {a}.size()[2:])
    {a} | {a}.clone() | {a}.contiguous() | {a}.detach() | {a}.flip(-1) | {a}.mean({space}, True).expand_as({b})
    {a}.flatten(1).view({a}.size()) | {a}.flatten(2).reshape({a}.size()) | {a}.view(-1).view({a}.size())
    {a}.movedim(1, -1).flatten(1, -2).reshape({a}.movedim(1, -1).size()).movedim(-1, 1)
    {a}.transpose(-1, -2).contiguous().transpose(-1, -2) | {a}.transpose(0, 1).clone().transpose(0, 1)
    torch.cat([{a}, {b}], 1)[:, ::2] | torch.cat([{a}[:, :2], {b}[:, 2:]], 1) | torch.stack([{a}, {b}])[1]
    torch.cat([{a}, {b}]).chunk(2)[1] | ({a}, {b})[1] | [{a}, {b}][0] | {{"key": {a}}}["key"]
    kept[-1] | kept[0] | torch.stack(kept).mean(0) | torch.ones_like({a}) | {a} + self.memory.mean([0] + {space}, True)
    torch.jit._wait(torch.jit._fork(self.conv, {a}))
"""
EFFECTS = """
    {a}.relu_() | {a}.mul_(-0.5) | {a}.add_(self.conv({b})) | {a} += F.conv{n}d({b}, {same_conv}) | F.hardtanh_({a})
    {a}[:, 1].neg_() | {a}[0] = torch.sin({b}[-1]) | {a}.transpose(1, 2)[:, :2].zero_() | {a}.flatten(1).mul_(0.5)
    {a}.masked_fill_(flags, 0.25) | kept.append({a}) | kept[0] = {a} | kept[-1].neg_() | {a}, {b} = {b}, {a}
    self.memory = {a} | self.memory.mul_(-0.5)
"""
# No test depends on a quantized value, so float and quantized runs take the same way.
HEADERS = "if flag: | if not flag: | if len(kept) > 1: | for _ in range(2): | for _ in range(int(flag)):"
# These keep the rank and the channels.
STEPS = """
    F.conv{n}d({x}, {any_conv}) | F.conv{n}d({x}, {any_conv}) | torch.relu(F.conv{n}d({x}, {any_conv}))
    F.conv{n}d(F.hardswish(F.conv{n}d({x}, {widening})), {narrowing}) | F.conv_transpose{n}d({x}, {transposed})
    F.max_pool{n}d({x}, {window}, {dilation}, ceil_mode={coin}) | F.avg_pool{n}d({x}, {window}, {coin}, {coin})
    F.max_pool{n}d({x}, 2) | F.adaptive_avg_pool{n}d({x}, {few}) | F.interpolate({x}, scale_factor={factor})
    F.interpolate({x}, [{few}] * {n}, mode="{smooth}") | F.pad({x}, {sides}) | F.group_norm({x}, 2)
    {x}.transpose(2, -1) | {x}[..., ::2] | {x}[..., :1] | {x}[:1] | {x}.flatten(2).reshape({x}.size())
    torch.sigmoid({x}) | F.relu6({x})
"""
ENDS = """
    {x} | {x} | {x} | {x} | {x}.mean({space}) | {x}.flatten(1) | {x}[0] | {x} * 300.0 | {x}.max(1)[0]
    F.linear(F.adaptive_avg_pool{n}d({x}, 1).flatten(1), {linear}) | F.linear({x}.movedim(1, -1), {linear})
"""
SLOPE = """
    leaf = x.detach().clone().requires_grad_(True)
    slope = torch.autograd.grad([torch.tanh(self.conv(torch.tanh(self.conv(leaf)))).sum()], [leaf])[0]
    assert slope is not None
"""


@dataclass(frozen=True)
class Program:
    """``body`` holds statements, each as its lines, and ``heads`` the expressions that are returned."""

    start: list[str]
    body: list[list[str]]
    heads: list[str]
    members: dict
    calibration: list[tuple]
    calls: list[tuple]

    @property
    def source(self):
        lines = [
            *self.start,
            *(line for part in self.body for line in part),
            f"return [{', '.join(self.heads)}]",
        ]
        return "\n".join(["def forward(self, x, flags, flag: bool):", *_indented(lines)])


def draw(seed, large=False):
    """A program that may still raise. In a ``large`` one, 8 bits make the layers faster."""
    chance = random.Random(seed)
    torch.manual_seed(chance.getrandbits(32))
    axes, channels = chance.choice([1, 2, 2, 3]), 32 if large else chance.choice([4, 8])
    fields = _Fields(chance, axes, channels)
    start = [chance.choice(["pass", f"assert x.dim() == {axes + 2}"])]
    start += [fields.fill("stem = F.conv{n}d(x, {same_conv})"), "p = stem", "r = x"]
    start += [fields.fill("q = torch.relu(F.conv{n}d(p, {same_conv}))"), "kept = [self.conv(x)]"]
    body = [_statement(fields, depth=2) for _ in range(chance.randint(2, 8))]
    heads = [
        _head(fields, name) for name in ("stem", *chance.sample([*NAMES, "kept[-1]"], chance.randint(1, 3)))
    ]
    if chance.random() < 0.08:
        start, heads = [*start, *listed(SLOPE)], [*heads, "slope"]
    sizes = {1: [96], 2: [14, 15], 3: [5, 6, 7]}[axes] if large else {1: [24], 2: [7, 8], 3: [5, 4, 6]}[axes]
    calibration = [_arguments([2, channels, *sizes], flag) for flag in (True, False, True, False)]
    shapes = [[2, channels, *sizes], [1, channels, *sizes]]
    for choices in ([1, 2, 3, 5, 9], [1, 2, 3], [1]):
        shapes.append([chance.choice([1, 1, 2, 3]), channels, *(chance.choice(choices) for _ in sizes)])
    calls = [_arguments(shape, chance.random() < 0.5) for shape in shapes]
    return Program(start, body, heads, fields.members, calibration, calls)


def _arguments(shape, flag):
    return noise(*shape), noise(*shape) > 1, flag


def _indented(lines):
    return [f"  {line}" for line in lines]


def _statement(fields, depth):
    chance = fields.chance
    kind = chance.choices(["assignment", "effect", "block", "branches"], [8, 3, depth, depth / 2])[0]
    if kind == "assignment":
        return [f"{chance.choice(NAMES)} = {fields.pick(EXPRESSIONS)}"]
    if kind == "effect":
        return [fields.pick(EFFECTS)]

    def block():
        return _indented(line for _ in range(chance.randint(1, 2)) for line in _statement(fields, depth - 1))

    return [fields.pick(HEADERS), *block()] if kind == "block" else ["if flag:", *block(), "else:", *block()]


def _head(fields, x):
    for _ in range(fields.chance.randint(0, 3)):
        x = fields.pick(STEPS, x)
    return fields.pick(ENDS, x)


class _Fields:
    """Fills templates. A field that stands for a layer's arguments adds its weights to ``members``."""

    def __init__(self, chance, axes, channels):
        self.chance, self.axes, self.channels = chance, axes, channels
        self.members = {
            "conv": getattr(nn, f"Conv{axes}d")(channels, channels, 3, padding=1).requires_grad_(False),
            "norm": batch_norm(getattr(nn, f"BatchNorm{axes}d"), channels).requires_grad_(False),
            "memory": noise(1, channels, *[1] * axes),
        }

    def pick(self, templates, x=""):
        return self.fill(self.chance.choice(listed(templates)), x)

    def fill(self, template, x=""):
        names = {"x": x, "n": self.axes, "a": self.chance.choice(NAMES), "b": self.chance.choice(NAMES)}
        drawn = {name: getattr(self, name)() for name in vars(_Fields) if f"{{{name}}}" in template}
        return template.format(**names, **drawn)

    def member(self, tensor):
        name = f"w{len(self.members)}"
        self.members[name] = tensor
        return f"self.{name}"

    def layer(self, shape, outputs, *settings):
        """A weight that keeps its input's power, a bias or none, and then the settings."""
        weight = self.member(noise(*shape) / math.sqrt(math.prod(shape) / outputs))
        bias = self.member(noise(outputs) / 4) if self.chance.random() < 0.8 else "None"
        return ", ".join(map(str, [weight, bias, *settings]))

    def each_axis(self, *choices):
        if self.coin():
            return [self.chance.choice(choices)] * self.axes
        return [self.chance.choice(choices) for _ in range(self.axes)]

    def groups(self):
        return self.chance.choice([1, 1, 2, self.channels])

    def conv(self, sizes, stride, padding, dilation, multiplier=1):
        groups, outputs = self.groups(), self.channels * multiplier
        return self.layer(
            [outputs, self.channels // groups, *sizes], outputs, stride, padding, dilation, groups
        )

    def same_conv(self):
        sizes, dilation = self.each_axis(1, 3, 3, 5), self.each_axis(1, 1, 1, 2)
        return self.conv(
            sizes, 1, [gap * (size // 2) for size, gap in zip(sizes, dilation, strict=True)], dilation
        )

    def any_conv(self, multiplier=1):
        settings = [(1, 2, 3, 5), (1, 1, 2, 3), (0, 1, 1, 2, 3), (1, 1, 2)]
        return self.conv(*(self.each_axis(*choices) for choices in settings), multiplier)

    def widening(self):
        return self.any_conv(multiplier=2)

    def narrowing(self):
        return self.layer([self.channels, 2 * self.channels, *[1] * self.axes], self.channels)

    def doubling(self):
        return self.layer([self.channels, self.channels, *[2] * self.axes], self.channels, 2)

    def transposed(self):
        groups, stride = self.groups(), self.each_axis(1, 2, 2)
        extra = [self.chance.randrange(step) for step in stride]
        shape = [self.channels, self.channels // groups, *self.each_axis(1, 2, 3, 4)]
        return self.layer(shape, self.channels, stride, self.each_axis(0, 1), extra, groups)

    def linear(self):
        return self.layer([self.channels, self.channels], self.channels)

    def matrix(self):
        return self.member(noise(self.channels, self.channels) / math.sqrt(self.channels))

    def window(self):
        return f"{self.each_axis(2, 3)}, {self.each_axis(1, 2, 3)}, {self.each_axis(0, 1)}"

    def dilation(self):
        return self.each_axis(1, 1, 2)

    def sides(self):
        return [self.chance.choice([0, 1, 2]) for _ in range(2 * self.chance.randint(1, self.axes))]

    def space(self):
        return list(range(2, self.axes + 2))

    def smooth(self):
        return ("linear", "bilinear", "trilinear")[self.axes - 1]

    def few(self):
        return self.chance.choice([1, 2, 3])

    def factor(self):
        return self.chance.choice([0.5, 1.5, 2.0, 2.1])

    def slope(self):
        return self.chance.choice([0.1, -0.5, 3.0])

    def limits(self):
        return self.chance.choice(["-0.3, 0.4", "min=0.2", "max=-0.2", "20.0, 30.0"])

    def coin(self):
        return self.chance.random() < 0.5
