"""What it means for a quantized program to do what the float one did."""

import copy

import pytest
import torch
from support import drop_in, reload, sqnr

import jitquant
from jitquant.reports.summary import plan_of

# The least SQNR by each way to quantize, in decibels. The worst programs have about 36 and 24.
FLOORS = {"auto": 32.0, "drop-in": 21.0}


def play(method, inputs):
    """Call in order, and record each result with the arguments as the call left them."""
    calls = [args if type(args) is tuple else (args,) for args in copy.deepcopy(inputs)]
    with torch.no_grad():
        return [copy.deepcopy((method(*args), args)) for args in calls]


def assert_alike(want, got, floor, where):
    assert type(want).__name__ == type(got).__name__, where
    if isinstance(want, torch.Tensor):
        assert (want.shape, want.dtype) == (got.shape, got.dtype), where
        assert torch.equal(want, got) or (want.is_floating_point() and sqnr(want, got) >= floor), where
    elif isinstance(want, dict):
        assert list(want) == list(got), where
        for key in want:
            assert_alike(want[key], got[key], floor, f"{where}.{key}")
    elif isinstance(want, list | tuple):
        for index, pair in enumerate(zip(want, got, strict=True)):
            assert_alike(*pair, floor, f"{where}[{index}]")
    else:
        assert want == got, where


@pytest.fixture(params=list(FLOORS))
def quantizer(request):
    return request.param


@pytest.fixture
def quantize(quantizer):
    if quantizer == "auto":
        return lambda model, inputs: jitquant.quantize(model, inputs, cost_model=False, repair=False)
    return lambda model, inputs: drop_in(model, copy.deepcopy(inputs))


@pytest.fixture
def check(quantize, quantizer):
    """Quantize on ``inputs``, reload, and compare every public method on some of them and on ``others``.

    ``share`` is the least share of weight bytes that must be quantized.
    """

    def run(model, inputs, others=(), share=1.0):
        untouched, pristine = reload(model), copy.deepcopy(inputs)
        quantized = reload(quantize(model, inputs))
        torch.testing.assert_close(play(lambda *_: 0, inputs), play(lambda *_: 0, pristine), rtol=0, atol=0)
        assert plan_of(quantized).quantized_share("weight_bytes") >= share, plan_of(quantized)
        # Repair would hide a loss, and a drop-in function has no switch for it.
        assert not jitquant.explain(quantized).repair
        tests = [*inputs[:4], *others]
        for name in (name for name in model._c._method_names() if not name.startswith("_")):
            methods = [m if name == "forward" else getattr(m, name) for m in (untouched, model, quantized)]
            # Torch's optimizer misses some writes through aliases, which its interpreter carries out.
            with torch.jit.optimized_execution(False):
                want, same = play(methods[0], tests), play(methods[1], tests)
            got = play(methods[2], tests)
            torch.testing.assert_close(same, want, msg="the caller's model changed")
            assert_alike(want, got, FLOORS[quantizer], name)
        return quantized

    return run
