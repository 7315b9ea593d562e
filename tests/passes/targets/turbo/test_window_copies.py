"""Padding that adds nothing is skipped, and a roll of two axes copies once."""

import pytest
import torch
import torch.nn.functional as F
from support import EVERY_LAYER, noise, reload, script
from torch import nn

import jitquant
from jitquant.passes import torchscript


class Shifted(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 8)

    def padded(self, x):
        return F.pad(x, [0, 0, 0, (4 - x.size(2) % 4) % 4, 0, (4 - x.size(1) % 4) % 4])

    def forward(self, x):
        return self.layer(torch.roll(self.padded(x), [-1, 6], [1, 2]))


class Written(Shifted):
    def forward(self, x):
        y = self.padded(x)
        y[0] = 0
        return self.layer(y)


class Returned(Shifted):
    def forward(self, x):
        return self.padded(x), self.layer(x)


def turbo(model):
    return jitquant.quantize(model, target="turbo", **EVERY_LAYER)


def copies(model, x):
    with torch.profiler.profile() as profile:
        model(x)
    return {event.name for event in profile.events()} & {"aten::pad", "aten::index_select"}


@pytest.mark.parametrize("is_traced", [True, False])
@torch.no_grad()
def test_the_bits_are_those_of_torchs_copies_at_any_size_and_layout(is_traced):
    eager = Shifted().eval()
    model = torchscript.trace(eager, noise(1, 4, 4, 8)) if is_traced else script(eager)
    result = reload(turbo(model))
    layer = turbo(script(nn.Sequential(eager.layer)))
    for x, expected in [
        (noise(2, 4, 8, 8), {"aten::index_select"}),
        (noise(2, 4, 7, 8), {"aten::pad", "aten::index_select"}),
        (noise(2, 8, 4, 4).permute(0, 2, 3, 1), {"aten::pad"}),
    ]:
        assert torch.equal(result(x), layer(torch.roll(eager.padded(x), [-1, 6], [1, 2])))
        assert copies(result, x) == expected


@torch.no_grad()
def test_padding_that_is_written_to_or_returned_stays_a_copy():
    x = torch.ones(2, 4, 4, 8)
    turbo(script(Written()))(x)
    turbo(script(Returned()))(x)[0].zero_()
    assert x.all()


@torch.no_grad()
def test_a_pt2_file_takes_sizes_that_need_padding_though_its_examples_do_not(tmp_path):
    result = turbo(script(Shifted()))
    jitquant.export_pt2(result, tmp_path / "m.pt2", [noise(2, 8, 12, 8), noise(3, 12, 16, 8)])
    module = torch.export.load(tmp_path / "m.pt2").module()
    for x in (noise(2, 4, 8, 8), noise(2, 7, 10, 8)):
        assert torch.equal(module(x), result(x))
