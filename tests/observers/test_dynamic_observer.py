import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support import needs_engine

import jitquant
from jitquant.passes import torchscript
from jitquant.passes.backend.packing import using_engine

# qnnpack ignores reduce_range, so it cannot be the oracle.
pytestmark = needs_engine("fbgemm")

magnitudes = st.floats(-12, 12).map(lambda exponent: 10.0**exponent)
tensors = st.builds(
    lambda units, magnitude: torch.tensor(units) * magnitude,
    st.lists(st.floats(-1, 1, width=32) | st.just(0.0), min_size=1, max_size=6),
    magnitudes,
)


def chosen(x, scripted, **options):
    observer = jitquant.MinMaxDynamicQuantObserver(**options)
    observer = torchscript.script(observer) if scripted else observer
    observer(x)
    scale, zero_point = observer.calculate_qparams()
    return float(scale), int(zero_point)


def as_float32(value):
    return float(torch.tensor(value, dtype=torch.float32))


@pytest.mark.parametrize("scripted", [False, True])
@pytest.mark.parametrize("reduce_range", [False, True])
@settings(max_examples=200)
@given(x=tensors)
@example(x=torch.zeros(3))
@example(x=torch.tensor([-1.0, 1.0]))
def test_it_equals_the_kernels_choice(x, scripted, reduce_range):
    with using_engine("fbgemm"):
        scale, zero_point = torch._choose_qparams_per_tensor(x, reduce_range)
        signed = torch.quantize_per_tensor_dynamic(x, torch.qint8, reduce_range)
    assert chosen(x, scripted, reduce_range=reduce_range) == (as_float32(scale), zero_point)
    expected = (as_float32(signed.q_scale()), signed.q_zero_point())
    assert chosen(x, scripted, dtype=torch.qint8, reduce_range=reduce_range) == expected


def test_it_is_the_default_for_dynamic_ops():
    assert isinstance(jitquant.default_dynamic_qconfig.activation(), jitquant.MinMaxDynamicQuantObserver)
