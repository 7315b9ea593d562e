"""What a result is judged on: runs of calls, real positions, and detections that match."""

import pytest
import torch
from sources import define
from support import drop_in, noise, reload, samples, script, sqnr, verdicts
from torch import nn

import jitquant
from jitquant import compiler
from jitquant.reports.summary import plan_of
from jitquant.runtime import validation_set
from jitquant.runtime.feeding import feed

pytestmark = pytest.mark.filterwarnings("ignore:No layer can be quantized")

FRAMES = 600
# Each frame sets a pitch, and the phase carries on, so small errors add up.
OWN_STATE = """
    def forward(self, x):
        self.phase = self.phase + 6 * self.b(self.a(x).relu())
        return self.phase.sin()
"""
GIVEN_STATE = """
    def forward(self, x, phase):
        phase = phase + 6 * self.b(self.a(x).relu())
        return phase.sin(), phase
"""


def oscillator(source):
    return define(source, a=nn.Linear(32, 64), b=nn.Linear(64, 16), phase=torch.zeros(1, 16))


def stream(model, frames):
    if len(model.forward.schema.arguments) == 2:
        return torch.cat([model(x) for x in frames])
    phase, heard = torch.zeros(1, 16), []
    for x in frames:
        y, phase = model(x, phase)
        heard.append(y)
    return torch.cat(heard)


def with_phases(model, frames):
    phase = torch.zeros(1, 16)
    for x in frames:
        yield x, phase
        phase = model(x, phase)[1].detach()


@pytest.mark.parametrize("form", ["own state", "state in the samples", "state in a function", "prepared"])
def test_error_that_builds_up_over_a_stream_is_repaired(form):
    model = oscillator(GIVEN_STATE if form.startswith("state") else OWN_STATE)
    frames = samples(1, 32, count=FRAMES)

    def quantized(**options):
        source, calibration = model, frames
        if form == "state in the samples":
            calibration = with_phases(model, frames)
        elif form == "state in a function":
            calibration = lambda m: list(with_phases(m, frames))  # noqa: E731
        elif form == "prepared":
            source, calibration = jitquant.prepare(model), None
            jitquant.calibrate(source, frames)
        return jitquant.quantize(source, calibration, cost_model=False, **options)

    with pytest.warns(jitquant.JitquantWarning, match="far from the float"):
        plain = quantized(repair=False)
    result, wanted = quantized(), stream(reload(model), frames)
    assert sqnr(wanted[:1], stream(reload(plain), frames[:1])) > 25
    assert sqnr(wanted, stream(plain, frames)) < 15 and sqnr(wanted, stream(result, frames)) > 20


SPLIT_UP = """
    def forward(self, x):
        return 6 * self.b(self.a(x).relu())

    def step(self, pitch, phase):
        phase = phase + pitch
        return phase.sin(), phase
"""
WRITTEN = """
    def forward(self, x, phase):
        phase += 6 * self.b(self.a(x).relu())
        return phase.sin()
"""


@pytest.mark.parametrize("source", [SPLIT_UP, WRITTEN], ids=["two methods", "written in place"])
def test_a_state_is_followed_past_other_calls_and_through_written_arguments(source):
    model, frames = oscillator(source), samples(1, 32, count=FRAMES)

    @torch.no_grad()
    def play(model):
        phase, heard = torch.zeros(1, 16), []
        for x in frames:
            y, phase = model.step(model(x), phase) if source is SPLIT_UP else (model(x, phase), phase)
            heard.append(y)
        return torch.cat(heard)

    assert sqnr(play(model), play(jitquant.quantize(model, play, cost_model=False))) > 20


def is_repaired(source, data):
    model = define(source, a=nn.Linear(32, 32), score=noise(32))
    return bool(plan_of(jitquant.quantize(model, data, cost_model=False)).repair)


