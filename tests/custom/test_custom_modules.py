import copy
from typing import Final

import pytest
import torch
import torch.ao.nn.quantized as nnq
import torch.ao.nn.quantized.dynamic as nnqd
import torch.ao.quantization as tq
from support import feed, needs_engine, noise, ops, reload, samples, script, sqnr
from torch import nn

import jitquant
from jitquant import ConfigError, ModelError, Rule
from jitquant.passes import torchscript

pytestmark = needs_engine("x86")

CONFIG = {"": jitquant.default_per_channel_qconfig}
SHAPE = (2, 3, 6, 6)


class Wrapper(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x)


class Custom(Wrapper):
    pass


class Observed(Wrapper):
    @classmethod
    def from_float(cls, module):
        assert not isinstance(module, torch.jit.ScriptModule) and hasattr(module, "qconfig")
        assert type(module.inner).__module__.startswith("torch.nn.")
        return cls(module.inner)


class Quantized(Wrapper):
    @classmethod
    def from_observed(cls, module):
        assert type(module) is Observed and hasattr(module, "qconfig")
        assert module.activation_post_process.dtype == torch.quint8
        module.inner.activation_post_process = module.activation_post_process
        return cls(nnq.Conv2d.from_float(module.inner))


class Dynamic(Wrapper):
    @classmethod
    def from_observed(cls, module):
        return cls(nnqd.Linear.from_float(module.inner))


CLASSES = {Custom: (Observed, Quantized)}


def pair(*after):
    """A model with a custom module, and the same with a plain convolution."""
    first, second = nn.Conv2d(3, 4, 3), nn.Conv2d(4, 4, 3, padding=1)
    return nn.Sequential(first, Custom(second), *after).eval(), nn.Sequential(first, second, *after).eval()


def assert_equals_plain(result, plain, data, config=CONFIG):
    expected = jitquant.quantize_jit(script(plain), config, feed, [data])
    assert ops(result)["aten::quantize_per_tensor"] == ops(result)["aten::dequantize"] == 1
    assert "Quantized" in [getattr(module, "original_name", "") for module in result.modules()]
    assert not any(module.original_name == "Observed" for module in result.modules())
    assert torch.equal(reload(result)(data[0]), expected(data[0]))


@pytest.fixture
def registered():
    jitquant.register_observed_custom_module_mapping(Custom, Observed)
    jitquant.register_quantized_custom_module_mapping(Custom, Quantized)
    yield
    jitquant.register_observed_custom_module_mapping(Custom, None)
    jitquant.register_quantized_custom_module_mapping(Custom, None)


def test_a_wrapped_conv_gives_exactly_the_result_of_a_plain_one(registered, engine):
    (model, plain), data = pair(), samples(*SHAPE)
    prepared = jitquant.prepare_jit(script(model), CONFIG)
    assert getattr(prepared, "1").original_name == "Observed"
    feed(prepared, data)
    assert_equals_plain(jitquant.convert_jit(prepared), plain, data)


@pytest.mark.parametrize(
    "config", [CONFIG, {"": tq.get_default_qconfig("x86")}, jitquant.script_qconfig_dict(CONFIG)]
)
def test_classes_given_per_call_leave_no_trace(config):
    (model, plain), data = pair(nn.MaxPool2d(2), nn.Conv2d(4, 2, 1)), samples(*SHAPE)
    assert_equals_plain(
        jitquant.quantize_jit(script(model), config, feed, [data], custom_modules=CLASSES),
        plain,
        data,
        config,
    )
    assert ops(jitquant.quantize_jit(script(model), config, feed, [data]))["quantized::conv2d"] == 3


@pytest.mark.parametrize("form", ["eager", "scripted", "archive", "archive by name"])
def test_every_form_of_model(form, tmp_path):
    (model, plain), data = pair(), samples(*SHAPE)
    script(model).save(tmp_path / "model.pt")
    given = {"eager": model, "scripted": script(model)}.get(form, tmp_path / "model.pt")
    classes = {f"{__name__}.Custom": CLASSES[Custom]} if "name" in form else CLASSES
    assert_equals_plain(
        jitquant.quantize(given, data, target="x86", config=CONFIG, custom_modules=classes), plain, data
    )
    assert type(model[1]) is Custom and not hasattr(model[1].inner, "qconfig")


