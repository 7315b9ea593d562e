"""Exports a random program with torch.export, reads it back, and holds it to the program in Python."""

import re
import warnings
from dataclasses import dataclass, replace

import torch
from exported_programs import FORMS, FREE, exported
from programs.trial import Trial, play
from sources import eager
from support import after, reload
from torch import nn

import jitquant
from jitquant.passes import pipelines
from jitquant.runtime import models


@dataclass(frozen=True)
class ReadBack:
    trial: Trial
    form: str

    @classmethod
    def of(cls, seed):
        return cls(Trial.of(seed), FORMS[seed % 2])

    def __str__(self):
        return f"# the {self.form} form\n{self.trial}"

    @property
    def program(self):
        return self.trial.program

    def scripted(self):
        return self.trial.scripted()

    def smaller(self):
        return (replace(self, trial=trial) for trial in self.trial.smaller())

    def eager(self):
        """Torch exports no fork, and no write to an attribute but a buffer that keeps its shape."""
        source, members = self.program.source, self.trial.members()
        source = source.replace("torch.jit._wait(torch.jit._fork(self.conv, ", "(self.conv(")
        source = re.sub(
            r"self\.memory = (\w)", r"self.memory = \1[:1].mean(list(range(2, x.dim())), True)", source
        )
        return eager(source, **members | {"memory": nn.Buffer(members["memory"])})

    def exported(self):
        """The program with every axis as free as it can be, or None if torch cannot export it."""
        x, flags, flag = self.program.calls[0]
        free = [dict.fromkeys(range(x.dim()), FREE)] * 2 + [None]
        try:
            return exported(self.eager(), x.clone(), flags, flag, form=self.form, free=free)
        except Exception:
            return None

    def calls(self):
        """The trial's shapes, and two larger ones, all with the flag that was exported."""
        x, _, flag = self.program.calls[0]
        larger = [
            torch.randn(3, x.size(1), *(factor * n + extra for n in x.shape[2:]))
            for factor, extra in ((1, 2), (2, 0))
        ]
        return [(x, x > 1, flag) for x in (*larger, *(call[0] for call in self.program.calls))]

    def problems(self, counts=None):
        """Where the module that was read, or its simplified form, differs. ``counts`` gets each call's fate."""
        with warnings.catch_warnings(), torch.no_grad():
            warnings.simplefilter("ignore")
            if (program := self.exported()) is None:
                return []
            try:
                module = reload(models.compiled(program))
            except jitquant.ModelError as error:
                return [f"reading raises: {error}"]
            simplified = after(module, *pipelines.SIMPLIFY).to_module()
            return self.judge(_refusing(program.module()), {"read": module, "simplified": simplified}, counts)

    def judge(self, theirs, ours, counts):
        problems, model = [], self.eager()
        for call in self.calls():
            where = f"on {list(call[0].shape)}"
            expected, refusals = play(theirs, [call])
            is_guarded = "Guard failed" in refusals.get(0, "")
            if refusals and not is_guarded:
                # The call may have left the state half written.
                break
            # Torch's graph may be wrong on a size of 1, which it takes without a guard.
            original = {} if refusals else play(model, [call])[0]
            is_faithful = bool(original) and not _differing(original, expected)
            if counts is not None:
                counts["refused" if refusals else "same as Python" if is_faithful else "same as torch"] += 1
            for name, module in ours.items():
                actual, raised = play(module, [call])
                if bool(raised) != is_guarded:
                    problems.append(
                        f"{where}, the {name} module {raised or 'answers'}, and torch's {refusals or 'answers'}"
                    )
                elif differing := _differing(original if is_faithful else expected, actual):
                    problems.append(f"{where}, the {name} module differs in {differing}")
        return problems


def _refusing(module):
    def call(*arguments):
        try:
            return module(*arguments)
        except (AssertionError, ZeroDivisionError) as error:
            raise ValueError(f"Guard failed: {error}") from error

    return call


def _differing(expected, actual):
    def is_close(x, y):
        tolerance = 1e-4 * max([1.0, *x[x.isfinite()].abs().tolist()])
        return x.shape == y.shape and torch.allclose(x, y, 1e-3, tolerance, equal_nan=True)

    return [name for (index, name), x in expected.items() if not is_close(x, actual[index, name])]
