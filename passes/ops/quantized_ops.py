"""The definitions of the ops that can be quantized.

Users and kernels see definitions that share a name as one op. They differ only in what else passes know.
"""

from functools import partial

from ..quant.precision import Scheme
from . import derivations, inference, kinds, unsupported
from .definition import Op, Worth, shared
from .kinds import aten
from .traits import Trait

# Defaults for families of ops. Ops that stay in float use some of these too.
copy = partial(Op, rank=inference.same_rank, dtype=inference.same_dtype, features=inference.same_features)
activation = partial(copy, dtype=inference.float_dtype)
arithmetic = partial(activation, rank=inference.broadcast_rank, features=inference.broadcast_features)
resampling = partial(copy, features=inference.resampled_features)

ACTIVATION = Trait.ACTIVATION | Trait.KEEPS_LAYOUT
ARITHMETIC = Trait.BROADCASTS | Trait.KEEPS_LAYOUT | Trait.KEEPS_SMALL
_SPATIAL = Trait.GIVES_AXES | Trait.KEEPS_LAYOUT | Trait.CHANGES_LAYOUT
_RESAMPLING = _SPATIAL | Trait.RESAMPLES | Trait.KEEPS_PROPORTIONS
UPSAMPLING = _RESAMPLING | Trait.KEEPS_SMALL | Trait.KEEPS_UNEVEN_CHANNELS

_LAYER = Trait.LAYER | Trait.WEIGHTED | Trait.GIVES_AXES | Trait.FUSES_RELU
_NORM = Trait.NORM | Trait.GIVES_AXES
_IMAGE_NORM = _NORM | Trait.KEEPS_SHAPE | Trait.CHANGES_LAYOUT
_NONLINEAR = ACTIVATION | Trait.CURVE
_SATURATING = ACTIVATION | Trait.SATURATES | Trait.BOUNDED | Trait.RUNS_IN_PLACE
_RECTIFIER = (
    ACTIVATION
    | Trait.COMMUTES_WITH_SCALING
    | Trait.KEEPS_SMALL
    | Trait.KEEPS_PROPORTIONS
    | Trait.RUNS_IN_PLACE
)
_CLAMP = ACTIVATION | Trait.CLAMPS | Trait.KEEPS_SMALL | Trait.COMMUTES_WITH_CLIPPING
_CONCATENATION = Trait.CONCATENATES | Trait.GIVES_AXES | Trait.KEEPS_SMALL | Trait.KEEPS_PROPORTIONS
_SELECTS = Trait.KEEPS_QPARAMS | Trait.COMMUTES_WITH_CLIPPING
_MOVE = _SELECTS | Trait.MOVES
_VIEW = _MOVE | Trait.VIEW

_AT_RUN_TIME = (Scheme.DYNAMIC, Scheme.FLOAT16)
_NEAREST = aten("upsample_nearest1d upsample_nearest2d upsample_nearest3d")
_TOO_FINE = "an average is finer than the steps of its input"

_layer = partial(
    Op, worth=Worth.ALWAYS, weights=("weight",), rank=inference.same_rank, dtype=inference.weight_dtype
)
_recurrent = partial(Op, operands=(), schemes=_AT_RUN_TIME)
_embedding = partial(
    Op, operands=(), weights=("weight",), schemes=(Scheme.WEIGHT_ONLY,), multiply_adds=inference.no_work
)
_norm = partial(copy, worth=Worth.IF_ASKED, better_in_float="norms lose much in 8 bits and gain little")
_shape = partial(
    Op,
    "shape",
    overloads=("", "int", "dim", "using_ints", "Tensor", "self_int", "sizes", "intlist"),
    derive=shared,
)
_view = partial(_shape, traits=_VIEW, dtype=inference.same_dtype)
_same_elements = partial(
    _shape, rank=inference.same_rank, dtype=inference.same_dtype, features=inference.same_features
)

