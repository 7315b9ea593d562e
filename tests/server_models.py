"""What the tests of the server target share."""

import torch
import torch.nn.functional as F
from support import STATIC_INPUTS, decided, reload, sqnr
from torch import nn

import jitquant
from jitquant import Rule
from jitquant.driver import diagnosis
from jitquant.passes import torchscript

CONV, SUM = "onednn::qconv_pointwise", "onednn::qconv2d_pointwise"
STATIC = [Rule("static", op="linear")]


def lowered(model, data, least=25, **options):
    """The result, once each kernel has been held against the reference graph."""
    model = model if isinstance(model, torch.jit.ScriptModule) else torchscript.trace(model.eval(), data[0])
    options = {"target": "server", "cost_model": False, **STATIC_INPUTS, **options}
    assert diagnosis.kernel_faults(*decided(model, data, **options)) == []
    result = jitquant.quantize(model, data, **options)
    assert sqnr(model(data[0]), reload(result)(data[0])) > least
    return result


def conv(inputs, outputs, size=3, **options):
    return nn.Conv2d(inputs, outputs, size, padding=size // 2, **options)


class Residual(nn.Module):
    def __init__(self, later=False, stride=1):
        super().__init__()
        self.stem, self.a, self.b = conv(3, 8), conv(8, 8, stride=stride), conv(8, 8)
        self.skip = conv(8, 8, 1, stride=stride) if stride > 1 else nn.Identity()
        self.after = conv(8, 8) if later else None

    def forward(self, x):
        x = F.max_pool2d(torch.relu(self.stem(x)), 2)
        y = torch.relu(self.b(torch.relu(self.a(x))) + self.skip(x))
        return (y if self.after is None else y * self.after(x)).mean((2, 3))
