"""Models that were trained with torch's own fake-quantizers convert as they were trained."""

import pytest
import torch
import torch.ao.quantization as tq
import torch.nn.functional as F
from support import batch_norm, needs_engine, noise, ops, reload, sqnr
from torch import nn
from training import IMAGES, Net, assert_as_simulated, train

from jitquant import convert_jit
from jitquant.passes import torchscript

pytestmark = needs_engine("x86")


class ByHand(nn.Module):
    def __init__(self, qconfig):
        super().__init__()
        self.conv, self.bn = nn.Conv2d(3, 4, 3), batch_norm(nn.BatchNorm2d, 4)
        self.first, self.weight, self.last = qconfig.activation(), qconfig.weight(), qconfig.activation()

    def forward(self, x):
        y = F.conv2d(self.first(x).transpose(2, 3), self.weight(self.conv.weight), self.conv.bias)
        return self.last(self.bn(y))


def through_fx(version):
    from torch.ao.quantization.quantize_fx import prepare_qat_fx

    return prepare_qat_fx(Net(), tq.get_default_qat_qconfig_mapping("x86", version), (noise(*IMAGES),))


def through_eager_mode(version):
    layers = nn.Sequential(
        nn.Conv2d(3, 4, 3),
        batch_norm(nn.BatchNorm2d, 4),
        nn.ReLU(),
        nn.AvgPool2d(2),
        nn.Flatten(),
        nn.Linear(36, 5),
    )
    model = tq.QuantWrapper(tq.fuse_modules_qat(layers, ["0", "1", "2"]))
    model.qconfig = tq.get_default_qat_qconfig("x86", version)
    return tq.prepare_qat(model)


@pytest.mark.parametrize("version", [0, 1])
@pytest.mark.parametrize(
    ("make", "layers"), [(through_fx, 3), (lambda v: ByHand(tq.get_default_qat_qconfig("x86", v)), 1)]
)
@pytest.mark.filterwarnings("ignore:.*instance-level annotations")
def test_a_model_trained_with_torchs_modules_keeps_its_scales(make, layers, version):
    trained = train(make(version))
    scripted = reload(torchscript.script(trained))
    converted = convert_jit(scripted)
    counts = ops(converted)
    assert (
        counts["quantized::conv2d"] + counts["quantized::conv2d_relu"] + counts["quantized::linear"] == layers
    )
    assert not counts["aten::batch_norm"]
    assert_as_simulated(scripted, converted)


def test_a_model_from_torchs_eager_mode_converts_after_tracing():
    trained, x = train(through_eager_mode(0)).eval().apply(tq.disable_observer), noise(*IMAGES) * 0.8
    converted = convert_jit(torchscript.trace(trained, x))
    assert ops(converted)["quantized::conv2d_relu"] == ops(converted)["quantized::linear"] == 1
    assert sqnr(trained(x), converted(x)) > 30
    steps = converted(x) / trained.module[5].activation_post_process.scale
    torch.testing.assert_close(steps, steps.round())