_LAYERS = (
    _layer(
        "conv",
        kinds.CONVOLUTIONS,
        schemes=(Scheme.STATIC, Scheme.DYNAMIC),
        refusal=unsupported.convolution,
        traits=_LAYER | _SPATIAL | Trait.DYNAMIC_PER_SAMPLE,
        features=inference.layer_features,
        multiply_adds=inference.convolution_work,
        float_call=20.0,
    ),
    _layer(
        "conv_transpose",
        kinds.TRANSPOSED_CONVOLUTIONS,
        ("", "input"),
        refusal=unsupported.convolution,
        traits=_LAYER | _SPATIAL,
        multiply_adds=inference.transposed_work,
        float_call=40.0,
    ),
    _layer(
        "linear",
        aten("linear"),
        schemes=(Scheme.STATIC, *_AT_RUN_TIME),
        refusal=unsupported.linear,
        traits=_LAYER | Trait.RESETS_LAYOUT,
        rank=inference.linear_rank,
        features=inference.layer_features,
        multiply_adds=inference.matmul_work,
        float_call=6.0,
    ),
    _recurrent(
        "recurrent",
        aten("lstm gru"),
        ("input", "data"),
        weights=("params",),
        refusal=unsupported.recurrent,
        traits=Trait.BOUNDED,
    ),
    _recurrent(
        "recurrent_cell",
        aten("lstm_cell gru_cell"),
        weights=("w_ih", "w_hh"),
        refusal=unsupported.cell,
        traits=Trait.BOUNDED,
    ),
    _recurrent(
        "recurrent_cell",
        aten("rnn_tanh_cell rnn_relu_cell"),
        weights=("w_ih", "w_hh"),
        refusal=unsupported.cell,
    ),
    _embedding(
        "embedding",
        aten("embedding"),
        traits=Trait.WEIGHTED | Trait.GIVES_AXES | Trait.RESETS_LAYOUT | Trait.BOUNDED,
        dtype=inference.weight_dtype,
    ),
    _embedding(
        "embedding_bag",
        aten("embedding_bag"),
        ("", "padding_idx"),
        refusal=unsupported.embedding_bag,
        traits=Trait.BOUNDED,
    ),
)

_ARITHMETIC = (
    arithmetic(
        "add",
        aten("add"),
        ("Tensor",),
        Worth.IF_AVAILABLE,
        (0, 1),
        refusal=unsupported.add,
        traits=ARITHMETIC | Trait.FUSES_RELU | Trait.COMMUTES_WITH_SCALING,
    ),
    arithmetic(
        "mul",
        aten("mul"),
        ("Tensor",),
        Worth.IF_AVAILABLE,
        (0, 1),
        traits=ARITHMETIC | Trait.FUSES_RELU | Trait.KEEPS_UNEVEN_CHANNELS,
    ),
    arithmetic(
        "add_scalar",
        aten("add"),
        ("Scalar",),
        derive=derivations.chosen_by_kernel,
        refusal=unsupported.add,
        fits=derivations.offset_fits,
        traits=ARITHMETIC | Trait.FUSES_RELU,
    ),
    arithmetic(
        "mul_scalar",
        aten("mul"),
        ("Scalar",),
        derive=derivations.chosen_by_kernel,
        refusal=unsupported.scalar,
        traits=ARITHMETIC | Trait.FUSES_RELU | Trait.KEEPS_UNEVEN_CHANNELS | Trait.KEEPS_PROPORTIONS,
    ),
    Op(
        "cat",
        aten("cat"),
        worth=Worth.IF_AVAILABLE,
        traits=_CONCATENATION | Trait.KEEPS_LAYOUT | Trait.FUSES_RELU | Trait.KEEPS_UNEVEN_CHANNELS,
        rank=inference.joined_rank,
    ),
    Op("stack", aten("stack"), worth=Worth.IF_AVAILABLE, traits=_CONCATENATION),
)

_NORMS = (
    copy(
        "batch_norm",
        aten("batch_norm"),
        worth=Worth.IF_ASKED,
        refusal=unsupported.batch_norm,
        traits=_IMAGE_NORM | Trait.KEEPS_LAYOUT | Trait.FUSES_RELU | Trait.KEEPS_UNEVEN_CHANNELS,
    ),
    _norm(
        "layer_norm",
        aten("layer_norm"),
        refusal=unsupported.constant_settings,
        traits=_NORM | Trait.RESETS_LAYOUT | Trait.BOUNDED | Trait.CENTRED,
        features=inference.normalized_features,
    ),
    _norm(
        "group_norm",
        aten("group_norm"),
        refusal=unsupported.constant_settings,
        traits=_IMAGE_NORM | Trait.KEEPS_LAYOUT | Trait.BOUNDED,
    ),
    _norm(
        "instance_norm",
        aten("instance_norm"),
        refusal=unsupported.instance_norm,
        traits=_IMAGE_NORM | Trait.RESETS_LAYOUT | Trait.BOUNDED,
    ),
)

