"""The op table: one entry for each family of ops that can be quantized.

A new op needs an entry here, a kernel in each target that can run it, and an expect test.
"""

import math

import torch

from ..ir import Constant, Node, constant
from ..quant.qparams import QParams
from ..quant.request import Scheme
from . import kinds
from .entry import Derivation, Op, Worth, shared
from .kinds import aten

_ENTRIES: dict[tuple[str, str], Op] = {}
# A result must have this many steps to itself. A range of 4 bits has 15.
_FEWEST_STEPS = 14
_TANH_STEP = 2 / 256
# Adding a number may make the steps this many times coarser.
_MOST_COARSENING = 8


def register(entry: Op) -> None:
    for kind in entry.kinds:
        for overload in entry.overloads:
            _ENTRIES[kind, overload] = entry


def lookup(node: Node) -> Op | None:
    return _ENTRIES.get((node.kind, node.overload))


def entries() -> list[Op]:
    return list({entry.name: entry for entry in _ENTRIES.values()}.values())


def _constant_settings(node: Node) -> str | None:
    if all(isinstance(value, Constant) for value in node.inputs[1:]):
        return None
    return "its settings or parameters are computed at run time"


def _linear(node: Node) -> str | None:
    return _constant_settings(node) or (None if node.const("weight").dim() == 2 else "its weight is a vector")


def _convolution(node: Node) -> str | None:
    if problem := _constant_settings(node):
        return problem
    return None if node.const("weight").dim() == int(node.kind[-2]) + 2 else "its weight has the wrong rank"


def _add(node: Node) -> str | None:
    if node.const("alpha") != 1:
        return "it has a multiplier other than 1"
    return _scalar(node) if node.overload == "Scalar" else None


def _scalar(node: Node) -> str | None:
    number = node.const("other")
    is_real = isinstance(number, int | float) and abs(number) < 2**24
    return None if is_real else "its number is not a constant of moderate size"


def _batch_norm(node: Node) -> str | None:
    if node.const("training") is not False or node.const("running_mean") is None:
        return "it uses the statistics of each batch"
    return _constant_settings(node)


def _instance_norm(node: Node) -> str | None:
    uses_own = node.const("use_input_stats") is True and node.const("running_mean") is None
    return _constant_settings(node) if uses_own else "it keeps running statistics"


def _mean(node: Node) -> str | None:
    return None if node.const("dtype") is None else "it changes the dtype"


def _pad(node: Node) -> str | None:
    fills_zero = node.const("mode") == "constant" and node.const("value") in (None, 0)
    return None if fills_zero else "only padding with zeros has an 8-bit kernel"


def _recurrent(node: Node) -> str | None:
    if any(node.const(name) is ... for name in ("has_biases", "num_layers", "bidirectional", "train")):
        return "its settings are computed at run time"
    if node.const("train") and node.const("dropout") != 0:
        return "it applies dropout"
    layers = node.const("num_layers") * (2 if node.const("bidirectional") else 1)
    if sum(tensor.dim() == 2 for tensor in node.const("params")) != 2 * layers:
        return "torch has no 8-bit LSTM with projections"
    return _float32(node.const("params")[0])


def _cell(node: Node) -> str | None:
    if node.const("b_ih") is ... or node.const("b_hh") is ...:
        return "its biases are computed at run time"
    return _float32(node.const("w_ih"))


def _float32(weight: torch.Tensor) -> str | None:
    return None if weight.dtype == torch.float32 else "8-bit recurrent kernels take only float32"


def _embedding_bag(node: Node) -> str | None:
    if any(value.users for value in node.outputs[1:]):
        return "its bag sizes or indices are used too"
    if node.const("mode") not in (0, 1):
        return "8-bit bags can only sum or average"
    if node.has_arg("padding_idx") and node.const("padding_idx") is ...:
        return "its padding index is computed at run time"
    return None


def _clamp_fits(node: Node, operand: QParams) -> bool:
    low, high = map(constant, node.inputs[1:])
    lowest, highest = operand.limits
    lowest = lowest if low is None else max(low, lowest)
    highest = highest if high is None else min(high, highest)
    return highest - lowest >= _FEWEST_STEPS * operand.scale


def _leaky_relu_fits(node: Node, operand: QParams) -> bool:
    lowest, highest = operand.limits
    return bool(lowest <= lowest * node.const("negative_slope") <= highest)


def _average_fits(node: Node, operand: QParams) -> bool:
    """Another divisor than the window's size scales the result."""
    divisor = node.const("divisor_override") if node.has_arg("divisor_override") else None
    if divisor is None:
        return True
    if divisor is ... or (window := node.const("kernel_size")) is ...:
        return False
    size = math.prod(window) if len(window) > 1 else window[0] ** int(node.kind[-2])
    return bool(size <= divisor <= 2 * size)


def _offset_fits(node: Node, operand: QParams) -> bool:
    """A range includes zero, so a large offset stretches it."""
    return _chosen_by_kernel(node, operand).scale <= _MOST_COARSENING * operand.scale


def _tanh_fits(node: Node, operand: QParams) -> bool:
    lowest, highest = map(math.tanh, operand.limits)
    return highest - lowest >= 2 * _FEWEST_STEPS * _TANH_STEP


def _fixed(scale: float, zero_point: int) -> Derivation:
    return lambda node, operand: QParams(scale, zero_point)


