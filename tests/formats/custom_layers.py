"""The classes that ``prepared-custom.1.pt`` names. Its custom module is the second of two convolutions."""

import torch.ao.nn.quantized as nnq
from torch import nn


class Custom(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x)


class Observed(Custom):
    @classmethod
    def from_float(cls, module):
        return cls(module.inner)


class Quantized(Custom):
    @classmethod
    def from_observed(cls, module):
        module.inner.activation_post_process = module.activation_post_process
        return cls(nnq.Conv2d.from_float(module.inner))


CLASSES = {Custom: (Observed, Quantized)}
