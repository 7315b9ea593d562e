"""A broken result is an error that names the op, a poor one is a warning, and results are repeatable."""

import dataclasses
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from sources import convs, define, every_target
from support import noise, reload, samples, script, sqnr
from torch import nn

import jitquant
from jitquant import passes
from jitquant.passes import pipelines
from jitquant.passes.backend.packing import using_engine
from jitquant.passes.errors import JitquantWarning, VerificationError
from jitquant.passes.quant.precision import Scheme
from jitquant.passes.targets import registry
from jitquant.reports.summary import plan_of
from jitquant.runtime import feeding

IMAGES = (2, 4, 8, 8)


def network():
    first, second = convs(4).values()
    return script(nn.Sequential(first, nn.ReLU(), nn.MaxPool2d(2), second, nn.Flatten(), nn.Linear(64, 8)))


def sabotage(monkeypatch, spoil):
    """Give the portable target a pooling kernel whose result goes through ``spoil``."""
    target = registry.find("portable")
    good = target.kernels["max_pool", Scheme.STATIC]
    bad = dataclasses.replace(good, emit=lambda match: spoil(match.build, good.emit(match)))
    target.kernels = {**target.kernels, ("max_pool", Scheme.STATIC): bad}
    monkeypatch.setattr(registry, "find", lambda *_: target)


def test_a_wrong_kernel_is_named(monkeypatch):
    sabotage(monkeypatch, lambda build, y: build.op("aten::transpose.int", y, 1, 2))
    with pytest.raises(VerificationError, match=r"first op to diverge .* is 2:max_pool2d"):
        jitquant.quantize(network(), samples(*IMAGES), cost_model=False)


def a_little_louder(y: torch.Tensor):
    return torch._make_per_tensor_quantized_tensor(y.int_repr(), y.q_scale() * 1.13, y.q_zero_point())


def test_repair_does_not_hide_a_kernel_that_is_a_little_wrong(monkeypatch):
    sabotage(monkeypatch, lambda build, y: build.inline(a_little_louder, y))
    model, inputs = (
        script(nn.Sequential(nn.Conv2d(4, 4, 1), nn.Conv2d(4, 4, 1), nn.MaxPool2d(2))),
        samples(*IMAGES),
    )
    options = {"cost_model": False, "skip_passes": "keep_scores_apart"}
    assert (
        15 < sqnr(model(inputs[0]), jitquant.quantize(model, inputs, repair=False, **options)(inputs[0])) < 20
    )
    with pytest.raises(VerificationError, match=r"first op to diverge .* is 2:max_pool2d"):
        jitquant.quantize(model, inputs, **options)


def test_a_kernel_that_raises_is_named(monkeypatch):
    sabotage(monkeypatch, lambda build, y: build.op("aten::reshape", y, [7]))
    with pytest.raises(VerificationError, match=r"raises at 2:max_pool2d: .*invalid for input"):
        jitquant.quantize(network(), samples(*IMAGES), cost_model=False)


def test_a_broken_float_rewrite_is_an_error(monkeypatch):
    def drop_relu(program):
        for node in program.walk():
            if node.kind == "aten::relu":
                node.replace_with(node.inputs[0])
        return True

    monkeypatch.setitem(passes.PASSES, "canonicalize", passes.Pass("canonicalize", drop_relu))
    with pytest.raises(VerificationError, match="before any op is quantized"):
        jitquant.quantize(
            script(nn.Sequential(nn.Conv2d(4, 4, 1), nn.ReLU())), samples(*IMAGES), cost_model=False
        )


def test_a_poor_result_is_a_warning_that_names_the_worst_layer():
    """One channel of ``b``'s input is a thousand times the others, and ``b`` ignores it."""
    model = define(
        "def forward(self, x):\n  return self.b(torch.sin(self.a(x)) * self.gain)",
        **convs(4),
        gain=torch.tensor([1e3, 1, 1, 1]).view(4, 1, 1),
    )
    model.b.weight.data[:, 0] = 0
    with pytest.warns(JitquantWarning, match=r"lose most are b:conv2d"):
        jitquant.quantize(
            model, samples(*IMAGES), cost_model=False, repair=False, skip_passes="protect_ranges"
        )


def test_a_model_that_draws_random_numbers_passes_and_still_draws_them():
    model = define("def forward(self, x):\n  return self.a(x) + 5.0 * torch.randn([8, 8])", **convs(4))
    quantized, x = jitquant.quantize(model, samples(*IMAGES), cost_model=False), noise(*IMAGES)
    assert sqnr(quantized(x), quantized(x)) < 5


@every_target
def test_results_are_repeatable_and_safe_to_call_from_many_threads(target):
    model, inputs = network(), [noise(1 + index % 3, *IMAGES[1:]) for index in range(6)]
    with using_engine(registry.find(target).engine):
        first, second = (
            reload(jitquant.quantize(model, inputs, target=target, cost_model=False)) for _ in "12"
        )
        assert plan_of(first) == plan_of(second)
        expected = [first(x) for x in inputs]
        with ThreadPoolExecutor(8) as pool:
            actual = list(pool.map(second, inputs * 40))
    assert all(map(torch.equal, actual, expected * 40))


def quantized(model, inputs, **options):
    """Without the passes that would spare these models their faults."""
    skipped = pipelines.OPTIONAL
    return jitquant.quantize(
        model, inputs, target="portable", cost_model=False, repair=False, skip_passes=skipped, **options
    )


def two_heads(results):
    """Channel 0 of ``loud_images`` drowns the others, and only ``a`` reads it."""
    model = define(f"def forward(self, x):\n  return {results}", **convs(4))
    model.b.weight.data[:, 0] = 0
    return model


