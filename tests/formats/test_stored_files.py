"""Files in each format that a release wrote. They are never regenerated: a new format adds new ones."""

from pathlib import Path

import torch

import jitquant
from jitquant.reports.summary import plan_of
from jitquant.testing import assert_sqnr

HERE = Path(__file__).parent
SAMPLES = [torch.linspace(-1, 1, 64).roll(7 * index).view(2, 2, 4, 4) for index in range(8)]


def assert_is_quantized(result):
    assert {"0:conv2d", "3:linear"} <= {decision.name for decision in plan_of(result).quantized()}
    assert_sqnr(torch.jit.load(HERE / "float.pt")(SAMPLES[0]), result(SAMPLES[0]), 25)


def test_a_prepared_model_of_format_1_converts_resumes_and_merges():
    prepared = torch.jit.load(HERE / "prepared.1.pt")
    assert_is_quantized(jitquant.quantize(prepared, cost_model=False))
    jitquant.calibrate(prepared, SAMPLES)
    jitquant.merge_calibration(prepared, torch.jit.load(HERE / "prepared.1.pt"))
    assert_is_quantized(jitquant.quantize(prepared, cost_model=False))


def test_a_result_of_format_1_explains_itself():
    result = torch.jit.load(HERE / "quantized.1.pt")
    assert_is_quantized(result)
    assert "quantized::conv2d_relu" in str(jitquant.explain(result))


def test_a_recipe_of_format_1_replays():
    result = jitquant.quantize(HERE / "float.pt", SAMPLES, config=HERE / "recipe.1.json", target="portable")
    assert_is_quantized(result)
    assert plan_of(result).decisions["3:linear"].per_row


def test_a_shard_of_format_1_merges_with_a_new_one():
    for order in (1, -1):
        shards = [torch.jit.load(HERE / "prepared.1.pt"), jitquant.prepare(HERE / "float.pt")]
        jitquant.calibrate(shards[1], SAMPLES)
        jitquant.merge_calibration(*shards[::order])
        assert_is_quantized(jitquant.quantize(shards[::order][0], cost_model=False))
