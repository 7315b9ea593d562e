import copy
import io

import pytest
import torch
import torch.ao.quantization as tq
import torch.nn.functional as F
from support import batch_norm, needs_engine, noise, ops, reload, sqnr
from torch import nn
from training import IMAGES, Net, assert_as_simulated, train

import jitquant
from jitquant import FakeQuantize, JitquantWarning, QConfig, convert_jit, prepare_qat_jit
from jitquant.passes import torchscript

pytestmark = needs_engine("x86")

DEFAULT = {"": jitquant.get_default_qat_qconfig()}


class TwoLayers(nn.Module):
    def __init__(self):
        super().__init__()
        self.l1, self.l2 = nn.Linear(8, 8), nn.Linear(8, 4)

    def forward(self, x):
        return self.l2(torch.relu(self.l1(x)))


def quantizers(model):
    return {path: module for path, module in model.named_modules() if path.endswith("fake_quant")}


def test_the_module_tree_is_kept_and_every_parameter_trains():
    model = torchscript.script(Net())
    before = copy.deepcopy(model.state_dict())
    prepared = prepare_qat_jit(reload(model), DEFAULT)
    assert set(dict(model.named_modules())) <= set(dict(prepared.named_modules()))
    assert set(quantizers(prepared)) == {
        "conv.input_fake_quant",
        *(
            f"{layer}.{role}_fake_quant"
            for layer in ("conv", "block.conv", "fc")
            for role in ("weight", "output")
        ),
        "block.output_fake_quant",
    }
    trained = dict(train(prepared).named_parameters())
    assert set(trained) == set(dict(model.named_parameters()))
    assert all(not torch.equal(before[name], trained[name]) for name in set(trained) - {"conv.bias"})
    train(prepare_qat_jit(model, DEFAULT))
    assert all(torch.equal(before[name], value) for name, value in model.state_dict().items())


def test_convert_lowers_to_what_training_simulated(engine):
    trained = train(
        prepare_qat_jit(torchscript.script(Net()), {"": jitquant.get_default_qat_qconfig(engine)})
    )
    state = copy.deepcopy(trained.state_dict())
    converted = convert_jit(trained)
    counts = ops(converted)
    for kind in ("conv2d_relu", "conv2d", "add_relu", "linear"):
        assert counts[f"quantized::{kind}"] == 1
    assert counts["aten::quantize_per_tensor"] == counts["aten::dequantize"] == 1
    assert not any("fake" in kind or "batch_norm" in kind for kind in counts)
    assert_as_simulated(trained, converted)
    assert_as_simulated(trained, convert_jit(trained, debug=True))
    assert trained.training
    assert all(torch.equal(state[name], value) for name, value in trained.state_dict().items())


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Conv2d(3, 4, 1), nn.Conv2d(3, 4, 3, padding="same")
        self.mix, self.gate = nn.Conv2d(8, 4, 1), nn.Conv2d(4, 4, 1)

    def forward(self, x):
        y = self.mix(torch.cat([F.relu6(self.a(x) * 8), F.leaky_relu(self.b(x))], 1))
        return F.max_pool2d(y * torch.sigmoid(self.gate(y)), 2) + 1


class Matmuls(nn.Module):
    def __init__(self):
        super().__init__()
        self.w, self.v, self.b = (nn.Parameter(torch.randn(shape) / 3) for shape in ((8, 8), (8, 4), (4,)))
        self.shared = nn.Linear(8, 8)

    def forward(self, x):
        x = self.shared(torch.tanh(self.shared(x.flatten(0, 2))))
        return torch.addmm(self.b, F.gelu(x @ self.w), self.v)


def upsampler(groups):
    return nn.Sequential(
        nn.Conv2d(3, 4, 1),
        nn.ConvTranspose2d(4, 6, 2, 2, groups=groups),
        batch_norm(nn.BatchNorm2d, 6),
        nn.ReLU(),
    )


