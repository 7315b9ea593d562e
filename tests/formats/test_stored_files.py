"""Files in each format that a release wrote. They are never regenerated: a new format adds new ones."""

import io
import json
import lzma
import pickle
from pathlib import Path

import pytest
import torch
from formats.custom_layers import CLASSES
from support import feed, needs_engine, reload, saved, sqnr

import jitquant
from jitquant.passes import torchscript
from jitquant.passes.calibration.observe import read_observers
from jitquant.reports.summary import plan_of
from jitquant.testing import assert_sqnr

HERE = Path(__file__).parent
SAMPLES = [torch.linspace(-1, 1, 64).roll(7 * index).view(2, 2, 4, 4) for index in range(8)]


def assert_is_quantized(result):
    assert {"0:conv2d", "3:linear"} <= {decision.name for decision in plan_of(result).quantized()}
    assert_sqnr(torchscript.load(HERE / "float.pt")(SAMPLES[0]), result(SAMPLES[0]), 25)


def test_a_prepared_model_of_format_1_converts_resumes_and_merges():
    prepared = torchscript.load(HERE / "prepared.1.pt")
    assert_is_quantized(jitquant.quantize(prepared, cost_model=False))
    jitquant.calibrate(prepared, SAMPLES)
    jitquant.merge_calibration(prepared, torchscript.load(HERE / "prepared.1.pt"))
    assert_is_quantized(jitquant.quantize(prepared, cost_model=False))


@pytest.mark.parametrize("name", ["quantized.1.pt", "quantized.2.pt"])
def test_a_stored_result_explains_itself(name):
    result = torchscript.load(HERE / name)
    assert_is_quantized(result)
    assert "quantized::conv2d_relu" in str(jitquant.explain(result))


def test_a_prepared_model_of_format_2_converts_and_merges_with_one_of_format_1():
    prepared = torchscript.load(HERE / "prepared.2.pt")
    assert json.loads(prepared._jitquant_manifest)["format"] == 2
    assert_is_quantized(jitquant.quantize(prepared, cost_model=False))
    jitquant.merge_calibration(prepared, torchscript.load(HERE / "prepared.1.pt"))
    assert_is_quantized(jitquant.quantize(prepared, cost_model=False))


def test_a_result_for_version_1_of_the_kernel_library_gives_what_it_gave():
    result = jitquant.load(HERE / "turbo.1.pt")
    assert "jitquant_turbo::convolution" in str(jitquant.explain(result))
    expected = torch.tensor([[-0.3216, -0.3801, 0.0184], [-0.2715, -0.2426, 0.0023]])
    torch.testing.assert_close(result(SAMPLES[0]), expected, rtol=0, atol=1e-4)


def test_a_frozen_result_with_packs_of_layout_1_gives_what_its_source_gives():
    source, frozen = (jitquant.load(HERE / name) for name in ("turbo.1.pt", "turbo.frozen.1.pt"))
    assert torch.equal(frozen(SAMPLES[0]), source(SAMPLES[0]))


def test_a_recipe_of_format_1_replays():
    result = jitquant.quantize(HERE / "float.pt", SAMPLES, config=HERE / "recipe.1.json", target="portable")
    assert_is_quantized(result)
    assert plan_of(result).decisions["3:linear"].precision.is_per_row


def test_a_shard_of_format_1_merges_with_a_new_one():
    for order in (1, -1):
        shards = [torchscript.load(HERE / "prepared.1.pt"), jitquant.prepare(HERE / "float.pt")]
        jitquant.calibrate(shards[1], SAMPLES)
        jitquant.merge_calibration(*shards[::order])
        assert_is_quantized(jitquant.quantize(shards[::order][0], cost_model=False))


@needs_engine("x86")
def test_a_prepared_model_of_format_1_with_a_custom_module_converts():
    prepared = torchscript.load(HERE / "prepared-custom.1.pt")
    result = jitquant.convert_jit(prepared, custom_modules=CLASSES)
    assert "Quantized" in [module.original_name for module in result.modules()]
    assert_sqnr(prepared(SAMPLES[0]), result(SAMPLES[0]), 25)


def test_a_pickled_qconfig_of_the_first_release_loads():
    qconfig = pickle.loads((HERE / "qconfig.1.pickle").read_bytes())
    assert qconfig.activation().reduce_range
    assert_is_quantized(
        jitquant.quantize_jit(torchscript.load(HERE / "float.pt"), {"": qconfig}, feed, [SAMPLES])
    )


