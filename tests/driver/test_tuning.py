from types import SimpleNamespace

import pytest
import torch
from networks import LargeAndSmall
from support import noise, samples, script

import jitquant
from jitquant.driver import tuning
from jitquant.passes.targets import server
from jitquant.reports.summary import plan_of
from jitquant.runtime import timers

pytestmark = pytest.mark.skipif(not server.is_available(), reason="needs oneDNN on x86-64")


def test_tuning_keeps_the_fastest_candidate(monkeypatch):
    model, data = script(LargeAndSmall()), samples(1, 64, 32, 32, count=2)
    for winner, quantized in enumerate((2, 1, 0)):
        # Each candidate is timed by two readings of the clock.
        ticks = (tick for _ in range(100) for index in range(3) for tick in (0, 1 if index == winner else 2))
        monkeypatch.setattr(timers, "time", SimpleNamespace(perf_counter=ticks.__next__))
        result = jitquant.quantize(model, data, tune=True)
        assert len(plan_of(result).quantized()) == quantized
        torch.testing.assert_close(result(data[0]), model(data[0]), rtol=0, atol=0.01)


def test_tuning_times_each_shape(monkeypatch):
    model, timed = script(LargeAndSmall()), []

    def fastest_only_on_large_images(modules, call):
        timed.append(call.args[0].size(-1))
        return dict(zip(modules, (1.0, 1.1, 2.0) if timed[-1] == 32 else (1.5, 1.0, 1.0), strict=True))

    monkeypatch.setattr(tuning, "_relative_times", fastest_only_on_large_images)
    data = [noise(1, 64, size, size) for size in (32, 32, 32, 4, 32)]
    assert len(plan_of(jitquant.quantize(model, iter(data), tune=True)).quantized()) == 1 and timed == [4, 32]
