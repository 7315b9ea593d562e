"""In-place ops, aliases, mutated arguments and state."""

import pytest
import torch
from sources import convs, define, linears
from support import noise, samples
from torch import nn

from jitquant.passes import torchscript

ALIASES = {
    "second name": "y = self.a(x); z = y; z.add_(self.b(x)); return y",
    "view written": "y = self.a(x); y[:, :2].mul_(-3.0); return self.b(y)",
    "base written": "y = self.a(x); z = y[:, :2]; y.mul_(-3.0); return z, self.b(y)",
    "read before and after": "y = self.a(x); first = self.b(y); y.neg_(); return first, self.b(y)",
    "item assigned": "y = self.a(x); y[0] = 1.5; y[:, 1] = x[:, 0]; return self.b(y)",
    "written through a list": "y = self.a(x); ys = [y, x]; ys[x.dim() // 9].neg_(); return self.b(y)",
    "written while in a list": "ys = [self.a(x), x]; ys[0].neg_(); return self.b(torch.cat(ys))",
    "written through a dict": "y = self.a(x); d = {'k': y}; d['k'].relu_(); return y, self.b(y)",
    "written through a chunk": "y = self.a(x); p, q = y.chunk(2, 1); q.zero_(); return p, self.b(y)",
    "written through dropout": "y = self.a(x); F.dropout(y, 0.5, False).neg_(); return self.b(y)",
    "written through a cast": "y = self.a(x); y.float().neg_(); y.to(x).mul_(2.0); return self.b(y)",
    "written through flatten": "y = self.a(x); y.flatten(1).relu_(); return self.b(y)",
    "written through view": "y = self.a(x); y.view(-1)[::2].zero_(); return self.b(y)",
    "written through contiguous": "y = self.a(x); y.contiguous().neg_(); return self.b(y)",
    "written through data": "y = self.a(x); y.data.neg_(); y.detach().mul_(2.0); return self.b(y)",
    "clone written": "y = self.a(x); z = y.clone(); z.neg_(); return self.b(y), z",
    "out argument": "y = self.a(x); torch.mul(x, 2.0, out=y); return self.b(y)",
    "reshaped in place": "y = self.a(x); y.unsqueeze_(0); return self.b(y[0]), y.dim()",
    "masked": "y = self.a(x); y.masked_fill_(x > 0, 1.0); return self.b(y)",
    "fresh buffer filled": "y = torch.zeros_like(x); y[:1] += self.a(x)[:1]; return self.b(y)",
    "argument written": "x += self.a(x); return self.b(x)",
    "argument activated": "y = self.a(x); x.relu_(); return y + self.b(x)",
    "relu after another reader": "y = self.a(x); z = y * 2.0; y.relu_(); return z, self.b(y)",
    "constant written": "c = torch.ones([8]); y = self.a(x + c); c.mul_(2.0); return self.b(y) + c",
    "wider operand added in place": "y = self.a(x); y += self.b(x).double(); return y",
}


@pytest.mark.parametrize("name", ALIASES)
def test_aliases(check, name):
    body = "".join(f"  {line}\n" for line in ALIASES[name].split("; "))
    check(define(f"def forward(self, x):\n{body}", **convs(8)), samples(2, 8, 4, 8, count=4))


def test_one_tensor_passed_twice(check):
    source = """
        def forward(self, x, y):
            first = self.a(y)
            x.neg_()
            return first, self.a(y)
    """
    same = noise(16, 8)
    check(define(source, **linears()), [(noise(16, 8), noise(16, 8)) for _ in range(4)], [(same, same)])


def test_mutated_list_and_dict_arguments(quantize):
    source = """
        def forward(self, xs: List[Tensor], cache: Dict[str, Tensor]):
            xs.append(self.a(xs[0]))
            xs[0].mul_(0.5)
            cache["last"] = self.b(torch.cat(xs))
            return cache["last"], len(xs)
    """
    model, inputs = define(source, **linears()), [([x], {}) for x in samples(16, 8)]
    quantized = quantize(model, inputs)
    assert all(len(xs) == 1 and not cache for xs, cache in inputs)
    want, got = [inputs[0][0][0].clone()], [inputs[0][0][0].clone()]
    torch.testing.assert_close(quantized(got, {}), model(want, {}), atol=0.1, rtol=0)
    assert torch.equal(got[0], want[0])


STATEFUL = {
    "buffer": "self.memory.mul_(0.7); self.memory.add_(self.a(x)); return self.b(self.memory)",
    "attribute assigned": "self.memory = 0.5 * self.memory + self.a(x); return self.b(self.memory)",
    "counter": "self.calls += 1; return self.a(x) * float(self.calls), self.calls",
    "history": "self.history.append(self.a(x)); return self.b(torch.cat(self.history))",
    "dict cache": "y = self.a(x) + self.cache['y']; self.cache['y'] = x; return y",
    "state returned, then written": "self.memory.add_(self.a(x)); return self.memory",
    "two names for one buffer": "self.twin.add_(self.a(x)); return self.b(self.memory)",
    "argument kept": "y = self.a(x + self.memory); self.memory = x; return y",
}


@pytest.mark.parametrize("name", STATEFUL)
def test_state(check, name):
    memory = torch.zeros(16, 8)
    state = {
        "memory": memory,
        "twin": memory,
        "calls": 0,
        "history": [noise(1, 8)],
        "cache": {"y": noise(16, 8)},
    }
    body = "".join(f"  {line}\n" for line in STATEFUL[name].split("; "))
    check(define(f"def forward(self, x):\n{body}", **linears(), **state), samples(16, 8, count=4))


def test_a_weight_that_another_method_changes_stays_float(check):
    source = """
        def scale(self, x):
            self.a.weight.data.mul_(1.2)
            return x

        def forward(self, x):
            return self.b(x) + self.a(x)
    """
    model = define(source, **linears())
    quantized = check(model, samples(16, 8), share=0.5)
    torch.testing.assert_close(quantized.a.weight, model.a.weight)


def test_running_statistics_of_a_norm_that_always_trains(check):
    source = """
        def forward(self, x):
            y = F.batch_norm(self.a(x), self.mean, self.variance, training=True)
            return self.b(y), self.mean + 1.0
    """
    check(define(source, **linears(), mean=torch.zeros(8), variance=torch.ones(8)), samples(16, 8))


class WritesItsLiteral(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(8, 8)

    def forward(self, x):
        result = torch.zeros(16, 9)
        result[:, 1:] = self.a(x) / 2 + 1
        return result, x.argmax(1) * 0.5


def test_a_trace_with_slice_assignment_and_numbers(quantize):
    model, inputs = torchscript.trace(WritesItsLiteral(), noise(16, 8)), samples(16, 8)
    quantized = quantize(model, inputs)
    for x in inputs[:2]:
        torch.testing.assert_close(quantized(x), model(x), atol=0.05, rtol=0)
