"""Random programs with branches, loops, views, writes, sharing and containers.

Run it long with ``pytest tests/programs/test_random.py --hypothesis-profile long``.
"""

import pytest
import torch
from hypothesis import assume, given, note, settings
from hypothesis import strategies as st
from sources import TARGETS, define, faults
from support import batch_norm, noise, reload
from torch import nn

from jitquant import Rule, api, passes, stages
from jitquant.calibration import Call
from jitquant.checks import output_error
from jitquant.passes.targets.packing import using_engine

SHAPE = (2, 4, 4, 4)
NAMES = ("p", "q", "r")

# Each keeps the shape, so that any of them may follow any other. {0} and {1} are variables.
EXPRESSIONS = """
    self.conv({0}) | self.conv({0}) | self.depthwise({0}) | self.linear({0}) | self.linear({0})
    self.norm(self.conv({0})) | self.norm({0}) | torch.relu(self.conv({0})) | torch.relu(self.conv({0}) + {1})
    F.avg_pool2d(self.up({0}), 2) | F.conv2d({0}, self.conv.weight, None, 1, "same") | {0} @ self.linear.weight
    {0} + {1} | {0} * torch.sigmoid({1}) | {0} - {1} | {0} + 0.5 | {0} * -0.5 | {0} + {1}.mean([2, 3], True)
    torch.relu({0}) | F.relu6({0}) | F.hardswish({0}) | F.silu({0}) | torch.tanh({0}) | torch.sin({0})
    F.max_pool2d({0}, 3, 1, 1) | F.layer_norm({0}, [4, 4, 4]) | F.dropout({0}, 0.5, False)
    {0} | {0}.clone() | {0}.contiguous() | {0}.detach() | {0}.transpose(2, 3) | {0}.permute(0, 2, 3, 1)
    {0}.flatten(1).view(-1, 4, 4, 4) | {0}.reshape(-1, 4).reshape(-1, 4, 4, 4) | {0}.view(-1).view(-1, 4, 4, 4)
    torch.cat([{0}, {1}], 1)[:, ::2] | torch.cat([{0}[:, :2], {1}[:, 2:]], 1) | torch.stack([{0}, {1}])[1]
    torch.cat([{0}, {1}]).chunk(2)[1] | ({0}, {1})[1] | [{0}, {1}][0] | {{"key": {0}}}["key"]
    kept[-1] | kept[0] | torch.stack(kept).mean(0) | self.memory | torch.ones([2, 4, 4, 4])
    torch.jit.wait(torch.jit.fork(self.conv, {0}))
"""
EFFECTS = """
    {0}.relu_() | {0}.mul_(-0.5) | {0}.add_(self.conv({1})) | {0} += self.linear({1}) | F.hardtanh_({0})
    {0}[:, 1].neg_() | {0}[0] = torch.sin({1}[1]) | {0}.transpose(1, 2)[:, :2].zero_() | {0}.flatten(1).mul_(0.5)
    {0}.masked_fill_(flags, 0.25) | kept.append({0}) | kept[0] = {0} | kept[-1].neg_() | {0}, {1} = {1}, {0}
    self.memory = {0} | self.memory.copy_({0} * 0.5)
"""
# No test depends on a quantized value, so float and quantized runs take the same way.
HEADERS = (
    "if flag:",
    "if not flag:",
    "if len(kept) > 1:",
    "for _ in range(2):",
    "for _ in range(int(flag)):",
)


def lines(text, prefix=""):
    templates = [part.strip() for line in text.strip().splitlines() for part in line.split("|")]
    names = st.sampled_from(NAMES)
    return st.builds(
        lambda t, *used: [(prefix + t).format(*used)], st.sampled_from(templates), names, names, names
    )


def blocks(statements, most):
    return st.lists(statements, min_size=1, max_size=most).map(
        lambda parts: [s for part in parts for s in part]
    )


