"""Each expected value is computed here from the definition of per-channel rounding."""

import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from support import batch_norm, drop_in, noise, ops, reload, script, sqnr
from torch import nn

import jitquant
from jitquant import PerChannelMinMaxObserver, QConfig
from jitquant.passes import torchscript

pytestmark = pytest.mark.filterwarnings("ignore:.*far from the float model")

schemes = st.sampled_from([torch.per_channel_affine, torch.per_channel_symmetric])
dtypes = st.sampled_from([torch.quint8, torch.qint8])
copies = st.sampled_from(
    [lambda model: model, copy.deepcopy, reload, lambda model: reload(copy.deepcopy(model))]
)
layouts = st.sampled_from([torch.contiguous_format, torch.channels_last])
axes = st.integers(-4, 3)
few = settings(max_examples=settings.default.max_examples // 3)


def observers(axis):
    return st.builds(PerChannelMinMaxObserver.with_args, ch_axis=axis, qscheme=schemes, dtype=dtypes)


def uneven(*shape):
    """Ranges differ along every axis, so that a scale on the wrong one shows."""
    x = noise(*shape)
    for axis, size in enumerate(shape):
        x = (x.movedim(axis, -1) * torch.linspace(0.5, 1.5, size)).movedim(-1, axis)
    return x.contiguous()


def rounded_like(x, seen, factory):
    """``x`` fake-quantized with the qparams that calibration chose for ``seen``."""
    observer = factory()
    observer(seen)
    scale, zero_point = observer.calculate_qparams()
    quantized = torch.round(x.detach().movedim(observer.ch_axis, -1) * (1 / scale)) + zero_point
    quantized = quantized.clamp(observer.quant_min, observer.quant_max)
    return ((quantized - zero_point) * scale).movedim(-1, observer.ch_axis)


def rounded(x, factory):
    return rounded_like(x, x, factory)


def assert_same(expected, actual):
    assert expected.shape == actual.shape
    assert torch.isclose(expected, actual, rtol=1e-4, atol=1e-5).float().mean() > 0.9
    assert sqnr(expected, actual) > 45


def reference(model, x, qconfig):
    return jitquant.quantize(model, [x], target="reference", config={"": qconfig})


@given(observers(axes), layouts, copies)
def test_an_observer_keeps_its_axis(factory, layout, duplicate):
    x, eager = uneven(2, 3, 4, 5), factory()
    observer = duplicate(torchscript.script(factory()))
    observer(x.contiguous(memory_format=layout))
    scale, zero_point = duplicate(observer).calculate_qparams()
    rows = x.movedim(eager.ch_axis, 0).flatten(1)
    low, high = rows.amin(1).clamp(max=0), rows.amax(1).clamp(min=0)
    torch.testing.assert_close(
        scale, (2 * torch.maximum(-low, high) if eager.symmetric else high - low) / 255
    )
    assert ((eager.quant_min - zero_point) * scale <= low + scale).all()
    assert ((eager.quant_max - zero_point) * scale >= high - scale).all()


@few
@given(observers(axes), layouts, copies)
def test_weights_through_folding(weight, layout, duplicate):
    torch.manual_seed(0)
    conv, norm, x = nn.Conv2d(3, 4, (2, 5)), batch_norm(nn.BatchNorm2d, 4), uneven(2, 3, 6, 6)
    model = script(nn.Sequential(conv, norm).to(memory_format=layout))
    activation = PerChannelMinMaxObserver.with_args(ch_axis=1)
    result = duplicate(reference(model, x, QConfig(activation, weight)))

    gain = norm.weight * torch.rsqrt(norm.running_var + norm.eps)
    folded, bias = conv.weight * gain.view(-1, 1, 1, 1), (conv.bias - norm.running_mean) * gain + norm.bias
    y = F.conv2d(rounded(x, activation), rounded(folded, weight), bias)
    assert_same(rounded_like(y, model(x), activation), result(x))


class Transposed(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(uneven(3, 2, 5))

    def forward(self, x):
        return x @ self.weight.permute(2, 0, 1).clone().reshape(5, 6)


@few
@given(observers(st.integers(-2, 1)), copies)
def test_weights_through_permutes_and_transposes(weight, duplicate):
    torch.manual_seed(0)
    model, x, activation = script(Transposed()), uneven(7, 5), PerChannelMinMaxObserver.with_args(ch_axis=-1)
    result = duplicate(reference(model, x, QConfig(activation, weight)))
    y = F.linear(rounded(x, activation), rounded(model.weight.reshape(6, 5), weight))
    assert_same(rounded_like(y, model(x), activation), result(x))


class Moves(nn.Module):
    order: list[int]

    def __init__(self, order):
        super().__init__()
        self.first, self.second, self.order = nn.Conv2d(4, 4, 1), nn.Conv2d(4, 4, 1), list(order)

    def move(self, x):
        x = x.permute(self.order).contiguous(memory_format=torch.channels_last).transpose(-1, 1).clone()
        return torch.empty_like(x).copy_(x)

    def forward(self, x):
        return self.second(self.move(self.first(x)))


@few
@given(observers(axes), st.permutations(range(4)), layouts, copies)
def test_activations_through_permutes_layouts_and_copies(activation, order, layout, duplicate):
    torch.manual_seed(0)
    model, x = Moves(order), uneven(4, 4, 4, 4).contiguous(memory_format=layout)
    weight = jitquant.default_per_channel_weight_observer
    result = duplicate(reference(script(model), x, QConfig(activation, weight)))

    def layer(conv, x, float_x):
        y = F.conv2d(rounded_like(x, float_x, activation), rounded(conv.weight, weight), conv.bias)
        return rounded_like(y, conv(float_x), activation)

    moved = model.move(layer(model.first, x, x))
    assert_same(layer(model.second, moved, model.move(model.first(x))), result(x))


def test_a_transpose_between_layers_does_not_carry_the_scales_along():
    class Swaps(Moves):
        def move(self, x):
            return x.transpose(1, 2)

    model, x = script(Swaps(range(4))), uneven(4, 4, 4, 4) * torch.tensor([0.1, 1, 3, 10]).view(4, 1, 1)
    result = reference(
        model, x, QConfig(PerChannelMinMaxObserver.with_args(ch_axis=1), jitquant.default_weight_observer)
    )
    assert ops(result)["aten::quantize_per_channel"] == 4
    assert sqnr(model(x), result(x)) > 33


class HoldsQuantized(nn.Module):
    def __init__(self, quantized):
        super().__init__()
        self.fc = nn.Linear(5, 5)
        self.register_buffer("quantized", quantized)

    def forward(self, x):
        return self.fc(x), self.quantized.clone(), torch.empty_like(self.quantized)


@few
@given(observers(st.integers(0, 3)), layouts, copies)
def test_a_models_own_per_channel_tensors_survive(factory, layout, duplicate):
    observer, values = factory(), uneven(2, 3, 4, 5).contiguous(memory_format=layout)
    observer(values)
    assume(layout == torch.contiguous_format or observer.ch_axis < 2)  # Torch has no others.
    quantized = torch.quantize_per_channel(
        values, *observer.calculate_qparams(), observer.ch_axis, observer.dtype
    )
    result = duplicate(
        jitquant.quantize_dynamic_jit(
            script(HoldsQuantized(quantized)), {"": jitquant.default_dynamic_qconfig}
        )
    )
    _, clone, empty = result(noise(2, 5))
    assert torch.equal(clone.dequantize(), quantized.dequantize())
    for tensor in (clone, empty):
        assert tensor.q_per_channel_axis() == observer.ch_axis
        assert torch.equal(tensor.q_per_channel_scales(), quantized.q_per_channel_scales())
        assert torch.equal(tensor.q_per_channel_zero_points(), quantized.q_per_channel_zero_points())


@pytest.mark.parametrize("qscheme", [torch.per_channel_affine, torch.per_channel_symmetric])
@pytest.mark.parametrize(("axis", "dtype"), [(0, torch.qint8), (-4, torch.quint8)])
def test_kernels_agree_with_the_reference_graph(engine, qscheme, axis, dtype):
    model, x = script(nn.Sequential(nn.Conv2d(3, 4, 3), batch_norm(nn.BatchNorm2d, 4))), uneven(4, 3, 6, 6)
    qconfig = QConfig(
        jitquant.default_observer,
        PerChannelMinMaxObserver.with_args(ch_axis=axis, qscheme=qscheme, dtype=dtype),
    )
    if engine == "onednn" and qscheme == torch.per_channel_affine:
        with pytest.raises(jitquant.ConfigError, match="symmetric"):
            drop_in(model, [x], qconfig)
    else:
        assert_same(
            drop_in(model, [x], qconfig, debug=True)(x),
            reload(copy.deepcopy(drop_in(model, [x], qconfig)))(x),
        )


@pytest.mark.parametrize("target", ["auto", "portable", "qnnpack"])
def test_other_targets_refuse_per_channel_activations(target):
    qconfig = QConfig(PerChannelMinMaxObserver.with_args(ch_axis=1), jitquant.default_weight_observer)
    with pytest.raises(jitquant.ConfigError, match='Only target="reference"'):
        jitquant.quantize(nn.Linear(4, 4), [noise(2, 4)], target=target, config={"": qconfig})
