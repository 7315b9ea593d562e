"""Helpers for tests of written .pt2 files."""

from collections import Counter

import torch

import jitquant

REFUSED = (AssertionError, RuntimeError)


def written(model, inputs, folder, **options):
    """The program in the file that ``export_pt2`` writes, and its report."""
    report = jitquant.export_pt2(model, folder / "m.pt2", inputs, **options)
    return torch.export.load(folder / "m.pt2"), report


def loaded(model, inputs, folder):
    return written(model, inputs, folder)[0].module()


def targets(program):
    return Counter(str(node.target) for node in program.graph.nodes if node.op == "call_function")
