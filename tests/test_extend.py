import dataclasses

import pytest
import torch
import torch.nn.functional as F
from support import EVERY_LAYER, needs_engine, op_library, ops, reload, samples, sqnr
from torch import nn

import jitquant
from jitquant import ConfigError, extend

pytestmark = needs_engine("x86")


def quantized(model, target="x86", **options):
    data = samples(4, 8)
    result = reload(jitquant.quantize(model, data, target=target, **EVERY_LAYER, **options))
    assert sqnr(model(data[0]), result(data[0])) > 28
    return ops(result)


def between_layers(activation):
    return nn.Sequential(nn.Linear(8, 8), activation, nn.Linear(8, 8)).eval()


def by_lookup(function):
    """An emitter that looks each level up in a table."""

    def emit(match):
        build, before = match.build, match.inputs[0].qparams
        values = function((torch.arange(256) - before.zero_point) * before.scale)
        qvalues = torch.quantize_per_tensor(values, *match.output_args, torch.quint8).int_repr()
        indices = build.op("aten::to.dtype", build.op("aten::int_repr", match.x), torch.int64)
        return build.op(
            "aten::_make_per_tensor_quantized_tensor",
            build.op("aten::take", qvalues, indices),
            *match.output_args,
        )

    return emit


def test_an_op_definition_and_its_kernel():
    model = between_layers(nn.Softplus())
    assert quantized(model)["aten::dequantize"] == 2
    extend.register_op(extend.Op("softplus", frozenset({"aten::softplus"})))
    assert quantized(model)["aten::softplus"] == 1
    extend.register_kernel("x86", "softplus", extend.Kernel("a lookup", by_lookup(F.softplus)))
    counts = quantized(model)
    assert (counts["aten::softplus"], counts["aten::take"], counts["aten::dequantize"]) == (0, 1, 1)
    assert quantized(model, "fbgemm")["aten::softplus"] == 1


class Cubes(nn.Module):
    def forward(self, x):
        return torch.ops.control_test.cube(x)


def test_an_op_of_the_users_own_library():
    library = op_library("control_test")
    library.define("cube(Tensor x) -> Tensor")
    library.impl("cube", lambda x: x**3, "CompositeExplicitAutograd")
    extend.register_op(extend.Op("cube", frozenset({"control_test::cube"})))
    extend.register_kernel("x86", "cube", extend.Kernel("a lookup", by_lookup(lambda x: x**3)))
    counts = quantized(between_layers(Cubes()))
    assert (counts["control_test::cube"], counts["aten::dequantize"]) == (0, 1)


def linear_then_clamp(match):
    weight = match.packer.tensor(match.weights[0], "as_qint8")
    packed = match.packer.pack(match.build, "quantized::linear_prepack", weight, match.bias)
    return match.build.op("quantized::linear_relu", match.x, packed, *match.output_args)


def test_a_fusion_pattern_and_its_trap():
    def clips_more(op):
        return op.tail[0].const("min_val") != 0 or op.tail[0].const("max_val") < op.output.limits[1]

    extend.register_fusion(
        "x86", ("linear", "clamp"), linear_then_clamp, [extend.Trap("it clips more", clips_more)]
    )
    config = {"": jitquant.default_qconfig}
    fused, trapped = (quantized(between_layers(nn.Hardtanh(low, 6.0)), config=config) for low in (0.0, -0.5))
    assert (fused["quantized::linear_relu"], fused["aten::hardtanh"]) == (1, 0)
    assert (trapped["quantized::linear_relu"], trapped["aten::hardtanh"]) == (0, 1)
    assert quantized(between_layers(nn.ReLU()))["quantized::linear_relu"] == 1


