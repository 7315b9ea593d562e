"""The plans for XNNPACK. tests/export/test_executorch.py runs them there."""

import pytest
import torch
from sources import define
from support import EVERY_LAYER, decided, samples, script, sqnr
from torch import nn

import jitquant
from jitquant.observers import PerChannelMinMaxObserver
from jitquant.passes.errors import ConfigError
from jitquant.passes.export.for_onnx import quantized_weights
from jitquant.passes.quant.precision import Precision


def planned(model, inputs, **options):
    return decided(model, inputs, target="xnnpack", **options)[0].plan


def by_kind(plan, kind):
    return [decision for decision in plan.decisions.values() if decision.kind == f"aten::{kind}"]


def returning(expression, **members):
    return define(f"def forward(self, x):\n  return {expression}", **members)


def convolutions(*names):
    return {name: nn.Conv2d(8, 8, 1) for name in names}


def test_a_static_layer_never_gives_floats():
    layers = [nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 16, 3), nn.ReLU6(), nn.Conv2d(16, 16, 1)]
    model, inputs = script(nn.Sequential(*layers)), samples(2, 3, 12, 12)
    first, middle, last = by_kind(planned(model, inputs, cost_model=False), "conv2d")
    assert first.precision is Precision.FLOAT
    assert (middle.precision, middle.fused, bool(middle.output)) == (Precision.STATIC, ["3:hardtanh"], True)
    assert (last.precision, last.output) == (Precision.PER_SAMPLE, None)
    result = jitquant.quantize(model, inputs, target="xnnpack", cost_model=False)
    assert 30 < sqnr(model(inputs[0]), result(inputs[0])) < 60


@pytest.mark.parametrize(
    "expression, kind",
    [
        ("torch.nn.functional.hardswish(self.a(x))", "hardswish"),
        ("torch.sigmoid(self.a(x))", "sigmoid"),
        ("torch.nn.functional.avg_pool2d(self.a(x), 2)", "avg_pool2d"),
        ("torch.max_pool2d(self.a(x), 1, 2)", "max_pool2d"),
        ("self.a(x).repeat(1, 1, 2, 2)", "repeat"),
        ("self.a(x) + self.b(x * 1e-5)", "add"),
    ],
)
def test_what_xnnpack_lacks_in_8_bits_stays_float(expression, kind):
    model = returning(expression, a=nn.Conv2d(8, 8, 1), b=nn.Conv2d(8, 8, 1, bias=False))
    options = {**EVERY_LAYER, "skip_passes": (*EVERY_LAYER["skip_passes"], "protect_ranges")}
    plan = planned(model, samples(2, 8, 6, 6), **options)
    assert {decision.precision for decision in by_kind(plan, "conv2d")} == {Precision.STATIC}
    assert [decision.precision for decision in by_kind(plan, kind)] == [Precision.FLOAT]


@pytest.mark.parametrize("is_private", [True, False])
def test_a_concatenation_is_quantized_only_in_one_range(is_private):
    source = f"""
    def forward(self, x):
      y = self.a(x)
      return torch.cat([y, self.b(x * 2)], 1), {"x" if is_private else "y"}
    """
    plan = planned(define(source, **convolutions("a", "b")), samples(2, 8, 6, 6), **EVERY_LAYER)
    (cat,) = by_kind(plan, "cat")
    assert cat.precision is (Precision.STATIC if is_private else Precision.FLOAT)
    assert len({plan.tensors[key].qparams for key in (*cat.inputs, cat.output) if key}) == is_private


def test_weights_use_all_8_bits_but_for_the_lowest_value():
    model, inputs = script(nn.Sequential(nn.Conv2d(8, 8, 3))), samples(2, 8, 6, 6)
    nn.init.uniform_(getattr(model, "0").weight, -1.0, -0.9)
    program = jitquant.passes.flatten(jitquant.quantize(model, inputs, target="xnnpack", **EVERY_LAYER))
    jitquant.passes.run(program, ["freeze"])
    (weight,) = quantized_weights(program)
    assert weight.int_repr().flatten(1).amin(1).tolist() == [-127] * 8


def test_activations_have_one_scale():
    qconfig = jitquant.QConfig(PerChannelMinMaxObserver.with_args(ch_axis=1), jitquant.default_qconfig.weight)
    with pytest.raises(ConfigError, match="one scale per activation"):
        planned(script(nn.Sequential(nn.Conv2d(8, 8, 1))), [torch.rand(2, 8, 6, 6)], config={"": qconfig})
