"""How a model's arguments, branches, loops and state are written to a .pt2 file."""

from typing import NamedTuple

import pytest
import torch
from export.pt2_files import REFUSED, loaded, targets, written
from sources import define
from support import noise, script, sqnr
from torch import Tensor, nn

import jitquant
from jitquant import JitquantWarning, ModelError, VerificationError, export_pt2
from jitquant.passes import torchscript


def forward(body, arguments="x", **members):
    return define(f"def forward(self, {arguments}):\n  " + body.replace("\n", "\n  "), **members)


def assert_same(model, module, *inputs):
    for x in inputs:
        torch.testing.assert_close(module(x), model(x))


class Pair(NamedTuple):
    low: Tensor
    high: Tensor


class Structured(nn.Module):
    def forward(self, x: Tensor, parts: list[Tensor], mask: Tensor | None = None, gain: float = 2.0):
        y = (x + parts[0] * parts[1]) * gain
        return {"y": y if mask is None else y * mask}, Pair(y.amin(1), y.amax(1)), x.size(0)


def test_arguments_and_results_keep_their_names_and_structure(tmp_path):
    model = script(Structured())
    module = loaded(model, [{"x": noise(1, 4), "parts": [noise(1, 4), noise(1, 4)]}], tmp_path)
    x, parts = noise(3, 5), [noise(3, 5), noise(3, 5)]
    named, pair, count = model(x, parts)
    torch.testing.assert_close(module(parts=parts, x=x), (named, tuple(pair), count))


def test_any_and_all_take_sizes_as_conditions(tmp_path):
    body = "sizes = [x.size(0), x.size(1)]\nreturn x + 1 if any([0, sizes[0]]) and all(sizes) else x"
    model = forward(body)
    assert_same(model, loaded(model, [noise(2, 4), noise(3, 6)], tmp_path), noise(5, 3))


class WithDefault(nn.Module):
    def forward(self, x, offset=torch.ones(1)):  # noqa: B008
        return x + offset


def test_a_default_tensor_is_no_input(tmp_path):
    model = script(WithDefault())
    assert_same(model, loaded(model, [noise(2, 4)], tmp_path), noise(3, 5))


def test_an_argument_unlike_the_samples_is_refused(tmp_path):
    x, parts = noise(2, 4), [noise(2, 4), noise(2, 4)]
    module = loaded(script(Structured()), [(x, parts, None, 3.0)], tmp_path)
    assert torch.equal(
        jitquant.load(tmp_path / "m.pt2")(x, parts, None, 3.0)[0]["y"], module(x, parts, None, 3.0)[0]["y"]
    )
    empty = x[:0], [x[:0], x[:0]]
    for unlike in (
        (x, parts, x, 3.0),
        (x, parts, None, 2.0),
        (x.double(), parts, None, 3.0),
        (x[..., None], parts, None, 3.0),
        (*empty, None, 3.0),
    ):
        with pytest.raises(REFUSED):
            module(*unlike)


def test_samples_that_differ_in_a_fixed_argument_are_an_error(tmp_path):
    model = forward("return x * 2 if flag else x", "x, flag: bool")
    with pytest.raises(VerificationError, match="fixes each argument that is no tensor"):
        export_pt2(model, tmp_path / "m.pt2", [(noise(2), True), (noise(2), False)])


def test_a_branch_on_sizes_is_resolved_and_guarded(tmp_path):
    model = forward("return x * 2 if x.size(1) < 100 else x")
    program, report = written(model, [noise(2, 4)], tmp_path)
    assert report.shapes == {"x": ["1..", "1..99"]} and not targets(program)["cond"]
    assert_same(model, program.module(), noise(1, 99), noise(3, 1))
    for module in (program.module(), program.module(check_guards=False)):
        with pytest.raises(REFUSED):
            module(noise(2, 100))


