"""Models and samples on a second device. ``test_devices.py`` runs these in a process of their own."""

import copy
import math
from collections import Counter

import pytest
import torch
from devices.second_device import CPU, DEVICE
from exported_programs import exported
from formats.custom_layers import CLASSES, Custom
from support import batch_norm, feed, noise, samples, sqnr
from torch import nn
from torch.export.passes import move_to_device_pass
from torch.utils._python_dispatch import TorchDispatchMode
from training import IMAGES, Net, assert_as_simulated

import jitquant
from jitquant import FakeQuantize, convert_jit, prepare_jit, prepare_qat_jit, quantize_jit
from jitquant.passes import torchscript
from jitquant.passes.bridge.devices import accelerators_of, moved
from jitquant.passes.ir.data import tensors_in

ENGINE = torch.backends.quantized.engine
STATIC, TRAINED = {"": jitquant.get_default_qconfig(ENGINE)}, {"": jitquant.get_default_qat_qconfig(ENGINE)}
DATA = samples(2, 3, 8, 8, count=4)
THERE = moved(DATA, DEVICE)


class Small(nn.Module):
    """It makes a tensor on its input's device, and its last bias has one element."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(1)
        self.conv, self.norm = nn.Conv2d(3, 8, 3), batch_norm(nn.BatchNorm2d, 8)
        self.hidden, self.last = nn.Linear(288, 16), nn.Linear(16, 1)
        self.register_buffer("offset", noise(16))

    def forward(self, x):
        y = self.hidden(self.norm(self.conv(x)).relu().flatten(1)) + self.offset
        return self.last(y * torch.ones(y.size(1), dtype=x.dtype, device=x.device)) + y


class Unscriptable(Small):
    def forward(self, *args):
        return super().forward(*args)


FORMS = {
    "eager": lambda device: Small().eval().to(device),
    "unscriptable": lambda device: Unscriptable().eval().to(device),
    "script": lambda device: torchscript.script(Small().eval().to(device)),
    "trace": lambda device: torchscript.trace(Small().eval().to(device), DATA[0].to(device)),
    "frozen": lambda device: torchscript.freeze(FORMS["trace"](device)),
}


def quantize(model, data=None, **options):
    return jitquant.quantize(model, data, target="portable", cost_model=False, repair=False, **options)


def assert_same(result, expected):
    assert not accelerators_of(result)
    assert jitquant.explain(result).weight_share > 0.9
    assert torch.equal(result(DATA[0]), expected(DATA[0]))


def with_a_loss(model, data):
    """As a training script has it: the model is moved, and its results meet labels on the device."""
    model.to(data[0].device)
    for x in data:
        (model(x) - torch.zeros(16, device=x.device)).sum()


def test_the_device_refuses_to_mix():
    for mixed in (lambda: THERE[0] + DATA[0], lambda: torch.cat([THERE[0], DATA[0]])):
        with pytest.raises(RuntimeError, match="same device"):
            mixed()


@pytest.mark.parametrize("form", FORMS)
def test_quantize_takes_a_model_on_the_device_and_leaves_it_there(form):
    model = FORMS[form](DEVICE)
    before = model(THERE[0]).cpu()
    assert_same(quantize(model, THERE), quantize(FORMS[form](CPU), DATA))
    assert torch.equal(model(THERE[0]).cpu(), before) and THERE[0].device == DEVICE


@pytest.mark.parametrize("form", ["eager", "unscriptable"])
@pytest.mark.parametrize(("device", "data"), [(CPU, THERE), (DEVICE, DATA), (DEVICE, THERE)])
def test_samples_may_be_anywhere(form, device, data):
    model, plain = FORMS[form](device), FORMS[form](CPU)
    assert_same(quantize(model, lambda m: with_a_loss(m, data)), expected := quantize(plain, DATA))
    assert_same(quantize(model, data), expected)
    assert_same(quantize_jit(model, STATIC, with_a_loss, [data]), quantize_jit(plain, STATIC, feed, [DATA]))
    assert all(parameter.device == device for parameter in model.parameters())


def test_a_half_precision_model():
    data = [x.half() for x in DATA]
    result = quantize(Small().eval().to(DEVICE).half(), moved(data, DEVICE))
    assert jitquant.explain(result).weight_share > 0.9
    assert sqnr(Small().eval()(DATA[0]), result(data[0]).float()) > 25


def ones_there():
    return torch.ones(8, device="second")


class NamesItsDevice(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.device, self.name, self.gain = nn.Linear(8, 8), DEVICE, "second", noise(8).to(DEVICE)

    def forward(self, x):
        y = self.layer(x.cuda()) * self.gain
        return y + torch.ones(8, device=self.device) + torch.ones(8, device=self.name) + ones_there()


@pytest.mark.parametrize("form", [lambda model: model, torchscript.script])
def test_code_that_names_a_device_gives_a_result_for_the_cpu(form):
    model, x = NamesItsDevice().to(DEVICE), noise(16, 8)
    expected = (model.layer(x.to(DEVICE)) * model.gain + 3).cpu()
    assert sqnr(expected, quantize(form(model), [x])(x)) > 30
    assert sqnr(expected, prepare_jit(form(model), STATIC)(x.to(DEVICE)).cpu()) > 100


class UnscriptableNamesItsDevice(NamesItsDevice):
    def forward(self, *args):
        return super().forward(args[0].to("second").to(DEVICE)) + THERE[0][0, 0, 0]


def test_a_module_that_names_its_device_is_traced_on_the_cpu():
    model, x = UnscriptableNamesItsDevice().to(DEVICE), noise(16, 8)
    expected = (model.layer(x.to(DEVICE)) * model.gain + 3).cpu() + DATA[0][0, 0, 0]
    assert sqnr(expected, quantize(model, [x])(x)) > 30


def test_a_budget_may_be_scored_on_the_device():
    model = FORMS["eager"](DEVICE)
    wanted = model(THERE[0])
    result = quantize(model, THERE, evaluate=lambda m: -(m(THERE[0]) - wanted).abs().max(), max_drop=1.0)
    assert_same(result, quantize(FORMS["eager"](CPU), DATA))


def test_a_custom_module_is_converted_on_the_cpu():
    plain = nn.Sequential(nn.Conv2d(3, 4, 1), Custom(nn.Conv2d(4, 4, 1))).eval()
    model, options = copy.deepcopy(plain).to(DEVICE), {"custom_modules": CLASSES}
    prepared = jitquant.prepare(model, **options)
    jitquant.calibrate(prepared, THERE)
    for result in (
        jitquant.quantize(prepared),
        jitquant.quantize(model, THERE, **options),
        quantize_jit(model, STATIC, feed, [THERE], **options),
    ):
        assert "Quantized" in [module.original_name for module in result.modules()]
        assert sqnr(plain(DATA[0]), result(DATA[0])) > 25


def test_reports_and_exports(tmp_path):
    model, plain = FORMS["trace"](DEVICE), FORMS["trace"](CPU)
    result = quantize(plain, DATA)
    there, here = (jitquant.compare(m, result, data) for m, data in ((model, THERE), (plain, DATA)))
    assert there.outputs == here.outputs
    assert str(jitquant.explain(model, THERE)) == str(jitquant.explain(plain, DATA))
    assert jitquant.export_mobile(model, tmp_path / "model.ptl", THERE).sqnr > 60


@pytest.mark.parametrize("form", ["eager", "trace", "frozen"])
@pytest.mark.parametrize("first", [CPU, DEVICE], ids=["moved after", "there before"])
@pytest.mark.parametrize("drop_in", [False, True])
def test_a_prepared_model_calibrates_on_its_device(form, first, drop_in):
    def prepare(model):
        return prepare_jit(model, STATIC) if drop_in else jitquant.prepare(model, effort="high")

    convert, plain = convert_jit if drop_in else quantize, prepare(FORMS[form](CPU))
    prepared = prepare(FORMS[form](first))
    prepared = prepared.to(DEVICE) if first == CPU else prepared
    assert prepared(THERE[0]).device == DEVICE
    jitquant.calibrate(prepared, [THERE[1], *DATA[2:]])
    jitquant.calibrate(plain, DATA)
    assert_same(convert(prepared), expected := convert(plain))
    assert prepared(THERE[0]).device == DEVICE
    assert sqnr(expected(DATA[0]), convert(prepared.cpu())(DATA[0])) > 30


def test_shards_on_two_devices_merge():
    whole, *shards = (jitquant.prepare(FORMS["eager"](device)) for device in (CPU, DEVICE, CPU))
    for prepared, data in zip((whole, *shards), (DATA, DATA[:2], DATA[2:]), strict=True):
        jitquant.calibrate(prepared, data)
    jitquant.merge_calibration(*shards)
    assert_same(quantize(shards[0]), quantize(whole))
    assert shards[0](THERE[0]).device == DEVICE


def test_in_place_the_callers_model_becomes_the_result():
    model = FORMS["script"](DEVICE)
    assert prepare_jit(model, STATIC, inplace=True) is model
    feed(model, THERE)
    assert convert_jit(model, inplace=True) is model
    assert_same(model, quantize_jit(FORMS["script"](CPU), STATIC, feed, [DATA]))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.GRU(8, 8)

    def forward(self, x):
        return self.layer(x)[0].tanh()


def test_a_recurrent_layer_follows_its_model():
    model, x = Recurrent().eval(), noise(5, 2, 8)
    there, dynamic = copy.deepcopy(model).to(DEVICE), {"": jitquant.default_dynamic_qconfig}
    for prepared in (jitquant.prepare_dynamic_jit(there, dynamic), jitquant.prepare(model).to(DEVICE)):
        assert prepared(x.to(DEVICE)).device == DEVICE
        assert 25 < sqnr(model(x), quantize(prepared)(x)) < 80
    trained = prepare_qat_jit(there, TRAINED)
    trained(x.to(DEVICE)).sum().backward()
    assert trained.layer.weight_ih_l0.grad.any()


@pytest.mark.parametrize(
    "make",
    [
        jitquant.HistogramObserver,
        jitquant.PercentileObserver,
        jitquant.MinMaxDynamicQuantObserver,
        jitquant.MovingAveragePerChannelMinMaxObserver,
    ],
)
def test_an_observer_gives_qparams_on_its_device(make):
    here, there = make(), make().to(DEVICE)
    for gain, (x, y) in enumerate(zip(DATA, THERE, strict=True), 1):
        here(gain * y), there(gain * x)
    assert {part.device for part in there.calculate_qparams()} == {DEVICE}
    torch.testing.assert_close(moved(there.calculate_qparams(), CPU), here.calculate_qparams())


@pytest.mark.parametrize("form", ["eager", "trace"])
@pytest.mark.parametrize("first", [CPU, DEVICE], ids=["moved after", "there before"])
@pytest.mark.filterwarnings("ignore:.*no effect")
def test_a_model_trains_on_its_device_and_converts_from_there(form, first):
    prepared = prepare_qat_jit(FORMS[form](first), TRAINED)
    prepared = prepared.to(DEVICE) if first == CPU else prepared
    optimizer, before = torch.optim.SGD(prepared.parameters(), lr=0.02), prepared.conv.weight.cpu()
    for x in THERE:
        optimizer.zero_grad()
        prepared(x).square().mean().backward()
        optimizer.step()
    converted = convert_jit(prepared)
    assert prepared.conv.weight.device == DEVICE and not torch.equal(prepared.conv.weight.cpu(), before)
    assert jitquant.explain(converted).weight_share > 0.9
    assert_as_simulated(copy.deepcopy(prepared).cpu(), converted)


class Stretched(FakeQuantize):
    @torch.jit.export
    def calculate_qparams(self) -> tuple[torch.Tensor, torch.Tensor]:
        scale, zero_point = self.activation_post_process.calculate_qparams()
        return 2 * scale, zero_point


BY_CHANNEL = FakeQuantize.with_args(observer=jitquant.MovingAveragePerChannelMinMaxObserver, ch_axis=1)
QUANTIZERS = {
    "activation": TRAINED[""].activation,
    "weight": TRAINED[""].weight,
    "symmetric": FakeQuantize.with_args(dtype=torch.qint8, qscheme=torch.per_tensor_symmetric),
    "affine channels": BY_CHANNEL,
    "fixed": FakeQuantize.with_args(observer=jitquant.FixedQParamsObserver, scale=0.02, zero_point=100),
    "histogram": FakeQuantize.with_args(observer=jitquant.HistogramObserver),
    "subclass": Stretched,
}


@pytest.mark.parametrize("kind", QUANTIZERS)
def test_a_fake_quantizer_does_on_the_device_what_it_does_on_the_cpu(kind):
    here, there = (torchscript.script(QUANTIZERS[kind]()).to(device) for device in (CPU, DEVICE))
    switches = [(0, 1), (1, 0), (1, 1), (1, 1), (0, 1), (0, 0), (1, 0), (1, 1)]
    for gain, (observes, rounds) in enumerate(switches, 1):
        x, results = gain * noise(4, 3, 50) + 1, []
        x[0, 0, 0] = -math.inf if gain == 4 else 0
        for quantizer, device in ((here, CPU), (there, DEVICE)):
            quantizer.enable_observer(bool(observes)), quantizer.enable_fake_quant(bool(rounds))
            y = quantizer(own := x.to(device).detach().requires_grad_())
            results.append(moved([y, *torch.autograd.grad(y.sum(), own), quantizer.state_dict()], CPU))
        torch.testing.assert_close(*results)


class Launches(TorchDispatchMode):
    """Counts the ops that run on the device, and those of them that the host must wait for."""

    def __init__(self):
        super().__init__()
        self.ops, self.waits = Counter(), 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        operands, results = ({x.device for x in tensors_in(data)} for data in (args, result))
        if DEVICE in operands | results and not op.is_view:
            self.ops[op.overloadpacket.__name__] += 1
            self.waits += results != {DEVICE} or CPU in operands
            # These two read a switch, or integer zero points, in torch's own code.
            if op is torch.ops.aten._fused_moving_avg_obs_fq_helper.default and args[11:12] == (True,):
                self.waits += 3
            if op is torch.ops.aten.fake_quantize_per_channel_affine_cachemask.default:
                self.waits += 2 * (not args[2].is_floating_point())
        return result


def launches_of_a_step(model):
    x = noise(*IMAGES)
    model(x)
    model, x = model.to(DEVICE), x.to(DEVICE)
    with torch.jit.optimized_execution(False), Launches() as launches:
        model(x).square().mean().backward()
    return launches


def test_a_training_step_waits_for_the_device_only_to_read_the_switches_of_its_norms():
    ours, plain = launches_of_a_step(prepare_qat_jit(Net(), TRAINED)), launches_of_a_step(Net())
    assert (plain.waits, ours.waits) == (0, 1)
    assert ours.ops.total() - plain.ops.total() <= 136
    without_norms = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Sigmoid(), nn.AvgPool2d(2))
    assert launches_of_a_step(prepare_qat_jit(without_norms, TRAINED)).waits == 0


def test_a_training_step_against_one_from_torchs_fx_quantizer():
    fx = pytest.importorskip("torch.ao.quantization.quantize_fx")
    mapping = torch.ao.quantization.get_default_qat_qconfig_mapping("x86")
    theirs = launches_of_a_step(fx.prepare_qat_fx(Net(), mapping, (noise(*IMAGES),)))
    ours = launches_of_a_step(prepare_qat_jit(Net(), TRAINED))
    assert ours.waits < theirs.waits
    # On a GPU, each of its fused ops is four kernels or more.
    kernels = [each.ops.total() + 3 * each.ops["_fused_moving_avg_obs_fq_helper"] for each in (ours, theirs)]
    assert kernels[0] < 1.5 * kernels[1]


def test_an_exported_program_is_read_from_the_device():
    model = Small().eval()
    expected = jitquant.quantize(exported(model, DATA[0]), DATA)(DATA[0])
    program = move_to_device_pass(exported(copy.deepcopy(model), DATA[0]), DEVICE)
    for source in (program, program.module()):
        assert torch.equal(jitquant.quantize(source, THERE)(DATA[0]), expected)
    assert {weight.device for weight in program.parameters()} == {DEVICE}
