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
from jitquant.passes.quant.plan import MERGED, Decision, Plan
from jitquant.passes.quant.precision import Precision
from jitquant.passes.reasons import Reason
from jitquant.reports.braces import patterns
from jitquant.reports.summary import summarize
from jitquant.reports.text import call

PLAIN = {"target": "portable", "cost_model": False}
RAISED = "repair raised it from static, where it made {:.1%} of the outputs' noise, for {:.1%} more time"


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


def op(name, reason="", **fields):
    path, _, kind = name.rpartition(":")
    reason = Reason(reason) if isinstance(reason, str) else reason
    return replace(
        Decision(name, f"aten::{kind.partition('#')[0]}", path, "forward", reason=reason), **fields
    )


def among_views(*ops, **fields):
    views = [op(f"layers.{index}:view") for index in range(60)]
    return Explanation._of(Plan("server", {op.name: op for op in (*ops, *views)}, **fields), dry_run=False)


def test_each_difference_between_blocks_is_seen():
    usual = {"precision": Precision.PER_ROW, "kernel": "fast", "weight_bytes": 4}
    odd = {
        1: {"precision": Precision.STATIC},
        2: {"kernel": "slow"},
        3: {"precision": Precision.ROTATED},
        4: {"reason": "calibration never ran it"},
        5: {"reason": Reason(RAISED, (0.12, 0.0))},
        6: {"reason": Reason(RAISED, (0.035, 0.001))},
        7: {"reason": Reason(RAISED, (0.09, 0.02))},
        8: {"reason": Reason(RAISED.replace("static", "float16"), (0.09, 0.02))},
    }
    ops = [op(f"layers.{index}.up:linear", **usual | odd.get(index, {})) for index in range(12)]
    shown = headings(among_views(*ops))
    assert [len(list(run)) for _, run in itertools.groupby(shown[op.name] for op in ops)] == [1] * 5 + [
        3,
        1,
        3,
    ]
    assert shown["layers.0.up:linear"] == "dynamic, 4 op(s): fast"
    assert shown["layers.6.up:linear"].endswith(
        "3.5% to 12.0% of the outputs' noise, for 0.0% to 2.0% more time"
    )


@pytest.mark.parametrize(("first", "second"), [("a.0:add", "a.1:add"), ("add", "add#1")])
def test_a_float_op_is_shown_if_it_has_a_kernel_in_another_block(first, second):
    adds = op(first, precision=Precision.STATIC, kernel="quantized::add"), op(second, reason="why")
    assert headings(among_views(*adds, op("a.0:mul"))).keys() == {first, second}


def test_layers_whose_weights_are_not_counted_are_shown():
    ops = [op("a:linear"), op("b:bilinear"), op("c:group_norm"), op("d:mine", kind="users::mine")]
    assert headings(among_views(*ops)).keys() == {op.name for op in ops}


def test_merged_layers_are_not_called_float():
    ops = []
    for index in range(3):
        query = op(f"a.{index}.q:linear", precision=Precision.PER_ROW, weight_bytes=4)
        part = op(
            f"a.{index}.k:linear",
            kind="aten::narrow",
            reason=Reason(MERGED, op=query.name),
            merged_into=query.name,
        )
        ops += [query, part]
    assert headings(among_views(*ops))["a.1.k:linear"] == (
        "merged, 3 op(s): it is computed as a part of a.*.q:linear"
    )


def test_names_stay_text():
    explanation = among_views(
        op("a\x1b[2J\n:linear", reason=Reason.plain("{b\x1b[2J\n")), repair="c\x1b[2J\n"
    )
    text = str(explanation)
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
    reasons = [Reason(RAISED, (share / 100, 0.01)) for share in range(10, 30)] + [*map(Reason, "aabcde")]
    layers = [
        Decision(f"l{n}", "aten::linear", "", "forward", reason=r, weight_bytes=4)
        for n, r in enumerate(reasons)
    ]
    plan = Plan("server", {layer.name: layer for layer in layers})
    lines = summarize(plan)
    assert (
        lines[1].startswith("20 layer(s) stay in float")
        and "10.0% to 29.0% of" in lines[1]
        and "for 1.0% more" in lines[1]
    )
    assert [int(line.split()[0]) for line in lines[1:]] == [20, 2, 1, 1, 2]
    assert len(Explanation._of(plan, dry_run=False).to_json()["summary"]) == 1 + 6


def test_a_call_with_a_cache_counts_its_like_shapes():
    cache = [(1, 3, 6, 64), (1, 3, 6, 32)] * 30
    shown = call("forward", [(1, 1), (1, 1), *cache, ()])
    assert shown == "forward(1x1, 1x1, 30 of 1x3x6x64, 30 of 1x3x6x32, scalar)"
