"""A large model's float weights stay in a file, and its result is the same."""

import gc
import tempfile
import weakref

import pytest
import tiny_pretrained as tiny
import torch

import jitquant
from jitquant import hf
from jitquant.cli import main
from jitquant.driver import phases
from jitquant.hf import generation
from jitquant.passes import torchscript
from jitquant.passes.bridge import scratch_weights

pytestmark = pytest.mark.usefixtures("kernel_library")

IDS = torch.tensor([[8, 10, 13, 16, 9, 19]])


@pytest.fixture
def folder(tmp_path):
    tiny.save(tiny.llama, tmp_path)
    return tmp_path


@pytest.mark.filterwarnings("ignore:The quantized model's outputs are far")
@pytest.mark.parametrize("options", [{"min_sqnr": 36}, {"weight_bits": 4}, {"debug": True}])
def test_the_result_does_not_depend_on_where_the_weights_are(folder, monkeypatch, options):
    def logits():
        texts = tiny.sentences(4)
        return jitquant.quantize_pretrained(folder, texts, target="turbo", cost_model=False, **options)(
            IDS
        ).logits

    expected = logits()
    monkeypatch.setattr(scratch_weights, "LARGE", 1)
    torch.testing.assert_close(logits(), expected)


def test_neighbours_in_the_file_are_joined_without_a_copy(folder, monkeypatch):
    monkeypatch.setattr(scratch_weights, "LARGE", 1)
    gc.collect()
    model, maps = hf.load(folder).model, len(scratch_weights._MAPS)
    before = [x.clone() for x in model.parameters()]
    scratch_weights.move_to_file(model)
    scratch_weights.page_out()
    assert all(map(torch.equal, before, model.parameters()))
    attention = model.model.layers[0].self_attn
    weights = [each.weight for each in (attention.q_proj, attention.k_proj, attention.v_proj)]
    for parts, is_view in ((weights, True), (weights[::2], False)):
        joined = scratch_weights.joined(parts)
        assert torch.equal(joined, torch.cat(parts)) and (joined.data_ptr() == parts[0].data_ptr()) == is_view
    del model, attention, weights, parts, joined
    gc.collect()
    assert len(scratch_weights._MAPS) == maps


def test_without_room_for_the_file_the_weights_stay_in_memory(folder, monkeypatch):
    model = hf.load(folder).model
    monkeypatch.setattr(scratch_weights, "LARGE", 1)
    monkeypatch.setattr(tempfile, "tempdir", str(folder / "missing"))
    addresses = [x.data_ptr() for x in model.parameters()]
    scratch_weights.move_to_file(model)
    assert [x.data_ptr() for x in model.parameters()] == addresses


def test_a_stand_in_is_saved_without_a_copy_in_memory(folder, monkeypatch):
    model = jitquant.quantize_pretrained(folder)
    monkeypatch.delattr(torch.jit.RecursiveScriptModule, "save_to_buffer")
    model.save(folder / "model.pt")
    assert torch.equal(jitquant.load_pretrained(folder / "model.pt")(IDS).logits, model(IDS).logits)


@pytest.mark.parametrize("is_command", [False, True])
def test_only_one_copy_of_a_large_result_is_in_memory_at_a_time(folder, monkeypatch, is_command):
    results, alive = weakref.WeakSet(), []

    def watched(make):
        def call(*args):
            alive.append(len(results))
            results.add(module := make(*args))
            return module

        return call

    monkeypatch.setattr(scratch_weights, "LARGE", 1)
    for owner, name in ((phases, "finish"), (torchscript, "load"), (generation, "generator_for")):
        monkeypatch.setattr(owner, name, watched(getattr(owner, name)))
    (folder / "texts.txt").write_text("\n".join(tiny.sentences(4)))
    gc.disable()
    try:
        if is_command:
            given = f"{folder} --hf --calibration {folder}/texts.txt --min-sqnr 40 -o {folder}/model.pt"
            assert main(f"quantize {given} --target turbo --no-cost-model".split()) == 0
        else:
            jitquant.quantize_pretrained(
                folder, folder / "texts.txt", target="turbo", cost_model=False, min_sqnr=40
            )
    finally:
        gc.enable()
    # The generator shares the weights of the result that it is made from.
    assert len(alive) > 5 and sum(alive) == 1
