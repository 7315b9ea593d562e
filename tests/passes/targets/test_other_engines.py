"""A result that stock torch loads or runs under another engine than its own is right, or an error."""

import copy
import io
import platform

import pytest
import torch
from support import EVERY_LAYER, drop_in, needs_engine, noise, ops, script, sqnr
from torch import nn

import jitquant
from jitquant.passes import torchscript
from jitquant.passes.backend.packing import using_engine
from jitquant.passes.targets import registry
from jitquant.passes.targets.engines import ENGINES, engine_checks, other_engines

pytestmark = [needs_engine(name) for name in ENGINES]

IMAGES = (2, 8, 4, 4)
X86_ENGINES = ("x86", "fbgemm", "onednn")


class Shared(nn.Module):
    """One weight, used with a ReLU, without one, and on an input with another zero point."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(32, 32)

    def forward(self, x):
        return torch.cat([self.layer(x).relu().sin(), self.layer(x).sin(), self.layer(x + 2).sin()])


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = conv(), conv()

    def forward(self, x):
        y = self.first(x)
        return self.second(y) + y


def conv():
    return nn.Conv2d(8, 8, 3, padding=1)


def between_convolutions(layer):
    return nn.Sequential(conv(), layer, conv())


def made(engine, model, x, route="target"):
    """The archive of a result for the engine."""
    with using_engine(engine):
        if route == "drop-in":
            return drop_in(script(model), [x], jitquant.get_default_qconfig(engine)).save_to_buffer()
        return jitquant.quantize(model.eval(), [x], target=engine, **EVERY_LAYER).save_to_buffer()


def loaded(archive, engine):
    with using_engine(engine):
        return torchscript.load(io.BytesIO(archive))


def assert_right(archive, engine, model, x):
    with using_engine(engine):
        assert sqnr(model(x), loaded(archive, engine)(x)) > 20


@pytest.mark.parametrize("engine", ENGINES)
def test_a_result_that_meets_no_fault_runs_under_every_engine(engine):
    model, x = between_convolutions(nn.ReLU()), noise(*IMAGES)
    archive = made(engine, model, x)
    for other in ENGINES:
        assert_right(archive, other, model, x)


@pytest.mark.parametrize("route", ["target", "drop-in"])
@pytest.mark.parametrize(
    "layer",
    [nn.Hardtanh(-0.5, 0.5), nn.AvgPool2d(3, 1, 1, count_include_pad=False), nn.MaxPool2d(3, 1, 1, 2)],
    ids=["clamp", "average", "dilated"],
)
def test_an_op_that_qnnpack_gets_wrong_raises_whenever_that_is_selected(layer, route):
    model, x = between_convolutions(layer), noise(*IMAGES)
    result = loaded(made("x86", model, x, route), "x86")
    for candidate in (result, torchscript.freeze(result.eval())):
        # The executor optimizes a method after its first calls.
        with using_engine("x86"):
            assert all(sqnr(model(x), candidate(x)) > 20 for _ in range(3))
        with using_engine("qnnpack"), pytest.raises(torch.jit.Error, match="wrong under the qnnpack"):
            candidate(x)


@pytest.mark.parametrize("engine", X86_ENGINES)
def test_a_shared_weight_is_right_under_x86s_engines_and_refused_by_qnnpack(engine):
    model, x = Shared(), noise(8, 32)
    archive = made(engine, model, x)
    for other in X86_ENGINES:
        assert_right(archive, other, model, x)
    with pytest.raises(torch.jit.Error, match="wrong under the qnnpack engine"):
        loaded(archive, "qnnpack")


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Conv2d(16, 32, 3, 2, 1), (2, 16, 9, 2)),
        (nn.Conv2d(8, 32, 1, padding=2), IMAGES),
        (nn.Conv2d(16, 32, 3, padding=1, groups=16), (2, 16, 2, 2)),
        (nn.Conv3d(8, 16, 3, padding=1), (2, 8, 1, 6, 6)),
    ],
    ids=["one column", "padding", "multiplier", "one slice"],
)
def test_a_convolution_that_onednn_gets_wrong_is_avoided_or_refused(layer, shape):
    model, x = nn.Sequential(layer), noise(*shape)
    for_fbgemm, for_qnnpack = made("fbgemm", model, x), made("qnnpack", model, x)
    # Only some CPUs show these faults, so this also looks for the forms that avoid them.
    assert ops(loaded(for_fbgemm, "x86")) == ops(loaded(made("x86", model, x), "x86"))
    for engine in X86_ENGINES:
        assert_right(for_fbgemm, engine, model, x)
        with pytest.raises(torch.jit.Error, match="only under the qnnpack engine"):
            loaded(for_qnnpack, engine)


@pytest.mark.parametrize(
    "layer", [nn.Linear(4, 8), nn.ConvTranspose2d(8, 16, 2, 2)], ids=["wide", "transposed"]
)
def test_what_only_qnnpack_computes_is_refused_by_torch_and_opened_by_jitquant(layer):
    model, x = nn.Sequential(layer), noise(*IMAGES)
    nn.init.uniform_(layer.weight, 0.9, 1.0)
    archive = made("qnnpack", model, x, "drop-in")
    with using_engine("x86"):
        with pytest.raises(torch.jit.Error, match="only under the qnnpack engine"):
            loaded(archive, "x86")
        result = jitquant.load(io.BytesIO(archive))
        assert sqnr(model(x), result(x)) > 20
        with pytest.raises(torch.jit.Error, match="only under the qnnpack engine"):
            copy.deepcopy(result)


def test_onednns_own_kernels_are_refused_on_load_under_another_engine():
    model, x = Residual(), noise(*IMAGES)
    archive = made("onednn", model, x)
    assert ops(loaded(archive, "onednn"))["quantized::conv2d_add"]
    assert_right(archive, "onednn", model, x)
    with pytest.raises(RuntimeError, match="needs_the_onednn_engine"):
        loaded(archive, "x86")


def test_a_dynamic_layer_with_channel_scales_tests_the_kernel_on_arm(engine, monkeypatch):
    """tools/check-arm runs this check where the kernel is at fault."""
    model, x = nn.Linear(16, 16), noise(4, 16)
    result = jitquant.quantize_dynamic_jit(model, {"": jitquant.per_channel_dynamic_qconfig})
    assert b"NotOneDNNOnArm" in result.save_to_buffer()
    assert_right(result.save_to_buffer(), engine, model, x)
    assert not engine_checks._misapplies_scales(other_engines._tiny_weight())


def test_on_arm_auto_and_onednn_keep_channel_scales_from_the_kernel(monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    assert registry.find("auto").name == "portable"
    model, x = nn.Linear(16, 16), noise(4, 16)
    with using_engine("onednn"):
        result = jitquant.quantize_dynamic_jit(model, {"": jitquant.per_channel_dynamic_qconfig})
        assert ops(result)["aten::mul_"] and sqnr(model(x), result(x)) > 30
