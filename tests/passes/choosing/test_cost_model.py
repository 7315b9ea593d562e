import pytest
import torch.nn.functional as F
from support import needs_engine, samples, sqnr
from torch import nn

import jitquant
from jitquant.passes import torchscript
from jitquant.passes.targets import server
from jitquant.reports.summary import plan_of

pytestmark = [pytest.mark.skipif(not server.is_available(), reason="needs x86-64"), needs_engine("fbgemm")]


def decisions(model, data, target):
    result = jitquant.quantize(torchscript.trace(model.eval(), data[0]), data, target=target)
    assert sqnr(model(data[0]), result(data[0])) > 20
    return plan_of(result).decisions


@pytest.mark.parametrize(
    ("layer", "is_slow_on"),
    [
        (lambda: nn.Conv1d(128, 128, 31, padding=15, groups=128), {"portable"}),
        (lambda: nn.Conv2d(128, 128, 3, padding=2, dilation=2, groups=128), {"portable"}),
        (lambda: nn.Conv2d(128, 128, 3, padding=1, groups=64), {"portable", "server"}),
        (lambda: nn.Conv2d(128, 128, 3, padding=1, groups=128), set()),
    ],
)
@pytest.mark.parametrize("target", ["portable", "server"])
def test_a_layer_on_a_targets_slow_path_stays_float_alone(layer, is_slow_on, target):
    layer = layer()
    model = nn.Sequential(type(layer)(512, 128, 1), nn.ReLU(), layer, nn.ReLU(), type(layer)(128, 512, 3))
    model.append(nn.ReLU())
    shape = (400,) if isinstance(layer, nn.Conv1d) else (20, 20)
    plan = decisions(model, samples(1, 512, *shape, count=1), target)
    middle, last = (d for d in plan.values() if d.path in ("2", "4"))
    assert last.scheme == "static"
    assert (middle.scheme == "float") == (target in is_slow_on) == ("slower than float" in str(middle.reason))


class Maps(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.a, self.b = nn.Conv2d(64, 64, 3), nn.Conv2d(64, channels, 3)
        self.c = nn.Conv2d(channels, 64, 3)

    def forward(self, x):
        return self.c(F.interpolate(self.b(self.a(x).relu()), scale_factor=2.0, mode="bilinear"))


@pytest.mark.parametrize(("channels", "scheme"), [(1, "float"), (32, "static")])
def test_portable_resizes_few_channels_in_float(channels, scheme):
    plan = decisions(Maps(channels), samples(1, 64, 28, 28, count=1), "portable")
    assert plan["upsample_bilinear2d"].scheme == scheme
