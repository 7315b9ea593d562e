"""One small network through each stage from observing to lowering."""

import pytest
import torch
from expecttest import assert_expected_inline
from support import EVERY_LAYER, after, feed, needs_engine, noise, reload, samples, script, sqnr
from torch import nn

import jitquant
from jitquant import passes
from jitquant.config import as_rules, requests
from jitquant.passes import torchscript
from jitquant.passes.calibration.observe import read_observers
from jitquant.passes.measure.shadow import read_meter
from jitquant.passes.pipelines import REFERENCE, SIMPLIFY
from jitquant.passes.quant import stored
from jitquant.passes.targets import registry

pytestmark = needs_engine("fbgemm")

# test_gradients.py covers the guard.
UNGUARDED = [name for name in REFERENCE if name != "guard_gradients"]
FIXED = jitquant.QConfig(
    jitquant.FixedQParamsObserver.with_args(scale=0.05, zero_point=64, quant_max=127),
    jitquant.default_per_channel_weight_observer,
)


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(2, 2, 3, padding=1)
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        x = torch.max_pool2d(torch.relu(self.conv(x)) + x, 2)
        return self.head(x.view(x.size(0), -1)).sin()


@pytest.fixture
def model():
    return torchscript.trace(Network().eval(), noise(2, 2, 4, 4))


def requested(model, qconfig=FIXED, dynamic=False):
    program = after(model, *SIMPLIFY)
    requests.request_by_rules(program, as_rules({"": qconfig}), dynamic)
    program.target = registry.find("fbgemm")
    return program


def planned(model, *names):
    program = requested(model)
    passes.run(program, ["insert_observers"])
    prepared = program.to_module()
    feed(prepared, samples(2, 2, 4, 4))
    program = read_observers(prepared)
    program.target = registry.find("fbgemm")
    passes.run(program, ["legalize", "plan", *names])
    return program


def test_insert_observers(model):
    program = requested(script(nn.Sequential(nn.Linear(4, 4), nn.ReLU())))
    passes.run(program, ["insert_observers"])
    assert_expected_inline(
        str(program),
        """\
forward(%0):
  %1: Probe = state::get['_jitquant.probes.0']()
  %2: NoneType = prim::CallMethod['forward'](%1, %0)
  %3 = aten::linear(%0, float32[4, 4], float32[4])  # 0
  %4: Ledger = state::get['_jitquant.ledger']()
  %5: NoneType = prim::CallMethod['forward'](%4, 0, %3, %0)
  %6 = aten::relu(%3)  # 1
  %7: Probe = state::get['_jitquant.probes.1']()
  %8: NoneType = prim::CallMethod['forward'](%7, %6)
  %9: Ledger = state::get['_jitquant.ledger']()
  %10: NoneType = prim::CallMethod['forward'](%9, 1, %6, %3)
  return %6""",
    )
    x, prepared = noise(2, 2, 4, 4), jitquant.prepare_jit(model, {"": jitquant.default_qconfig})
    assert torch.equal(prepared(x), model(x))
    assert float(prepared.state_dict()["_jitquant.probes.0.observer.max_val"]) == float(x.max())


def test_plan(model):
    plan = planned(model).plan
    assert_expected_inline(
        str(plan),
        """\
conv:conv2d  static + relu
add          static
max_pool2d   static
view         static
head:linear  static
sin          float (aten::sin has no 8-bit form)""",
    )
    assert [d.macs for d in plan.decisions.values() if d.macs] == [2 * 2 * 16 * 18, 2 * 3 * 8]
    assert stored.read_plan(stored.write_plan(plan)) == plan


def test_quantize_weights(model):
    (weight,) = planned(model, "quantize_weights").weights["conv:conv2d"]
    error = (weight.dequantize() - model.conv.weight).abs().amax((1, 2, 3))
    assert weight.levels.dtype == torch.int8 and (error <= weight.scale * 0.5001).all()


