"""A gradient through a result is right or an error, whether the program or its caller takes it."""

import io

import pytest
import torch
from support import STATIC_INPUTS, drop_in, feed, noise, ops, reload, samples, script, sqnr
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.jit.mobile import _load_for_lite_interpreter

import jitquant
import jitquant.testing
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
    assert "gradient" in str(plan_of(result).decisions["potential.0:linear"].reason)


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


class Remembers(Residual):
    """A call's argument reaches the quantized layers, and the result, only in the calls after it."""

    def __init__(self):
        super().__init__()
        self.last, self.hidden = torch.zeros(4, 16), torch.zeros(4, 16)

    def forward(self, x):
        y = self.hidden + self.last
        self.hidden, self.last = self.net(self.last), x.sin()
        return y


class Overwrites(Residual):
    def forward(self, x, out):
        out.copy_(self.net(x) + x)
        return x.size(0)


class Bags(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(10, 16))

    def forward(self, weights: Tensor | None):
        rows, offsets = torch.arange(4), torch.arange(2)
        return torch.embedding_bag(self.table, rows, offsets, False, 0, False, weights)[0]


class AnyInput(Residual):
    def forward(self, x):
        x = x.to_dense() if x.is_sparse else x.to_padded_tensor(0.0) if x.is_nested else x
        return self.net((x.abs() if x.is_complex() else x).float().expand(4, 16))


ROUTES = {
    "auto": lambda model, data: jitquant.quantize(model, data, cost_model=False),
    "portable": lambda model, data: jitquant.quantize(model, data, target="portable", cost_model=False),
    "reference": lambda model, data: jitquant.quantize(model, data, target="reference", cost_model=False),
    "turbo": lambda model, data: jitquant.quantize(model, data, target="turbo", cost_model=False),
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


def assert_forward_mode_raises(result, call=lambda model, x: model(x)):
    def function(x):
        return total(call(result, x))

    def with_a_dual(x):
        with torch.no_grad(), forward_ad.dual_level():
            function(forward_ad.make_dual(x, x))

    for attempt in (with_a_dual, lambda x: torch.func.jvp(function, (x,), (x,)), torch.func.jacfwd(function)):
        with pytest.raises(RuntimeError, match=r"forward AD with aten::heaviside|Batching rule"):
            attempt(noise(4, 16))


def assert_gradients_raise(*arguments):
    assert_backward_raises(*arguments)
    assert_forward_mode_raises(*arguments)


@pytest.mark.parametrize("kind", [Residual, Outputs, InPlace, ThroughAView])
@pytest.mark.parametrize("route", ROUTES)
def test_a_partial_gradient_is_an_error(kind, route):
    assert_gradients_raise(reload(ROUTES[route](script(kind()), samples(4, 16))))


def test_only_the_arguments_behind_a_quantized_layer_are_guarded():
    result, other = ROUTES["no data"](script(Containers()), None), noise(4, 16)
    assert_gradients_raise(result, lambda model, x: model({"items": [x, other], "rest": [other]}))
    rest = noise(4, 16).requires_grad_()
    result({"items": [other], "rest": [rest]}).sum().backward()
    assert torch.equal(rest.grad, rest.cos())
    tangent = torch.func.jvp(lambda x: result({"items": [other], "rest": [x]}), (other,), (other,))[1]
    assert torch.equal(tangent, other * other.cos())


@pytest.mark.parametrize("route", ROUTES)
def test_a_loss_with_a_term_of_its_own_gets_no_partial_gradient(route):
    result = ROUTES[route](script(mlp()), samples(4, 16))
    assert_gradients_raise(result, lambda model, x: model(x) + x.square())


def test_a_gradient_through_state_is_an_error():
    result, x = ROUTES["portable"](script(Remembers()), None), noise(4, 16)

    def stream(model, first):
        model.last, model.hidden = x, x
        return [model(frame) for frame in (first, x, x)][-1] + first

    assert_gradients_raise(result, stream)


def test_a_gradient_through_an_argument_that_is_written_is_an_error():
    def written(model, x):
        out = torch.zeros(4, 16)
        model(x, out)
        return out

    assert_gradients_raise(ROUTES["portable"](script(Overwrites()), None), written)


def test_an_optional_argument_of_a_quantized_op_is_guarded():
    result = jitquant.quantize(script(Bags()), config=[jitquant.Rule("weight-only")], cost_model=False)
    assert plan_of(result).quantized() and sqnr(result(None), result(torch.ones(4))) > 60
    assert_gradients_raise(result, lambda model, x: model(x[0, :4].contiguous()) + x.sum())


@pytest.mark.parametrize(
    "convert",
    [
        Tensor.to_sparse,
        Tensor.cfloat,
        Tensor.bool,
        Tensor.sum,
        lambda x: x.to(torch.uint16),
        lambda x: torch.nested.nested_tensor(list(x)),
    ],
)
def test_the_guard_takes_any_kind_of_tensor(convert):
    model, x = script(AnyInput()), convert(noise(4, 16).abs())
    result = ROUTES["no data"](model, None)
    assert sqnr(model(x), result(x)) > 30
    if x.is_sparse or x.is_complex():
        with pytest.raises(RuntimeError, match="derivative"):
            result(x.requires_grad_()).sum().backward()


def test_many_arguments_share_one_loop():
    class Sums(Residual):
        def forward(self, xs: tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]):
            return self.net(xs[0] + xs[1] + xs[2] + xs[3] + xs[4] + xs[5])

    result, other = ROUTES["no data"](script(Sums()), None), noise(4, 16)
    assert ops(result)["aten::heaviside"] == 2
    assert_gradients_raise(result, lambda model, x: model((other, x, *[other] * 4)))


@pytest.mark.parametrize("route", ["drop-in", "dynamic"])
def test_a_pinned_graph_does_not_show_the_guard(route):
    result = ROUTES[route](script(mlp()), samples(4, 16))
    assert ops(result)["aten::heaviside"] and "heaviside" not in jitquant.testing.graph_text(result)


def test_the_guard_survives_freezing_and_the_lite_interpreter():
    options = {"target": "portable", "cost_model": False, **STATIC_INPUTS}
    result, x = jitquant.quantize(script(Residual()), samples(4, 16), **options), noise(4, 16)
    assert_gradients_raise(reload(torchscript.freeze(result.eval())))
    lite = _load_for_lite_interpreter(io.BytesIO(result._save_to_buffer_for_lite_interpreter()))
    assert torch.equal(lite(x), result(x))


def test_a_guarded_model_exports_to_onnx(tmp_path):
    pytest.importorskip("onnxruntime")
    data = samples(4, 16)
    result = ROUTES["reference"](script(Residual()), data)
    assert ops(result)["prim::requires_grad"]
    assert jitquant.export_onnx(result, tmp_path / "model.onnx", data).sqnr > 30
