"""A gradient through a result is right or an error, whether the program or its caller takes it."""

import io

import pytest
import torch
from support import drop_in, feed, noise, ops, reload, samples, script, sqnr
from torch import Tensor, nn
from torch.jit.mobile import _load_for_lite_interpreter

import jitquant
from jitquant.passes import torchscript
from jitquant.reports.summary import plan_of


def mlp():
    return nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 16), nn.ReLU())


class Forces(nn.Module):
    def __init__(self):
        super().__init__()
        self.before, self.potential, self.after = mlp(), mlp(), mlp()

    def forward(self, x):
        x = self.before(x).detach().requires_grad_(True)
        slope = torch.autograd.grad([self.potential(x).sum() + x.square().sum()], [x])[0]
        assert slope is not None
        return self.after(slope)


class Backward(Forces):
    def forward(self, x):
        x = self.before(x).detach().requires_grad_(True)
        energy = x.square().sum()
        for _ in range(x.size(0) // 2):
            energy += self.potential(x).sum()
        energy.backward()
        return self.after(x.grad)


class ByAnInnerValue(Forces):
    def forward(self, x):
        features = self.potential[1](self.potential[0](self.before(x).detach().requires_grad_(True)))
        slope = torch.autograd.grad([self.potential[2](features).square().sum()], [features])[0]
        assert slope is not None
        return self.after(slope)


@pytest.mark.parametrize("kind", [Forces, Backward, ByAnInnerValue])
@pytest.mark.parametrize("target", ["auto", "portable"])
def test_what_a_program_differentiates_stays_float(kind, target):
    model, x = kind().eval(), noise(4, 16)
    result = reload(jitquant.quantize(model, target=target, cost_model=False))
    assert sqnr(model(x), result(x)) > 30
    layers = [decision for decision in plan_of(result).decisions.values() if decision.kind == "aten::linear"]
    assert all((layer.scheme == "float") == layer.path.startswith("potential") for layer in layers)
    assert "gradient" in plan_of(result).decisions["potential.0:linear"].reason


def test_a_program_that_differentiates_can_be_calibrated():
    model, data = Forces().eval(), samples(4, 16)
    prepared = jitquant.prepare(model)
    feed(prepared, data)
    result = jitquant.quantize(prepared, cost_model=False)
    assert sqnr(model(data[0]), result(data[0])) > 30
    assert {decision.path.partition(".")[0] for decision in plan_of(result).quantized()} == {
        "before",
        "after",
    }


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = mlp()

    def forward(self, x):
        return self.net(x) + x.square()


class Outputs(Residual):
    def forward(self, x):
        return {"net": self.net(x), "twice": x * 2}


class InPlace(Residual):
    def forward(self, x):
        y = x.sin()
        y[:2] += self.net(x)[:2]
        return [y]


class ThroughAView(Residual):
    def forward(self, x):
        y = x.sin()
        view = y.flatten().view(y.size()) if x.size(0) > 1 else x.cos()
        for _ in range(x.size(0) // 2):
            view = view.t().t()
        view.add_(self.net(x))
        return y


class Containers(Residual):
    def forward(self, x: dict[str, list[Tensor]]):
        total = x["rest"][0].sin()
        for item in x["items"]:
            total = total + self.net(item)
        return total


ROUTES = {
    "auto": lambda model, data: jitquant.quantize(model, data, cost_model=False),
    "portable": lambda model, data: jitquant.quantize(model, data, target="portable", cost_model=False),
    "reference": lambda model, data: jitquant.quantize(model, data, target="reference", cost_model=False),
    "no data": lambda model, data: jitquant.quantize(model, cost_model=False),
    "drop-in": drop_in,
    "dynamic": lambda model, data: jitquant.quantize_dynamic_jit(
        model, {"": jitquant.default_dynamic_qconfig}
    ),
}


def total(output):
    if isinstance(output, Tensor):
        return output.sum()
    return sum(map(total, output.values() if isinstance(output, dict) else output))


def assert_backward_raises(result, call=lambda model, x: model(x)):
    x = noise(4, 16).requires_grad_()
    # The executor optimizes a method after its first calls.
    for _ in range(3):
        loss = total(call(result, x))
        assert loss == total(call(result, x.detach()))
        with pytest.raises(RuntimeError, match="derivative"):
            loss.backward()


@pytest.mark.parametrize("kind", [Residual, Outputs, InPlace, ThroughAView])
@pytest.mark.parametrize("route", ROUTES)
def test_a_partial_gradient_is_an_error(kind, route):
    assert_backward_raises(reload(ROUTES[route](script(kind()), samples(4, 16))))


def test_only_the_arguments_behind_a_quantized_layer_are_guarded():
    result, other = ROUTES["no data"](script(Containers()), None), noise(4, 16)
    assert_backward_raises(result, lambda model, x: model({"items": [x, other], "rest": [other]}))
    rest = noise(4, 16).requires_grad_()
    result({"items": [other], "rest": [rest]}).sum().backward()
    assert torch.equal(rest.grad, rest.cos())


@pytest.mark.parametrize("route", ["auto", "portable", "reference", "no data"])
def test_a_loss_with_a_term_of_its_own_gets_no_partial_gradient(route):
    result = ROUTES[route](script(mlp()), samples(4, 16))
    assert_backward_raises(result, lambda model, x: model(x) + x.square())


@pytest.mark.parametrize("route", ["drop-in", "dynamic"])
@pytest.mark.filterwarnings("ignore:.*an autograd kernel was not registered")
def test_under_a_qconfig_a_model_with_no_way_round_its_layers_has_no_guard(route):
    result, x = ROUTES[route](script(mlp()), samples(4, 16)), noise(4, 16).requires_grad_()
    assert not ops(result)["prim::requires_grad"]
    with pytest.raises(RuntimeError):
        torch.autograd.grad(result(x).sum(), x)


def test_the_guard_survives_freezing_and_the_lite_interpreter():
    result, x = ROUTES["portable"](script(Residual()), samples(4, 16)), noise(4, 16)
    assert_backward_raises(reload(torchscript.freeze(result.eval())))
    lite = _load_for_lite_interpreter(io.BytesIO(result._save_to_buffer_for_lite_interpreter()))
    assert torch.equal(lite(x), result(x))


def test_a_guarded_model_exports_to_onnx(tmp_path):
    pytest.importorskip("onnxruntime")
    data = samples(4, 16)
    result = ROUTES["reference"](script(Residual()), data)
    assert ops(result)["prim::requires_grad"]
    assert jitquant.export_onnx(result, tmp_path / "model.onnx", data).sqnr > 30
