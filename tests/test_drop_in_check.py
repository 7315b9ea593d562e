"""The drop-in functions check their result on the calls that calibration made."""

import copy

import pytest
import torch
import torch.ao.quantization as legacy
from support import feed, noise, ops, reload, samples, script, sqnr
from torch import nn

import jitquant
from jitquant.config.qconfigs import is_default

SHAPE = (2, 8, 8, 8)


def network(spread):
    """The second layer undoes the first one's gains, which one range for all channels cannot hold."""
    layers = [
        nn.Conv2d(8, 8, 1),
        nn.Conv2d(8, 8, 3, groups=8),
        nn.ReLU(),
        nn.Conv2d(8, 8, 1),
        nn.Conv2d(8, 8, 1),
    ]
    gains = torch.logspace(0, spread, 8)
    layers[0].weight.data *= gains.view(8, 1, 1, 1)
    layers[0].bias.data *= gains
    layers[1].weight.data /= gains.view(8, 1, 1, 1)
    return script(nn.Sequential(*layers))


def default(source=jitquant):
    return source.get_default_qconfig(torch.backends.quantized.engine)


def unchecked(model, qconfigs, data):
    prepared = jitquant.prepare_jit(model, qconfigs)
    feed(prepared, data)
    return jitquant.convert_jit(copy.deepcopy(prepared))


def in_two_steps(model, qconfigs, run, arguments):
    prepared = jitquant.prepare_jit(model, qconfigs)
    run(prepared, *arguments)
    return jitquant.convert_jit(prepared)


@pytest.mark.parametrize("function", [jitquant.quantize_jit, in_two_steps])
@pytest.mark.parametrize("source", [jitquant, legacy])
def test_a_result_that_a_default_qconfig_ruins_is_repaired(function, source):
    model, data, x = network(3), samples(*SHAPE), noise(*SHAPE)
    qconfigs = {"": default(source), "4": None}
    assert sqnr(model(x), unchecked(model, qconfigs, data)(x)) < 15
    result = reload(function(model, qconfigs, feed, [iter(data)]))
    assert sqnr(model(x), result(x)) > 20
    explanation = jitquant.explain(result)
    assert explanation.repair.startswith("under the default qconfig forward has")
    counts = ops(result)
    assert counts["aten::conv2d"] >= 1 and any(kind.startswith("quantized::") for kind in counts)
    assert jitquant.reports.summary.plan_of(result).decisions["4:conv2d"].scheme == "float"


def test_a_good_result_stays_exactly_as_it_is():
    model, data, x = network(0), samples(*SHAPE), noise(*SHAPE)
    result, plain = (
        jitquant.quantize_jit(model, {"": default()}, feed, [data]),
        unchecked(model, {"": default()}, data),
    )
    assert result.code == plain.code and torch.equal(result(x), plain(x))


def test_a_hand_made_qconfig_is_obeyed_with_a_warning():
    model, data, x = network(3), samples(*SHAPE), noise(*SHAPE)
    qconfigs = {"": jitquant.default_per_channel_qconfig}
    with pytest.warns(jitquant.JitquantWarning, match="far from the float model"):
        result = jitquant.quantize_jit(model, qconfigs, feed, [data])
    assert torch.equal(result(x), unchecked(model, qconfigs, data)(x))


def test_default_qconfigs_are_known_by_their_settings():
    engines = ("x86", "fbgemm", "onednn", "qnnpack")
    assert all(
        is_default(source.get_default_qconfig(name)) for source in (jitquant, legacy) for name in engines
    )
    assert is_default(jitquant.script_qconfig(default()))
    fewer_bins = default()._replace(activation=default().activation.with_args(bins=256))
    assert not any(map(is_default, (fewer_bins, jitquant.default_qconfig, None, "static")))


def test_the_calls_that_are_kept_are_never_saved():
    prepared, x = jitquant.prepare_jit(network(0), {"": default()}), noise(*SHAPE)
    prepared(x)
    assert x.numpy().tobytes()[:32] not in prepared.save_to_buffer()