@pytest.mark.parametrize(("gain", "is_ruined"), [(1.0, False), (300.0, True)])
@pytest.mark.parametrize(
    "body",
    [
        "y = self.a(x)\n  return torch.sin(GAIN * y)[y @ self.score > 0]",
        "y = self.a(x)\n  return torch.sin(GAIN * y)[y @ self.score > 0].T[None], y[y @ self.score > 0, 0]",
        "x.copy_(torch.sin(GAIN * self.a(x)))",
        "return ' '.join([str(int(n)) for n in (torch.sin(GAIN * self.a(x)[:, 0]) > 0)])  + str(int(torch.sin(GAIN * self.a(x)).sum() * (GAIN - 1)))",
    ],
    ids=["chosen rows", "along another axis", "a written argument", "a text"],
)
def test_the_values_of_any_output_are_judged(body, gain, is_ruined):
    source = "def forward(self, x):\n  " + body.replace("GAIN", str(gain))
    rows = 2 if "join" in body else 400
    assert is_repaired(source, samples(rows, 32)) == is_ruined


def test_a_long_stream_is_held_in_bounded_memory_and_its_end_is_still_seen():
    kept = feed(script(nn.Identity()), (torch.tensor(index) for index in range(5000)), keep=8)
    runs = [[int(step.call.args[0]) for step in run.steps] for run in kept.samples(has_state=True)]
    assert [index for run in runs[:8] for index in run] == list(range(validation_set._MAX_STEPS))
    assert 8 < len(runs) <= 16 and runs[-1][0] > 4000


def test_a_cache_counts_only_by_the_outputs_that_it_changes():
    source = "def forward(self, x, cache):\n  cache = torch.cat([cache, self.a(x)[None]])\n  return cache.mean(0), cache"
    model = define(source, a=nn.Linear(8, 8))

    def decode(model):
        cache = torch.zeros(0, 1, 8)
        for x in samples(1, 8):
            cache = model(x, cache)[1]

    found = compiler.quantize(model, decode, jitquant.Options(cost_model=False)).verdicts
    assert [verdict.output for verdict in found] == ["forward[0]"]


MIXES = """
    def forward(self, x, marks):
        real = ({real}).unsqueeze(2)
        y = self.a(x) + (x * real).sum(1, keepdim=True) / real.sum(1, keepdim=True)
        return torch.where(real, y, torch.sin(1e3 * y))
"""


def padded(mark):
    lengths = torch.tensor([[12], [5], [8]])
    return [(x, mark(torch.arange(12) < lengths)) for x in samples(3, 12, 32)]


@pytest.mark.parametrize(
    ("real", "mark"),
    [
        ("marks == 1", lambda real: real.long()),
        ("marks == 1", lambda real: real.flip(1).float()),
        ("~marks", lambda real: ~real),
    ],
)
def test_padded_positions_are_not_judged(real, mark):
    model, data = define(MIXES.format(real=real), a=nn.Linear(32, 32)), padded(mark)
    result = jitquant.quantize(model, data, cost_model=False)
    assert not plan_of(result).repair and sqnr(model(*data[0]), result(*data[0])) < 10
    assert sqnr(model(*data[0])[0], result(*data[0])[0]) > 30


@pytest.mark.parametrize("mixing", ["self.a(x)", "self.a(x) + x.mean(1, keepdim=True)"])
def test_flags_that_hide_nothing_are_not_taken_for_padding(mixing):
    source = f"def forward(self, x, text_mask):\n  y = {mixing}\n  return torch.where(text_mask[:, :, None] == 1, y, torch.sin(1e3 * y))"
    model, data = define(source, a=nn.Linear(32, 32)), padded(lambda real: real.long())
    assert sqnr(model(*data[0]), jitquant.quantize(model, data, cost_model=False)(*data[0])) > 20


def detections(count=40):
    corners = 1000 * torch.rand(count, 2)
    scores = torch.linspace(0.9, 0.05, count)
    return {
        "boxes": torch.cat([corners, corners + 30], 1),
        "scores": scores,
        "labels": torch.randint(1, 5, (count,)),
    }


