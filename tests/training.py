"""A small network, and ways to train it and to check its conversion."""

import copy

import torch
import torch.nn.functional as F
from support import batch_norm, noise, reload, sqnr
from torch import nn

import jitquant

IMAGES = (8, 3, 8, 8)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.bn = nn.Conv2d(4, 4, 3, padding=1, bias=False), batch_norm(nn.BatchNorm2d, 4)
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x):
        y = self.bn(self.conv(x))
        y += x
        return self.relu(y)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.bn = nn.Conv2d(3, 4, 3), batch_norm(nn.BatchNorm2d, 4)
        self.block, self.drop, self.fc = Residual(), nn.Dropout(0.1), nn.Linear(16, 5)

    def forward(self, x):
        x = F.avg_pool2d(self.block(F.relu(self.bn(self.conv(x)))), 3)
        return self.fc(self.drop(x.view(x.size(0), -1)))


def train(model, shape=IMAGES, steps=3):
    optimizer = torch.optim.SGD(model.train().parameters(), lr=0.02)
    for _ in range(steps):
        optimizer.zero_grad()
        model(noise(*shape)).square().mean().backward()
        optimizer.step()
    return model


def assert_as_simulated(trained, converted, shape=IMAGES):
    """Nearly every output is equal. The others had a value on the edge between two levels."""
    x = 1.5 * noise(*shape)
    with torch.no_grad():
        simulated, actual = (
            copy.deepcopy(trained).eval().apply(jitquant.disable_observer)(x),
            reload(converted)(x),
        )
    assert simulated.unique().numel() > 3
    assert torch.isclose(simulated, actual, atol=1e-5).float().mean() > 0.9
    assert sqnr(simulated, actual) > 40