def test_reference_graph(model):
    program, x = planned(model, *UNGUARDED), noise(5, 2, 4, 4)
    assert_expected_inline(
        str(program),
        """\
forward(%0):
  %1 = aten::quantize_per_tensor(%0, 0.05, 64, 13)
  %2 = aten::dequantize(%1)
  %3 = aten::dequantize(qint8[2, 2, 3, 3])
  %4 = aten::conv2d(%2, %3, float32[2], [1, 1], [1, 1], [1, 1], 1)  # conv
  %5 = aten::relu(%4)
  %6 = aten::quantize_per_tensor(%5, 0.05, 64, 13)
  %7 = aten::dequantize(%6)
  %8 = aten::add(%7, %2, 1)
  %9 = aten::quantize_per_tensor(%8, 0.05, 64, 13)
  %10 = aten::dequantize(%9)
  %11 = aten::max_pool2d(%10, [2, 2], [], [0, 0], [1, 1], False)
  %12 = aten::quantize_per_tensor(%11, 0.05, 64, 13)
  %13 = aten::dequantize(%12)
  %14: int = aten::size(%13, 0)
  %15 = prim::NumToTensor(%14)
  %16: int = aten::Int(%15)
  %17: int[] = prim::ListConstruct(%16, -1)
  %18 = aten::reshape(%13, %17)
  %19 = aten::quantize_per_tensor(%18, 0.05, 64, 13)
  %20 = aten::dequantize(%19)
  %21 = aten::dequantize(qint8[3, 8])
  %22 = aten::linear(%20, %21, float32[3])  # head
  %23 = aten::quantize_per_tensor(%22, 0.05, 64, 13)
  %24 = aten::dequantize(%23)
  %25 = aten::sin(%24)
  return %25""",
    )
    assert sqnr(model(x), reload(program.to_module())(x)) > 20


def test_lower(model):
    program, x = planned(model, *UNGUARDED), noise(5, 2, 4, 4)
    reference = program.to_module()
    passes.run(program, ["lower"])
    assert_expected_inline(
        str(program),
        """\
forward(%0):
  %1 = aten::quantize_per_tensor(%0, 0.05, 64, 13)
  %2: int = aten::size(%1, -2)
  %3: bool = aten::lt(%2, 1)
  prim::If(%3)
    then:
      prim::RaiseException('jitquant: the input is too small for this layer', 'builtins.RuntimeError')
  %4: int = aten::size(%1, -1)
  %5: bool = aten::lt(%4, 1)
  prim::If(%5)
    then:
      prim::RaiseException('jitquant: the input is too small for this layer', 'builtins.RuntimeError')
  %6 = quantized::conv2d_relu(%1, <packed>, 0.05, 64)
  %7 = quantized::add(%6, %1, 0.05, 64)
  %8 = aten::max_pool2d(%7, [2, 2], [], [0, 0], [1, 1], False)
  %9: int = aten::size(%8, 0)
  %10 = prim::NumToTensor(%9)
  %11: int = aten::Int(%10)
  %12: int[] = prim::ListConstruct(%11, -1)
  %13 = aten::reshape(%8, %12)
  %14 = quantized::linear(%13, <packed>, 0.05, 64)
  %15 = aten::dequantize(%14)
  %16 = aten::sin(%15)
  return %16""",
    )
    torch.testing.assert_close(program.to_module()(x), reference(x))


def test_preserve_layout():
    model = torchscript.trace(nn.Conv2d(2, 3, 1), noise(2, 2, 4, 4))
    program = planned(model, "preserve_layout")
    assert_expected_inline(
        str(program),
        """\
forward(%0):
  %1 = aten::conv2d(%0, float32[3, 2, 1, 1], float32[3], [1, 1], [0, 0], [1, 1], 1)
  %2: int = aten::dim(%1)
  %3: int = aten::dim(%0)
  %4: bool = aten::eq(%2, %3)
  %5: bool = prim::If(%4)
    then:
      %6: bool = aten::is_contiguous(%0)
      %7: bool = aten::__not__(%6)
      yield %7
    else:
      yield False
  %8: int = prim::If(%5)
    then:
      %9: bool = aten::is_contiguous(%0, 2)
      %10: int = prim::If(%9)
        then:
          yield 2
        else:
          %11: bool = aten::is_contiguous(%0, 3)
          %12: int = prim::If(%11)
            then:
              yield 3
            else:
              yield 0
          yield %12
      yield %10
    else:
      yield 0
  %13 = aten::contiguous(%1, %8)
  return %13""",
    )
    passes.run(program, ["quantize_weights", "insert_quantization", "lower"])
    for layout in (torch.contiguous_format, torch.channels_last):
        x = noise(2, 2, 4, 4).contiguous(memory_format=layout)
        assert program.to_module()(x).stride() == model(x).stride()


