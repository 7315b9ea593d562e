import dataclasses

import pytest
import torch
from support import batch_norm, reload, samples, script, sqnr
from torch import nn

import jitquant
from jitquant import passes
from jitquant.passes import pipelines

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

    def spying(step):
        def apply(subject):
            given.setdefault(
                step.name, subject.copy() if isinstance(subject, passes.Program) else reload(subject)
            )
            return step.apply(subject)

        return dataclasses.replace(step, apply=apply)

    with pytest.MonkeyPatch.context() as patch:
        for name in BUILT_IN:
            patch.setitem(passes.PASSES, name, spying(passes.PASSES[name]))
        jitquant.quantize(model, inputs, target="portable", cost_model=False, effort="high")
    # The pipeline runs these only as parts of other passes, or to find a fault.
    given |= {"remove_dead_code": given["freeze"], "functionalize": given["canonicalize"]}
    given["fuse_composites"] = given["legalize"]
    given["shadow"] = given["quantize_weights"]
    return given, inputs[0], model(inputs[0])


@pytest.mark.parametrize("name", BUILT_IN)
def test_each_pass_runs_alone_on_a_real_plan_and_has_a_summary(stages, name):
    given, x, expected = stages
    if passes.PASSES[name].native:
        result, is_rounded = passes.run_on_module(given[name], [name]), True
    else:
        subject = given[name].copy()
        changed = passes.run(subject, [name])
        if name in ("plan", *pipelines.REFERENCE, "lower", "shadow"):
            assert subject.plan.quantized() and changed
        result, is_rounded = subject.to_module(), bool(subject.weights)
    assert sqnr(expected, result(x)) > (20 if is_rounded else 100)
    assert passes.PASSES[name].summary.endswith(".")
