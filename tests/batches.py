"""Small text models whose batches are split, and a view of the parts in which they run."""

import contextlib
import textwrap
from dataclasses import replace
from unittest import mock

import pytest
import torch
from sources import define, eager
from support import batch_norm, decided, reload, script
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from jitquant import Rule
from jitquant.driver import phases
from jitquant.passes.backend.costs import Grouping
from jitquant.passes.batching import regions
from jitquant.passes.targets import server, turbo

WIDTH, WORDS = 8, 50
# The default target spells attention out, and turbo has composite ops for it.
TARGETS = ["turbo", *["server"] * server.is_available()]

# ``x`` has been through one attention, ``keep`` is its mask, and ``weights`` has the mask's values.
_SOURCE = """
def attend(self, x, mask):
    batch, length = x.size(0), x.size(1)
    q, k, v = self.qkv(x).view(batch, length, 3, 2, -1).permute(2, 0, 3, 1, 4).unbind(0)
    return x + self.out(({attention}).transpose(1, 2).reshape(batch, length, -1))

def forward(self, ids, mask):
    weights, keep = mask.unsqueeze(-1).float(), mask != 0
    x = self.attend(self.norm(self.words(ids) + self.places(torch.arange(ids.size(-1)))), keep[:, None, None])
{ending}
"""
ATTENTION = "F.scaled_dot_product_attention(q, k, v, mask)"
MEAN = "(self.head(x) * weights).sum(1) / weights.sum(1).clamp(min=1.0)"


@contextlib.contextmanager
def groups_of(size_bytes, share=regions.MIN_SHARE):
    """Even a tiny model is split, if a region has this share of its work."""
    grouping = Grouping(row_bytes=size_bytes, image_bytes=size_bytes, spare_rows=3)
    with (
        mock.patch.multiple(regions, MIN_MULTIPLY_ADDS=0, MIN_SHARE=share),
        mock.patch.object(turbo, "_COSTS", replace(turbo._COSTS, grouping=grouping)),
        mock.patch.object(server, "_GROUPING", grouping),
    ):
        yield


@pytest.fixture
def small_groups():
    """A group has a few samples."""
    with groups_of(4096):
        yield


def encoder(ending, attention=ATTENTION, **more):
    """A scripted model and the same in Python. ``ending`` has statements between semicolons, and its result."""
    *statements, result = ending.split("; ")
    lines = textwrap.indent("\n".join([*statements, f"return {result}"]), "    ")
    source = _SOURCE.format(attention=attention, ending=lines)
    members = {
        "words": nn.Embedding(WORDS, WIDTH),
        "places": nn.Embedding(64, WIDTH),
        "norm": nn.LayerNorm(WIDTH),
        "qkv": nn.Linear(WIDTH, 3 * WIDTH),
        **{name: nn.Linear(WIDTH, WIDTH) for name in ("out", "head")},
        **more,
    }
    return define(source, **members), eager(source, **members)


def texts(*lengths, width=None):
    """Ids and a mask, padded on the right. The padding has ids too, which no result may show."""
    mask = (torch.arange(width or max(lengths)) < torch.tensor(lengths).unsqueeze(1)).long()
    return torch.randint(WORDS, mask.shape), mask


def odd_texts():
    """Batches with all kinds of masks. In the first, the batch size, the length and the width are equal."""
    ids, mask = texts(3, 12, 1, 7, 7, 2, 9)
    holes, empty = mask * (torch.rand(mask.shape) < 0.6), mask.clone()
    holes[:, 0], empty[2] = 1, 0
    masks = [
        mask,
        mask.flip(1),
        holes,
        empty,
        mask * torch.randint(-2, 4, mask.shape),
        mask * 0,
        mask * 0 + 1,
    ]
    masks += [mask * torch.rand(mask.shape), mask.bool(), mask.t().contiguous().t()]
    return [
        texts(8, 2, 5, 3, 1, 8, 4, 2),
        *((ids, x) for x in masks),
        texts(5),
        texts(5, width=32),
        texts(1, 1),
    ]


def images():
    layers = nn.Conv2d(3, 8, 3, padding=1), batch_norm(nn.BatchNorm2d, 8), nn.ReLU(), nn.MaxPool2d(2)
    return script(nn.Sequential(*layers, nn.ConvTranspose2d(8, 8, 2, 2), nn.ReLU(), nn.Conv2d(8, 4, 1)))


def in_float(model, samples, target="turbo", **options):
    """The model as ``quantize`` would give it if it rounded nothing, and what the plan says of batches."""
    program, _ = decided(model, samples, target=target, config=[Rule(None)], repair=False, **options)
    return reload(phases.finish(program)), "\n".join(program.plan.batching)


class _Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.calls.append((op.name(), [tuple(x.shape) for x in args if torch.is_tensor(x)]))
        return op(*args, **(kwargs or {}))


def shapes_given_to(name, model, *inputs):
    """For each call of the op with this name, the shapes of its tensors."""
    with _Calls() as seen:
        model(*inputs)
    return [shapes for op, shapes in seen.calls if op == name]


def groups(model, *inputs):
    """The batch size and the length of each part in which a float ``encoder`` looks up its words."""
    return [ids for table, ids in shapes_given_to("aten::embedding", model, *inputs) if table[0] == WORDS]


def assert_same(result, model, calls):
    """Where the model raises, the result must."""
    for call in calls:
        try:
            expected = model(*call)
        except (RuntimeError, IndexError, ValueError):
            with pytest.raises((RuntimeError, torch.jit.Error)):
                result(*call)
        else:
            torch.testing.assert_close(result(*call), expected, rtol=2e-4, atol=2e-4, equal_nan=True)