@pytest.mark.parametrize("duplicate", [reload, copy.deepcopy])
def test_a_prepared_model_converts_after_a_copy_or_a_load(duplicate):
    (model, plain), data = pair(), samples(*SHAPE)
    prepared = jitquant.prepare_jit(script(model), CONFIG, custom_modules=CLASSES)
    feed(prepared, data)
    assert_equals_plain(jitquant.convert_jit(duplicate(prepared), custom_modules=CLASSES), plain, data)
    with pytest.raises(ConfigError, match="has no observed class"):
        jitquant.convert_jit(duplicate(prepared))


@pytest.mark.parametrize("target", ["auto", "portable", "qnnpack", "reference"])
def test_automatic_settings_on_each_kind_of_target(target):
    (model, _), data = pair(nn.ReLU(), nn.Conv2d(4, 2, 1)), samples(*SHAPE)
    result = jitquant.quantize(model, data, target=target, custom_modules=CLASSES, cost_model=False)
    assert "Quantized" in [module.original_name for module in result.modules()]
    assert sqnr(model(data[0]), reload(result)(data[0])) > 28


def test_none_leaves_a_custom_module_as_it_is():
    (model, _), data = pair(), samples(*SHAPE)
    result = jitquant.quantize_jit(script(model), {**CONFIG, "1": None}, feed, [data], custom_modules=CLASSES)
    assert (ops(result)["quantized::conv2d"], ops(result)["aten::conv2d"]) == (1, 1)


@pytest.mark.parametrize("way", ["one step", "two steps", "quantize"])
def test_a_dynamic_module_takes_and_returns_floats(way):
    linear, x, classes = nn.Linear(8, 8), noise(4, 8), {Custom: (Observed, Dynamic)}
    model, config = script(nn.Sequential(Custom(linear))), {"": jitquant.default_dynamic_qconfig}
    if way == "one step":
        result = jitquant.quantize_dynamic_jit(model, config, custom_modules=classes)
    elif way == "two steps":
        result = jitquant.convert_dynamic_jit(
            jitquant.prepare_dynamic_jit(model, config, custom_modules=classes)
        )
    else:
        result = jitquant.quantize(model, config=config, custom_modules=classes)
    assert getattr(result, "0").original_name == "Dynamic"
    assert torch.equal(reload(result)(x), jitquant.quantize_dynamic_jit(model, config)(x))


class Opaque(nn.Module):
    """TorchScript cannot compile this."""

    def forward(self, x, y, gain):
        return sum(map(lambda z: z * gain, (x, y)))


class ObservedSum(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))
        self.unscriptable = lambda: "kept"

    def forward(self, x, y, gain: float):
        self.calls += 1
        return (x + y) * gain

    @classmethod
    def from_float(cls, module):
        return cls()


class QuantizedSum(nn.Module):
    """Its result does not have the observed qparams."""

    def forward(self, x, y, gain: float):
        return torch.ops.quantized.mul_scalar(torch.ops.quantized.add(x, y, 0.04, 128), gain)

    @classmethod
    def from_observed(cls, module):
        assert module.calls == 16 and module.unscriptable() == "kept"
        return cls()


class CallsTwice(nn.Module):
    def __init__(self):
        super().__init__()
        self.sum, self.fc = Opaque(), nn.Linear(8, 8)

    def forward(self, x):
        return self.fc(self.sum(self.sum(x, self.fc(x), 0.5), x, 8.0))


@pytest.mark.parametrize("target", ["auto", "x86"])
def test_an_unscriptable_module_with_several_arguments_and_its_own_qparams(target):
    model, data = CallsTwice(), samples(4, 8)
    rules = [Rule("static", module_type=Opaque)]
    classes = {Opaque: (ObservedSum, QuantizedSum)}
    result = jitquant.quantize(
        model, data, target=target, config=rules, custom_modules=classes, cost_model=False
    )
    assert sqnr(model(data[0]), result(data[0])) > 28


