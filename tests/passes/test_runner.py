import ast

import pytest
import torch
from support import ROOT, script
from torch import nn

import jitquant
from jitquant import passes
from jitquant.passes.targets import registry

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


@pytest.mark.parametrize("name", BUILT_IN)
def test_each_pass_runs_alone_and_has_a_summary(name):
    subject, x = program(), torch.randn(3, 2)
    expected = subject.to_module()(x)
    subject.target = registry.find("portable")
    assert torch.equal(passes.run_on_module(subject, [name])(x), expected)
    assert passes.PASSES[name].summary.endswith(".")


def sources(folder):
    return {
        path: path.read_text() for path in (ROOT / folder).rglob("*.py") if "jitquant/passes" not in str(path)
    }


def test_the_layers_stay_apart():
    for path, text in {**sources("jitquant"), **sources("passes")}.items():
        imports = [
            node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Import | ast.ImportFrom)
        ]
        modules = [getattr(node, "module", None) or alias.name for node in imports for alias in node.names]
        assert not [
            name for name in modules if name.startswith(("torch.ao", "torch.quantization", "jitquant"))
        ], path
        assert "torch._C" not in text or path.parent.name == "bridge", path
