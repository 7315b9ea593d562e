"""Modules that do not script are traced, or refused with the cause."""

import copy
import dataclasses
from collections import UserDict
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch
from support import noise, reload, sqnr
from torch import nn
from torch.jit import mobile
from torch.utils.data import DataLoader, TensorDataset

import jitquant
from jitquant import CalibrationError, JitquantWarning, ModelError, Rule


class Around(nn.Module):
    """A linear layer and a function of its result, which TorchScript cannot compile."""

    def __init__(self, then=lambda y: y):
        super().__init__()
        self.fc, self.then = nn.Linear(8, 8), then

    def forward(self, x, **unused):
        return self.then(self.fc(x))


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.drop = nn.Embedding(50, 16), nn.Dropout(0.5)
        self.body = nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 4))

    def forward(self, ids, mask=None, gain=1.0, **unused):
        states = self.body(self.drop(self.table(ids))) * gain
        if mask is not None and not mask.all():
            states = states * mask[..., None]
        return {"logits": states, "extra": {"pooled": states.sum(1)}, "loss": None}


def tokens(batch, length):
    mask = torch.ones(batch, length, dtype=torch.long)
    return UserDict(mask=mask, ids=torch.randint(50, (batch, length)))


def quantized(model, samples, **options):
    return reload(jitquant.quantize(model, samples, cost_model=False, **options))


def test_names_of_arguments_outputs_and_layers_are_kept():
    model = Tagger()
    result = quantized(model, [tokens(2, 6) for _ in range(8)], config=[Rule(None, path="body.2")])
    assert model.training and [a.name for a in result.forward.schema.arguments] == ["self", "ids", "mask"]
    schemes = {op.name: op.scheme for op in jitquant.explain(result).ops}
    assert schemes["body.2:linear"] == "float" and schemes["body.0:linear"] != "float"

    # No sample had padding, so the first trace took the short cut.
    other = tokens(3, 11)
    other["mask"][0, 4:] = 0
    expected, actual = model.eval()(**other), result(**other)
    assert list(actual) == ["logits", "extra.pooled"]
    assert sqnr(expected["logits"], actual["logits"]) > 25 and not actual["logits"][0, 4:].any()
    assert sqnr(expected["extra"]["pooled"], actual["extra.pooled"]) > 25


@pytest.mark.parametrize(
    "form",
    [
        lambda x: list(x.split(2)),
        lambda x: x,
        lambda x: ((row,) for row in x.split(2)),
        lambda x: {"forward": iter([{"x": row} for row in x.split(2)])},
        lambda x: UserDict(x=x),
        lambda x: DataLoader(TensorDataset(x, torch.zeros(len(x))), batch_size=4),
        lambda x: lambda model: [model(row) for row in x.split(2)],
    ],
    ids=["list", "tensor", "generator", "by method", "by argument", "labelled loader", "function"],
)
def test_each_form_of_samples(form):
    model, x = Around(), noise(64, 8)
    result = quantized(model, form(x))
    assert jitquant.explain(result).mac_share == 1 and sqnr(model(x[:5]), result(x[:5])) > 25


def test_nested_arguments_and_values_that_never_change():
    class Nested(Around):
        def forward(self, pair, parts, named, mode, nothing, *rest):
            y = self.fc(pair[0] * pair[1] + parts[0] - parts[1] + named["a"] + rest[0])
            return [y, -y] if mode == "both" and nothing is None else y

    def sample(rows, mode="both"):
        a, b, c, d, e = noise(5, rows, 8)
        return (a, 0.5), [b, c], {"a": d}, mode, None, e

    model = Nested()
    result = quantized(model, [sample(4) for _ in range(8)])
    other = sample(3)
    assert sqnr(model(*other)[1], result(*other)[1]) > 25
    with pytest.raises(torch.jit.Error, match="traced with 'both' in mode"):
        result(*sample(3, "one"))
    with pytest.raises(CalibrationError, match=r"Sample 1 is .*'one'.*only its tensors may vary"):
        jitquant.quantize(model, [sample(4), sample(4, "one")])


class Pair(NamedTuple):
    scores: torch.Tensor
    best: torch.Tensor


@dataclasses.dataclass
class Record:
    scores: torch.Tensor
    cache: object


