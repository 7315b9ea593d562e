import dataclasses
import math

import pytest
import torch
import torch.nn.functional as F
from support import after, decided, needs_engine, ops, reload, samples, script, sqnr
from torch import nn

import jitquant
from jitquant import Rule, extend, passes
from jitquant.driver import diagnosis
from jitquant.passes import pipelines, torchscript
from jitquant.passes.ops import composite_table

WIDTH, HEADS = 16, 2


class LlamaNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(WIDTH) + 0.5)

    def forward(self, x):
        dtype = x.dtype
        x = x.to(torch.float32)
        x = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)
        return self.weight * x.to(dtype)


class T5Norm(LlamaNorm):
    def forward(self, x):
        variance = x.to(torch.float32).pow(2).mean(-1, keepdim=True)
        return self.weight * (x * torch.rsqrt(variance + 1e-6))


class NewGelu(nn.Module):
    def forward(self, x):
        return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0))))


class FastGelu(nn.Module):
    def forward(self, x):
        return 0.5 * x * (1.0 + torch.tanh(x * 0.7978845608 * (1.0 + 0.044715 * x * x)))


class Bert(nn.Module):
    def forward(self, q, k, v, mask):
        return F.softmax(q @ k.transpose(-1, -2) / math.sqrt(8) + mask, dim=-1) @ v


class Llama(nn.Module):
    def forward(self, q, k, v, mask):
        scores = torch.matmul(q, k.transpose(2, 3)) * 0.35 + mask
        return torch.matmul(F.softmax(scores, dim=-1, dtype=torch.float32).to(q.dtype), v)


class T5(nn.Module):
    def forward(self, q, k, v, mask):
        scores = torch.matmul(q, k.transpose(3, 2)) + mask.cos() + mask
        return torch.matmul(F.softmax(scores, dim=-1).type_as(v), v)


class Vit(nn.Module):
    def forward(self, q, k, v, mask):
        return F.dropout((q @ k.transpose(-2, -1) * 0.35).softmax(-1), 0.1, self.training) @ v


class Filled(nn.Module):
    def forward(self, q, k, v, mask):
        return (q @ k.transpose(-2, -1)).masked_fill(mask < -0.5, -1e9).softmax(-1) @ v


class Sdpa(nn.Module):
    def forward(self, q, k, v, mask):
        return F.scaled_dot_product_attention(q, k, v, mask, scale=0.3)


class Block(nn.Module):
    """A block that normalizes first, so that each sum has two users."""

    def __init__(self, attend=Llama, norm=LlamaNorm, activation=NewGelu):
        super().__init__()
        self.embed, self.qkv = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 3 * WIDTH)
        self.out, self.up, self.down = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.attend, self.first, self.second, self.activation = attend(), norm(), norm(), activation()

    def forward(self, x):
        x = self.embed(x)
        q, k, v = self.qkv(self.first(x)).unflatten(-1, [3, 2, -1]).permute(2, 0, 3, 1, 4).unbind(0)
        mask = -torch.ones(x.size(1), x.size(1)).triu(1)
        x = x + self.out(self.attend(q, k, v, mask).transpose(1, 2).flatten(2))
        return x + self.down(self.activation(self.up(self.second(x))))


def layer_norm():
    return nn.LayerNorm(WIDTH)


def torchs_rms_norm():
    return nn.RMSNorm(WIDTH)


def torchs_gelu():
    return nn.GELU("tanh")


def compiled(model, how):
    if how == "script":
        return script(model)
    return torchscript.trace(model.eval(), torch.randn(2, 5, WIDTH), check_trace=False)


def composites(program):
    return {kind.partition("::")[2]: n for kind, n in ops(program).items() if kind.startswith("composite::")}


def fused(model):
    return after(model, *pipelines.SIMPLIFY, "fuse_composites")


RMS = {"rms_norm": 1, "add_rms_norm": 1}


@pytest.mark.parametrize("how", ["script", "trace"])
@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        ((Bert, layer_norm, nn.GELU), {"eager_attention": 1, "add_layer_norm": 1}),
        ((Llama, LlamaNorm, nn.SiLU), {"eager_attention": 1, **RMS}),
        ((T5, T5Norm, NewGelu), {"eager_attention": 1, "gelu_tanh": 1, **RMS}),
        ((Vit, layer_norm, FastGelu), {"eager_attention": 1, "add_layer_norm": 1, "gelu_tanh": 1}),
        ((Filled, layer_norm, nn.ReLU), {"eager_attention": 1, "add_layer_norm": 1}),
        ((Sdpa, torchs_rms_norm, torchs_gelu), {"attention": 1, "gelu_tanh": 1, **RMS}),
    ],
)
def test_a_block_is_fused_as_models_spell_it_and_keeps_its_numbers(parts, expected, how):
    model = Block(*parts).eval()
    program = fused(compiled(model, how))
    assert composites(program) == expected
    assert not {"aten::softmax", "aten::matmul", "aten::rsqrt", "aten::tanh", "aten::mul"} & set(ops(program))
    result, x = reload(program.to_module()), torch.randn(3, 7, WIDTH)
    assert sqnr(model(x), result(x)) > 110
    assert not composites(result)