@pytest.mark.parametrize("batch", [1, 4])
def test_a_branch_for_a_batch_of_one_keeps_both_sides(batch, tmp_path):
    model = forward("return x * 2 if x.size(0) == 1 else x - x.mean(0)")
    assert_same(model, loaded(model, [noise(batch, 4)], tmp_path), noise(1, 4), noise(2, 3), noise(9, 1))


@pytest.mark.parametrize("test", ["x.size(0) == 1", "x.size() == [1, x.size(1)]", "1 in x.size()[:1]"])
def test_a_side_that_cannot_be_kept_is_refused(test, tmp_path):
    model = forward(f"y = x + 1\nif {test}:\n  y.neg_()\nreturn y")
    with pytest.warns(JitquantWarning, match=r"refuses some sizes.*\[1, 4\]"):
        module = loaded(model, [noise(4, 4)], tmp_path)
    assert_same(model, module, noise(2, 1))
    with pytest.raises(REFUSED, match=r"takes only sizes with .* >= 2"):
        module(noise(1, 4))


def test_a_flag_that_depends_on_a_size_is_guarded(tmp_path):
    model = forward("return x.sort(1, x.size(1) != 77)[0]")
    module = loaded(model, [noise(2, 4)], tmp_path)
    assert_same(model, module, noise(1, 76))
    with pytest.raises(REFUSED):
        module(noise(1, 77))


def test_a_size_of_one_that_the_file_gets_wrong_is_refused(tmp_path):
    model = forward("y = x.squeeze()\nreturn x * y.dim()")
    with pytest.warns(JitquantWarning, match="refuses some sizes"):
        module = loaded(model, [noise(4, 5)], tmp_path)
    assert_same(model, module, noise(2, 3))
    with pytest.raises(REFUSED):
        module(noise(1, 3))


def test_a_loop_fixes_only_the_size_that_it_counts(tmp_path):
    model = forward("y = x[:, 0]\nfor i in range(1, x.size(1)):\n  y = y * 0.5 + x[:, i]\nreturn y")
    with pytest.warns(JitquantWarning, match="refuses some sizes"):
        module = loaded(model, [noise(1, 3)], tmp_path)
    assert_same(model, module, noise(5, 3), noise(1, 3))
    for length in (2, 4):
        with pytest.raises(REFUSED):
            module(noise(2, length))


@pytest.mark.parametrize(
    "body",
    [
        "return x[:, : int(x.size(1) * 0.7) + 1], x.new_ones(torch.floor(x.size(1) * 1.5))",
        "return F.pad(x, [0, torch.ceil(x.size(1) / 3) * 3 - x.size(1)]).relu()",
        "with torch.no_grad():\n  y = x + 1\nreturn y",
        "count = (x > 0).sum()\nbefore = int(count)\ncount.add_(1)\nreturn x * before + count",
        "return x if torch.equal(x, x.relu()) or torch.allclose(x, -x) else -x",
        "return F.max_pool1d(x, 3, 2, 1)",
    ],
)
def test_an_idiom_leaves_sizes_free(body, tmp_path):
    model = forward(body)
    assert_same(model, loaded(model, [noise(2, 8)], tmp_path), *(noise(1, n) for n in (1, 2, 3, 10, 90)))


def test_torchs_encoder_takes_padding_anywhere(tmp_path):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1)
    model = forward("return self.encoder(x, src_key_padding_mask=x[:, :, 0] > 5)", encoder=encoder.eval())
    module = loaded(model, [noise(2, 5, 8)], tmp_path)
    for position in (1, -1):
        x = noise(3, 4, 8)
        x[0, position, 0] = 6.0
        with torch.no_grad():
            assert_same(model, module, x)


def test_a_branch_on_values_becomes_a_cond(tmp_path):
    body = "if bool(x.sum() > 0) and float(x.max()) < 5.0:\n  y, n = self.a(x).t(), 2\nelse:\n  y, n = x.t(), 3\nreturn y * n"
    model = forward(body, a=nn.Linear(4, 4))
    program, _ = written(model, [noise(2, 4).abs()], tmp_path)
    assert targets(program)["cond"] == 1
    x = noise(3, 4).abs()
    assert_same(model, program.module(), x, -x, x + 5, x[:1])


