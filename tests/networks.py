"""Small models for the tests of this folder."""

import torch
from support import batch_norm, script
from torch import nn


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 8, 3, padding=1)
        self.norm = batch_norm(nn.BatchNorm2d, 8)
        self.body = nn.Conv2d(8, 8, 3, padding=1)
        self.head = nn.Linear(8, 5)

    def forward(self, image):
        x = torch.relu(self.norm(self.stem(image)))
        x = torch.relu(self.body(x) + x)
        return self.head(x.mean((2, 3))).softmax(1)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(50, 16)
        self.lstm = nn.LSTM(16, 32, batch_first=True)
        self.head = nn.Linear(32, 8)

    def forward(self, tokens, mask):
        return self.head(self.encode(tokens)) * mask[:, :, None]

    @torch.jit.export
    def encode(self, tokens):
        return self.lstm(self.table(tokens))[0]


def cnn():
    return script(Residual())


def mlp():
    return script(nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4)))


def tagger():
    return script(Tagger())


def sentences(count=4):
    return [(torch.randint(50, (1, 6)), torch.ones(1, 6)) for _ in range(count)]


class LargeAndSmall(nn.Module):
    def __init__(self):
        super().__init__()
        self.large, self.small = nn.Conv2d(64, 64, 3, padding=1), nn.Linear(64, 2)

    def forward(self, x):
        return self.small(self.large(x).mean((2, 3)))