@pytest.mark.parametrize("how", ["script", "trace"])
def test_torchs_encoder_layer(how):
    model = nn.TransformerEncoderLayer(WIDTH, HEADS, 32, batch_first=True).eval()
    program, x = fused(compiled(model, how)), torch.randn(3, 7, WIDTH)
    assert composites(program) == {"attention": 1, "add_layer_norm": 2}
    assert sqnr(model(x), program.to_module()(x)) > 110


def test_a_body_is_written_out_without_the_branches_that_it_does_not_take():
    model = script(Block())
    assert ops(fused(model).to_module())["prim::If"] == ops(after(model, *pipelines.SIMPLIFY))["prim::If"]


def shows_its_weights(q, k, v):
    shares = (q @ k).softmax(-1)
    return shares @ v, shares


def sums_over_queries(q, k, v):
    return (q @ k).softmax(-2) @ v


def writes_in_between(q, k, v):
    shares = (q @ k).softmax(-1)
    q.zero_()
    return shares @ v


def mixes_in_a_branch(q, k, v):
    shares = (q @ k).softmax(-1)
    return shares @ v if q.size(0) > 1 else v


def another_cubic(q, k, v):
    return 0.5 * q * (1.0 + torch.tanh(0.7978845608 * (q + 0.05 * q.pow(3))))


def norms_by_another(q, k, v):
    return k * torch.rsqrt(q.pow(2).mean(-1, keepdim=True) + 1e-6)


def weighs_by_the_sum(q, k, v):
    total = q + k
    return F.layer_norm(total, [4], total[0])


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (shows_its_weights, "eager_attention: the result of softmax is used elsewhere too"),
        (sums_over_queries, "eager_attention: softmax has -2 in place of -1"),
        (writes_in_between, "eager_attention: one of its tensors may be written to"),
        (mixes_in_a_branch, "eager_attention: matmul is outside the branch"),
        (another_cubic, "gelu_tanh: "),
        (norms_by_another, "rms_norm: it has two different values for x"),
        (weighs_by_the_sum, "add_layer_norm: one of its results is needed before"),
    ],
)
def test_a_near_miss_stays_apart_and_says_why(function, reason):
    class Calls(nn.Module):
        def forward(self, q, k, v):
            return function(q, k, v)

    program = fused(script(Calls()))
    assert not composites(program)
    (given,) = [str(node.near_miss) for node in program.walk() if node.near_miss]
    assert reason in given


def test_a_sum_that_is_used_before_its_norm():
    class Early(nn.Module):
        def forward(self, x, y):
            total = x + y
            if x.size(0) > 1:
                y = total.sin()
            return F.layer_norm(total, [4]) + y

    program, (x, y) = fused(script(Early())), samples(3, 4, count=2)
    assert composites(program) == {"add_layer_norm": 1}
    assert torch.equal(program.to_module()(x, y), Early()(x, y))


def test_a_cast_that_may_change_the_dtype_stays():
    model, x = LlamaNorm().half(), (torch.randn(3, WIDTH) * 300).half()
    program = fused(script(model))
    assert composites(program) == {"rms_norm": 1}
    assert torch.equal(program.to_module()(x), model(x))


def activated(x, weight, bias):
    return F.silu(F.linear(x, weight, bias))


def by_its_body(match):
    return composite_table.without_kernel(match.build, match.node)


def target_with(**kernels):
    base = extend.find_target("portable")
    ours = {(name, extend.Scheme.FLOAT): kernel for name, kernel in kernels.items()}
    extend.register_target(dataclasses.replace(base, name="fusing", kernels={**base.kernels, **ours}))
    return {"target": "fusing", "cost_model": False}


def explained(model, data=None, **options):
    return {op.name: op for op in jitquant.explain(model, data, **options).ops}