def test_whole_gram_matrices_merge_with_those_that_are_shared_and_in_blocks():
    """The stored model has two layers of 800 inputs on one tensor, and a third after them."""
    stored = torchscript.load(io.BytesIO(lzma.decompress((HERE / "prepared-wide.1.pt.xz").read_bytes())))
    model, rows = torchscript.load(HERE / "float-wide.pt"), torch.randn(900, 800)
    old = read_observers(stored).statistics.grams
    for is_calibrated in (False, True):
        fresh = jitquant.prepare(model, effort="high")
        if is_calibrated:
            fresh(rows)
        jitquant.merge_calibration(fresh, stored)
        fresh(rows)
        new = read_observers(fresh).statistics.grams
        assert [x.blocks[0].shape for x in new.values()] == [x.blocks[0].shape for x in old.values()]
        added = new["a:linear"].blocks[0] - old["a:linear"].blocks[0]
        assert added.trace() == pytest.approx(900 * (1 + is_calibrated), rel=1e-3)
        assert sqnr(model(rows), jitquant.quantize(fresh, cost_model=False)(rows)) > 30


def test_a_prepared_model_with_sampled_rows_converts_and_merges_into_one_without():
    stored = torchscript.load(HERE / "prepared-rows.1.pt")
    assert_is_quantized(jitquant.quantize(stored, cost_model=False, effort="high"))
    fresh = jitquant.prepare(HERE / "float.pt", effort="high")
    jitquant.merge_calibration(fresh, stored)
    old, new = (read_observers(model).statistics for model in (stored, reload(fresh)))
    torch.testing.assert_close(*({name: x.blocks for name, x in each.grams.items()} for each in (new, old)))
    torch.testing.assert_close(*([vars(p) for _, p in sorted(e.channel_stats.items())] for e in (new, old)))
    hashed = next(x for name, x in stored.state_dict().items() if name.endswith("sampler.hashed_rows"))
    patch = hashed[0, 1:].numpy().tobytes()
    assert patch in saved(stored) and patch not in saved(fresh)
    jitquant.calibrate(fresh, SAMPLES)
    other = reload(stored)
    jitquant.calibrate(other, [2 * x for x in SAMPLES])
    jitquant.merge_calibration(stored, fresh, other)
    assert_is_quantized(jitquant.quantize(stored, cost_model=False, effort="high"))


@needs_engine("x86")
@pytest.mark.filterwarnings("ignore:.*traced")
def test_a_training_checkpoint_of_format_1_converts_and_loads_into_a_new_model():
    stored = torchscript.load(HERE / "trained.1.pt")
    fresh = jitquant.prepare_qat_jit(
        torchscript.load(HERE / "float.pt"), {"": jitquant.get_default_qat_qconfig()}
    )
    fresh.load_state_dict(stored.state_dict())
    assert torch.equal(fresh(SAMPLES[1]), stored(SAMPLES[1]))
    assert_is_quantized(result := jitquant.convert_jit(stored))
    assert torch.equal(jitquant.convert_jit(fresh)(SAMPLES[0]), result(SAMPLES[0]))


def edited(name, edit):
    model = torchscript.load(HERE / name)
    content = json.loads(model._jitquant_manifest)
    edit(content)
    model._jitquant_manifest = json.dumps(content)
    return model


def test_shards_are_compared_by_what_their_manifests_mean():
    def respell(content):
        content["later"] = 1
        for request in content["requests"]:
            request["later"] = 1
            del request["per_row"], request["reason"]

    prepared = edited("prepared.1.pt", respell)
    jitquant.merge_calibration(prepared, torchscript.load(HERE / "prepared.1.pt"))
    assert_is_quantized(jitquant.quantize(prepared, cost_model=False))
    other = edited("prepared.1.pt", lambda content: content["requests"][0].update(scheme="dynamic"))
    with pytest.raises(jitquant.CalibrationError, match="different settings"):
        jitquant.merge_calibration(prepared, other)


def test_a_plan_may_have_unknown_columns_and_lack_optional_ones():
    def respell(content):
        columns = content["plan"]["columns"]
        columns[columns.index("rescaled")] = "later"

    assert plan_of(edited("quantized.1.pt", respell)) == plan_of(torchscript.load(HERE / "quantized.1.pt"))
