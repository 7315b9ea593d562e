"""Ops give the model's results in both forms, and those that were decomposed are put together again."""

import pytest
import torch
from exported_programs import FORMS, FREE, assert_same, exported
from sources import eager, listed
from support import after, noise, ops, reload
from torch import nn

from jitquant.passes import pipelines
from jitquant.runtime import models

# Each becomes the op before the colon. ``x`` is an image, and ``y`` a sequence.
RECOMPOSED = """
    hardswish: F.hardswish(x) | hardsigmoid: F.hardsigmoid(x) | silu: F.silu(x) | mish: F.mish(x)
    softplus: F.softplus(x) | softmax: x.softmax(1) | log_softmax: x.log_softmax(-1)
    layer_norm: F.layer_norm(x, [8]) | group_norm: F.group_norm(x, 2) | batch_norm: self.norm(x)
    max_pool2d: F.max_pool2d(x, 3, 2, 1) | adaptive_avg_pool2d: F.adaptive_avg_pool2d(x, 1)
    adaptive_avg_pool3d: F.adaptive_avg_pool3d(x, 2) | conv1d: self.conv(y) | flatten: (x + 1).flatten(1)
    linear: self.linear(x.transpose(0, 2)) | masked_fill: x.masked_fill(x > 0, -3.0)
    matmul: x @ y[:, None].transpose(-1, -2) | embedding_bag: self.bag((y[:, 0] > 0).long())
    scaled_dot_product_attention: F.scaled_dot_product_attention(x, x * 2, -x, x[..., :1] > x[:, :, None, :, 0]) + 1
"""
OTHERS = """
    2 - x | 3 / (x + 5) | x // 0.3 | torch.where(x > 0, x < 1, False) | torch.full([2], True)
    x.long() * 2 + 0.5 | x.to(torch.float64).sum() | x.half().float() | torch.tensor([1.0, 2.0]) * x.mean()
    x[:, [0, 2]] | x[..., torch.arange(3)] | x.chunk(2, 1)[1] | x.unbind(1)[2] | x.sort(-1)[1] | x.max(1)[1]
    F.max_pool2d(x, 2, return_indices=True)[1] | F.pad(x, [1, 1, 1, 1], "reflect") | F.instance_norm(x)
    F.interpolate(x, scale_factor=2) | F.interpolate(y, scale_factor=1.5, mode="linear") | F.max_pool1d(y, 2)
    F.scaled_dot_product_attention(y, y, y, is_causal=True) | F.scaled_dot_product_attention(y, y, y, -y[..., :4])
    x.contiguous(memory_format=torch.channels_last) | torch.einsum("bchw,bcw->bh", x, y) | F.rms_norm(x, [8])
    torch.arange(x.size(0)) / x.numel() | x.transpose(1, 3).reshape(x.size(0), -1) | x.expand(2, -1, -1, -1, -1)
    self.attention(y, y, y)[0] | self.linear(x).view(-1, 4) | x.clamp(min=0) | torch.stack([x, -x], 2)
"""


def model_of(expressions):
    members = {
        "norm": nn.BatchNorm2d(4),
        "conv": nn.Conv1d(4, 4, 3),
        "linear": nn.Linear(8, 8),
        "bag": nn.EmbeddingBag(2, 4),
        "attention": nn.MultiheadAttention(8, 2, batch_first=True),
    }
    return eager(f"def forward(self, x):\n  y = x[:, :, 0]\n  return [{', '.join(expressions)}]", **members)


def checked(model, form):
    """The simplified program, which has been compared with the model at other sizes."""
    module = reload(models.compiled(exported(model, noise(3, 4, 6, 8), form=form, free=[{0: FREE, 2: FREE}])))
    program = after(module, *pipelines.SIMPLIFY)
    for x in (noise(2, 4, 10, 8), noise(5, 4, 12, 8).contiguous(memory_format=torch.channels_last)):
        assert_same([model(x)] * 2, [module(x), program.to_module()(x)])
    return program


@pytest.mark.parametrize("form", FORMS)
def test_ops_keep_their_names(form):
    wanted = dict(item.split(": ", 1) for item in listed(RECOMPOSED))
    found = ops(checked(model_of(wanted.values()), form))
    assert [name for name in wanted if not found[f"aten::{name}"]] == []
    assert not found.keys() & {"aten::bmm", "aten::addmm", "aten::clamp", "aten::sigmoid", "aten::where"}


@pytest.mark.parametrize("form", FORMS)
def test_other_ops_give_the_same_results(form):
    assert ops(checked(model_of([*listed(OTHERS), "(x > 0) | True"]), form))["aten::linear"] == 3


def test_what_the_model_spells_out_is_left_as_it_is():
    found = ops(checked(model_of(["x * x.sigmoid()", "x.mean([-1, -2], True)"]), "decomposed"))
    assert found.keys() >= {"aten::sigmoid", "aten::mul", "aten::mean"}
