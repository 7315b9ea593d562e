"""What ``Aliases`` says of the first result of a program, beside what torch does to it."""

import pytest
import torch
from sources import define
from support import after

from jitquant.passes.analysis.aliasing import Aliases


def model_with(body):
    """``y`` is a fresh tensor, and the model returns whether ``body`` changed it."""
    source = f"""def forward(self, x, flag: bool):
  y = torch.cos(x)
  before = y.clone()
  {body}
  return not torch.equal(y, before)"""
    return define(source, cache=torch.zeros(2, 2), history=[torch.zeros(2, 2)])


def analysed(model):
    program = after(model)
    return Aliases(program), next(node.output for node in program.walk() if node.kind == "aten::cos")


WRITES = [
    "y.add_(1)",
    "y[0].zero_()",
    "y.t().reshape(2, 2).zero_()",
    "y.contiguous().float().detach().zero_()",
    "y.chunk(2)[1].zero_()",
    # Torch's compiler cannot see these writes, and drops them unless their results are used.
    "assert torch.dropout(y, 0.5, False).zero_().dim() == 2",
    "assert y.type_as(x).zero_().dim() == 2",
    "assert torch.einsum('ij->ji', [y]).zero_().dim() == 2",
    "torch.broadcast_tensors([y, x])[0].zero_()",
    "(y if flag else x).zero_()",
    "z = x\n  for _ in range(2):\n    z.zero_()\n    z = y",
    "items = [x]\n  items.append(y)\n  items[1].zero_()",
    "table = {'a': x}\n  table['b'] = y\n  table['b'].zero_()",
    "pair = (y, 1)\n  pair[0].zero_()",
    "self.cache = y\n  self.cache.zero_()",
    "self.history.append(y)\n  self.history[-1].zero_()",
    "torch.add(x, x, out=y)",
    "items = [y]\n  torch._foreach_zero_(items)\n  assert len(items) == 1",
    "torch.batch_norm(x, None, None, y[0], y[1], True, 0.5, 1e-5, False)",
    "y.unsqueeze_(0)",
]
READS = [
    "x.add_(1)",
    "y.clone().zero_()",
    "(y + 1).relu_()",
    "x.view_as(y).zero_()",
    "x.copy_(y)",
    "torch.cat([y, y]).zero_()",
    "items = [y]\n  items.append(x)",
    "self.cache.copy_(y)",
    "torch.batch_norm(x, None, None, y[0], y[1], False, 0.5, 1e-5, False)",
]


@pytest.mark.parametrize("body", WRITES + READS)
def test_a_tensor_counts_as_written_just_where_torch_changes_it(body):
    model = model_with(body)
    aliases, y = analysed(model)
    with torch.jit.optimized_execution(False):
        assert aliases.is_written(y) == model(torch.rand(2, 2), True) == (body in WRITES)


@pytest.mark.parametrize(
    ("body", "reshaped", "escapes"),
    [
        ("y.zero_()", False, False),
        ("y.contiguous().t_()", True, False),
        ("torch.add(x, x, out=y)", True, False),
        ("self.cache = y[0]", False, True),
        ("self.cache.copy_(y)", False, False),
    ],
)
def test_reshapes_and_escapes(body, reshaped, escapes):
    aliases, y = analysed(model_with(body))
    assert (aliases.is_reshaped(y), aliases.is_resized(y), aliases.escapes(y)) == (
        reshaped,
        reshaped,
        escapes,
    )


def test_arguments_may_be_one_tensor_and_results_escape():
    program = after(define("def forward(self, a, b):\n  a.zero_()\n  return b.cos()[0]"))
    aliases, body = Aliases(program), program.methods["forward"].body
    (a, b), (result,) = body.parameters, body.results
    assert aliases.may_alias(a, b) and aliases.is_written(b)
    assert not aliases.may_alias(a, result) and aliases.escapes(result.node.inputs[0])


def test_attributes_that_share_memory_are_written_together():
    whole = torch.zeros(4)
    source = "def forward(self):\n  self.part.add_(1)\n  return self.whole + self.apart"
    program = after(define(source, whole=whole, part=whole[2:], apart=torch.zeros(4)))
    aliases = Aliases(program)
    written = {n.attrs["path"]: aliases.is_written(n.output) for n in program.walk() if "path" in n.attrs}
    assert written == {"part": True, "whole": True, "apart": False}


def test_a_value_made_after_the_snapshot_counts_as_written():
    aliases, y = analysed(model_with("pass"))
    assert not aliases.is_written(y) and aliases.is_written(y.node.copy(y.node.inputs).output)