def test_named_tuples_and_dataclasses_keep_their_names():
    x = noise(16, 8)
    model = Around(lambda y: Pair(y, y.amax(1)))
    assert sqnr(model(x).best, quantized(model, [x])(x).best) > 25
    model = Around(lambda y: Record(y, object()))
    with pytest.warns(JitquantWarning, match=r"leaves out cache \(object\)"):
        result = quantized(model, [x])
    assert list(result(x)) == ["scores"] and sqnr(model(x).scores, result(x)["scores"]) > 25


class Holder:
    __slots__ = ("__dict__", "scores")

    def __init__(self, y):
        self.scores, self.parts, self.itself, self.dtype = y, [SimpleNamespace(best=y.amax(1))], self, y.dtype


def test_the_tensors_of_any_object_are_kept():
    model, x = Around(lambda y: (y, Holder(-y))), noise(16, 8)
    expected, actual = model(x[:3])[1], quantized(model, [x])(x[:3])[1]
    assert list(actual) == ["scores", "parts.0.best"]
    assert sqnr(expected.scores, actual["scores"]) > 25
    assert sqnr(expected.parts[0].best, actual["parts.0.best"]) > 25


@pytest.mark.parametrize("make", [lambda: nn.Linear(8, 8), Around], ids=["scripts", "traces"])
@pytest.mark.parametrize("where", ["around", "inside", "in place"])
def test_a_compiled_module_is_quantized_like_the_module_itself(make, where):
    model, x = nn.Sequential(make()).eval(), noise(16, 8)
    expected = quantized(model, [x])
    if where == "around":
        model = torch.compile(model, backend="eager")
    elif where == "inside":
        model[0] = torch.compile(model[0], backend="eager")
    else:
        model[0].compile(backend="eager")
    before, result = repr(model), quantized(model, [x])
    assert torch.equal(expected(x), result(x)) and repr(model) == before
    assert [op.name for op in jitquant.explain(result).ops] == [
        op.name for op in jitquant.explain(expected).ops
    ]


def test_other_methods_are_traced_and_share_their_weights():
    class Two(Around):
        def twice(self, rows):
            return self.fc(self.fc(rows))

    model, x = Two(), noise(32, 8)
    result = quantized(model, {"forward": [x], "twice": [x]})
    assert sqnr(model.twice(x[:3]), result.twice(rows=x[:3])) > 25 and sqnr(model(x), result(x)) > 25


def test_a_function_with_its_own_gradient_is_traced_through():
    class Swish(torch.autograd.Function):
        @staticmethod
        def forward(context, y):
            context.save_for_backward(y)
            return y * y.sigmoid()

    model, x = Around(lambda y: Swish.apply(y)), noise(32, 8)
    assert sqnr(model(x[:3]), quantized(model, [x])(x[:3])) > 25
    assert "Swish" in type(model(x).grad_fn).__name__