def with_awkward_gammas():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), batch_norm(nn.BatchNorm2d, 4))
    model[1].weight.data[:2] = torch.tensor([0.0, -1.5])
    return model


@pytest.mark.parametrize(
    ("make", "layers"),
    [
        (Branches, 4),
        (Matmuls, 4),
        (lambda: upsampler(1), 2),
        (lambda: upsampler(2), 2),
        (with_awkward_gammas, 1),
        (lambda: nn.Sequential(nn.Flatten(), nn.Linear(192, 8), batch_norm(nn.BatchNorm1d, 8), nn.ReLU()), 1),
        (lambda: nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Hardswish(), nn.Linear(8, 8)), 2),
    ],
)
def test_other_programs_convert_as_simulated(make, layers):
    model = torchscript.script(make())
    prepared = prepare_qat_jit(model, DEFAULT)
    x = noise(*IMAGES)
    assert sqnr(model(x), prepared(x)) > 25
    converted = convert_jit(train(prepared))
    assert (
        sum(
            n
            for kind, n in ops(converted).items()
            if kind.startswith(("quantized::conv", "quantized::linear"))
        )
        == layers
    )
    assert_as_simulated(prepared, converted)


@pytest.mark.parametrize("target", ["auto", "portable", "reference"])
def test_quantize_takes_a_trained_model_to_any_target(target):
    trained = train(prepare_qat_jit(torchscript.script(Net()), DEFAULT))
    converted = jitquant.quantize(trained, [noise(*IMAGES)], target=target)
    assert jitquant.explain(converted).weight_share == 1
    assert_as_simulated(trained, converted)
    with pytest.raises(jitquant.ConfigError, match="as it was trained"):
        jitquant.quantize(trained, target=target, config={"fc": None})


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.filterwarnings("ignore:.*(traced|no effect)")
def test_attentions_fast_path_does_not_bypass_the_simulation(traced):
    layer, shape = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True).eval(), (4, 6, 8)
    with torch.no_grad():
        model = torchscript.trace(layer, noise(*shape)) if traced else torchscript.script(layer)
    trained = train(prepare_qat_jit(model, DEFAULT), shape)
    converted = convert_jit(trained)
    assert ops(converted)["quantized::linear"] + ops(converted)["quantized::linear_relu"] == 4
    assert_as_simulated(trained, converted, shape)


def test_a_branch_that_training_never_took_stays_float():
    class Either(TwoLayers):
        def forward(self, x):
            return self.l1(x) if x.size(0) > 4 else self.l2(x)

    trained = train(prepare_qat_jit(torchscript.script(Either()), DEFAULT), (16, 8))
    with pytest.warns(JitquantWarning, match="l2.*never ran"):
        converted = convert_jit(trained)
    assert ops(converted)["quantized::linear"] == ops(converted)["aten::linear"] == 1
    assert_as_simulated(trained, converted, (4, 8))


def test_a_layer_configured_as_float_stays_float():
    trained = train(prepare_qat_jit(torchscript.script(Net()), {**DEFAULT, "block": None}))
    converted = convert_jit(trained)
    assert not any(path.startswith("block") for path in quantizers(trained))
    assert (ops(converted)["aten::conv2d"], ops(converted)["quantized::linear"]) == (1, 1)
    assert_as_simulated(trained, converted)


@pytest.mark.parametrize(
    "qconfig",
    [
        QConfig(FakeQuantize.with_args(reduce_range=True), FakeQuantize.with_args(dtype=torch.quint8)),
        QConfig(
            FakeQuantize.with_args(quant_max=15), DEFAULT[""].weight.with_args(quant_min=-16, quant_max=15)
        ),
        tq.get_default_qat_qconfig("x86", version=0),
        tq.get_default_qat_qconfig("x86"),
    ],
    ids=["quint8 weights", "4 bits", "torch's", "torch's fused"],
)
def test_other_qconfigs_train_and_convert(qconfig):
    trained = train(prepare_qat_jit(torchscript.script(Net()), {"": qconfig}))
    converted = convert_jit(trained)
    assert (
        ops(converted)["quantized::conv2d_relu"]
        == ops(converted)["quantized::linear"]
        == ops(converted)["aten::dequantize"]
        == 1
    )
    assert_as_simulated(trained, converted)


