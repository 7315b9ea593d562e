"""What the ops that compute do along each axis. ``axes`` explains the rules, and ``view_rules`` has more."""

from dataclasses import replace

from ..ir import Node, Value, constant
from . import geometry, symbolic
from .axes import Axes, Operands, Read, Rules, across, axis_index, broadcast_read, broadcast_shape, shape_of
from .symbolic import Shape, Unproved, sized

rule = Rules()


def _broadcasting(operands: Operands, tensors: list[Value]) -> Axes:
    shape = broadcast_shape(operands, tensors)
    return Axes(shape, [broadcast_read(operands, x, shape, range(len(shape))) for x in tensors])


@rule(
    "add sub rsub mul div pow neg abs square sqrt rsqrt reciprocal exp expm1 log log1p log2 sin cos erf sign "
    "floor ceil round maximum minimum max.other min.other clamp clamp_min clamp_max clip addcmul addcdiv "
    "relu relu6 leaky_relu elu selu celu gelu silu mish softplus sigmoid hardsigmoid hardswish hardtanh tanh "
    "eq ne lt le gt ge logical_not logical_and logical_or bitwise_not __and__ __or__ nan_to_num masked_fill "
    "where.self where.ScalarSelf where.ScalarOther where.Scalar lerp composite::gelu_tanh "
    "contiguous clone detach alias zeros_like ones_like full_like to.dtype to.device to.dtype_layout "
    "to.prim_dtype to.prim_Device remainder floor_divide fill"
)
def elementwise(node: Node, operands: Operands) -> Axes:
    return _broadcasting(operands, operands.tensors(node.inputs))


@rule("type_as to.other")
def _cast_like(node: Node, operands: Operands) -> Axes:
    return across(node.inputs[0], shape_of(operands, node.inputs[0]), [], [])


def _across_last(node: Node, operands: Operands, *becomes: symbolic.Axis) -> Axes:
    shape = shape_of(operands, node.inputs[0])
    first = axis_index(-len(becomes), len(shape))
    return across(node.inputs[0], shape, range(first, len(shape)), becomes)


def _weight_shape(node: Node, rank: int) -> list[int]:
    shape = geometry.weight_shape(node)
    if shape is None or len(shape) != rank:
        raise Unproved("has a weight that varies")
    return shape


@rule("linear.")
def _linear(node: Node, operands: Operands) -> Axes:
    if node.const("bias") is ...:
        raise Unproved("has a bias that varies")
    return _across_last(node, operands, sized(_weight_shape(node, 2)[0]))


@rule("embedding.")
def _embedding(node: Node, operands: Operands) -> Axes:
    indices = across(node.arg("indices"), shape_of(operands, node.arg("indices")), [], [])
    return replace(indices, shape=(*indices.shape, sized(_weight_shape(node, 2)[1])))


@rule("conv1d. conv2d. conv3d.")
def _convolution(node: Node, operands: Operands) -> Axes:
    axes = geometry.spatial_axes(node)
    outputs, _, *window = _weight_shape(node, axes + 2)
    settings = node.const("stride"), node.const("padding")
    keeps_sizes = set(window) == {1} and ... not in settings and tuple(map(set, settings)) == ({1}, {0})
    image = shape_of(operands, node.inputs[0])[-axes:] if keeps_sizes else [sized(None) for _ in window]
    return _across_last(node, operands, sized(outputs), *image)


@rule("conv_transpose1d conv_transpose2d conv_transpose3d")
def _transposed_convolution(node: Node, operands: Operands) -> Axes:
    _, outputs, *window = _weight_shape(node, geometry.spatial_axes(node) + 2)
    channels = None if node.const("groups") is ... else outputs * geometry.groups(node)
    return _across_last(node, operands, sized(channels), *(sized(None) for _ in window))


@rule(
    "max_pool1d max_pool2d max_pool3d avg_pool1d avg_pool2d avg_pool3d adaptive_avg_pool1d "
    "adaptive_avg_pool2d adaptive_avg_pool3d adaptive_max_pool1d adaptive_max_pool2d upsample_nearest1d "
    "upsample_nearest2d upsample_nearest3d upsample_linear1d upsample_bilinear2d upsample_bicubic2d "
    "upsample_trilinear3d"
)
def _resampling(node: Node, operands: Operands) -> Axes:
    axes, sizes = geometry.spatial_axes(node), node.has_arg("output_size") and node.const("output_size")
    known = sizes if isinstance(sizes, list) and len(sizes) == axes else [None] * axes
    return _across_last(node, operands, *map(sized, known))


