"""Quantizes a random program, and holds the saved result to the float model."""

import contextlib
import copy
import itertools
import random
import warnings
from dataclasses import dataclass, replace

import torch
from programs import generator
from rounding import Rounding, beyond_rounding
from sources import REFUSALS, TARGETS, define, eager, engines_for
from support import EVERY_LAYER, drop_in, reload

import jitquant
from jitquant import Rule
from jitquant.passes.backend.packing import using_engine
from jitquant.passes.errors import last_line

STYLES = {
    "default": {},
    "every layer": {"cost_model": False},
    "static": {**EVERY_LAYER, "config": [Rule("static")]},
    "no samples": {"cost_model": False},
    "plain dtypes": {"cost_model": False, "quantized_dtypes": False},
    "drop-in": {},
}
# The default target counts twice.
ROUTES = [
    *itertools.product([*TARGETS, "auto", "reference"], ["default", "every layer", "static"]),
    *(("portable", "drop-in"), ("portable", "no samples"), ("auto", "no samples")) * 2,
    ("turbo", "no samples"),
    *(("server", "plain dtypes") for target in TARGETS if target == "server"),
]
# A result may take what float refuses only for the way that its tensors lie in memory.
_ABOUT_MEMORY = ("view size is not compatible", "unsupported operation", "modified inplace")


@dataclass(frozen=True)
class Trial:
    """The drop-in functions take their target from the ``engine``, under which every result runs."""

    program: generator.Program
    target: str
    style: str
    engine: str | None

    @classmethod
    def of(cls, seed):
        """Consecutive seeds take the routes in turn."""
        target, style = ROUTES[seed % len(ROUTES)]
        engine = random.Random(seed).choice(engines_for(target))
        for attempt in itertools.count():
            trial = cls(generator.draw(f"{seed}.{attempt}", large=style == "default"), target, style, engine)
            if trial.can_calibrate():
                return trial

    def __str__(self):
        members = self.program.members.items()
        shapes = {
            name: list(w.shape) for name, w in members if torch.is_tensor(w) and name in self.program.source
        }
        return f"# {self.target}, {self.style}, engine {self.engine}; {shapes}\n{self.program.source}"

    def members(self):
        """Only the memory is ever written to."""
        return {**self.program.members, "memory": self.program.members["memory"].clone()}

    def eager(self):
        return eager(self.program.source, **self.members())

    def scripted(self):
        return define(self.program.source, **self.members())

    def can_calibrate(self):
        results, refusals = play(self.eager(), self.program.calibration)
        return not refusals and all(map(_is_sound, results.values()))

    def quantized(self, model):
        samples = copy.deepcopy(self.program.calibration)
        if self.style == "drop-in":
            return drop_in(model, samples)
        samples = None if self.style == "no samples" else samples
        return jitquant.quantize(model, samples, target=self.target, **STYLES[self.style])

    def calls(self):
        """The program's calls, one for gradients, two on bad input, and a good one again."""
        calls = self.program.calls
        x, flags, flag = calls[0]
        bad = [(x[:, 1:], flags[:, 1:], flag), (x.to(torch.int32), flags, flag)]
        return [*calls, (x[:1].clone().requires_grad_(), flags[:1], flag), *bad, calls[0]]

    def problems(self):
        """What the result does that the float model and rounding do not explain."""
        with warnings.catch_warnings(), using_engine(self.engine):
            warnings.simplefilter("ignore")
            model = self.scripted()
            try:
                result = reload(self.quantized(model))
            except (jitquant.JitquantError, *REFUSALS) as error:
                return [f"quantizing raises {type(error).__name__}: {last_line(error)}"]
            return self.judge(model, result)

    def judge(self, model, result):
        calls = self.calls()
        expected, refusals = play(model, calls)
        if "self.memory" in self.program.source:
            # A call that raises may leave the state half written.
            calls = calls[: min(refusals) + 1]
        actual, raised = play(result, calls)
        problems = []
        for index, (x, *_) in enumerate(calls):
            call = f"call {index} on {x.dtype} {list(x.shape)}"
            # On too small an input, some float kernels raise and some give nothing, or infinity.
            is_degenerate = not all(_is_sound(y) for (at, _), y in expected.items() if at == index)
            if index in raised and index not in refusals and not is_degenerate:
                problems.append(f"{call} raises: {raised[index]}")
            must_raise = index in refusals and not any(text in refusals[index] for text in _ABOUT_MEMORY)
            if must_raise and index not in raised:
                problems.append(f"{call} answers, where float raises: {refusals[index]}")
        rounding = Rounding(127 if self.style == "drop-in" else 255)
        with rounding:
            play(self.eager(), calls if self.style == "no samples" else self.program.calibration)

        def rounded(seed):
            with rounding.seed(seed):
                return play(self.eager(), calls)[0]

        shared = {name: y for name, y in actual.items() if name in expected}
        return problems + beyond_rounding(expected, shared, rounded)

    def smaller(self):
        """The trials with one statement or one head less. The first head keeps the stem alive."""
        body, heads = self.program.body, self.program.heads
        changes = [{"heads": heads[:i] + heads[i + 1 :]} for i in range(1, len(heads))]
        changes += [{"body": body[:i] + body[i + 1 :]} for i in range(len(body))]
        changes += [{"heads": ["stem", *heads[1:]]}] if heads[0] != "stem" else []
        trials = (replace(self, program=replace(self.program, **change)) for change in changes)
        return (trial for trial in trials if trial.can_calibrate())


def _is_sound(y):
    return y.numel() and y.isfinite().all()


def play(model, calls, is_optimized=False):
    """By call, each result and the argument afterwards; and the message of each call that raises."""
    tensors, refusals = {}, {}
    # Torch's optimizer can miss a write through an alias.
    with torch.jit.optimized_execution(is_optimized):
        for index, (given, flags, flag) in enumerate(calls):
            x = given.clone()
            try:
                results = model(x, flags, flag)
            except REFUSALS as error:
                refusals[index] = last_line(error)
                continue
            named = {"argument": x, **{f"result {number}": y for number, y in enumerate(results)}}
            if given.requires_grad:
                named |= _gradients(results, given)
            tensors |= {(index, name): y.detach().clone() for name, y in named.items()}
    return tensors, refusals


def _gradients(results, x):
    """That of each result's sum, unless autograd raises. One that it leaves out is a zero."""
    gradients = {}
    for number, y in enumerate(results):
        with contextlib.suppress(RuntimeError):
            (slope,) = torch.autograd.grad(y.sum(), x, retain_graph=True, materialize_grads=True)
            gradients[f"gradient {number}"] = slope
    return gradients
