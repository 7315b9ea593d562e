import dataclasses

import pytest
import torch
from support import STATIC_INPUTS, batch_norm, decided, samples, script, sqnr
from torch import nn

import jitquant
from jitquant import extend, passes
from jitquant.passes import pipelines
from jitquant.passes.program import runner
from jitquant.passes.program.stages import Stage

BUILT_IN = list(passes.PASSES)


def program():
    return passes.flatten(script(nn.Sequential(nn.Linear(2, 2), nn.ReLU())))


def test_it_says_whether_anything_changed_and_dumps_each_stage():
    subject, dumps = program(), []
    assert passes.run(subject, ["freeze", "remove_dead_code"], dump=lambda *stage: dumps.append(stage))
    assert [name for name, _ in dumps] == ["freeze", "remove_dead_code"] and dumps[-1][1] == str(subject)
    assert not passes.run(subject, ["freeze"])


def test_a_pass_that_raises_is_named():
    with pytest.raises(jitquant.PassError, match="The pass broken failed: ZeroDivisionError"):
        passes.run(program(), ["freeze", passes.Pass("broken", lambda program: 1 / 0)])


def test_a_pass_that_leaves_invalid_ir_is_named():
    def careless(program):
        next(node for node in program.walk() if node.kind == "aten::linear").erase()
        return True

    with pytest.raises(jitquant.PassError, match=r"careless failed: InvalidIR.*not defined"):
        passes.run(program(), [passes.Pass("careless", careless)])


def test_an_unknown_name_gets_suggestions():
    with pytest.raises(jitquant.ConfigError, match="Did you mean: fold_batch_norm"):
        passes.run(program(), ["fold_batchnorm"])


class Busy(nn.Module):
    """Gives each pass something to do."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(8, 32, 3, padding=1), nn.Conv2d(32, 32, 3, padding=1)
        self.norm, self.pooled = batch_norm(nn.BatchNorm2d, 32), nn.Conv2d(32, 32, 1)
        self.hidden, self.head = nn.Linear(32, 64), nn.Linear(64, 8)
        self.first.weight.data *= torch.logspace(-1, 1, 32).view(-1, 1, 1, 1)

    def forward(self, x):
        y = self.norm(self.second(self.first(x).relu_()))
        y = self.pooled(nn.functional.adaptive_avg_pool2d(y, 1)).view(x.size(0), -1)
        return self.head(torch.tanh(self.hidden(y))) + x.mean()


@pytest.fixture(scope="module")
def stages():
    """What a real run of ``quantize`` gives each pass, then a sample and its result in float."""
    torch.manual_seed(0)
    model, inputs, given = script(Busy()), samples(4, 8, 8, 8, count=2), {}

    apply = runner._apply

    def spy(step, subject, dump):
        if not step.native:
            given.setdefault(step.name, subject.copy())
        return apply(step, subject, dump)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runner, "_apply", spy)
        for target in ("portable", "auto"):
            result = jitquant.quantize(model, inputs, target=target, cost_model=False, effort="high")
    # The C++ passes run only where they can fire.
    given |= dict.fromkeys(pipelines.NATIVE, result)
    # The pipeline runs these only as parts of other passes, or to find a fault.
    given |= {"remove_dead_code": given["freeze"], "functionalize": given["canonicalize"]}
    given["fuse_composites"] = given["legalize"]
    given["shadow"] = given["insert_taps"] = given["quantize_weights"]
    # And these for other targets.
    for name in set(pipelines.PARTS) - given.keys():
        given[name] = given[
            "remove_replaced_ops" if passes.PASSES[name].needs is Stage.LOWERED else "legalize"
        ]
    return given, inputs[0], model(inputs[0])


@pytest.mark.parametrize("name", BUILT_IN)
def test_each_pass_runs_alone_on_a_real_plan_and_has_a_summary(stages, name):
    given, x, expected = stages
    if passes.PASSES[name].native:
        result, is_quantized = passes.run_on_module(given[name], [name]), True
    else:
        subject = given[name].copy()
        changed = passes.run(subject, [name])
        if name in ("plan", *pipelines.REFERENCE, "lower", "shadow"):
            assert subject.plan.quantized() and changed
        if name in ("reuse_residuals", "reuse_memory"):
            # With VNNI, what the server target has emitted runs only after this later part of lowering.
            passes.run(subject, ["offer_matmul"])
        result, is_quantized = subject.to_module(), bool(subject.weights)
    assert sqnr(expected, result(x)) > (20 if is_quantized else 100)
    assert passes.PASSES[name].summary.endswith(".")


def planned(model=None, target="portable"):
    inputs = [torch.arange(4)] if model else samples(2, 4, count=2)
    model = script(model or nn.Sequential(nn.Linear(4, 4), nn.ReLU()))
    return decided(model, inputs, target=target, cost_model=False, **STATIC_INPUTS)[0]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("insert_quantization", "insert_quantization is out of order.*Run quantize_weights first"),
        ("lower", "lower is out of order.*Run quantize_weights and insert_quantization first"),
        (
            "quantize_weights lower",
            "needs a program that is a reference graph. Run insert_quantization first",
        ),
        ("quantize_weights insert_quantization insert_quantization", "through insert_quantization already"),
        ("quantize_weights insert_quantization lower lower", "lower is out of order.*ops are gone"),
        (
            "quantize_weights insert_quantization lower quantize_weights",
            "quantize_weights is out of order.*ops are gone",
        ),
        ("merge_linears", "Run it before plan"),
        ("reuse_memory", "Run lower first"),
    ],
)
def test_a_pass_out_of_order_says_so(names, message):
    with pytest.raises(jitquant.ConfigError, match=message):
        passes.run(planned(), names.split())


def test_a_pass_need_not_wait_for_one_that_has_nothing_to_do():
    assert not passes.run(planned(target="reference"), ["lower"])
    assert not passes.run(program(), ["insert_quantization", "correct_bias", "guard_gradients"])
    table = planned(nn.Sequential(nn.Embedding(4, 8)))
    assert passes.run(table, ["quantize_weights", "lower", "preserve_layout"])
    assert "quantized::embedding" in str(table)


def test_the_parts_of_a_compound_pass_are_dumped_followed_and_verified():
    def follower(program):
        return False

    def careless(program):
        next(node for node in program.walk() if node.kind == "quantized::linear_relu").erase()
        return True

    subject, names = planned(), []
    extend.register_pass(follower, after="emit_kernels")
    subject.target = dataclasses.replace(subject.target, after_lowering=[lambda program: False])
    passes.run(subject, pipelines.REFERENCE)
    broken = subject.copy()
    passes.run(subject, ["lower"], dump=lambda name, ir: names.append(name))
    assert names == ["emit_kernels", "follower", "<lambda>", "remove_replaced_ops", "lower"]
    broken.target = dataclasses.replace(broken.target, after_lowering=[careless])
    with pytest.raises(jitquant.PassError, match="careless failed: InvalidIR"):
        passes.run(broken, ["lower"])


def test_a_users_pass_may_bear_the_name_of_a_part():
    def respell_ops(program):
        return False

    extend.register_pass(respell_ops, after="freeze")
    subject = passes.flatten(script(nn.Sequential(nn.Linear(2, 2), nn.ReLU6())))
    passes.run(subject, ["freeze", "canonicalize"])
    assert "relu6" not in str(subject) and passes.PASSES["respell_ops"].apply is respell_ops