def test_without_fake_quant_it_trains_like_the_float_model():
    model = torchscript.script(Net())
    prepared = prepare_qat_jit(model, DEFAULT).apply(jitquant.disable_fake_quant)
    for each in (model, prepared):
        torch.manual_seed(1)
        train(each)
    for name, value in model.state_dict().items():
        torch.testing.assert_close(prepared.state_dict()[name], value)


def test_the_weight_is_quantized_as_it_will_be_folded():
    model = Net()
    prepared = prepare_qat_jit(torchscript.script(model), DEFAULT)
    prepared(noise(*IMAGES))
    gain = model.bn.weight / (model.bn.running_var + model.bn.eps).sqrt()
    folded = (model.conv.weight * gain.view(-1, 1, 1, 1)).abs().amax((1, 2, 3))
    torch.testing.assert_close(prepared.conv.weight_fake_quant.scale, folded / 63.5)


def test_train_eval_and_frozen_statistics():
    model, x = train(prepare_qat_jit(torchscript.script(Net()), DEFAULT)), noise(*IMAGES)

    def moved():
        before = copy.deepcopy(model.state_dict())
        model(x)
        return {name for name, value in model.state_dict().items() if not torch.equal(before[name], value)}

    assert {"bn.running_mean", "fc.output_fake_quant.scale"} <= moved()
    model.block.apply(jitquant.freeze_bn_stats)
    assert {"bn.running_mean", "block.bn.running_mean"} & moved() == {"bn.running_mean"}
    model.apply(jitquant.update_bn_stats)
    assert "block.bn.running_mean" in moved()
    model.eval()
    assert not moved()
    assert torch.equal(model(x), model(x))


@pytest.mark.parametrize("whole", [False, True], ids=["state dict", "archive"])
def test_it_checkpoints_and_resumes(whole):
    model = torchscript.script(Net())
    first = train(prepare_qat_jit(model, DEFAULT)).apply(jitquant.freeze_bn_stats)
    if whole:
        resumed = reload(first)
    else:
        torch.save(first.state_dict(), checkpoint := io.BytesIO())
        resumed = prepare_qat_jit(model, DEFAULT)
        resumed.load_state_dict(torch.load(io.BytesIO(checkpoint.getvalue())))
    for each in (first, resumed):
        torch.manual_seed(1)
        train(each)
    x = noise(*IMAGES)
    assert torch.equal(convert_jit(first)(x), convert_jit(resumed)(x))


def test_a_frozen_archive_gets_parameters():
    frozen = reload(torchscript.freeze(torchscript.script(Net().eval())))
    with pytest.warns(JitquantWarning, match="frozen, so 6 constant.*dropout"):
        prepared = prepare_qat_jit(frozen, DEFAULT)
    before = prepared.linear.weight.clone()
    train(prepared)
    assert not torch.equal(before, prepared.linear.weight)
    assert {"conv2d.weight_fake_quant", "linear.output_fake_quant"} <= set(quantizers(prepared))
    assert ops(convert_jit(prepared))["aten::dequantize"] == 1
    assert_as_simulated(prepared, convert_jit(prepared))


def test_a_trace_trains_and_says_what_is_baked_in():
    traced = reload(torchscript.trace(Net().eval(), noise(*IMAGES)))
    with pytest.warns(JitquantWarning, match="no effect on 3 op.*bn:batch_norm"):
        prepared = train(prepare_qat_jit(traced, DEFAULT))
    assert ops(convert_jit(prepared))["aten::dequantize"] == 1
    assert_as_simulated(prepared, convert_jit(prepared))