BAKED = {
    "a size as a number": (lambda y: y.view(int(y.shape[0]), -1), r"a size or a number at .*int\(y.shape"),
    "a length": (lambda y: y / len(y), r"other values.*a size or a number at test_tracing.py:\d+"),
    "a loop over rows": (lambda y: torch.stack([row * 2 for row in y]), "a size or a number at"),
    "a value": (lambda y: y / y.abs().max().item(), r"a size or a number at .*item\(\)"),
    "a branch on a shape": (lambda y: y if y.size(1) > 5 else -y, r"a branch at .*size\(1\) > 5"),
    "a branch on a far shape": (lambda y: y if y.size(1) < 5000 else -y, "baked in a branch: .*< 5000"),
    "a branch on a value": (lambda y: y if y.abs().max() < 1e6 else -y, "baked in a branch: .*< 1e6"),
    "a loop over far rows": (
        lambda y: torch.cat([y[:, at : at + 512] for at in range(0, y.size(1), 512)], 1),
        r"a size or a number: .*range\(0",
    ),
    "a far limit on a size": (lambda y: y[:, : min(int(y.size(1)), 900)] * 1, "a size or a number"),
    "a far limit on a value": (lambda y: y / 255 if y.max().item() > 1e4 else y, "a size or a number: .*1e4"),
    "a count that was always 0": (lambda y: -y if (y == 99).sum() > 0 else y, "baked in a branch"),
    "a quotient that was always 0": (lambda y: -y if y.size(1) // 640 > 0 else y, "baked in a branch"),
    "a truth as an item": (lambda y: -y if (y == 99).any().item() else y, "baked in a branch"),
    "a member": (lambda y: -y if 99 in y else y, "baked in a branch"),
    "an equality": (lambda y: -y if torch.equal(y, y * 2) else y, "baked in a branch"),
    "a trip through NumPy": (lambda y: y + torch.from_numpy(y.numpy().copy()), r"a number at .*numpy\(\)"),
}


@pytest.mark.parametrize("then, cause", BAKED.values(), ids=BAKED)
def test_a_trace_that_baked_something_in_is_refused(then, cause):
    with pytest.raises(ModelError, match=cause):
        jitquant.quantize(Around(then), [noise(2, 6, 8)])


def validated(y):
    assert y.isfinite().all()
    if len(y) > 1000:
        raise RuntimeError(f"{y.shape} has too many rows")
    return y


@pytest.mark.parametrize(
    "then",
    [
        lambda y: y / float(y.size(-1)) ** 0.5,
        lambda y: y[:, 0:1] if y.size(1) == 1 else y,
        lambda y: y if y.size(-1) == 8 else -y,
        lambda y: (f"{y.max().item()} in {len(y)} rows", y)[1],
        validated,
    ],
    ids=["a fixed size", "a harmless branch", "a fixed branch", "a log", "validation"],
)
def test_a_harmless_read_of_a_size_is_neither_refused_nor_guarded(then):
    model = Around(then)
    result = quantized(model, [noise(4, 6, 8)])
    assert "other way" not in result.code
    for x in (noise(1, 1, 8), noise(3, 40, 8)):
        assert sqnr(model(x), result(x)) > 20


class Checking(Around):
    def forward(self, x, **unused):
        if x.min() < -50:
            raise ValueError("too low")
        torch._assert(x.size(1) == 6, "it takes 6 steps")
        torch._assert(x.size(2) == 8, "it takes 8 channels")
        y = self.fc(x)
        torch._assert(y.size(0) <= 100, "it takes 100 rows")
        return y


def test_a_module_s_checks_of_its_input_are_kept():
    model, x = Checking(), noise(100, 6, 8)
    result = quantized(model, [noise(4, 6, 8)])
    assert sqnr(model(x), result(x)) > 20
    for bad, line in ((x - 99, "x.min"), (x[:, :5], "6 steps"), (noise(101, 6, 8), "<= 100")):
        with pytest.raises(torch.jit.Error, match=f"does not take this input.*{line}"):
            result(bad)


class Limited(Around):
    def forward(self, x, other, **unused):
        if len(x) > 37:
            raise ValueError("too many rows")
        if x.max().item() >= 50.5:
            raise ValueError("too high")
        # Neither of these is a fixed range.
        if int(x.size(1)) % 3:
            raise ValueError("not in threes")
        if len(other) > int(other.size(1)):
            raise ValueError("too tall")
        return self.fc(x) + other.sum()


def test_a_fixed_limit_on_a_python_number_is_kept():
    model, other = Limited(), noise(40, 41)
    result = quantized(model, [(noise(4, 6, 8), noise(2, 5))])
    for x in (noise(37, 300, 8), torch.full((1, 3, 8), 50.49)):
        assert result(x, other).shape == model(x, other).shape
    for bad, line in ((noise(38, 6, 8), "> 37"), (torch.full((1, 3, 8), 50.5), ">= 50.5")):
        with pytest.raises(torch.jit.Error, match=f"does not take this input.*{line}"):
            result(bad, other)


def pooled_if_long(y):
    if y.size(1) > 100:
        assert y.size(1) % 50 == 0
        return y.unflatten(1, (-1, 50)).mean(2)
    return y


@pytest.mark.parametrize("then", [lambda y: y[:, :100] if y.size(1) > 100 else y, pooled_if_long])
def test_a_branch_that_only_far_input_shows_is_checked_at_run_time(then):
    model, x = Around(then), noise(1, 100, 8)
    with pytest.warns(JitquantWarning, match="raises on input for which .*> 100"):
        result = quantized(model, [noise(4, 6, 8)])
    assert sqnr(model(x), result(x)) > 20
    with pytest.raises(torch.jit.Error, match=r"traced on input for which test_tracing.py:\d+ .*> 100"):
        result(noise(1, 101, 8))


def test_other_ranks_and_kinds_of_input_are_refused():
    result = quantized(Around(lambda y: y.mean(1) if y.dim() == 3 else y), [noise(4, 6, 8)])
    for x in (noise(4, 8), torch.ones(4, 6, 8, dtype=torch.uint8)):
        with pytest.raises(torch.jit.Error, match="traced with 3-d floats in x"):
            result(x)


def test_an_argument_that_the_samples_skip_gets_a_warning(tmp_path):
    class Shifted(Around):
        def forward(self, x, scale=None, shift=None, **unused):
            return self.fc(x if scale is None else x * scale) + shift

    model, (x, shift) = Shifted(), noise(2, 16, 8)
    samples = [{"x": x, "shift": shift}]
    with pytest.warns(JitquantWarning, match=r"leave out scale, so shift takes its place.*\(x, shift\)"):
        result = quantized(model, samples, target="reference")
    assert sqnr(model(x, shift=shift), result(x, shift=shift)) > 25
    assert jitquant.export_onnx(result, tmp_path / "m.onnx", samples).inputs == ("x", "shift")


def test_a_module_that_changes_its_weights_is_refused_and_untouched():
    model = Tagger()
    model.table.max_norm, before = 1.0, model.table.weight.clone()
    with pytest.raises(ModelError, match=r"changes table\.weight as it runs"):
        jitquant.quantize(model, [tokens(2, 6)])
    assert torch.equal(before, model.table.weight)


@pytest.mark.parametrize("in_place", [True, False])
def test_state_is_refused_and_the_module_is_untouched(in_place):
    class Counting(Around):
        def forward(self, x, **unused):
            self.count = self.count.add_(1) if in_place else self.count + 1
            return self.fc(x) * self.count

    model = Counting()
    model.register_buffer("count", torch.zeros(()))
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ModelError, match=r"changes count|keep state"):
        jitquant.quantize(model, [noise(2, 8)])
    assert all(torch.equal(before[name], x) for name, x in model.state_dict().items())


