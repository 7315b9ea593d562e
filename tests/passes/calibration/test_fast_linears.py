import pytest
import torch
from support import noise
from torch import nn

import jitquant
from jitquant.passes import flatten, pipelines, run
from jitquant.passes.calibration.fast_linears import use_onednn_linears
from jitquant.reports.summary import plan_of

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


@pytest.fixture
def model(seeded, monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    layers = nn.Linear(256, 320), nn.ReLU(), nn.Linear(320, 256, bias=False), nn.Linear(256, 4)
    return jitquant.script(nn.Sequential(*layers).eval())


@pytest.fixture
def fast(model):
    program = flatten(model)
    run(program, pipelines.SIMPLIFY)
    use_onednn_linears(program)
    assert str(program).count("mkldnn::_linear_pointwise") == 2
    return program.to_module()


@pytest.mark.parametrize("shape", [(256,), (0, 256), (3, 256), (40, 256), (2, 3, 9, 256)])
def test_the_results_are_the_models(model, fast, shape):
    x = noise(*shape)
    for layout in (x, x.movedim(-1, 0).contiguous().movedim(0, -1)):
        torch.testing.assert_close(fast(layout), model(x))


def test_gradients_and_errors_are_torchs_own(model, fast):
    x = noise(40, 256).requires_grad_()
    torch.testing.assert_close(*(torch.autograd.grad(each(x).sum(), x) for each in (fast, model)))
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        fast(noise(40, 512))


def test_calibration_finds_the_same_scales_and_the_result_has_no_such_op(model):
    samples, options = [noise(40, 256) for _ in range(3)], {"config": [jitquant.Rule("static")]}
    prepared = jitquant.prepare(model, **options)
    jitquant.calibrate(prepared, samples)
    results = jitquant.quantize(model, samples, **options), jitquant.quantize(prepared)
    scales = [[each.qparams.scale for each in plan_of(result).tensors.values()] for result in results]
    assert scales[0] and scales[0] == pytest.approx(scales[1], rel=1e-4)
    assert "_linear_pointwise(" not in results[0].code.replace("qlinear_pointwise", "")
