"""The passes that must leave float results as they were."""

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from support import after, batch_norm, noise, ops, reload, script
from torch import nn

import jitquant
from jitquant import passes
from jitquant.passes import torchscript
from jitquant.passes.pipelines import SIMPLIFY


def assert_same(program, model, *inputs):
    result = reload(program.to_module())
    torch.testing.assert_close(result(*(x.clone() for x in inputs)), model(*inputs), rtol=1e-4, atol=1e-4)


class Blocks(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(4, 4)) for _ in range(2))

    def forward(self, x, scale: float = 2.0):
        for block in self.blocks:
            x = block(x)
        return x * scale


def test_flatten_keeps_full_module_paths():
    model = script(Blocks())
    program = passes.flatten(model)
    assert_expected_inline(
        str(program),
        """\
forward(%0, %1: float):
  %2 = state::get['blocks.0.0.weight']()
  %3 = state::get['blocks.0.0.bias']()
  %4 = aten::linear(%0, %2, %3)  # blocks.0.0
  %5 = state::get['blocks.1.0.weight']()
  %6 = state::get['blocks.1.0.bias']()
  %7 = aten::linear(%4, %5, %6)  # blocks.1.0
  %8 = aten::mul(%7, %1)
  return %8""",
    )
    assert_same(program, model, noise(2, 4))


@pytest.mark.parametrize("form", ["scripted", "traced", "loaded", "frozen", "frozen and loaded"])
def test_every_form_of_input_gives_stable_names(form):
    model = torchscript.trace(Blocks().eval(), noise(2, 4)) if form == "traced" else script(Blocks())
    model = torchscript.freeze(model) if "frozen" in form else model
    model = reload(model) if "loaded" in form else model
    before = str(model.inlined_graph)
    program = after(model, *SIMPLIFY)
    names = ["linear", "linear#1"] if "frozen" in form else ["blocks.0.0:linear", "blocks.1.0:linear"]
    assert [node.name for node in program.walk() if node.kind == "aten::linear"] == names
    assert str(model.inlined_graph) == before
    assert_same(program, model, noise(2, 4))


def test_paths_survive_a_float_result():
    fused = reload(jitquant.fuse_conv_bn_jit(script(Blocks())))
    assert [node.path for node in passes.flatten(fused).walk() if node.name][:2] == [
        "blocks.0.0",
        "blocks.1.0",
    ]


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.linspace(0, 1, 4))
        self.register_buffer("total", torch.zeros(4))
        self.drop = nn.Dropout()

    def forward(self, x):
        self.total.add_(x)
        return self.drop(self.total) * self.gain.exp()


def test_freeze_keeps_only_what_changes():
    program = after(torchscript.script(Counting()), "freeze")
    assert_expected_inline(
        str(program),
        """\
forward(%0):
  %1 = state::get['total']()
  %2 = aten::add_(%1, %0, 1)
  %3 = state::get['total']()
  %4 = aten::mul(%3, float32[4])
  return %4""",
    )
    model, frozen = script(Counting()), program.to_module()
    for x in noise(3, 4):
        torch.testing.assert_close(frozen(x), model(x))


class Folding(nn.Module):
    def forward(self, x):
        written = torch.ones(4)
        written += x
        return written * (torch.ones(4) + 1) + torch.rand(1) * 0


def test_fold_constants_spares_what_is_written_or_random():
    model = script(Folding())
    program = after(model, "fold_constants")
    assert_expected_inline(
        str(program),
        """\
forward(%0):
  %1 = aten::ones([4], None, None, None, None)
  %2 = aten::add_(%1, %0, 1)
  %3 = aten::mul(%2, float32[4])
  %4 = aten::rand([1], None, None, None, None)
  %5 = aten::mul(%4, 0)
  %6 = aten::add(%3, %5, 1)
  return %6""",
    )
    assert_same(program, model, noise(4))


def test_remove_dead_code_keeps_effects():
    program = after(script(Counting()), "freeze")
    body = program.methods["forward"].body
    body.end.set_inputs(body.parameters)
    assert passes.run(program, ["remove_dead_code"])
    assert_expected_inline(
        str(program),
        """\
forward(%0):
  %1 = state::get['total']()
  %2 = aten::add_(%1, %0, 1)
  return %0""",
    )
    module = program.to_module()
    module(torch.ones(4))
    assert module.total.tolist() == [1.0] * 4


