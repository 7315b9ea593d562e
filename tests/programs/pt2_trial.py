"""Writes a random program's result as a .pt2 file, and holds the loaded file to the float model."""

import itertools
import re
import tempfile
import warnings
from dataclasses import replace
from pathlib import Path

import torch
from programs import generator
from programs.trial import Trial, play

import jitquant
from jitquant.passes.errors import last_line

ROUTES = list(itertools.product(["every layer", "static", "no samples"], ["reference", "turbo"]))


class Pt2Trial(Trial):
    """A file fixes the flag and a buffer's shape, and cannot differentiate, so the program does neither."""

    @classmethod
    def of(cls, seed):
        style, target = ROUTES[seed % len(ROUTES)]
        for attempt in itertools.count():
            program = generator.draw(f"{seed}.{attempt}")
            flag = program.calls[0][2]
            trial = cls(
                replace(program, calls=[(*call[:2], flag) for call in program.calls]), target, style, None
            )
            if (
                "slope" not in program.heads
                and "self.memory = " not in program.source
                and trial.can_calibrate()
            ):
                return trial

    def calls(self):
        """Without the call for gradients."""
        return [call for call in super().calls() if not call[0].requires_grad]

    def problems(self):
        with warnings.catch_warnings(), tempfile.TemporaryDirectory() as folder:
            warnings.simplefilter("ignore")
            model, path = self.scripted(), Path(folder, "model.pt2")
            result = self.quantized(model)
            try:
                jitquant.export_pt2(result, path, self.program.calls[:1])
            except jitquant.JitquantError as error:
                return [f"exporting raises {type(error).__name__}: {last_line(error)}"]
            problems = self.judge(model, _loaded(path)) + self.other_bits(result, _loaded(path))
            # Torch knows the size of a pooling that rounds up only for the example's remainder.
            may_refuse = any(re.search(r"\], True, |ceil_mode=True", head) for head in self.program.heads)
            return [text for text in problems if not (may_refuse and "Guard failed" in text)]

    def other_bits(self, result, file):
        if self.target != "turbo":
            return []
        (expected, refusals), (actual, raised) = (play(each, self.calls()) for each in (result, file))
        # A call that raises may leave the state half written.
        end = min([*refusals, *raised]) if "self.memory" in self.program.source else len(self.calls())
        shared = [key for key in expected if key in actual and key[0] < end]
        return [
            f"{name} of call {index} has other bits"
            for index, name in shared
            if not torch.equal(expected[index, name].nan_to_num(), actual[index, name].nan_to_num())
        ]


def _loaded(path):
    module = torch.export.load(path).module()

    def run(*args):
        try:
            return module(*args)
        except AssertionError as error:
            raise RuntimeError(error) from error

    return run
