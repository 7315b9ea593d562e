"""Branches, loops, futures, and modules that are chosen at run time."""

import pytest
import torch
from sources import define, linears
from support import noise, samples, script
from torch import Tensor, nn

from jitquant.passes.quant.precision import Scheme
from jitquant.reports.summary import plan_of

BRANCH = """
def forward(self, x):
    if bool(x.mean() > 0):
        y = self.a(x)
    else:
        y = self.b(x * 20.0)
    return torch.relu(y)
"""

PROGRAMS = {
    "branch": BRANCH,
    "one arm is float": """
        def forward(self, x):
            y = self.a(x)
            if bool(x.mean() > 0):
                y = torch.sin(y)
            return self.b(y) + y
    """,
    "early returns": """
        def forward(self, x):
            if x.size(0) == 0:
                return x
            y = self.a(x)
            if bool(x.mean() > 0):
                return y
            if x.dim() > 5:
                raise ValueError("too many axes")
            return self.b(y)
    """,
    "optional result": """
        def forward(self, x):
            extra: Optional[Tensor] = None
            y = self.a(x)
            if bool(x.mean() > 0):
                extra = self.b(y)
            return y if extra is None else y + extra, extra
    """,
    "carried tensor": """
        def forward(self, x):
            state = torch.zeros_like(x[0])
            history: List[Tensor] = []
            for step in range(x.size(0)):
                state = torch.tanh(self.a(x[step]) + self.b(state))
                history.append(state)
            return torch.stack(history)
    """,
    "while with break and continue": """
        def forward(self, x):
            count = 0
            while True:
                count += 1
                if count == 2:
                    continue
                x = x + self.a(x)
                if count > 3:
                    break
            return self.b(x), count
    """,
    "nested loops that swap": """
        def forward(self, x):
            p, q = self.a(x), x
            for i in range(2):
                for j in range(i + 1):
                    p, q = q, self.b(p) + q
            return p, q
    """,
    "loop that may not run": """
        def forward(self, x):
            y = self.a(x)
            for _ in range(int(x.mean() > 0)):
                y = self.b(y) + y
            return y
    """,
    "list grown in a loop": """
        def forward(self, x):
            rows = [self.a(x[0])]
            for step in range(1, x.size(0)):
                rows.append(x[step] * 2.0)
            return self.b(torch.stack(rows))
    """,
    "fork": """
        def forward(self, x):
            pending = torch.jit._fork(self.a, x)
            return self.b(x) + torch.jit._wait(pending)
    """,
    "list of futures": """
        def forward(self, x):
            pending = [torch.jit._fork(self.a, part) for part in x.chunk(2)]
            return self.b(torch.cat([torch.jit._wait(future) for future in pending]))
    """,
    "fork of a method that forks": """
        def _inner(self, x):
            return torch.jit._wait(torch.jit._fork(self.a, x)), self.b(x)

        def forward(self, x):
            first, second = torch.jit._wait(torch.jit._fork(self._inner, x))
            return first + second
    """,
    "context manager": """
        def forward(self, x):
            with torch.no_grad():
                y = self.a(x)
            return self.b(y)
    """,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_program(check, name):
    check(define(PROGRAMS[name], **linears()), [noise(12 + i % 3, 8) + (-1) ** i for i in range(8)])


def test_a_warning_is_still_given(quantize):
    model = define("def forward(self, x):\n  warnings.warn('take care')\n  return self.a(x)", **linears())
    with pytest.warns(UserWarning, match="take care"):
        quantize(model, samples(16, 8))(noise(16, 8))


def test_a_branch_that_calibration_never_took_is_dynamic(check):
    quantized = check(define(BRANCH, **linears()), [x + 1 for x in samples(16, 8)], [noise(16, 8) - 1])
    assert plan_of(quantized).decisions["b:linear"].scheme is Scheme.DYNAMIC


def test_a_convolution_that_calibration_never_ran_stays_float_and_the_plan_says_so(check):
    model = define(BRANCH, a=nn.Conv1d(8, 8, 1), b=nn.Conv1d(8, 8, 1))
    quantized = check(model, [x + 1 for x in samples(2, 8, 8)], [noise(2, 8, 8) - 1], share=0.5)
    decision = plan_of(quantized).decisions["b:conv1d"]
    assert (decision.scheme, str(decision.reason)) == (Scheme.FLOAT, "calibration never ran it")


@torch.jit._script.interface  # noqa: TID251
class Stage(nn.Module):
    def forward(self, input: Tensor) -> Tensor:
        pass


class Pluggable(nn.Module):
    stage: Stage

    def __init__(self):
        super().__init__()
        self.stage = nn.Sequential(nn.Linear(8, 8), nn.ReLU())
        self.head = nn.Linear(8, 8)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.stage.forward(x))


def test_a_submodule_of_interface_type(check):
    check(script(Pluggable()), samples(16, 8))


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.listed = nn.ModuleList([nn.Linear(8, 8), nn.Tanh(), nn.Sequential(nn.Linear(8, 8), nn.ReLU())])
        self.named = nn.ModuleDict({"wide": nn.Linear(8, 12), "narrow": nn.Linear(8, 3)})

    def forward(self, x: Tensor, index: int, name: str) -> Tensor:
        expert: Stage = self.listed[index]
        head: Stage = self.named[name]
        return head.forward(expert.forward(x))


def test_modules_picked_by_index_and_by_name(quantize):
    model = script(Experts())
    inputs = [(noise(64, 8), index, name) for index in range(3) for name in ("wide", "narrow")]
    quantized = quantize(model, inputs)
    assert plan_of(quantized).quantized_share("weight_bytes") == 1
    for sample in inputs:
        torch.testing.assert_close(quantized(*sample), model(*sample), atol=0.1, rtol=0)
    for index, name in ((3, "wide"), (0, "missing")):
        with pytest.raises((RuntimeError, torch.jit.Error)):
            quantized(noise(2, 8), index, name)


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.heads = nn.ModuleList(linears().values()), nn.ModuleDict(linears())

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        for layer in self.trunk:
            x = torch.relu(layer(x))
        results: dict[str, Tensor] = {}
        for name, head in self.heads.items():
            results[name] = head(x)
        return results


def test_iteration_over_module_containers(check):
    check(script(Heads()), samples(16, 8))


def test_a_loop_over_a_list_of_weights(check):
    source = """
        def forward(self, x):
            for weight in self.weights:
                x = x + F.linear(x, weight)
            return x
    """
    check(define(source, weights=[noise(8, 8) / 4 for _ in range(3)]), samples(16, 8))