@pytest.mark.parametrize(
    "samples, error, message",
    [
        (None, ModelError, "cannot compile this Around.*give the module and some samples"),
        ([], CalibrationError, "no samples to trace forward on"),
        ([torch.zeros(2, 7)], CalibrationError, r"raised on a sample \(float32\[2, 7\]\)"),
        ([{"x": [[1.0] * 8]}], CalibrationError, 'return_tensors="pt"'),
        ([{"x": torch.zeros(2, 8), "a b": torch.zeros(1)}], CalibrationError, "a b is not a name"),
        (["some text"], CalibrationError, "give its tokenizer's output"),
        ({"backward": [torch.zeros(2, 8)]}, CalibrationError, "no method 'backward'"),
    ],
)
def test_bad_samples(samples, error, message):
    with pytest.raises(error, match=message):
        jitquant.quantize(Around(), samples)


def test_compare_explain_and_export_take_such_a_module(tmp_path):
    model, samples = Tagger().eval(), [tokens(2, 6) for _ in range(4)]
    assert jitquant.explain(model, iter(samples), cost_model=False).mac_share == 1
    comparison = jitquant.compare(model, quantized(model, samples), iter(samples))
    assert comparison.outputs[0].name == "forward['logits']" and 25 < comparison.sqnr < 80
    assert "body.0:linear" in [layer.name for layer in comparison.layers]
    jitquant.export_mobile(model, tmp_path / "m.ptl", samples)
    other = tokens(1, 9)
    lite = mobile._load_for_lite_interpreter(tmp_path / "m.ptl")
    assert sqnr(model(**other)["logits"], lite(other["ids"], other["mask"])["logits"]) > 80


@pytest.mark.parametrize("by_name", [False, True])
def test_a_hook_sees_the_arguments_as_the_samples_give_them(by_name):
    model, x = Around().eval(), noise(4, 8)
    model.register_forward_pre_hook(lambda _, args: tuple(3 * each for each in args))
    result = jitquant.quantize(model, [{"x": x} if by_name else x], config=[Rule(None)])
    torch.testing.assert_close(result(x), model(x=x) if by_name else model(x))