@needs_engine("x86")
class TestKernels:
    def test_only_composites_with_a_kernel_are_fused_and_the_result_says_so(self):
        options = target_with(eager_attention=extend.Kernel("ours", by_its_body))
        model, data = Block().eval(), samples(2, 5, WIDTH, count=2)
        result, x = reload(jitquant.quantize(model, data, **options)), torch.randn(3, 9, WIDTH)
        unfused = jitquant.quantize(model, data, target="portable", cost_model=False)
        assert sqnr(unfused(x), result(x)) > 100
        (op,) = [op for op in explained(result).values() if op.kind.startswith("composite::")]
        assert (op.name, op.kernel, op.reason) == ("attend:eager_attention", "ours", "")
        assert [name.partition(":")[2] for name in op.fused] == "matmul mul add softmax to matmul#1".split()
        assert op.macs == 2 * (2 * 5 * 5 * WIDTH)
        assert jitquant.compare(model, result, data).layers

    @pytest.mark.parametrize("data", [None, samples(2, 5, WIDTH, count=2)])
    def test_a_rule_keeps_a_member_apart(self, data):
        options = target_with(eager_attention=extend.Kernel("ours", by_its_body))
        found = explained(Block(), data, config=[Rule(None, op="softmax")], **options)
        assert "attend:eager_attention" not in found
        assert "attend:softmax is to be left as it is" in found["attend:matmul#1"].reason

    def test_a_layer_that_is_to_be_quantized_is_no_member(self):
        x, weight, bias = map(extend.patterns.operand, ("x", "weight", "bias"))
        linear = extend.patterns.op("aten::linear", x, weight, bias)
        extend.register_composite(activated, extend.patterns.op("aten::silu", linear))
        options = target_with(activated=extend.Kernel("ours", by_its_body))
        found = explained(Block(activation=nn.SiLU), **options)
        assert found["up:linear"].scheme == "dynamic"
        assert "up:linear is to be quantized" in found["activation:silu"].reason

    def test_where_a_trap_applies_the_body_runs(self):
        trap = extend.Trap("it has a mask", lambda op: op.node.const("bias") is not None)
        options = target_with(eager_attention=extend.Kernel("ours", None, [trap]))
        model, x = Block().eval(), torch.randn(2, 5, WIDTH)
        result = jitquant.quantize(model, **options)
        op = explained(result)["attend:eager_attention"]
        assert (op.kernel, op.reason) == ("", "it has a mask")
        assert sqnr(model(x), result(x)) > 25

    def test_a_kernel_leaves_other_calls_to_the_body(self):
        def zeros(match):
            return [match.build.op("aten::zeros_like", match.node.arg("x")) for _ in range(2)]

        def emit(match):
            rank = match.build.op("aten::dim", match.node.arg("x"))
            return match.or_fallback(match.build.op("aten::eq.int", rank, 3), zeros)

        class Normed(nn.Module):
            def forward(self, x):
                return F.layer_norm(x + x.sin(), [4])

        result = reload(jitquant.quantize(Normed(), **target_with(add_layer_norm=extend.Kernel("0", emit))))
        x = torch.randn(2, 4)
        assert torch.equal(result(x), Normed()(x)) and not result(x[None]).any()

    @pytest.mark.parametrize("wrong", [0, 1])
    def test_the_safety_net_holds_each_result_to_the_body(self, wrong):
        def emit(match):
            results = by_its_body(match)
            results[wrong] = match.build.op("aten::mul.Scalar", results[wrong], -3.0)
            return results

        options = target_with(add_rms_norm=extend.Kernel("wrong", emit))
        with pytest.raises(jitquant.VerificationError, match="second:add_rms_norm"):
            jitquant.quantize(Block().eval(), samples(2, 5, WIDTH, count=2), **options)

    def test_the_safety_net_passes_a_kernel_that_is_right(self):
        options = target_with(add_rms_norm=extend.Kernel("right", by_its_body))
        program, calls = decided(Block().eval(), samples(2, 5, WIDTH, count=2), **options)
        assert program.plan.with_float_kernels() and not diagnosis.kernel_faults(program, calls)

    def test_a_gradient_through_a_kernel_raises_rather_than_leave_it_out(self):
        def emit(match):
            return match.build.op("aten::detach", by_its_body(match)[0])

        model = nn.Sequential(NewGelu(), nn.Tanh())
        result = jitquant.quantize(model, **target_with(gelu_tanh=extend.Kernel("no slope", emit)))
        x = torch.randn(4, requires_grad=True)
        with pytest.raises(RuntimeError, match="derivative"):
            (result(x) + x).sum().backward()

    def test_a_model_with_fake_quantizers_gets_its_kernels(self):
        options = target_with(attention=extend.Kernel("ours", by_its_body))
        x = torch.randn(2, 5, WIDTH)
        trained = jitquant.prepare_qat_jit(script(Block(Sdpa)), {"qkv": jitquant.get_default_qat_qconfig()})
        trained(x)
        result = jitquant.quantize(trained.eval(), **options)
        assert explained(result)["attend:attention"].kernel == "ours"
        assert sqnr(trained(x), result(x)) > 25

    def test_a_kernel_for_a_plain_op_in_float(self):
        def emit(match):
            x = match.node.inputs[0]
            return match.build.op("aten::mul.Tensor", x, match.build.op("aten::sigmoid", x))

        model, x = Block(activation=nn.SiLU).eval(), torch.randn(2, 5, WIDTH)
        options = target_with(silu=extend.Kernel("ours", emit))
        result = jitquant.quantize(model, **options)
        assert "aten::silu" not in ops(result) and sqnr(model(x), result(x)) > 25
        kept = jitquant.quantize(model, config=[Rule(None, op="silu")], **options)
        assert ops(kept)["aten::silu"] == 1


def test_the_pass_runs_on_a_module():
    model, x = Block().eval(), torch.randn(2, 5, WIDTH)
    result = passes.run_on_module(script(model), [*pipelines.SIMPLIFY, "fuse_composites"])
    assert ops(result)["aten::gelu"] == 1 and sqnr(model(x), result(x)) > 110
