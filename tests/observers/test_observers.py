import math

import pytest
import torch
import torch.ao.quantization as legacy
from support import reload

import jitquant as jq
from jitquant.passes import torchscript

RANGE_OBSERVERS = [
    jq.MinMaxObserver,
    jq.MovingAverageMinMaxObserver,
    jq.PerChannelMinMaxObserver,
    jq.MovingAveragePerChannelMinMaxObserver,
    jq.HistogramObserver,
    jq.PercentileObserver,
    jq.MinMaxDynamicQuantObserver,
]
FORMS = {"eager": lambda observer: observer, "scripted": torchscript.script}

every_observer = pytest.mark.parametrize("cls", RANGE_OBSERVERS)
both_forms = pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)


def seen(observer, *tensors):
    for tensor in tensors:
        assert observer(tensor) is tensor
    return observer


def qparams(observer):
    return [part.tolist() for part in observer.calculate_qparams()]


def limits(observer):
    scale, zero_point = map(float, observer.calculate_qparams())
    return (observer.quant_min - zero_point) * scale, (observer.quant_max - zero_point) * scale


@pytest.mark.parametrize("cls", RANGE_OBSERVERS[:4])
@pytest.mark.parametrize(
    ("dtype", "symmetric", "options"),
    [
        (torch.quint8, False, {}),
        (torch.quint8, False, {"reduce_range": True}),
        (torch.quint8, True, {}),
        (torch.qint8, True, {}),
        (torch.qint8, False, {"reduce_range": True}),
        (torch.qint8, True, {"quant_min": -127, "quant_max": 127}),
        (torch.quint8, False, {"quant_min": 0, "quant_max": 15}),
    ],
)
def test_min_max_observers_agree_with_torchs(cls, dtype, symmetric, options):
    kind = "channel" if "Channel" in cls.__name__ else "tensor"
    qscheme = getattr(torch, f"per_{kind}_{'symmetric' if symmetric else 'affine'}")
    data = [torch.randn(4, 9) * gain + 0.5 for gain in (1, 3, 0.2)]
    ours, theirs = (c(dtype=dtype, qscheme=qscheme, **options) for c in (cls, getattr(legacy, cls.__name__)))
    assert qparams(seen(ours, *data)) == qparams(seen(theirs, *data))


@every_observer
@both_forms
def test_state_dict_round_trips(cls, form):
    observer, fresh = seen(form(cls()), torch.randn(3, 50), torch.randn(3, 50) * 2), form(cls())
    fresh.load_state_dict(observer.state_dict())
    assert qparams(fresh) == qparams(observer) != qparams(form(cls()))


@every_observer
def test_scripted_and_reloaded_agree_with_eager(cls):
    data = [torch.randn(3, 500), torch.randn(3, 500) * 3 + 1]
    assert qparams(seen(reload(seen(torchscript.script(cls()), data[0])), data[1])) == qparams(
        seen(cls(), *data)
    )


@every_observer
@both_forms
def test_empty_and_non_finite_values_are_passed_over(cls, form):
    clean = torch.randn(3, 50)
    dirty = torch.cat([clean, torch.tensor([math.nan, math.inf, -math.inf]).expand(3, 3)], 1)
    hopeless = torch.full((3, 2), math.nan)
    assert qparams(seen(form(cls()), torch.empty(3, 0), hopeless, dirty)) == qparams(seen(cls(), clean))


@every_observer
@pytest.mark.parametrize("value", [0.0, 3.0, -3.0, 1e-20, 3e38])
def test_constant_input_gives_usable_qparams(cls, value):
    scale, zero_point = seen(cls(), torch.full((1, 8), value)).calculate_qparams()
    assert 0 < float(scale) < math.inf and 0 <= int(zero_point) <= 255
    level = min(max(round(value / float(scale)) + int(zero_point), 0), 255)
    assert (level - int(zero_point)) * float(scale) == pytest.approx(value, abs=float(scale))


@every_observer
def test_an_unused_observer_gives_usable_qparams(cls):
    scale, zero_point = cls().calculate_qparams()
    assert 0 < float(scale) < math.inf and int(zero_point) == 0