@rule("__interpolate")
def _interpolate(node: Node, operands: Operands) -> Axes:
    return _across_last(node, operands, *(sized(None) for _ in shape_of(operands, node.inputs[0])[2:]))


def _keeping_shape(x: Value, shape: Shape, axes: list[int]) -> Axes:
    return across(x, shape, axes, [shape[axis] for axis in axes])


@rule("batch_norm. prelu.")
def _by_channel(node: Node, operands: Operands) -> Axes:
    if node.has_arg("training") and node.const("training") is not False:
        raise Unproved("takes statistics over the batch")
    shape = shape_of(operands, node.inputs[0])
    return _keeping_shape(node.inputs[0], shape, [axis_index(1, len(shape))])


@rule("group_norm. instance_norm. channel_shuffle.")
def _by_sample(node: Node, operands: Operands) -> Axes:
    shape = shape_of(operands, node.inputs[0])
    return _keeping_shape(node.inputs[0], shape, list(range(1, len(shape))))


@rule("layer_norm. rms_norm.")
def _norm(node: Node, operands: Operands) -> Axes:
    shape, sizes = shape_of(operands, node.inputs[0]), operands.items(node.arg("normalized_shape"))
    return _across_last(node, operands, *shape[-len(sizes) :])


def _across_rows(axes: Axes) -> Axes:
    """An elementwise op, followed by one across the last axis."""
    return replace(
        axes, reads=[replace(x, along=(*x.along[:-1], None)) if x.along else x for x in axes.reads]
    )


@rule("composite::add_layer_norm")
def _add_layer_norm(node: Node, operands: Operands) -> Axes:
    return _across_rows(_broadcasting(operands, [node.arg("x"), node.arg("residual")]))


@rule("composite::rms_norm composite::add_rms_norm")
def _rms_norm(node: Node, operands: Operands) -> Axes:
    if (weight := node.const("weight")) is ... or (weight is not None and weight.dim() != 1):
        raise Unproved("has a weight that is no vector")
    axes = _across_rows(_broadcasting(operands, list(node.inputs[: len(node.outputs)])))
    # The weight broadcasts the norm, but not the sum.
    if weight is not None and axes.shape[-1:] != (sized(len(weight)),):
        raise Unproved("has a weight that may broadcast")
    return axes


@rule("composite::rotary")
def _rotary(node: Node, operands: Operands) -> Axes:
    rank = len(shape_of(operands, node.arg("x")))
    if axis_index(node.const("axis"), rank) != rank - 1:
        raise Unproved("turns another axis than the last")
    return _across_rows(_broadcasting(operands, list(node.inputs[:3])))


def listed_axes(node: Node, rank: int) -> list[int]:
    """The axes that an op's ``dim`` or ``dims`` names. Naming none means all."""
    name = "dim" if node.has_arg("dim") else "dims"
    axes = node.const(name) if node.has_arg(name) else None
    if axes is None or axes == []:
        return list(range(rank))
    return [axis_index(axis, rank) for axis in (axes if isinstance(axes, list) else [axes])]


@rule("softmax.int log_softmax.int cumsum. flip. roll.")
def _along_axes(node: Node, operands: Operands) -> Axes:
    shape = shape_of(operands, node.inputs[0])
    return _keeping_shape(node.inputs[0], shape, listed_axes(node, len(shape)))


@rule("glu.")
def _glu(node: Node, operands: Operands) -> Axes:
    shape = shape_of(operands, node.inputs[0])
    return across(node.inputs[0], shape, listed_axes(node, len(shape)), [sized(None)])


@rule(
    "sum. sum.dim_IntList mean. mean.dim amax. amin. max. max.dim min. min.dim argmax. argmin. logsumexp. "
    "var.dim var.correction std.dim std.correction norm.ScalarOpt_dim linalg_vector_norm. linalg_norm."
)
def _reduction(node: Node, operands: Operands) -> Axes:
    shape = shape_of(operands, node.inputs[0])
    axes, keeps = listed_axes(node, len(shape)), node.has_arg("keepdim") and node.const("keepdim")
    if keeps is ...:
        raise Unproved("has a setting that varies")
    return across(node.inputs[0], shape, axes, [()] * len(axes) if keeps else None)


