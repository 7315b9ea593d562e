import itertools
import random
import re
from dataclasses import replace

import pytest
from networks import cnn
from support import STATIC_INPUTS, script
from torch import nn

from jitquant import Explanation, Rule, explain
from jitquant.passes import torchscript
from jitquant.passes.quant.plan import Decision, Plan
from jitquant.reports.braces import patterns
from jitquant.reports.explanation import ExplainedOp
from jitquant.reports.summary import summarize
from jitquant.reports.text import call

PLAIN = {"target": "portable", "cost_model": False}
EASED = "repair eased it from static, where it made {} of the outputs' noise, for {} more time"


def expanded(pattern):
    """The names that a pattern stands for."""
    parts = re.split(r"[{}]", pattern)
    choices = [[part] if index % 2 == 0 else alternatives(part) for index, part in enumerate(parts)]
    return ["".join(choice) for choice in itertools.product(*choices)]


def alternatives(braces):
    found = []
    for choice in braces.split(","):
        first, _, last = choice.partition("..")
        found += map(str, range(int(first), int(last) + 1)) if last else [choice]
    return found


def headings(explanation):
    """Reads the folded text back, as the heading that each op stands under."""
    found = {}
    listing = str(explanation).partition("\n\n")[0]
    for line in re.sub(r"\n  (?! )", " ", listing).splitlines():
        if not line.startswith(" "):
            heading = line
            continue
        for pattern in line.strip().split("   "):
            found |= dict.fromkeys(expanded(pattern.partition(" + ")[0]), heading)
    return found


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(8), nn.Linear(8, 16), nn.Linear(16, 8)

    def forward(self, x):
        hidden = self.up(self.norm(x)).sin().transpose(0, 1).cos().transpose(0, 1)
        return x + self.down(hidden)


@pytest.fixture(scope="module")
def deep():
    return script(nn.Sequential(*(Block() for _ in range(12))))


@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_deep_model_fits_a_screen_and_shows_its_odd_layer(deep, is_frozen):
    odd = "linear#15" if is_frozen else "7.down:linear"
    explanation = explain(
        torchscript.freeze(deep) if is_frozen else deep,
        config=[Rule(None, name=odd)],
        **PLAIN | STATIC_INPUTS,
    )
    lines, shown = str(explanation).splitlines(), headings(explanation)
    assert len(lines) <= 12 and max(map(len, lines)) <= 100
    assert shown[odd] == "float, 1 op(s): the configuration leaves it in float"
    layers = [op for op in explanation.ops if op.kind in ("aten::linear", "aten::layer_norm")]
    assert shown.keys() == {op.name for op in layers}
    for op in layers:
        ending = op.kernel + op.reason + ("; rotated" if op.scheme == "dynamic" else "")
        assert shown[op.name].startswith(op.scheme) and shown[op.name].endswith(ending)
    assert f"{len(explanation.ops) - 36} of {len(explanation.ops)} ops. in_full()" in lines[-1]
    listed = [line.split()[0] for line in explanation.in_full().partition("\n\n")[0].splitlines()[1:]]
    assert listed == [op["name"] for op in explanation.to_json()["ops"]]


def test_a_small_model_is_listed_in_full():
    explanation = explain(cnn(), **PLAIN)
    assert str(explanation) == explanation.in_full()
    assert str(explanation).split()[:3] == ["op", "scheme", "kernel,"]


def op(name, **fields):
    path, _, kind = name.rpartition(":")
    plain = ExplainedOp(name, path, "forward", f"aten::{kind.partition('#')[0]}", "float", "", "", (), 0, 0)
    return replace(plain, **fields)


def among_plumbing(*ops):
    plumbing = [op(f"layers.{index}:view") for index in range(60)]
    return Explanation("server", False, None, None, ("some ops",), (*ops, *plumbing))