def test_per_channel_takes_any_axis():
    x = torch.randn(2, 5, 3)
    by_last = qparams(seen(jq.PerChannelMinMaxObserver(ch_axis=-1), x))
    assert by_last == qparams(seen(jq.PerChannelMinMaxObserver(), x.permute(2, 0, 1)))
    assert len(by_last[0]) == 3


def test_the_histogram_clips_where_that_loses_less():
    x = torch.distributions.Laplace(0.0, 1.0).sample((200_000,))

    def error(observer):
        scale, zero_point = seen(observer, x).calculate_qparams()
        return (
            (torch.fake_quantize_per_tensor_affine(x, float(scale), int(zero_point), 0, 15) - x)
            .square()
            .mean()
        )

    assert error(jq.HistogramObserver(quant_min=0, quant_max=15)) < 0.5 * error(
        jq.MinMaxObserver(quant_max=15)
    )
    assert limits(seen(jq.HistogramObserver(), torch.rand(100_000))) == pytest.approx((0, 1), abs=0.01)


@pytest.mark.parametrize("cls", [jq.HistogramObserver, jq.PercentileObserver, jq.PerChannelMinMaxObserver])
@both_forms
def test_order_and_merging_do_not_change_the_state(cls, form):
    data = [torch.randn(2, 300) * gain for gain in (1e-9, 1, 40, 0.1)]
    whole, backwards = seen(cls(), *data), seen(cls(), *data[::-1])
    merged = form(cls())
    for part in (data[:2], data[2:]):
        merged.merge(seen(form(cls()), *part))
    for other in (backwards, merged):
        torch.testing.assert_close(dict(other.state_dict()), dict(whole.state_dict()), rtol=0, atol=0)


def test_percentile_clips_its_share_at_each_end():
    observer = seen(jq.PercentileObserver(percentile=99), torch.linspace(-1, 1, 10_001))
    assert limits(observer) == pytest.approx((-0.98, 0.98), abs=0.005)


@both_forms
def test_passive_observers(form):
    x, y = torch.randn(2, 3), torch.tensor(4.0)
    assert qparams(seen(form(jq.FixedQParamsObserver(0.5, 3)), x)) == [[0.5], [3]]
    recorder, fresh = seen(form(jq.RecordingObserver()), x, y), form(jq.RecordingObserver())
    fresh.load_state_dict(recorder.state_dict())
    torch.testing.assert_close(fresh.get_tensor_value(), [x, y])
    placeholder = seen(form(jq.PlaceholderObserver(custom_op_name="embedding_bag_byte")), x)
    assert placeholder.custom_op == "embedding_bag_byte"
    with pytest.raises(Exception, match="no qparams"):
        placeholder.calculate_qparams()


def test_with_args_chains_and_makes_new_observers():
    factory = jq.MinMaxObserver.with_args(dtype=torch.qint8).with_args(reduce_range=True)
    assert (factory().quant_min, factory().quant_max) == (-64, 63)
    assert factory() is not factory()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: jq.MinMaxObserver(quant_min=5, quant_max=2), "include 0"),
        (lambda: jq.MinMaxObserver(dtype=torch.float32), "8-bit dtype"),
        (lambda: jq.MinMaxObserver(qscheme=torch.per_channel_affine), "qscheme"),
        (lambda: jq.PercentileObserver(percentile=10), "above 50"),
        (lambda: jq.HistogramObserver(bins=7), "even"),
        (lambda: jq.MovingAverageMinMaxObserver(0), "averaging_constant"),
        (lambda: jq.FixedQParamsObserver(0.0, 0), "positive"),
        (lambda: jq.QConfig(jq.MinMaxObserver(), jq.MinMaxObserver), "instance as its activation"),
        (lambda: jq.QConfigDynamic(weight=jq.MinMaxObserver()), "instance as its weight"),
        (lambda: jq.get_default_qconfig("cuda"), "no engine 'cuda'"),
    ],
)
def test_bad_settings(build, message):
    with pytest.raises(jq.ConfigError, match=message):
        build()