def _matrices(operands: Operands, *values: Value) -> list[Shape]:
    shapes = [shape_of(operands, value) for value in values]
    if min(map(len, shapes)) < 2:
        raise Unproved("multiplies a vector")
    return shapes


def _matrix_read(value: Value, shape: Shape, rank: int, *last: int | None) -> Read:
    """The read of matrices whose other axes broadcast, for a result of this rank."""
    return Read(value, shape, (*range(rank - len(shape), rank - len(last)), *last))


@rule("matmul. bmm. mm. baddbmm.")
def _matmul(node: Node, operands: Operands) -> Axes:
    biases, (x, y) = (
        (node.inputs[:1], node.inputs[1:3]) if node.kind == "aten::baddbmm" else ((), node.inputs)
    )
    left, right = _matrices(operands, x, y)
    shape = (*symbolic.broadcast([left[:-2], right[:-2]]), left[-2], right[-1])
    if broadcast_shape(operands, [bias for bias in biases if operands.shape(bias)], shape) != shape:
        raise Unproved("has a bias of another shape")
    rank = len(shape)
    reads = [_matrix_read(x, left, rank, rank - 2, None), _matrix_read(y, right, rank, None, rank - 1)]
    return Axes(shape, [*reads, *(broadcast_read(operands, bias, shape, range(rank)) for bias in biases)])


@rule("scaled_dot_product_attention. composite::attention composite::eager_attention")
def _attention(node: Node, operands: Operands) -> Axes:
    if node.has_arg("dropout_p") and node.const("dropout_p") != 0:
        raise Unproved("is random")
    is_eager = node.has_arg("transposed_key")
    # These are in the order in which they are applied.
    names: tuple[str, ...] = ("attn_mask", "mask", "bias", "second_bias", "hidden")
    names = ("bias",) if node.has_arg("by_window") else names
    masks = operands.tensors([node.arg(name) for name in names if node.has_arg(name)])
    query, key, value = _matrices(operands, *node.inputs[:3])
    # With grouped queries, a head of keys serves several of the result's.
    inner = 3 if node.has_arg("enable_gqa") and node.const("enable_gqa") is not False else 2
    batches = symbolic.broadcast([query[:-2], *((*x[:-inner], *[()] * (inner - 2)) for x in (key, value))])
    plain = (*batches, query[-2], key[-1 if is_eager else -2])
    scores = broadcast_shape(operands, masks, plain)
    if len(scores) != len(plain) or len(scores) != len(query) or min(len(key), len(value)) < inner:
        raise Unproved("has operands of different ranks")
    # Torch's own op lets no mask enlarge the scores.
    scores, rank = scores if is_eager else plain, len(scores)
    rows = (*range(rank - 1), None)
    reads = [
        Read(node.inputs[0], query, rows),
        _matrix_read(node.inputs[1], key, rank, *[None] * inner),
        _matrix_read(node.inputs[2], value, rank, *[None] * (inner - 1), rank - 1),
        *(broadcast_read(operands, mask, scores, rows) for mask in masks),
    ]
    is_causal = node.has_arg("is_causal") and constant(node.arg("is_causal")) is not False
    if not symbolic.is_fixed(*query[-inner:-2]):
        raise Unproved("shares keys between samples or positions")
    return Axes((*scores[:-1], value[-1]), reads, indexed=range(rank - inner, rank - 2 + is_causal))


@rule("composite::window_attention")
def _window_attention(node: Node, operands: Operands) -> Axes:
    axes = _attention(node, operands)
    scores = (*axes.shape[:-1], shape_of(operands, node.arg("transposed_key"))[-1])
    windows = symbolic.reshaped(scores, operands.sizes(node.arg("by_window"), scores))
    # The mask is read whole, so it must not tell samples apart.
    mask = shape_of(operands, node.arg("mask"))
    masked = symbolic.broadcast([windows, mask])
    undone = symbolic.reshaped(masked, operands.sizes(node.arg("shape"), masked))
    if not symbolic.is_fixed(*mask, *scores[1:], *undone[1:]) or len(undone) != len(scores):
        raise Unproved("has sizes that may not keep samples apart")
    shape = (*symbolic.broadcast([undone[:-2], axes.shape[:-2]]), undone[-2], axes.shape[-1])
    return replace(axes, shape=shape, indexed=range(1, len(shape)))