def test_leaves_are_rebuilt_from_an_archive():
    class Keeps(Observed):
        @classmethod
        def from_float(cls, module):
            rebuilt.append(module.inner)
            return cls(module.inner)

    class Last(nn.Module):
        part: Final[int]

        def __init__(self):
            super().__init__()
            self.lstm, self.part = nn.LSTM(4, 3, batch_first=True), 1

        def forward(self, x):
            return self.lstm(x)[0][:, self.part]

    layers = [
        nn.Conv1d(2, 2, 3, 2, 1, bias=False, padding_mode="reflect"),
        nn.BatchNorm1d(2),
        nn.LeakyReLU(0.3),
        nn.LayerNorm(4),
        nn.Linear(4, 4),
    ]
    model, rebuilt, x = script(nn.Sequential(Custom(nn.Sequential(*layers)))), [], noise(3, 2, 8)
    jitquant.prepare_jit(reload(model), CONFIG, custom_modules={Custom: (Keeps, Quantized)})
    assert repr(rebuilt[0]) == repr(nn.Sequential(*layers))
    assert torch.equal(rebuilt[0](x), model(x))

    model, x = script(nn.Sequential(Custom(Last()))), noise(3, 2, 4)
    jitquant.prepare_jit(model, CONFIG, custom_modules={Custom: (Keeps, Quantized)})
    assert torch.equal(rebuilt[1](x), model(x))
    with pytest.raises(ModelError, match=r"0\.inner cannot be rebuilt.*Last cannot be found"):
        jitquant.prepare_jit(reload(model), CONFIG, custom_modules=CLASSES)


def test_a_traced_leaf_is_refused():
    with pytest.raises(ModelError, match=r"1\.inner cannot be rebuilt.*no stride.*script the model"):
        jitquant.prepare_jit(torchscript.trace(pair()[0], noise(*SHAPE)), CONFIG, custom_modules=CLASSES)


def test_a_class_without_its_method_is_refused():
    with pytest.raises(ConfigError, match="Quantized needs a class method from_float"):
        jitquant.register_observed_custom_module_mapping(Custom, Quantized)
    with pytest.raises(ConfigError, match="Observed needs a class method from_observed"):
        jitquant.quantize(pair()[0], custom_modules={Custom: (Observed, Observed)})


@pytest.mark.parametrize("missing", ["observed", "quantized"])
def test_one_mapping_without_the_other_is_refused(registered, missing):
    getattr(jitquant, f"register_{missing}_custom_module_mapping")(Custom, None)
    with pytest.raises(ConfigError, match=f"Custom has no {missing} class"):
        jitquant.prepare_jit(script(pair()[0]), CONFIG)
    with pytest.raises(ConfigError, match="needs both classes"):
        jitquant.prepare_jit(script(pair()[0]), CONFIG, custom_modules={Custom: Observed})


def test_a_module_that_is_not_used_as_a_leaf_is_refused():
    class Peeks(nn.Module):
        def __init__(self):
            super().__init__()
            self.custom = Custom(nn.Conv2d(3, 3, 1))

        def forward(self, x):
            return self.custom(x) * self.custom.inner.weight.sum()

    class Overwrites(nn.Module):
        def __init__(self):
            super().__init__()
            self.custom = Custom(nn.ReLU(inplace=True))

        def forward(self, x):
            return self.custom(x) + x

    with pytest.raises(ModelError, match="may only call its forward"):
        jitquant.prepare_jit(script(Peeks()), CONFIG, custom_modules=CLASSES)
    with pytest.raises(ModelError, match="writes to an input"):
        jitquant.prepare_jit(script(Overwrites()), CONFIG, custom_modules=CLASSES)
    with pytest.raises(ConfigError, match="same types"):
        jitquant.prepare_jit(script(pair()[0]), CONFIG, custom_modules={Custom: (ObservedSum, Quantized)})
    with pytest.raises(ModelError, match="Wrap it"):
        jitquant.prepare_jit(script(pair()[0][1]), CONFIG, custom_modules=CLASSES)