def _chosen_by_kernel(node: Node, operand: QParams) -> QParams:
    """The scalar kernels pick their result's qparams themselves, so ask one."""
    probe = torch.quantize_per_tensor(torch.zeros(1), operand.scale, operand.zero_point, torch.quint8)
    kernel = torch.ops.quantized.add_scalar if node.kind == "aten::add" else torch.ops.quantized.mul_scalar
    result = kernel(probe, node.const("other"))
    keeps_levels = result.q_zero_point() == operand.zero_point and node.const("other") > 0
    narrow = keeps_levels and node.kind == "aten::mul"
    return QParams(result.q_scale(), result.q_zero_point(), *([operand.top] if narrow else []))


_AT_RUN_TIME = (Scheme.DYNAMIC, Scheme.FLOAT16)
_SHAPE_OPS = aten("view reshape flatten unflatten transpose permute t squeeze unsqueeze contiguous detach")
_SHAPE_OPS |= aten("slice select narrow expand repeat repeat_interleave chunk split split_with_sizes unbind")
_SHAPE_OPS |= aten("movedim pixel_shuffle channel_shuffle clone")
_SHAPE_OVERLOADS = ("", "int", "dim", "using_ints", "Tensor", "self_int", "sizes", "intlist")

for _entry in (
    Op("conv", kinds.CONVOLUTIONS, worth=Worth.ALWAYS, weights=("weight",), refusal=_convolution),
    Op(
        "conv_transpose",
        kinds.TRANSPOSED_CONVOLUTIONS,
        ("", "input"),
        Worth.ALWAYS,
        weights=("weight",),
        refusal=_convolution,
    ),
    Op(
        "linear",
        aten("linear"),
        worth=Worth.ALWAYS,
        weights=("weight",),
        schemes=(Scheme.STATIC, *_AT_RUN_TIME),
        refusal=_linear,
    ),
    Op(
        "recurrent",
        aten("lstm gru"),
        ("input", "data"),
        operands=(),
        weights=("params",),
        schemes=_AT_RUN_TIME,
        refusal=_recurrent,
    ),
    Op(
        "recurrent_cell",
        aten("lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell"),
        operands=(),
        weights=("w_ih", "w_hh"),
        schemes=_AT_RUN_TIME,
        refusal=_cell,
    ),
    Op("embedding", aten("embedding"), operands=(), weights=("weight",), schemes=(Scheme.WEIGHT_ONLY,)),
    Op(
        "embedding_bag",
        aten("embedding_bag"),
        ("", "padding_idx"),
        operands=(),
        weights=("weight",),
        schemes=(Scheme.WEIGHT_ONLY,),
        refusal=_embedding_bag,
    ),
    Op("add", aten("add"), ("Tensor",), Worth.IF_AVAILABLE, (0, 1), refusal=_add),
    Op("mul", aten("mul"), ("Tensor",), Worth.IF_AVAILABLE, (0, 1)),
    Op("add_scalar", aten("add"), ("Scalar",), derive=_chosen_by_kernel, refusal=_add, fits=_offset_fits),
    Op("mul_scalar", aten("mul"), ("Scalar",), derive=_chosen_by_kernel, refusal=_scalar),
    Op("cat", aten("cat"), worth=Worth.IF_AVAILABLE),
    Op("stack", aten("stack"), worth=Worth.IF_AVAILABLE),
    Op("batch_norm", aten("batch_norm"), worth=Worth.IF_ASKED, refusal=_batch_norm),
    Op("layer_norm", aten("layer_norm"), worth=Worth.IF_ASKED, refusal=_constant_settings),
    Op("group_norm", aten("group_norm"), worth=Worth.IF_ASKED, refusal=_constant_settings),
    Op("instance_norm", aten("instance_norm"), worth=Worth.IF_ASKED, refusal=_instance_norm),
    Op("hardswish", aten("hardswish"), worth=Worth.IF_ASKED),
    Op("elu", aten("elu"), worth=Worth.IF_ASKED, refusal=_constant_settings),
    Op("silu", aten("silu")),
    Op("gelu", aten("gelu"), refusal=_constant_settings),
    Op("sigmoid", aten("sigmoid"), derive=_fixed(1 / 256, 0)),
    Op("hardsigmoid", aten("hardsigmoid"), derive=_fixed(1 / 256, 0)),
    Op("tanh", aten("tanh"), derive=_fixed(_TANH_STEP, 128), fits=_tanh_fits),
    Op("relu", aten("relu"), derive=shared),
    Op("leaky_relu", aten("leaky_relu"), derive=shared, refusal=_constant_settings, fits=_leaky_relu_fits),
    Op("clamp", aten("hardtanh clamp"), derive=shared, refusal=_constant_settings, fits=_clamp_fits),
    Op("max_pool", kinds.MAX_POOLS, derive=shared, refusal=_constant_settings),
    Op("avg_pool", kinds.AVERAGE_POOLS, derive=shared, fits=_average_fits),
    Op("adaptive_avg_pool", kinds.ADAPTIVE_POOLS, derive=shared),
    Op("mean", aten("mean"), ("", "dim"), derive=shared, refusal=_mean),
    Op("upsample", kinds.UPSAMPLES - aten("upsample_bicubic2d"), ("", "vec"), derive=shared),
    Op("pad", aten("pad"), derive=shared, refusal=_pad),
    Op("order", aten("max min sort"), ("",), derive=shared),
    Op("shape", _SHAPE_OPS, _SHAPE_OVERLOADS, derive=shared),
):
    register(_entry)
