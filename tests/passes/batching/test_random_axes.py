"""Applies random ops along random axes, so that most programs mix samples or positions somewhere."""

import contextlib
import os
import random

import batches
import pytest
import torch
from batches import TARGETS, assert_same, encoder, in_float, odd_texts, texts
from sources import listed

small_groups = batches.small_groups

# ``{a}`` and ``{b}`` are axes, ``{n}`` is a small integer, and ``{m}`` is a mask.
STEPS = listed("""
    x.transpose({a}, {b}) | x.movedim({a}, {b}) | x.unsqueeze({a}) | x.squeeze({a}) | x.flatten({a}, {b})
    x.reshape(x.size({a}), -1) | x.reshape(-1, x.size({a})) | x.reshape(x.size({a}), x.size({b}), -1)
    x.reshape(ids.size(0), -1, 2) | x.reshape(-1, mask.size(1), 4) | x.reshape(-1, 8) | x.unflatten({a}, [-1, 2])
    x.select({a}, {n}) | x.select({a}, 0) | x.narrow({a}, {n}, 1) | x[:, :{n}] | x[{n}:] | x.chunk(2, {a})[0]
    x.sum({a}) | x.sum({a}, True) | x.mean({a}) | x.amax({a}) | x.max({a})[0] | x.softmax({a}) | x.cumsum({a})
    x.flip({a}) | x.roll(1, {a}) | torch.cat([x, x.tanh()], {a}) | torch.stack([x, -x], {a}) | F.pad(x, [0, 0, {n}, 0])
    x * {m} | x * {m} | x + {m} | x.masked_fill({m} == 0, 0.0) | x.masked_fill({m} == 0, -1e4).softmax({a})
    (x * {m}).sum({a}) | (x * {m}).sum(1) | (x * {m}).amax({a}) | x * {m}.expand_as(x) | torch.cat([x, {m}], {a})
    x * x.size({a}) | x + x.transpose({a}, {b}) | x + x.mean({a}, True) | x @ x.transpose(-1, -2) / 8.0
    self.head(x) | self.head(x) | self.norm(x) | x.tanh() | x.unsqueeze(0).expand([ids.size(0)] + list(x.size()))
    x.transpose({a}, {b}).reshape_as(x) | x.reshape(x.size({a}) // 2, -1) | x.reshape(-1, 2).reshape(x.size({a}), -1)
    x + x.new_ones([x.size({a}), 1, 1]).cumsum(0) | x + x.new_ones([x.size({a}) * 2, 1]).cumsum(1).sum()
    x.repeat([2, 1, 1]) | x.repeat([1, x.size({a}), 1]) | x * self.head.bias[None, None].repeat([x.size({a}), 1, 1])
    x.gather({a}, x.argmax({b}, True) * 0) | x.gather({a}, (x > 9).long()) | x.gather({a}, x.argmax({a}, True))
""")
MASKS = ["weights", "weights", "weights[:, :, 0]", "weights[:, None, :, 0]", "weights[:, :1]", "weights[0]"]


def draw(seed):
    """An ending that runs on some input. All its sizes may be equal there."""
    chance, steps = random.Random(seed), []
    example = chance.choice([texts(8, 2, 5, 3, 1, 8, 4, 2), texts(6, 2, 4, 3)])
    ids, mask = example
    scope = {"torch": torch, "F": torch.nn.functional, "ids": ids, "mask": mask, "self": encoder("x")[1]}
    scope |= {"x": torch.randn(*ids.shape, 8), "weights": mask.unsqueeze(-1).float()}
    count = chance.randint(2, 6)
    while len(steps) < count:
        axes = {name: chance.randint(-3, 2) for name in "ab"}
        step = chance.choice(STEPS).format(**axes, n=chance.randint(-1, 2), m=chance.choice(MASKS))
        with contextlib.suppress(RuntimeError, IndexError):
            if 1 < (x := eval(step, scope)).numel() < 10_000:
                scope["x"] = x
                steps.append(f"x = {step}")
    return "; ".join([*steps, "x"]), example


@pytest.mark.usefixtures("small_groups")
@pytest.mark.parametrize("seed", range(int(os.environ.get("BATCH_SEEDS", 40))))
def test_a_random_program_gives_what_it_gave(seed):
    ending, example = draw(seed)
    print(ending)
    scripted, model = encoder(ending)
    result, _ = in_float(scripted, [example], TARGETS[seed % len(TARGETS)])
    assert_same(result, model, [example, *odd_texts()])
