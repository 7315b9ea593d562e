"""A seeded handful of random programs. ``python tests/fuzz.py`` tries any number."""

import copy
from dataclasses import replace

import pytest
import torch
from programs.trial import ROUTES, STYLES, Trial, play
from sources import faults
from support import decided, reload

from jitquant import passes
from jitquant.driver import phases
from jitquant.passes.quant.precision import Scheme
from jitquant.passes.targets import registry
from jitquant.runtime.calls import Call


def assert_same_results(trial, model):
    """On the calls that the float model takes, up to the first that may have left its state half written."""
    calls = [*trial.program.calibration, *trial.program.calls]
    calls = calls[: min(play(trial.eager(), calls)[1], default=None)]
    torch.testing.assert_close(play(model, calls), play(trial.scripted(), calls), rtol=1e-3, atol=1e-2)


@pytest.mark.parametrize("seed", range(100, 140))
def test_float_passes_keep_the_results(seed):
    trial = Trial.of(seed)
    assert_same_results(trial, reload(phases.simplify(trial.scripted()).to_module()))


@pytest.mark.parametrize("seed", range(2 * len(ROUTES)))
def test_a_result_errs_only_by_quantization(seed):
    trial = Trial.of(seed)
    assert not trial.problems(), trial


@pytest.mark.parametrize(
    "seed",
    [seed for seed, (_, style) in enumerate(ROUTES * 3) if style == "static" and seed >= 2 * len(ROUTES)],
)
def test_lowering_matches_the_reference_graph(seed):
    trial = Trial.of(seed)
    samples = copy.deepcopy(trial.program.calibration)
    planned, _ = decided(trial.scripted(), samples, target=trial.target, **STYLES[trial.style])
    assert planned.plan.quantized()
    refused = play(trial.eager(), trial.program.calls)[1]
    calls = [
        Call("forward", args, {}) for index, args in enumerate(trial.program.calls) if index not in refused
    ]
    assert not faults(planned, calls), trial
    passes.run(planned, ["preserve_layout"])
    assert_same_results(trial, planned.to_module())


def louder_alone(y: torch.Tensor):
    scale = y.q_scale() * (1.2 if y.size(0) == 1 else 1.0)
    return torch._make_per_tensor_quantized_tensor(y.int_repr(), scale, y.q_zero_point())


def test_a_kernel_that_is_a_little_off_at_an_unseen_batch_size_is_noticed():
    def spoilt(kernel):
        return replace(kernel, emit=lambda match: match.build.inline(louder_alone, kernel.emit(match)))

    registry.amend("portable", ("conv", Scheme.STATIC), spoilt)
    for seed in (seed for seed, route in enumerate(ROUTES * 3) if route == ("portable", "static")):
        assert "rounding explains" in "".join(Trial.of(seed).problems()), seed