def swiglu(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    return F.silu(gate) * up


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = (nn.Linear(8, 8) for _ in range(3))

    def forward(self, x):
        return self.down(self.up(x) * F.silu(self.gate(x)))


def test_a_composite_op_and_its_kernel():
    library = op_library("composite_test")
    library.define("swiglu(Tensor gate, Tensor up) -> Tensor")
    library.impl("swiglu", lambda gate, up: gate * gate.sigmoid() * up, "CompositeExplicitAutograd")
    gate, up = map(extend.patterns.operand, ("gate", "up"))
    extend.register_composite(swiglu, extend.patterns.op("aten::silu", gate) * up)
    kernel = extend.Kernel("ours", lambda match: match.build.op("composite_test::swiglu", *match.node.inputs))
    extend.register_kernel("x86", "swiglu", kernel, extend.Scheme.FLOAT)

    counts = quantized(Gated().eval())
    assert (counts["composite_test::swiglu"], counts["aten::silu"]) == (1, 0)
    (op,) = [op for op in jitquant.explain(Gated(), target="x86").ops if op.name == "swiglu"]
    assert (op.fused, op.kernel) == (("silu", "mul"), "ours")
    apart = jitquant.explain(Gated(), target="x86", config=[jitquant.Rule(None, op="silu")])
    assert "not fused as swiglu: silu is to be left as it is" in repr(apart)
    assert quantized(Gated().eval(), "fbgemm")["composite_test::swiglu"] == 0


def test_a_pass_takes_its_place_in_the_pipeline():
    def threshold_to_relu(program):
        nodes = [
            n
            for n in program.walk()
            if n.kind == "aten::threshold" and n.const("threshold") == n.const("value") == 0
        ]
        for node in nodes:
            node.replace_with(extend.Builder(node).op("aten::relu", node.inputs[0]))
        return bool(nodes)

    model, ran = between_layers(nn.Threshold(0.0, 0.0)), []
    assert quantized(model)["quantized::linear_relu"] == 0
    extend.register_pass(threshold_to_relu, after="canonicalize")
    assert quantized(model, dump=lambda name, ir: ran.append(name))["quantized::linear_relu"] == 1
    assert ran[ran.index("canonicalize") + 1] == "threshold_to_relu"


def test_a_target():
    base = extend.find_target("x86")
    kernels = {key: kernel for key, kernel in base.kernels.items() if key[0] == "linear"}
    extend.register_target(dataclasses.replace(base, name="layers only", kernels=kernels))
    counts = quantized(between_layers(nn.Tanh()), "layers only")
    assert (counts["quantized::linear"], counts["aten::dequantize"]) == (2, 2)


def toy_target(namespace, packings):
    """Linear layers on plain uint8 values, by ops of its own. Each packing is noted in ``packings``."""

    def pack(weight):
        packings.append(weight.shape)
        return weight.t().contiguous()

    def gemm(qvalues, scale, zero_point, packed, bias):
        return (qvalues.float() - zero_point) * scale @ packed + bias

    def register_ops():
        library = torch.library.Library(namespace, "FRAGMENT")
        library.define("pack(Tensor weight) -> Tensor")
        library.define("gemm(Tensor x, float scale, int zero_point, Tensor packed, Tensor bias) -> Tensor")
        library.impl("pack", pack, "CompositeExplicitAutograd")
        library.impl("gemm", gemm, "CompositeExplicitAutograd")
        return library

    def quantize(build, x, qparams):
        scaled = build.op("aten::round", build.op("aten::div.Scalar", x, qparams.scale))
        qvalues = build.op("aten::clamp", build.op("aten::add.Scalar", scaled, qparams.zero_point), 0, 255)
        return build.op("aten::to.dtype", qvalues, torch.uint8)

    def dequantize(build, qvalues, qparams):
        scaled = build.op("aten::sub.Scalar", qvalues, float(qparams.zero_point))
        return build.op("aten::mul.Scalar", scaled, qparams.scale)

    def linear(match):
        build, x = match.build, match.inputs[0].qparams
        packed = match.packer.pack(build, f"{namespace}::pack", match.weights[0].dequantize())
        y = build.op(f"{namespace}::gemm", match.x, x.scale, x.zero_point, packed, match.bias)
        return quantize(build, y, match.output) if match.output else y

    return extend.Target(
        "toy",
        {("linear", extend.Scheme.STATIC): extend.Kernel(f"{namespace}::gemm", linear, float_output=True)},
        conversions=(quantize, dequantize),
        quantized_dtypes=False,
        namespaces=(namespace,),
        library=extend.Library("toy kernels", register_ops),
    )


@pytest.mark.parametrize("namespace", ["toy", "jitquant"])
def test_a_target_with_its_own_namespace(namespace):
    packings = []
    extend.register_target(toy_target(namespace, packings))
    model, data, x = between_layers(nn.Tanh()), samples(4, 8), torch.rand(3, 5, 8)
    result = jitquant.quantize(model, data, target="toy", quantized_dtypes=False, **EVERY_LAYER)
    assert [op.kernel for op in jitquant.explain(result).ops] == [
        f"{namespace}::gemm",
        "",
        f"{namespace}::gemm",
    ]
    packings.clear()
    loaded = reload(result)
    assert sqnr(model(x), loaded(x)) > 35
    assert packings == [(8, 8), (8, 8)]


def test_an_op_a_composite_and_a_target_together():
    def softplus(match):
        build, before, after = match.build, match.inputs[0].qparams, match.output
        values = F.softplus((torch.arange(256) - before.zero_point) * before.scale)
        table = (values / after.scale + after.zero_point).round().clamp(0, 255).byte()
        return build.op("together::look_up", match.x, table)

    extend.register_target(toy_target("together", []))
    library = op_library("together")
    library.define("look_up(Tensor levels, Tensor table) -> Tensor")
    library.define("swiglu(Tensor gate, Tensor up) -> Tensor")
    library.impl("look_up", lambda qvalues, table: table[qvalues.long()], "CompositeExplicitAutograd")
    library.impl("swiglu", swiglu, "CompositeExplicitAutograd")

    extend.register_op(extend.Op("softplus", frozenset({"aten::softplus"})))
    extend.register_kernel("toy", "softplus", extend.Kernel("a lookup", softplus))
    extend.register_composite(swiglu, SILU * extend.patterns.operand("up"))
    fused = extend.Kernel(
        "together::swiglu", lambda match: match.build.op("together::swiglu", *match.node.inputs)
    )
    extend.register_kernel("toy", "swiglu", fused, extend.Scheme.FLOAT)

    model, data = nn.Sequential(between_layers(nn.Softplus()), Gated()).eval(), samples(4, 8)
    result = reload(jitquant.quantize(model, data, target="toy", **EVERY_LAYER))
    kernels = {op.kind: op.kernel for op in jitquant.explain(result).ops}
    assert set(kernels.values()) == {"together::gemm", "together::look_up", "together::swiglu"}
    assert kernels["aten::softplus"] == "together::look_up"
    assert sqnr(model(data[0]), result(data[0])) > 30


SILU = extend.patterns.op("aten::silu", extend.patterns.operand("gate"))


def freeze(program):
    return False


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: extend.register_op(extend.Op("x", frozenset({"aten::softpluss"}))), "no op aten::softpluss"),
        (lambda: extend.register_op(extend.Op("x", "aten::softplus")), "a set of op names"),
        (lambda: extend.register_kernel("x86", "softplus", None), "no entry 'softplus'"),
        (lambda: extend.register_kernel("x87", "relu", None), "no target 'x87'"),
        (lambda: extend.register_kernel("reference", "relu", None), "has no kernels"),
        (lambda: extend.register_fusion("x86", ("linear",), None), "two ops or more"),
        (lambda: extend.register_fusion("x86", ("relu", "tanh"), None), "result is observed"),
        (lambda: extend.register_composite(swiglu), "one pattern or more"),
        (lambda: extend.register_composite(swiglu, SILU), "no value named 'up'"),
        (lambda: extend.register_composite(swiglu, SILU, further_results=["gate"]), "return 2 tensor"),
        (lambda: extend.register_composite(by_lookup, SILU), "cannot compile"),
        (lambda: extend.register_kernel("x86", "attention", None), "Scheme.FLOAT"),
        (lambda: extend.register_pass(freeze), "already"),
        (lambda: extend.register_pass(quantized, after="canonicalise"), "Did you mean: canonicalize"),
        (lambda: extend.register_target(extend.find_target("x86")), "already"),
        (lambda: extend.register_target(extend.Target("x", {}, namespaces="mine")), "a tuple of names"),
        (lambda: extend.register_target(extend.Target("x", {}, namespaces=("a::",))), "a tuple of names"),
        (lambda: extend.register_target(extend.Target("x", {}, namespaces=("aten",))), "only your own"),
        (lambda: extend.WeightFormat(12), "2 to 8 bits"),
        (lambda: extend.WeightFormat(4, 0), "positive integer"),
        (lambda: extend.WeightFormat(16, 32), "neither groups"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises(ConfigError, match=message):
        mistake()
