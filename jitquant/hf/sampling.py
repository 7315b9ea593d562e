"""Narrows the tokens that sampling may draw. Each step leaves at least ``kept`` of them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn


class Sampling(NamedTuple):
    """The arguments of ``generate``. A temperature of 0 asks for no sampling."""

    temperature: float
    top_k: int
    top_p: float
    min_p: float


class Sampler(nn.Module):
    """Gives the scores to draw from. The ``cutoffs`` are those that only a generation config can ask for."""

    def __init__(self, cutoffs: Sequence[nn.Module]) -> None:
        super().__init__()
        self.cutoffs = nn.ModuleList(cutoffs)

    def forward(self, scores: Tensor, sampling: Sampling, kept: int) -> Tensor:
        scores = scores / sampling.temperature
        if sampling.top_k > 0:
            scores = scores.masked_fill(_is_past(scores, max(sampling.top_k, kept)), -math.inf)
        if sampling.top_p < 1:
            rising, order = scores.sort(1)
            is_tail = rising.softmax(1).cumsum(1) <= 1 - sampling.top_p
            scores = _without(scores, is_tail.scatter(1, order, is_tail), kept)
        if sampling.min_p > 0:
            chances = scores.softmax(1)
            scores = _without(scores, chances < sampling.min_p * chances.amax(1, keepdim=True), kept)
        for cutoff in self.cutoffs:
            scores = cutoff(scores, kept)
        return scores


class TypicalCutoff(nn.Module):
    """Keeps the tokens whose surprisal is nearest to the entropy, up to this probability in all."""

    def __init__(self, mass: float) -> None:
        super().__init__()
        self.mass = float(mass)

    def forward(self, scores: Tensor, kept: int) -> Tensor:
        distances = (scores.log_softmax(1) + _entropy(scores)).abs()
        rising, order = distances.sort(1)
        count = (scores.softmax(1).gather(1, order).cumsum(1) < self.mass).sum(1, keepdim=True)
        farthest = rising.gather(1, count.clamp(kept - 1, scores.size(1) - 1))
        return scores.masked_fill(distances > farthest, -math.inf)


class EpsilonCutoff(nn.Module):
    def __init__(self, epsilon: float) -> None:
        super().__init__()
        self.epsilon = float(epsilon)

    def forward(self, scores: Tensor, kept: int) -> Tensor:
        return _without(scores, scores.softmax(1) < self.epsilon, kept)


class EtaCutoff(EpsilonCutoff):
    """A cutoff that falls below ``epsilon`` as the entropy rises."""

    def forward(self, scores: Tensor, kept: int) -> Tensor:
        eta = (math.sqrt(self.epsilon) * torch.exp(-_entropy(scores))).clamp(max=self.epsilon)
        return _without(scores, scores.softmax(1) < eta, kept)


def _entropy(scores: Tensor) -> Tensor:
    chances = scores.softmax(1)
    return -torch.xlogy(chances, chances).sum(1, keepdim=True)


def _is_past(scores: Tensor, rank: int) -> Tensor:
    return scores < scores.topk(min(rank, scores.size(1)), 1)[0][:, -1:]


def _without(scores: Tensor, is_unlikely: Tensor, kept: int) -> Tensor:
    return scores.masked_fill(is_unlikely & _is_past(scores, kept), -math.inf)