class Stretched(FakeQuantize):
    def __init__(self, stretch, **arguments):
        super().__init__(**arguments)
        self.stretch = stretch

    @torch.jit.export
    def calculate_qparams(self) -> tuple[torch.Tensor, torch.Tensor]:
        scale, zero_point = self.activation_post_process.calculate_qparams()
        return scale * self.stretch, zero_point


STRETCHED = QConfig(
    Stretched.with_args(stretch=2.0, reduce_range=True), Stretched.with_args(stretch=2.0, dtype=torch.quint8)
)


@pytest.mark.parametrize(
    "qconfig", [DEFAULT[""], STRETCHED, tq.get_default_qat_qconfig("x86")], ids=["own", "subclass", "torch's"]
)
@pytest.mark.parametrize("load", [lambda model: model, reload], ids=["live", "loaded"])
def test_switches_work_on_the_whole_and_on_a_part(qconfig, load):
    original, x = torchscript.script(TwoLayers()), noise(16, 8)
    model = load(prepare_qat_jit(original, {"": qconfig}))

    def flags(name):
        return {path.split(".")[0] for path, module in quantizers(model).items() if getattr(module, name)}

    rounded = model(x)
    assert not torch.equal(rounded, original(x))
    model.l1.apply(jitquant.disable_fake_quant)
    assert flags("fake_quant_enabled") == {"l2"}
    assert not torch.equal(model(x), rounded)
    assert torch.equal(model.apply(jitquant.disable_fake_quant)(x), original(x))
    model.apply(jitquant.enable_fake_quant).apply(jitquant.disable_observer)
    assert (flags("fake_quant_enabled"), flags("observer_enabled")) == ({"l1", "l2"}, set())

    model(x)
    model.l2.apply(jitquant.enable_observer)
    before = [layer.output_fake_quant.scale.clone() for layer in (model.l1, model.l2)]
    model(5 * x)
    assert torch.equal(before[0], model.l1.output_fake_quant.scale)
    assert not torch.equal(before[1], model.l2.output_fake_quant.scale)
    assert_as_simulated(model, convert_jit(model), (16, 8))


@pytest.mark.parametrize("form", [lambda m: m, torchscript.script, lambda m: reload(torchscript.script(m))])
def test_switches_reach_a_subclass_placed_by_hand(form):
    model, x = form(nn.Sequential(Stretched(4.0))), noise(100)
    assert model(x).unique().numel() <= 65
    assert torch.equal(model.apply(jitquant.disable_fake_quant)(x), x)


def test_a_disabled_part_converts_as_float_with_a_notice():
    model = train(prepare_qat_jit(torchscript.script(TwoLayers()), DEFAULT), (16, 8))
    model.l2.apply(jitquant.disable_fake_quant)
    with pytest.warns(JitquantWarning, match="l2.*disabled"):
        converted = convert_jit(model)
    assert ops(converted)["quantized::linear_relu"] == ops(converted)["aten::linear"] == 1
    assert_as_simulated(model, converted, (16, 8))


def test_mistakes_get_clear_errors():
    model = torchscript.script(TwoLayers())
    with pytest.raises(jitquant.ConfigError, match="does not simulate quantization"):
        prepare_qat_jit(model, {"": jitquant.default_qconfig})
    with pytest.raises(jitquant.ConfigError, match="static quantization only"):
        prepare_qat_jit(model, {"": jitquant.default_dynamic_qconfig})
    with pytest.raises(jitquant.ModelError, match="must be a ScriptModule"):
        prepare_qat_jit(TwoLayers, DEFAULT)
    with pytest.raises(jitquant.ModelError, match="float32"):
        prepare_qat_jit(torchscript.script(TwoLayers().double()), DEFAULT)
    with pytest.raises(jitquant.ModelError, match="already"):
        prepare_qat_jit(prepare_qat_jit(model, DEFAULT), DEFAULT)
    with pytest.raises(jitquant.CalibrationError, match="never run"):
        convert_jit(prepare_qat_jit(model, DEFAULT))