def test_a_check_of_values_stays(tmp_path):
    body = "if bool(x.min() < 0):\n  if int(x.max()) > 3 or bool(x.min() < -9):\n    raise ValueError('too wide')\nreturn x + 1"
    model = forward(body)
    module = loaded(model, [noise(4)], tmp_path)
    assert_same(model, module, torch.tensor([-1.0, 3.5]), torch.tensor([1.0, 7.0]))
    for x in ([-1.0, 4.0], [-10.0]):
        with pytest.raises(RuntimeError, match="too wide"):
            module(torch.tensor(x))


class Unscriptable(nn.Module):
    def forward(self, x, **others):
        batch, length = x.shape
        if length > 12:
            raise ValueError("too long")
        if bool(x.min() < -5):
            raise ValueError("too low")
        return x[:, : (length + 1) // 2].reshape(batch * ((length + 1) // 2)) / length


def test_a_trace_keeps_its_sizes_free_and_its_guards(tmp_path):
    program, report = written(Unscriptable(), [noise(2, 4)], tmp_path)
    assert report.shapes == {"x": ["1..", "1..12"]}
    assert_same(Unscriptable(), program.module(), noise(3, 12), noise(1, 1), noise(2, 7))
    for x in (noise(2, 13), noise(2, 4) - 9):
        with pytest.raises(REFUSED):
            program.module()(x)


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(4))
        self.last, self.calls = torch.zeros(4), 0

    def forward(self, x):
        before, self.last = self.last, x.mean(0)
        self.total += self.last
        self.calls += 1
        return before, x + self.total / self.calls


def test_state_becomes_buffers(tmp_path):
    model = script(Stateful())
    model(noise(2, 4))
    program, _ = written(model, [noise(2, 4)], tmp_path)
    assert model.calls == 1 and set(program.graph_signature.buffers) == {"total", "last", "calls"}
    assert_same(model, program.module(), noise(3, 4), noise(1, 4), noise(2, 4))


@pytest.mark.parametrize(
    ("body", "error"),
    [
        ("while bool(x.abs().max() > 0.1):\n  x = x / 2\nreturn x", "a loop in inner: its number of steps"),
        ("y = x + 1\nif bool(x.sum() > 0):\n  y.neg_()\nreturn y", "a branch in inner: .* writes"),
        ("return x * sum(torch.jit.annotate(List[float], x.flatten().tolist()))", "aten::sum in inner"),
        ("return x + 1 if 0 in [int(x[0, 0]), int(x[0, 1])] else x", "__contains__ in inner: it looks for"),
        ("self.memory = torch.cat([self.memory, x])\nreturn self.memory", "changes those of inner.memory"),
    ],
)
def test_what_cannot_be_exported_is_named(body, error, tmp_path):
    model = nn.Sequential()
    model.inner = forward(body, memory=noise(1, 4))
    with pytest.raises(ModelError, match=error):
        export_pt2(script(model), tmp_path / "m.pt2", [noise(2, 4)])


def test_a_module_may_have_any_name(tmp_path):
    model = nn.Sequential()
    for name in ('a"b', "class", "graph", "a b"):
        model.add_module(name, nn.Linear(4, 4))
    traced = torchscript.trace(model.eval(), noise(2, 4))
    assert_same(model, loaded(traced, [noise(2, 4)], tmp_path), noise(3, 4))


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_recurrent_layer_takes_any_length(kind, tmp_path):
    model = forward("return self.rnn(x)[0]", rnn=kind(8, 8, 2, batch_first=True, bidirectional=True))
    result = jitquant.quantize(model, target="reference", cost_model=False)
    module = loaded(result, [noise(1, 5, 8)], tmp_path)
    for x in (noise(3, 9, 8), noise(1, 1, 8)):
        assert sqnr(model(x), module(x)) > 30
