"""What host programs do with a result: freeze it, wrap it, and read its attributes."""

import copy
import io

import pytest
import torch
from sources import define, every_target
from support import batch_norm, drop_in, noise, reload, samples, saved, script
from torch import nn
from torch.jit import mobile

import jitquant
from jitquant.passes import torchscript
from jitquant.passes.backend.packing import using_engine
from jitquant.passes.targets import registry

IMAGES = (2, 32, 8, 8)


def with_a_shared_weight(outputs=8):
    source = "def forward(self, x):\n  return self.head(self.a(torch.relu(self.a(x))).flatten(1))"
    return define(source, a=nn.Conv2d(32, 32, 3), head=nn.Linear(512, outputs))


@every_target
def test_a_result_can_be_frozen_and_then_saved(target):
    inputs = samples(*IMAGES, count=2)
    # A frozen turbo result holds whole panels of 16 outputs.
    model = with_a_shared_weight(16 if target == "turbo" else 8)
    with using_engine(registry.find(target).engine):
        result = jitquant.quantize(model, inputs, target=target, cost_model=False)
        for source in (result, reload(result)):
            frozen = torchscript.freeze(source.eval())
            assert "prepack" not in str(frozen.graph)
            assert len(saved(frozen)) < len(saved(result)) + 2048, "a weight is stored twice"
            for clone in (frozen, reload(frozen), reload(reload(frozen)), copy.deepcopy(frozen)):
                assert all(torch.equal(clone(x), result(x)) for x in inputs * 2)


def test_weights_that_are_packed_on_load_work_in_the_lite_interpreter():
    x = noise(*IMAGES)
    result = jitquant.quantize(with_a_shared_weight(), [x], target="portable", cost_model=False)
    lite = mobile._load_for_lite_interpreter(io.BytesIO(result._save_to_buffer_for_lite_interpreter()))
    assert torch.equal(lite(x), result(x))


@pytest.mark.parametrize("compile_", [lambda model, x: torchscript.script(model), torchscript.trace])
def test_a_result_can_be_frozen_inside_another_model(compile_):
    x = noise(*IMAGES)
    result = reload(jitquant.quantize(with_a_shared_weight(), [x], cost_model=False))
    outer = compile_(nn.Sequential(result, nn.Tanh()).eval(), x)
    assert torch.equal(reload(torchscript.freeze(outer))(x), result(x).tanh())


class Described(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(32, 32, 3), batch_norm(nn.BatchNorm2d, 32))
        self.unused = nn.Linear(64, 64)
        self.labels, self.rate = ["cat", "dog"], 16000
        self.register_buffer("cutoff", torch.tensor([4.5, 5.0]))
        self.register_buffer("filter", torch.randn(8, 32, 1, 1))
        self.register_buffer("filter_again", self.filter)
        self.body.register_buffer("_species", torch.tensor([1, 6, 8]), persistent=False)

    def forward(self, x):
        return nn.functional.conv2d(self.body(x), self.filter)


def after_saving_the_prepared_model(model, inputs):
    return jitquant.quantize(reload(jitquant.prepare(model)), inputs, cost_model=False)


def after_training(model, inputs):
    trained = jitquant.prepare_qat_jit(model, {"": jitquant.get_default_qat_qconfig("x86")})
    trained(inputs[0])
    return jitquant.quantize(trained)


ROUTES = {
    "static": lambda model, inputs: jitquant.quantize(model, inputs, cost_model=False),
    "dynamic": lambda model, inputs: jitquant.quantize(reload(model)),
    "prepared": after_saving_the_prepared_model,
    "trained": after_training,
    "drop-in": drop_in,
}


@pytest.mark.parametrize("route", ROUTES)
def test_what_only_the_host_reads_is_kept_and_no_float_weight(route):
    result = reload(ROUTES[route](script(Described()), samples(*IMAGES, count=2)))
    kept = {name: tensor.tolist() for name, tensor in result.state_dict().items()}
    assert kept == {"cutoff": [4.5, 5.0], "body._species": [1, 6, 8]}
    assert not hasattr(result, "filter")
    if route != "drop-in":
        assert (result.labels, result.rate) == (["cat", "dog"], 16000)


def test_a_trace_keeps_its_buffers_but_no_statistics():
    model, x = Described().eval(), noise(*IMAGES)
    del model.filter_again
    result = jitquant.quantize(torchscript.trace(model, x), [x], cost_model=False)
    assert set(result.state_dict()) == {"cutoff", "body._species"}


def test_the_host_sees_state_through_another_name():
    calls = torch.zeros(1)
    source = "def forward(self, x):\n  self.calls.add_(1)\n  return self.a(x)"
    model = define(source, a=nn.Linear(8, 8), calls=calls, shown=calls)
    result = reload(jitquant.quantize(model, samples(4, 8)))
    result(noise(4, 8))
    assert result.shown.tolist() == [1]