def loud_images():
    return [x * torch.tensor([3000.0, 1, 1, 1]).view(4, 1, 1) for x in samples(*IMAGES)]


@pytest.mark.parametrize(
    ("results", "finding"),
    [
        ("self.a(x), self.b(x)", r"\(forward\[1\] has -?\d\.\d dB\)"),
        ("{'loud': self.a(x), 'quiet': self.b(x)}", r"\(forward\['quiet'\] has"),
        ("self.a(x), self.b(x).argmax(1)", r"\(forward\[1\] has \d+% agreement\)"),
        ("self.b(x) > 1.0", r"\(forward has \d+% agreement\)"),
        ("self.a(x), float(self.b(x).std())", r"\(forward\[1\] has"),
        ("self.b(x) + 0.01 * torch.randn_like(x)", r"\(forward has"),
    ],
)
def test_each_output_is_judged_alone(results, finding):
    with pytest.warns(JitquantWarning, match=finding):
        quantized(two_heads(results), loud_images())


@pytest.mark.parametrize(
    "results",
    [
        "self.a(x).argmax(1), self.a(x) > 0",
        "(self.a(x).sigmoid() * 255).to(torch.uint8)",
    ],
)
def test_outputs_that_differ_by_rounding_pass(results):
    model, inputs = two_heads(results), samples(*IMAGES)
    assert plan_of(quantized(model, inputs)).quantized()


def test_a_budget_holds_for_each_output():
    model, inputs = two_heads("self.a(x), self.b(x)"), loud_images()
    result = quantized(model, inputs, min_sqnr=25)
    assert min(map(sqnr, model(inputs[0]), result(inputs[0]))) > 25
    assert plan_of(result).decisions["a:conv2d"].scheme is Scheme.STATIC


@pytest.mark.parametrize("loud", [range(2), range(20, 22), range(30)])
def test_samples_come_from_all_over_a_set_that_can_be_read_once(loud):
    model = script(nn.Conv2d(4, 4, 3, bias=False))
    inputs = (x * (255 if index in loud else 1) for index, x in enumerate(samples(*IMAGES, count=50)))
    with pytest.warns(JitquantWarning, match="far from the float"):
        quantized(model, inputs)


def test_few_samples_are_held_however_many_there_are():
    prepared = script(nn.Identity())
    kept = feeding.feed(prepared, (torch.tensor(index) for index in range(1000)), keep=8)
    indices = [int(call.args[0]) for call in kept.samples(has_state=False)]
    assert len(indices) == 8 and indices[0] == 0 and {index % 2 for index in indices} == {0, 1}
    assert max(b - a for a, b in itertools.pairwise([*indices, 1000])) < 250


def test_a_model_whose_samples_must_come_in_order():
    source = """
        def forward(self, x, step: int):
            assert step == self.step
            self.step += 1
            return self.a(x)
    """
    model, inputs = define(source, step=0, **convs(4)), samples(*IMAGES, count=70)
    result = quantized(model, [(x, step) for step, x in enumerate(inputs)], min_sqnr=20)
    assert sqnr(model(inputs[0], 0), result(inputs[0], 0)) > 20


@pytest.mark.parametrize("value", [0.0, 1.0, torch.arange(4.0).view(4, 1, 1)])
def test_constant_calibration_is_pointed_out(value):
    inputs = [torch.zeros(IMAGES) + value] * 4
    with pytest.warns(JitquantWarning, match="calibration data is constant"):
        quantized(network(), inputs)
    prepared = jitquant.prepare(network())
    jitquant.calibrate(prepared, inputs)
    with pytest.warns(JitquantWarning, match="calibration data is constant"):
        quantized(prepared, None)


def test_one_constant_argument_is_pointed_out_only_if_a_layer_reads_it():
    inputs = [(x, torch.ones(IMAGES)) for x in samples(*IMAGES)]
    quantized(
        define("def forward(self, x, y):\n  return self.a(x) * y + self.b(torch.ones_like(x))", **convs(4)),
        inputs,
    )
    with pytest.warns(JitquantWarning, match="constant where b:conv2d reads it"):
        quantized(define("def forward(self, x, y):\n  return self.a(x) + self.b(y * 2)", **convs(4)), inputs)


@pytest.mark.parametrize(
    "results",
    [
        "self.b(self.a(x) + torch.randn_like(self.a(x)))",
        "F.dropout(self.a(x), 0.5, True)",
        "torch.multinomial(self.a(x).flatten(1).softmax(1), 1)",
        "torch.poisson(self.a(x).abs() * 4), self.b(x)",
        "torch.bernoulli(self.a(x).sigmoid()).long()",
    ],
)
def test_random_numbers_are_no_cause_for_a_warning(results):
    result, x = quantized(two_heads(results), samples(*IMAGES)), noise(*IMAGES)
    assert plan_of(result).quantized() and str(result(x)) != str(result(x))


@pytest.mark.parametrize("options", [{}, {"min_sqnr": 20}])
@pytest.mark.parametrize("start", ["x = x.detach().requires_grad_(True)", "pass"])
def test_a_model_that_takes_gradients_is_calibrated_and_checked(start, options):
    source = f"""
        def forward(self, x):
            {start}
            (x.sin() * self.gain).sum().backward()
            return self.a(x.grad)
    """
    model = define(source, gain=nn.Parameter(torch.ones(1)), **convs(4))
    inputs = [x.requires_grad_() for x in samples(*IMAGES)]
    with torch.no_grad():
        result = quantized(model, inputs, **options)
    assert model.gain.grad is None and all(x.grad is None for x in inputs)
    assert plan_of(result).decisions["a:conv2d"].scheme is Scheme.STATIC
    assert sqnr(model(inputs[0].detach().requires_grad_()), result(inputs[0].detach().requires_grad_())) > 20
