"""The zoo's gate, on a model that needs none of the zoo's packages."""

import json

import pytest
import torch
import zoo
from support import samples, script
from torch import nn
from zoo_models import MODELS, Entry


@pytest.mark.parametrize(
    "figure, fails", [(28.1, False), (31.9, False), (27.9, True), (32.1, True), (torch.nan, True)]
)
def test_a_figure_may_move_by_two_decibels(figure, fails):
    assert bool(zoo.departures({"defaults": figure}, {"defaults": 30.0})) == fails


def test_repair_cannot_hide_a_loss():
    model = nn.Sequential(*(nn.Conv1d(256, 256, 1) for _ in range(4)))
    # The second layer takes the small difference of two large products, which 8-bit weights lose.
    model[0].weight.data[1], model[0].bias.data[1] = model[0].weight[0], model[0].bias[0]
    model[1].weight.data[:, :2] += torch.tensor([[200.0], [-200.0]])
    entry = Entry(script(model), *([(x,) for x in samples(1, 256, 500, count=4)] for _ in range(2)))
    figures = zoo.figures_of(entry, zoo.outputs(entry.model, entry.held_out), "auto")
    assert figures["defaults"] > 20 > figures["repair=False"]


def test_every_entry_has_a_record():
    entries = {f"{name} on {target}" for name in MODELS for target in zoo.TARGETS}
    assert set(json.loads(zoo.RECORD.read_text())) == entries
