"""Seeded random programs, read from torch.export. ``python tests/fuzz.py --read-pt2`` tries more."""

from collections import Counter

from programs.read_back import ReadBack


def test_random_programs_give_their_results_and_refuse_what_torch_refuses():
    calls = Counter()
    for seed in range(10, 22):
        trial = ReadBack.of(seed)
        assert not trial.problems(calls), trial
    assert calls["same as Python"] > 30
    assert calls["refused"] > 10