class InPlace(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Linear(4, 4)

    def forward(self, x):
        private = self.a(x)
        private.relu_()
        seen = self.a(x)
        row = seen[0]
        seen.relu_()
        x.relu_()
        return private, row, x


def test_functionalize_only_where_nothing_sees_the_write():
    model = script(InPlace())
    program = after(model, "freeze", "functionalize")
    assert_expected_inline(
        str(program),
        """\
forward(%0):
  %1 = aten::linear(%0, float32[4, 4], float32[4])  # a
  %2 = aten::relu(%1)
  %3 = aten::linear(%0, float32[4, 4], float32[4])  # a
  %4 = aten::select(%3, 0, 0)
  %5 = aten::relu_(%3)
  %6 = aten::relu_(%0)
  %7: Tuple[Tensor, Tensor, Tensor] = prim::TupleConstruct(%2, %4, %0)
  return %7""",
    )
    assert_same(program, model, noise(2, 4))


class Spellings(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(2, 2, 2, padding="same")
        self.up = nn.ConvTranspose1d(2, 2, 1)
        self.w, self.b = nn.Parameter(torch.randn(4, 4)), nn.Parameter(torch.randn(4))

    def forward(self, x):
        x = F.relu6(self.up(self.conv(x)), inplace=True)[0]
        return torch.addmm(self.b, x, self.w) @ self.w.t() + self.b


@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_canonicalize_leaves_one_spelling():
    x, model = noise(1, 2, 4), Spellings().eval()
    scripted, traced = (
        after(m, "freeze", "canonicalize") for m in (script(model), torchscript.trace(model, x))
    )
    assert_expected_inline(
        str(traced),
        """\
forward(%0):
  %1 = aten::pad(%0, [0, 1], 'constant', None)  # conv
  %2 = aten::conv1d(%1, float32[2, 2, 2], float32[2], [1], [0], [1], 1)  # conv
  %3 = aten::conv_transpose1d(%2, float32[2, 2, 1], float32[2], [1], [0], [0], 1, [1])  # up
  %4 = aten::hardtanh(%3, 0.0, 6.0)
  %5 = aten::select(%4, 0, 0)
  %6 = aten::linear(%5, float32[4, 4], float32[4])
  %7 = aten::linear(%6, float32[4, 4], float32[4])
  return %7""",
    )
    assert ops(scripted) == ops(traced)
    assert_same(scripted, model, x)
    assert_same(traced, model, x)


def test_fold_batch_norm_graph():
    model = nn.Sequential(nn.Conv2d(2, 3, 1, bias=False), batch_norm(nn.BatchNorm2d, 3)).eval()
    assert_expected_inline(
        str(after(torchscript.trace(model, noise(1, 2, 3, 3)), *SIMPLIFY)),
        """\
forward(%0):
  %1 = aten::conv2d(%0, float32[3, 2, 1, 1], float32[3], [1, 1], [0, 0], [1, 1], 1)  # 0
  return %1""",
    )


@pytest.mark.parametrize("trace", [False, True])
@pytest.mark.parametrize("affine", [False, True])
@pytest.mark.parametrize(
    ("layer", "norm", "shape"),
    [
        (lambda: nn.Conv1d(4, 6, 3), nn.BatchNorm1d, (2, 4, 8)),
        (lambda: nn.Conv2d(4, 6, 3, groups=2, bias=False), nn.BatchNorm2d, (2, 4, 5, 5)),
        (lambda: nn.Conv3d(4, 6, 1), nn.BatchNorm3d, (2, 4, 3, 3, 3)),
        (lambda: nn.ConvTranspose1d(4, 6, 2, 2), nn.BatchNorm1d, (2, 4, 5)),
        (lambda: nn.ConvTranspose2d(4, 6, 2, 2, groups=2), nn.BatchNorm2d, (2, 4, 3, 3)),
        (lambda: nn.Sequential(nn.Flatten(), nn.Linear(8, 6)), nn.BatchNorm1d, (5, 2, 4)),
    ],
)
def test_batch_norm_folds(layer, norm, shape, affine, trace):
    model, x = nn.Sequential(layer(), batch_norm(norm, 6, affine=affine)).eval(), noise(*shape)
    program = after(torchscript.trace(model, x) if trace else script(model), *SIMPLIFY)
    assert not ops(program)["aten::batch_norm"]
    assert_same(program, model, x)


@pytest.mark.parametrize(
    ("layers", "shape"),
    [
        (lambda: [nn.Linear(6, 6), batch_norm(nn.BatchNorm1d, 6)], (2, 6, 6)),
        (lambda: [nn.Conv1d(6, 6, 1), nn.ReLU(), batch_norm(nn.BatchNorm1d, 6)], (2, 6, 6)),
        (lambda: [nn.Conv1d(6, 6, 1), batch_norm(nn.BatchNorm1d, 6, track_running_stats=False)], (2, 6, 6)),
    ],
)
def test_batch_norm_stays_where_folding_would_be_wrong(layers, shape):
    model = script(nn.Sequential(*layers()))
    program = after(model, *SIMPLIFY)
    assert ops(program)["aten::batch_norm"] == 1
    assert_same(program, model, noise(*shape))


def test_calibration_settles_whether_a_linear_layer_folds():
    model = script(nn.Sequential(nn.Linear(6, 6), batch_norm(nn.BatchNorm1d, 6)))
    for shape, norms in (((9, 6), 0), ((2, 6, 6), 1)):
        x = noise(*shape)
        result = jitquant.quantize(model, [x], target="reference", cost_model=False)
        assert ops(result)["aten::batch_norm"] == norms
        torch.testing.assert_close(result(x), model(x), rtol=0, atol=0.15)


def test_a_folded_layer_refuses_another_rank():
    fused = jitquant.fuse_conv_bn_jit(
        script(nn.Sequential(nn.Conv1d(6, 6, 1), batch_norm(nn.BatchNorm1d, 6)))
    )
    with pytest.raises(torch.jit.Error, match="another rank"):
        fused(noise(6, 6))
