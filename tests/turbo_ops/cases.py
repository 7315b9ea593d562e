"""Seeded calls of each quantized op. A method that has an op's name returns random arguments for that op."""

import math
import random

import torch
from turbo_ops import reference_ops
from turbo_ops.reference_ops import Int4Weights, Int8Weights, WinogradWeights

# These counts lie around each width of a vector and of a tile.
CHANNELS = (1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 24, 31, 32, 33, 48, 63, 64, 65, 70, 130)
_SETTINGS = {
    "clamp": [(0.0, 6.0), (-0.5, 0.25), (-math.inf, 1.0), (-1.0, math.inf), (0.5, 0.5)],
    "leaky_relu": [(0.125, 0.0), (-0.5, 0.0), (2.0, 0.0)],
    "elu": [(1.0, 0.0), (0.3, 0.0)],
}


class RandomArguments(random.Random):
    """With ``exact``, scales are powers of two and activations are piecewise linear, so no float is ever rounded."""

    def __init__(self, seed, exact=False):
        super().__init__(seed)
        self.exact = exact
        self.generator = torch.Generator().manual_seed(self.getrandbits(32))

    def chance(self, probability=0.5):
        return self.random() < probability

    def scale(self, about):
        return (
            2.0 ** round(math.log2(about))
            if self.exact
            else float(torch.tensor(about * self.uniform(0.7, 1.4)))
        )

    def zero_point(self):
        return self.choice([0, 255, 128, self.randint(0, 255)])

    def integers(self, low, high, shape, dtype):
        """Any values, or only the two extremes, or one extreme throughout."""
        values = torch.randint(low, high + 1, shape, generator=self.generator)
        if self.chance(0.2):
            values = torch.where(values % 2 == 0, low, high)
        elif self.chance(0.1):
            values = torch.full(shape, self.choice([low, high]))
        return values.to(dtype)

    def floats(self, *shape):
        values = torch.randn(shape, generator=self.generator)
        return (values * 32).round() / 32 if self.exact else values

    def strided(self, x):
        """The same values: as they are, with channels innermost, or as a view with gaps in any order."""
        if x.dim() == 0 or self.chance(0.3):
            return x
        if x.dim() > 2 and self.chance(0.6):
            return x.movedim(1, -1).contiguous().movedim(-1, 1)
        order = self.sample(range(x.dim()), x.dim())
        gaps = [self.choice([1, 1, 2]) for _ in order]
        room = x.new_zeros([(x.size(axis) + 1) * gap for axis, gap in zip(order, gaps, strict=True)])
        view = room[tuple(slice(gap, None, gap) for gap in gaps)]
        return view.permute([order.index(axis) for axis in range(x.dim())]).copy_(x)

    def quantized(self, shape):
        return self.strided(self.integers(0, 255, shape, torch.uint8))

    def operand(self, shape, may_be_float=False):
        x = self.strided(self.floats(*shape)) if may_be_float and self.chance(0.3) else self.quantized(shape)
        return x, self.scale(0.02), self.zero_point()

    def activation(self):
        piecewise_linear = ["none", "relu", "clamp", "leaky_relu"]
        name = self.choice(piecewise_linear if self.exact else [*reference_ops.ACTIVATIONS, "none", "relu"])
        return name, *self.choice(_SETTINGS.get(name, [(0.0, 0.0)]))

    def output_qparams(self):
        return (None, 0) if self.chance(0.35) else (self.scale(0.04), self.zero_point())

    def batch(self):
        return self.choice([0, 1, 1, 1, 1, 2, 2, 3])

    def shape(self):
        leading = [self.choice([0, *[1, 2, 3, 5] * 4]) for _ in range(self.randint(0, 3))]
        return [] if self.chance(0.05) else self.sample([*leading, self.choice(CHANNELS)], len(leading) + 1)

    def broadcast_from(self, shape):
        """A shape that broadcasts to this one, and is often the same."""
        if self.chance():
            return list(shape)
        return [self.choice([1, size]) for size in shape[self.randint(0, len(shape)) :]]

    def broadcast_with(self, shape):
        return [2, *shape] if self.chance(0.1) else self.broadcast_from(shape)

    def image(self, least, channels=None, batched=False):
        """The shape of an image that has at least these sizes, and often no more."""
        sizes = [max(1, size) + self.choice([0, 0, 1, 2, 5, 11 if len(least) < 3 else 3]) for size in least]
        batch = [self.batch()] if batched or self.chance(0.85) else []
        return [*batch, channels or self.choice(CHANNELS), *sizes]

    def each_axis(self, axes, choices):
        if self.chance(0.6):
            return [self.choice(choices)] * axes
        return [self.choice(choices) for _ in range(axes)]

    def weights(self, shape, groups=1, input_scale=0.02):
        # Weights up to 64 in magnitude cannot saturate, and take another path on AVX2.
        most = self.choice([64, 128])
        values = self.integers(-most, min(most, 127), shape, torch.int8)
        about = 1 / (math.sqrt(math.prod(shape[1:])) * 3000 * input_scale)
        scale = torch.tensor([self.scale(about * self.choice([1, 2])) for _ in range(shape[0])])
        return Int8Weights(
            self.strided(values), self.strided(scale), self.strided(self.floats(shape[0])), groups
        )

    def matrix(self, outputs, features):
        if self.chance():
            return self.weights((outputs, features))
        values = self.integers(0, 255, (outputs, (features + 1) // 2), torch.uint8)
        if features % 2:
            values[:, -1] %= 16
        groups = (outputs, (features + 31) // 32)
        scale, zero_point = self.floats(*groups) / (4 * math.sqrt(features)), self.floats(*groups) * 2 + 8
        tensors = map(self.strided, (values, scale.bfloat16(), zero_point.bfloat16()))
        return Int4Weights(*tensors, self.floats(outputs), features)

    def post_ops(self, shape):
        """The post-op arguments of a static layer whose output has this shape."""
        post_ops = (*self.activation(), *self.output_qparams())
        if self.chance():
            return post_ops
        return *post_ops, *self.operand(self.broadcast_with(shape), may_be_float=True), self.chance()

    def quantize(self):
        return (
            self.strided(self.floats(*self.shape())),
            self.scale(self.choice([0.005, 0.06])),
            self.zero_point(),
        )

    def dequantize(self):
        return self.operand(self.shape())

    def activate(self):
        return *self.operand(self.shape(), may_be_float=True), *self.activation(), *self.output_qparams()

    def add(self):
        shape = self.shape()
        first, second = (self.operand(self.broadcast_from(shape), may_be_float=True) for _ in range(2))
        return *first, *second, *self.activation(), *self.output_qparams()

    multiply = add

    def affine(self):
        shape = self.shape()
        gain, bias = (self.strided(self.floats(*self.broadcast_with(shape))) for _ in range(2))
        return *self.operand(shape, may_be_float=True), gain, bias, *self.activation(), *self.output_qparams()

    def shuffle_channels(self):
        pixels = self.randint(1, 5), self.randint(1, 5)
        return (
            self.quantized([self.randint(0, 2), self.choice([1, 2, 2, 3]), self.choice(CHANNELS), *pixels]),
        )

    def cat(self):
        shape = self.shape() or [3]
        dim, parts = self.randrange(-len(shape), len(shape)), []
        for _ in range(self.randint(1, 4)):
            shape[dim] = self.choice([0, 1, 3, 16, 21])
            parts.append(self.operand(shape, may_be_float=True))
        tensors, scales, zero_points = map(list, zip(*parts, strict=True))
        return tensors, scales, zero_points, dim, *self.choice([parts[0][1:], (self.scale(0.04), 100)])

    def _window(self, dilations):
        axes = self.choice([1, 2, 2, 3])
        size, stride = self.each_axis(axes, [1, 2, 3, 3, 5]), self.each_axis(axes, [1, 2, 2, 3])
        dilation, padding = self.each_axis(axes, dilations), [self.randint(0, k // 2) for k in size]
        least = [d * (k - 1) + 1 - 2 * p for k, d, p in zip(size, dilation, padding, strict=True)]
        # Torch refuses a volume that is smaller than an average's window without its padding.
        least = list(map(max, least, size)) if axes == 3 else least
        return self.image(least), size, stride, padding, dilation

    def max_pool(self):
        shape, *window = self._window([1, 1, 2, 3])
        return self.quantized(shape), *window, self.chance()

    def float_max_pool(self):
        shape, *window = self._window([1])
        return self.strided(self.floats(*shape)), *window, self.chance()

    def avg_pool(self):
        shape, *window, _ = self._window([1])
        divisor = 4 if self.exact else self.choice([None, None, None, 5])
        return *self.operand(shape), *window, self.chance(), self.chance(), divisor, *self.output_qparams()

    def adaptive_avg_pool(self):
        size = self.each_axis(self.choice([1, 2, 2, 3]), [1, 1, 2, 3, 7])
        return *self.operand(self.image([1] * len(size))), size, *self.output_qparams()

    def resize(self):
        axes, mode = self.choice([1, 2, 2, 3]), self.choice(["nearest", "linear"])
        size, factors = self.each_axis(axes, [1, 2, 4, 7, 12, 26]), None
        if self.chance():
            # Where another factor gives just once or twice the size, torch's nearest kernels disagree.
            close = [1.1, 2.2] if mode == "linear" else []
            size, factors = None, self.each_axis(axes, [0.5, 0.7, 1.0, 1.5, 2.0, 2.0, 2.6, 3.0, *close])
        x = self.operand(self.image([2 if factors else 1] * axes, batched=True))
        return *x, size, factors, mode, mode == "linear" and self.chance(), *self.output_qparams()

    def rows(self):
        return self.choice(
            [[], [0], [1], [1], [2], [3], [5], [6], [7], [13], [2, 0], [1, 1], [2, 9], [3, 2, 7]]
        )

    def linear(self):
        rows, features, outputs = self.rows(), self.choice(CHANNELS), self.choice(CHANNELS)
        return (
            *self.operand([*rows, features]),
            self.weights((outputs, features)),
            *self.post_ops([*rows, outputs]),
        )

    def _channels(self):
        """Groups, and the inputs and outputs of each: dense, with few inputs, depthwise or grouped."""
        return self.choice(
            [
                (1, self.choice(CHANNELS), self.choice(CHANNELS)),
                (1, self.choice([1, 3, 4]), self.choice(CHANNELS)),
                (self.choice(CHANNELS), 1, self.choice([1, 1, 1, 2, 3])),
                (self.choice([2, 3]), self.choice([1, 2, 3, 4, 8, 9]), self.choice([1, 4, 15, 16, 17, 33])),
            ]
        )

    def convolution(self):
        axes, (groups, inputs, outputs) = self.choice([1, 1, 2, 2, 2, 2, 2, 3]), self._channels()
        size, stride = (
            self.each_axis(axes, [1, 1, 2, 3, 3, 3, 5, 7] if axes < 3 else [1, 2, 3]),
            self.each_axis(axes, [1, 1, 1, 2, 2, 3]),
        )
        dilation = self.each_axis(axes, [1, 1, 1, 2, 3])
        extents = [d * (k - 1) + 1 for k, d in zip(size, dilation, strict=True)]
        # A padding as wide as the window leaves some windows entirely in the padding.
        padding = [self.choice([0, extent // 2, extent // 2, extent]) for extent in extents]
        least, extra = [extent - 2 * p for extent, p in zip(extents, padding, strict=True)], None
        if self.chance(0.25):
            least = [math.ceil((1 - room) / s) + 1 for room, s in zip(least, stride, strict=True)]
            extra = [self.randrange(max(s, d)) for s, d in zip(stride, dilation, strict=True)]
        x = self.operand(self.image(least, groups * inputs))
        layer = (
            *x,
            self.weights((groups * outputs, inputs, *size), groups),
            stride,
            padding,
            dilation,
            extra,
        )
        shape = [*x[0].shape[: -axes - 1], groups * outputs]
        for axis, length in enumerate(x[0].shape[-axes:]):
            slack = 2 * padding[axis] - extents[axis]
            shape.append(
                (length - 1) * stride[axis] - slack + extra[axis]
                if extra
                else (length + slack) // stride[axis] + 1
            )
        return *layer, *self.post_ops(shape)

    def preactivated_convolution(self):
        batch, _, *sizes = self.image([1] * self.choice([1, 2, 2, 3]), batched=True)
        widths, outputs = [self.choice(CHANNELS) for _ in range(self.randint(1, 3))], self.choice(CHANNELS)
        parts = [self.quantized([batch, width, *sizes]) for width in widths]
        # These are powers of two, so that the activated values are rounded as the reference rounds them.
        exact = RandomArguments(self.random(), exact=True)
        gain, bias = (self.strided(exact.floats(sum(widths))) for _ in range(2))
        limits = self.choice([(0.0, math.inf), (-math.inf, math.inf), (-0.5, 1.0)])
        first = (
            exact.scale(0.02),
            self.zero_point(),
            gain,
            bias,
            *limits,
            exact.scale(0.02),
            self.zero_point(),
        )
        weights = self.weights((outputs, sum(widths), *[1] * len(sizes)))
        return parts, *first, weights, *self.post_ops([batch, outputs, *sizes])

    def winograd_convolution(self):
        inputs, outputs = self.choice([32, 64, 96]), self.choice([64, 128])
        padding = self.each_axis(2, [0, 1, 1, 2])
        x = self.operand(self.image([3 - 2 * p for p in padding], inputs))
        sizes = [size + 2 * p - 2 for size, p in zip(x[0].shape[-2:], padding, strict=True)]
        weights = WinogradWeights(*self.weights((outputs, inputs, 3, 3))[:3])
        return *x, weights, padding, *self.post_ops([*x[0].shape[:-3], outputs, *sizes])

    def convolution_chain(self):
        *batch, _, height, width = self.image([9, 9])
        # A tall image is cut into bands.
        height += 5000 * self.chance(0.15)
        widths = [self.choice([3, 8, 16]) for _ in range(self.randint(1, 2))]
        parts = [self.operand([*batch, channels, height, width]) for channels in widths]
        # The later qparams are powers of two, so that the reference rounds as the kernels do.
        exact, channels, layers = RandomArguments(self.random(), exact=True), sum(widths), []
        for _ in range(self.randint(1, 3)):
            groups = self.choice([1, 1, channels])
            outputs = channels if groups > 1 else self.choice([4, 17])
            size, stride = self.each_axis(2, [1, 3, 3]), self.each_axis(2, [1, 1, 2])
            padding = [self.choice([k // 2, k // 2, k]) for k in size]
            height, width = (
                (n + 2 * p - k) // s + 1
                for n, p, k, s in zip((height, width), padding, size, stride, strict=True)
            )
            weights = exact.weights((outputs, channels // groups, *size), groups)
            window = [outputs, *size, *stride, *padding, 1, 1]
            layers.append((weights, exact.scale(0.02), self.zero_point(), window, *exact.activation()))
            channels = outputs
        packs, scales, zero_points, windows, names, alphas, betas = map(list, zip(*layers, strict=True))
        qparams = [exact.scale(0.02) for _ in parts] + scales, [part[2] for part in parts] + zero_points
        first = [part[0] for part in parts] + packs, self.choice([-3, len(batch)]), *qparams
        result = self.post_ops([*batch, channels, height, width])[3:]
        return *first, [x for window in windows for x in window], " ".join(names), alphas, betas, *result

    def global_average(self):
        axes = self.randint(1, 3)
        return self.strided(self.floats(*self.image([1] * axes))), axes

    def group_norm(self):
        groups, size = self.choice([1, 2, 5, 17]), self.choice([1, 3, 16])
        x = self.floats(*self.image([3] * self.randint(1, 3), groups * size, batched=True)) + 2
        x = self.strided(x) if len(x) else x
        weight, bias = (self.choice([None, self.strided(self.floats(groups * size))]) for _ in range(2))
        return x, self.choice([groups, None]), weight, bias, 0.01, *self.activation(), *self.output_qparams()

    def _depthwise(self, channels, inputs):
        """The shape of an image, and the arguments from the weight on."""
        axes = self.choice([1, 2, 2, 2])
        size, stride = self.each_axis(axes, [1, 2, 3, 3, 3, 5, 5, 7]), self.each_axis(axes, [1, 1, 2, 2, 3])
        dilation = self.each_axis(axes, [1, 1, 1, 1, 2])
        extents = [d * (k - 1) + 1 for k, d in zip(size, dilation, strict=True)]
        padding = [self.choice([0, extent // 2, extent // 2, extent]) for extent in extents]
        shape = self.image([extent - 2 * p for extent, p in zip(extents, padding, strict=True)], inputs)
        # A wide image has several strips.
        shape[-1] += 250 * self.chance(0.05)
        layer = self.strided(self.floats(*size, channels) / 4), self.strided(self.floats(channels))
        output = self.output_qparams()
        return shape, (*layer, stride, padding, dilation, *self.activation(), *output, output[0] is None)

    def float_depthwise(self):
        channels = self.choice(CHANNELS)
        shape, layer = self._depthwise(channels, channels)
        return *self.operand(shape, may_be_float=True), *layer

    def expand_depthwise(self):
        channels, inputs = self.choice(CHANNELS), self.choice([4, 8, 24, 68])
        shape, layer = self._depthwise(channels, inputs)
        weights = self.weights((channels, inputs, *[1] * len(layer[2])))
        return *self.operand(shape), weights, *self.activation(), *layer

    def dynamic_linear(self):
        features, outputs, gated = self.choice([*CHANNELS, 100, 255]), self.choice(CHANNELS), self.chance(0.3)
        rows, rotated = self.rows(), self.chance()
        factors = self.choice([None, self.strided(self.floats(features))])
        x = self.floats(*rows, features) * (self.floats(*rows, 1) > -1.5)
        # How a near tie rounds depends on the order of float sums, so rows that have one are replaced.
        while (ties := _near_ties(x, factors, rotated)).any():
            x = torch.where(ties, self.floats(*rows, features), x)
        residual = self.choice([None, self.strided(self.floats(*self.broadcast_with([*rows, outputs])))])
        weights = self.matrix(outputs * (1 + gated), features)
        return self.strided(x), weights, factors, rotated, *self.activation(), gated, residual

    def linear_block(self):
        features, outputs, rows = self.choice(CHANNELS), self.choice(CHANNELS), self.rows()
        norm, hidden, width = (
            (None, False, None, None),
            (None, None, False, "none", 0.0, 0.0, False),
            features,
        )

        def vector(size):
            return self.choice([None, self.strided(self.floats(size))])

        if self.chance(0.7):
            norm = self.choice([1e-5, 0.1]), self.chance(), vector(features), vector(features)
        if self.chance(0.7):
            gated = self.chance(0.3)
            width = self.choice([16, 48] if gated else CHANNELS)
            weights = self.matrix(width * (1 + gated), features)
            hidden = weights, vector(features), self.chance(), *self.activation(), gated
        residual = self.choice([None, self.strided(self.floats(*self.broadcast_with([*rows, outputs])))])
        last = self.matrix(outputs, width), vector(width), self.chance(), residual
        return self.strided(self.floats(*rows, features)), *last, *norm, *hidden

    def embedding(self):
        entries, features = self.choice(CHANNELS), self.choice([*CHANNELS, 100, 255])
        indices = self.integers(0, entries - 1, self.rows(), self.choice([torch.int64, torch.int32]))
        factors = self.choice([None, self.strided(self.floats(features))])
        return self.strided(indices), self.matrix(entries, features), factors, self.chance()


def _near_ties(x, factors, rotated):
    scaled, _ = reference_ops.scaled_rows(x, factors, rotated)
    return ((scaled % 1 - 0.5).abs() < 2e-4).any(-1, keepdim=True)