def test_each_difference_between_blocks_is_seen():
    usual = {"scheme": "dynamic", "kernel": "fast", "weight_bytes": 4}
    odd = {
        1: {"scheme": "static"},
        2: {"kernel": "slow"},
        3: {"rounding": "rotated"},
        4: {"reason": "calibration never ran it"},
        5: {"reason": EASED.format("12%", "under 0.1%")},
        6: {"reason": EASED.format("3.5%", "0.1%")},
        7: {"reason": EASED.format("9.0%", "2.0%")},
        8: {"reason": EASED.format("9.0%", "2.0%").replace("static", "float16")},
    }
    ops = [op(f"layers.{index}.up:linear", **usual | odd.get(index, {})) for index in range(12)]
    shown = headings(among_plumbing(*ops))
    assert [len(list(run)) for _, run in itertools.groupby(shown[op.name] for op in ops)] == [1] * 5 + [
        3,
        1,
        3,
    ]
    assert shown["layers.0.up:linear"] == "dynamic, 4 op(s): fast"
    assert shown["layers.6.up:linear"].endswith(EASED.format("3.5% to 12%", "under 0.1% to 2.0%"))


@pytest.mark.parametrize(("first", "second"), [("a.0:add", "a.1:add"), ("add", "add#1")])
def test_a_float_op_is_shown_if_its_twin_has_a_kernel(first, second):
    twins = op(first, scheme="static", kernel="quantized::add"), op(second, reason="why")
    assert headings(among_plumbing(*twins, op("a.0:mul"))).keys() == {first, second}


def test_layers_whose_weights_are_not_counted_are_shown():
    ops = [op("a:linear"), op("b:bilinear"), op("c:group_norm"), op("d:mine", kind="users::mine")]
    assert headings(among_plumbing(*ops)).keys() == {op.name for op in ops}


def test_merged_layers_are_not_called_float():
    ops = []
    for index in range(3):
        query = op(f"a.{index}.q:linear", scheme="dynamic", weight_bytes=4)
        part = op(
            f"a.{index}.k:linear", kind="aten::narrow", reason=f"it is computed as a part of {query.name}"
        )
        ops += [query, part]
    assert headings(among_plumbing(*ops))["a.1.k:linear"] == (
        "merged, 3 op(s): it is computed as a part of a.*.q:linear"
    )


def test_names_stay_text():
    explanation = among_plumbing(op("a\x1b[2J\n:linear", reason="b\x1b[2J\n"))
    text = str(replace(explanation, summary=("c\x1b[2J\n",)))
    assert "\x1b" not in text and all(f"{letter}\\x1b[2J\\n" in text for letter in "abc")


def test_patterns_give_exactly_the_names():
    draw = random.Random(0)
    every = expanded("{net,ema}.{0..40}.{conv1,conv2,fc01,fc001,é}.{0..2}:linear") + expanded(
        "linear#{1..300}"
    )
    for count in (1, 30, 300, len(every)):
        names = draw.sample(every, count)
        found = patterns(names, 70)
        assert sorted(name for pattern in found for name in expanded(pattern)) == sorted(names)
        assert max(map(len, found)) <= 70
    assert patterns(expanded("a.{0..4,6}.{up,down}:linear"), 70) == ["a.{0..4,6}.{up,down}:linear"]


def test_the_summary_stays_short():
    reasons = [EASED.format(f"{share}%", "1.0%") for share in range(10, 30)] + [*"aabcde"]
    layers = [
        Decision(f"l{n}", "aten::linear", "", "forward", reason=r, weight_bytes=4)
        for n, r in enumerate(reasons)
    ]
    plan = Plan("server", {layer.name: layer for layer in layers})
    lines = summarize(plan)
    assert lines[1] == "20 layer(s) stay in float: " + EASED.format("10% to 29%", "1.0%")
    assert [int(line.split()[0]) for line in lines[1:]] == [20, 2, 1, 1, 2]
    assert len(Explanation._of(plan, dry_run=False).to_json()["summary"]) == 1 + len(set(reasons))


def test_a_call_with_a_cache_counts_its_like_shapes():
    cache = [(1, 3, 6, 64), (1, 3, 6, 32)] * 30
    shown = call("forward", [(1, 1), (1, 1), *cache, ()])
    assert shown == "forward(1x1, 1x1, 30 of 1x3x6x64, 30 of 1x3x6x32, scalar)"