_ACTIVATIONS = (
    activation("hardswish", aten("hardswish"), worth=Worth.IF_ASKED, traits=_NONLINEAR | Trait.RUNS_IN_PLACE),
    activation(
        "elu", aten("elu"), worth=Worth.IF_ASKED, refusal=unsupported.constant_settings, traits=_NONLINEAR
    ),
    activation("silu", aten("silu"), traits=_NONLINEAR | Trait.RUNS_IN_PLACE),
    activation(
        "gelu", aten("gelu"), refusal=unsupported.constant_settings, traits=_NONLINEAR | Trait.RUNS_IN_PLACE
    ),
    activation("sigmoid", aten("sigmoid"), derive=derivations.fixed(1 / 256, 0), traits=_SATURATING),
    activation("hardsigmoid", aten("hardsigmoid"), derive=derivations.fixed(1 / 256, 0), traits=_SATURATING),
    activation(
        "tanh",
        aten("tanh"),
        derive=derivations.fixed(derivations.TANH_SCALE, 128),
        fits=derivations.tanh_fits,
        traits=_SATURATING,
    ),
    copy("relu", aten("relu"), derive=shared, traits=_RECTIFIER | Trait.KEEPS_QPARAMS),
    activation(
        "leaky_relu",
        aten("leaky_relu"),
        derive=shared,
        refusal=unsupported.constant_settings,
        fits=derivations.leaky_relu_fits,
        traits=_RECTIFIER,
    ),
    activation(
        "clamp",
        aten("hardtanh"),
        derive=shared,
        refusal=unsupported.constant_settings,
        fits=derivations.clamp_fits,
        traits=_CLAMP | Trait.BOUNDED,
    ),
    # Its limits may be tensors, which broadcast.
    arithmetic(
        "clamp",
        aten("clamp"),
        derive=shared,
        refusal=unsupported.constant_settings,
        fits=derivations.clamp_fits,
        traits=_CLAMP,
    ),
)

_RESAMPLINGS = (
    resampling(
        "max_pool",
        kinds.MAX_POOLS,
        derive=shared,
        refusal=unsupported.constant_settings,
        traits=_RESAMPLING | _SELECTS | Trait.KEEPS_SMALL | Trait.KEEPS_UNEVEN_CHANNELS,
    ),
    resampling(
        "avg_pool",
        kinds.AVERAGE_POOLS,
        derive=shared,
        fits=derivations.average_fits,
        traits=_RESAMPLING | Trait.SUMS | Trait.KEEPS_UNEVEN_CHANNELS,
    ),
    resampling(
        "adaptive_avg_pool",
        kinds.ADAPTIVE_POOLS,
        derive=shared,
        traits=_RESAMPLING | Trait.SUMS | Trait.SUMMARIZES,
        better_in_float=_TOO_FINE,
    ),
    Op(
        "mean",
        aten("mean"),
        ("", "dim"),
        derive=shared,
        refusal=unsupported.mean,
        traits=Trait.REDUCES | Trait.SUMS | Trait.SUMMARIZES | Trait.KEEPS_PROPORTIONS,
        better_in_float=_TOO_FINE,
        rank=inference.mean_rank,
        dtype=inference.float_dtype,
    ),
    resampling(
        "upsample", _NEAREST, ("", "vec"), derive=shared, traits=UPSAMPLING | Trait.COMMUTES_WITH_CLIPPING
    ),
    resampling(
        "upsample",
        aten("upsample_linear1d upsample_bilinear2d upsample_trilinear3d"),
        ("", "vec"),
        derive=shared,
        traits=UPSAMPLING,
    ),
)

_MOVES = (
    copy(
        "pad",
        aten("pad"),
        derive=shared,
        refusal=unsupported.pad,
        traits=_MOVE | Trait.KEEPS_LAYOUT,
        features=None,
    ),
    Op(
        "order",
        aten("max min sort"),
        derive=shared,
        traits=Trait.KEEPS_QPARAMS,
        better_in_float="rounding would change the order of close values",
    ),
    _view(aten("view"), traits=_VIEW | Trait.SEES_STRIDES, rank=inference.listed_rank),
    _view(aten("reshape permute expand"), rank=inference.listed_rank),
    _view(aten("flatten"), traits=_VIEW | Trait.GIVES_AXES, rank=inference.flattened_rank),
    _view(aten("unsqueeze"), traits=_VIEW | Trait.GIVES_AXES, rank=inference.unsqueezed_rank),
    _view(aten("transpose"), rank=inference.same_rank),
    _view(aten("unflatten t squeeze")),
    _view(aten("slice narrow"), traits=_VIEW | Trait.SLICES, rank=inference.same_rank),
    _view(aten("select"), traits=_VIEW | Trait.SLICES),
    _shape(aten("chunk split split_with_sizes unbind"), traits=_MOVE | Trait.SLICES),
    _same_elements(
        aten("contiguous"),
        traits=_MOVE | Trait.KEEPS_SHAPE | Trait.RESETS_LAYOUT | Trait.COMMUTES_WITH_SCALING,
    ),
    _same_elements(aten("clone"), traits=_MOVE | Trait.KEEPS_SHAPE | Trait.KEEPS_LAYOUT),
    _same_elements(aten("detach"), traits=_MOVE | Trait.KEEPS_LAYOUT | Trait.NOT_DIFFERENTIABLE),
    _shape(aten("repeat_interleave"), traits=_MOVE | Trait.GATHERS),
    _shape(aten("channel_shuffle"), traits=_MOVE | Trait.CHANGES_LAYOUT),
    _shape(aten("repeat movedim pixel_shuffle"), traits=_MOVE),
)

OP_DEFS = (*_LAYERS, *_ARITHMETIC, *_NORMS, *_ACTIVATIONS, *_RESAMPLINGS, *_MOVES)