def indented(block):
    return [f"  {line}" for line in block]


def nested(statements):
    block = blocks(statements, 3).map(indented)
    single = st.builds(lambda header, body: [header, *body], st.sampled_from(HEADERS), block)
    return single | st.builds(lambda then, other: ["if flag:", *then, "else:", *other], block, block)


ASSIGNMENT = lines(EXPRESSIONS, "{2} = ")
SIMPLE = st.sampled_from([ASSIGNMENT, ASSIGNMENT, lines(EFFECTS)]).flatmap(lambda strategy: strategy)
STATEMENT = st.sampled_from([SIMPLE, SIMPLE, SIMPLE, nested(SIMPLE), nested(SIMPLE | nested(SIMPLE))])
BODIES = st.lists(STATEMENT.flatmap(lambda strategy: strategy), min_size=4, max_size=12)
RESULTS = st.sampled_from(["[p, q, r]", "[r]", "[self.conv(p), q]", "kept + [p]"])


@st.composite
def sources(draw):
    start = [draw(st.sampled_from(["pass", "assert x.dim() == 4"]))]
    start += ["p = self.conv(x)", "q = torch.relu(self.depthwise(p))", "r = x", "kept = [self.linear(x)]"]
    body = [*start, *(line for part in draw(BODIES) for line in part), f"return {draw(RESULTS)}"]
    return "\n".join(["def forward(self, x, flags, flag: bool):", *indented(body)])


def build(source):
    """The model, calls that take both ways through it, and what they give. Some programs raise."""
    note(source)
    torch.manual_seed(0)
    model = define(
        source,
        conv=nn.Conv2d(4, 4, 3, padding=1),
        depthwise=nn.Conv2d(4, 4, 3, padding=1, groups=4),
        up=nn.ConvTranspose2d(4, 4, 2, 2),
        linear=nn.Linear(4, 4),
        norm=batch_norm(nn.BatchNorm2d, 4),
        memory=noise(*SHAPE),
    )
    calls = [Call("forward", (noise(*SHAPE), noise(*SHAPE) > 1, flag), {}) for flag in (True, False, True)]
    try:
        return model, calls, play(reload(model), calls)
    except RuntimeError:
        assume(False)


def play(model, calls):
    """Each call's results, and its first argument afterwards. Torch's optimizer can miss a write."""
    records = []
    with torch.no_grad(), torch.jit.optimized_execution(False):
        for call in map(Call.copy, calls):
            records.append([x.clone() for x in (*model(*call.args), call.args[0])])
    return records


@given(sources())
def test_float_passes_keep_the_results(source):
    model, calls, expected = build(source)
    simplified = reload(stages.simplify(model).to_module())
    torch.testing.assert_close(play(simplified, calls), expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("target", TARGETS)
@settings(max_examples=settings().max_examples // 4)
@given(sources(), st.sampled_from(["auto", "static"]), st.booleans())
def test_lowering_matches_the_reference_graph(target, source, scheme, quantized_dtypes):
    model, calls, expected = build(source)
    options = {"config": [Rule(scheme)], "quantized_dtypes": quantized_dtypes or target != "server"}
    planned, _ = api.planned(model, [call.args for call in calls], target=target, cost_model=False, **options)
    assume(planned.plan.quantized())
    assert not faults(planned, calls)

    unrounded = planned.copy()
    passes.run(unrounded, ["preserve_layout"])
    torch.testing.assert_close(play(unrounded.to_module(), calls), expected, rtol=1e-3, atol=1e-3)

    # Rounding adds up along a program, so only a gross error in any one result can be ruled out.
    with using_engine(planned.target.engine):
        actual = play(reload(stages.finish(planned.copy())), calls)
    for wanted, given_ in zip(expected, actual, strict=True):
        for want, got in zip(wanted, given_, strict=True):
            assert output_error(want, got).sqnr > 10 or (want - got).abs().max() < 0.1