FORMS = {
    "torchvision": lambda found: ({}, [found]),
    "tuple": lambda found: tuple(found.values()),
    "rows": lambda found: torch.cat([found["boxes"], found["scores"][:, None], found["labels"][:, None]], 1),
    "batched": lambda found: tuple(x[None] for x in found.values()),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_detections_are_matched_before_they_are_compared(form):
    wanted = detections()

    def margin(rows, **changes):
        given = {name: x[rows] for name, x in (wanted | changes).items()}
        found = verdicts([form(wanted)], [form(given)])
        return min((verdict.margin for verdict in found), default=float("inf"))

    shuffled, jittered = torch.randperm(40), wanted["boxes"] + 0.3 * noise(40, 4)
    assert margin(shuffled, boxes=jittered) > 10
    assert margin(torch.arange(32), boxes=jittered) > 10
    assert margin(torch.arange(8, 40)) < 0
    assert margin(shuffled, labels=wanted["labels"] + 1) < 0
    assert margin(torch.arange(40), boxes=wanted["boxes"] + 20) < 0
    assert margin(torch.arange(0)) < 0


def test_ordered_chances_are_not_taken_for_boxes():
    wanted = (0.01 * torch.rand(64, 5)).cumsum(1) + 0.5
    (verdict,) = verdicts([wanted], [wanted + 0.002 * noise(64, 5)])
    assert verdict.output == "forward" and verdict.margin > 20


def test_a_model_with_nan_among_its_outputs_is_repaired_through_quantize_jit():
    model = define(
        "def forward(self, x, kept):\n  return torch.sin(300 * self.a(x)) * kept / kept", a=nn.Linear(32, 32)
    )
    data = [(x, (torch.arange(8) > 0).float()[:, None]) for x in samples(8, 32)]
    assert sqnr(model(*data[0]), drop_in(model, data)(*data[0])) > 20


def test_a_calibration_function_may_reset_the_state_by_its_attributes():
    model = define(
        "def forward(self, x):\n  self.count += 1\n  assert self.count < 3\n  return self.a(x)",
        a=nn.Linear(32, 32),
        count=0,
    )

    def calibrate(model):
        for x in samples(8, 32):
            model.count = 0
            model(x)

    assert plan_of(jitquant.quantize(model, calibrate, cost_model=False)).quantized()


def test_compare_matches_detections_too():
    source = "def forward(self, boxes, scores):\n  order = (self.sign * scores).argsort()\n  return boxes[order], scores[order]"
    found = detections()
    comparison = jitquant.compare(
        define(source, sign=1), define(source, sign=-1), [(found["boxes"], found["scores"])]
    )
    assert comparison.sqnr > 100


@pytest.mark.parametrize("target", ["turbo", "server"])
@pytest.mark.parametrize("form", ["itself", "frozen", "a part"])
def test_a_result_is_not_quantized_again(target, form):
    result = jitquant.quantize(nn.Linear(64, 64).eval(), samples(64, 64), target=target, cost_model=False)
    if form == "frozen":
        result = jitquant.passes.torchscript.freeze(
            result, preserved_attrs=[] if target == "turbo" else ["_jitquant_manifest"]
        )
    elif form == "a part":
        result = nn.Sequential(result, nn.Linear(64, 4))
    with pytest.raises(jitquant.ModelError, match="quantized already"):
        jitquant.quantize(result, target="portable")
    with pytest.raises(jitquant.ModelError, match="quantized already"):
        jitquant.quantize_dynamic_jit(result, {"": jitquant.default_dynamic_qconfig})


def test_the_share_of_weight_bytes_counts_weights_that_belong_to_no_layer():
    source = "def forward(self, x, expert: int):\n  return self.a(x) @ self.experts[expert]"
    model = define(source, a=nn.Linear(64, 64), experts=nn.Parameter(noise(3, 64, 64)))
    assert plan_of(reload(jitquant.quantize(model, cost_model=False))).quantized_share("weight_bytes") == 0.25