def test_legalize_rewrites_a_transposed_convolution():
    model, x = torchscript.trace(nn.ConvTranspose2d(2, 3, 2, 2), noise(2, 2, 4, 4)), noise(2, 2, 4, 4)
    program = planned(model)
    assert_expected_inline(
        str(program),
        """\
forward(%0):
  %1 = aten::conv2d(%0, float32[12, 2, 1, 1], float32[12], [1, 1], [0, 0], [1, 1], 1)
  %2 = aten::unflatten(%1, -3, [3, 2, 2])
  %3 = aten::movedim(%2, [-4, -3], [-3, -1])
  %4 = aten::flatten(%3, -4, -3)
  %5 = aten::flatten(%4, -2, -1)
  return %5""",
    )
    torch.testing.assert_close(program.to_module()(x), model(x))


def test_dynamic_reference_graph_computes_what_the_kernel_does():
    program = requested(
        script(nn.Sequential(nn.Linear(8, 4))), jitquant.default_dynamic_qconfig, dynamic=True
    )
    passes.run(program, ["plan", *UNGUARDED])
    assert_expected_inline(
        str(program),
        """\
forward(%0):
  %1: int = aten::numel(%0)  # 0
  %2: bool = aten::gt(%1, 0)
  %3: float, %4: int = prim::If(%2)
    then:
      %5: float, %6: int = aten::_choose_qparams_per_tensor(%0, True)
      yield %5, %6
    else:
      yield 1.0, 0
  %7 = aten::quantize_per_tensor(%0, %3, %4, 13)
  %8 = aten::dequantize(%7)
  %9 = aten::dequantize(qint8[4, 8])
  %10 = aten::linear(%8, %9, float32[4])  # 0
  return %10""",
    )
    reference, x = program.to_module(), noise(3, 8)
    passes.run(program, ["lower"])
    assert_expected_inline(
        str(program),
        """\
forward(%0):
  %1: int = aten::dim(%0)
  %2: bool = aten::lt(%1, 2)
  %3 = prim::If(%2)
    then:
      %4 = aten::unsqueeze(%0, 0)
      yield %4
    else:
      yield %0
  %5 = quantized::linear_dynamic(%3, <packed>, True)
  %6 = prim::If(%2)
    then:
      %7 = aten::squeeze(%5, 0)
      yield %7
    else:
      yield %5
  return %6""",
    )
    torch.testing.assert_close(program.to_module()(x), reference(x))


def test_shadow_meters_each_op_on_its_own(model):
    program, x = planned(model, "quantize_weights", "shadow", "insert_quantization"), noise(5, 2, 4, 4)
    module = program.to_module()
    assert torch.equal(module(x), model(x))
    errors = read_meter(module, program.plan)
    assert list(errors) == [d.name for d in program.plan.quantized()]
    assert all(15 < error.sqnr < 60 for error in errors.values())


def test_the_plan_names_the_kernel_and_not_the_padding_around_it():
    model = nn.Sequential(nn.Conv2d(3, 8, 3, 2), nn.ReLU(), nn.ZeroPad2d(1), nn.Conv2d(8, 8, 1)).eval()
    result = jitquant.quantize(model, samples(2, 3, 8, 8, count=2), target="portable", **EVERY_LAYER)
    kernels = [op.kernel for op in jitquant.explain(result).ops if op.kernel]
    assert kernels == ["quantized::conv2d_relu", "aten::pad", "quantized::conv2d"]
