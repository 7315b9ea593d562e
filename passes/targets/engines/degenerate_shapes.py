"""Keeps oneDNN's convolution from the shapes that it gets wrong on CPUs with AVX-512 VNNI or AMX.

It misreads an input that gives a strided window one column of several rows, and a padded volume of one
slice. Such an input gets zeros for one more column or slice of the result, which is then dropped.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

from torch import Tensor

from ...backend.target import Trap
from ...ir import Builder, Node, Value
from ...ir.types import CHANNELS_LAST
from ...ops import geometry

Padder = Callable[[Builder, Value, list[int]], Value]


def _skips_rows(conv: Node) -> bool:
    windows = geometry.windows(conv)
    has_own_kernel = geometry.is_depthwise(conv) or all(window.size == 1 for window in windows)
    return not has_own_kernel and any(window.stride > window.size for window in windows[:-1])


SKIPS_ROWS = Trap(
    "with AMX, oneDNN overruns a buffer if a stride is taller than the window",
    lambda op: _skips_rows(op.node),
)


def misreads_columns(conv: Node) -> bool:
    *others, across = geometry.windows(conv)
    return bool(others) and across.stride > 1 and across.size > 1 and not geometry.is_depthwise(conv)


def _misreads_slices(conv: Node, windows: list[geometry.Window]) -> bool:
    return len(windows) == 3 and windows[0].padding > 0 and not geometry.is_depthwise(conv)


def is_at_risk(conv: Node) -> bool:
    return _skips_rows(conv) or misreads_columns(conv) or _misreads_slices(conv, geometry.windows(conv))


def convolve_safely(
    build: Builder, conv: Node, x: Value, padding: list[int], pad: Padder, convolve: Callable[[Value], Value]
) -> Value:
    """``convolve(x)``, which pads by ``padding``, with ``pad`` enlarging any degenerate input first."""
    windows = [replace(w, padding=size) for w, size in zip(geometry.windows(conv), padding, strict=True)]

    def extended(x: Value, axis: int, is_degenerate: Value) -> Value:
        sides = [0] * (-2 * axis - 1) + [windows[axis].stride]
        return build.choose(is_degenerate, lambda inner: pad(inner, x, sides), lambda _: x)

    def cropped(y: Value, axis: int, is_degenerate: Value) -> Value:
        def without_last(inner: Builder) -> Value:
            part = inner.op("aten::slice.Tensor", y, axis, 0, -1, 1)
            return inner.op("aten::clone", part, memory_format=CHANNELS_LAST[len(windows) + 2])

        return build.choose(is_degenerate, without_last, lambda _: y)

    tests = list(_tests(build, conv, x, windows))
    for test in tests:
        x = extended(x, *test)
    y = convolve(x)
    for test in tests:
        y = cropped(y, *test)
    return y


def crops_result(node: Node) -> bool:
    """Whether a branch gives a convolution's result, or a channels-last copy of all but the end of it."""
    if node.kind != "prim::If":
        return False
    return [each.kind for block in node.blocks for each in block] == ["aten::slice", "aten::clone"]


def _tests(
    build: Builder, conv: Node, x: Value, windows: list[geometry.Window]
) -> Iterator[tuple[int, Value]]:
    """Each axis that may be degenerate, counted from the end, and whether it is."""
    if misreads_columns(conv):
        down, across = (window.span + window.stride - 2 * window.padding for window in windows[-2:])
        yield -1, build.inline(_is_tall_and_narrow, x, down, across)
    if _misreads_slices(conv, windows):
        yield -3, build.op("aten::eq.int", build.op("aten::size.int", x, -3), 1)


def _is_tall_and_narrow(x: Tensor, two_rows: int, two_columns: int) -> bool:
    return x.size(-1) < two_columns and x.size(-2) >= two_rows
