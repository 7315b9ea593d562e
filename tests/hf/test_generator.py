"""The methods of a generator, around a float core."""

import pytest
import tiny_pretrained as tiny
import torch
from support import reload, sqnr

from jitquant import JitquantWarning, ModelError, explain, hf
from jitquant.hf import decoders, generation, inputs


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpt2")
    tiny.save(tiny.gpt2, folder)
    pretrained = hf.load(str(folder))
    core = decoders.trace_decoder(pretrained)
    return pretrained, core, reload(generation.generator_for(pretrained, core))


@pytest.fixture
def generator(parts):
    return parts[2]


IDS = torch.tensor([[8, 10, 13, 16, 9, 19], [20, 11, 25, 14, 22, 12]])


def test_a_prompt_and_its_steps_give_the_logits_of_one_pass(parts, generator):
    expected = parts[0].model(IDS).logits
    logits, cache = generator.prompt(IDS[:, :1])
    for position in range(1, 6):
        assert sqnr(expected[:, position - 1], logits) > 80
        logits, cache = generator.step(IDS[:, position], cache)
    assert sqnr(expected[:, -1], logits) > 80


@pytest.mark.parametrize("mask", [[1, 1, 1, 0, 0, 0], [0, 0, 0, 1, 1, 1]], ids=["right", "left"])
def test_padding_on_either_side_changes_no_token(generator, mask):
    masks = torch.tensor([[1] * 6, mask])
    together = generator.generate(IDS, masks, 10, end_tokens=[])
    alone = generator.generate(IDS[1, masks[1].bool()][None], max_new_tokens=10, end_tokens=[])
    assert torch.equal(together[:, :6], IDS) and torch.equal(together[1, 6:], alone[0, 3:])


def test_a_sequence_stops_at_its_end_token_or_at_the_last_position(generator):
    free = generator.generate(IDS, max_new_tokens=100, end_tokens=[])
    assert free.shape == (2, 48) and free[0, 6] != free[1, 6]
    assert generator.generate(IDS, end_tokens=free[:, 6].tolist()).shape == (2, 7)
    one_ends = generator.generate(IDS, max_new_tokens=2, end_tokens=[int(free[0, 6])])
    assert one_ends[:, 6:].tolist() == [[int(free[0, 6]), 0], free[1, 6:8].tolist()]
    assert torch.equal(generator.generate(IDS, max_new_tokens=0), IDS)


@pytest.mark.parametrize("temperature, top_k", [(2.0, 0), (0.7, 3), (1.0, 1), (1e-30, 999)])
def test_sampling_follows_the_models_chances(parts, generator, temperature, top_k):
    scores = parts[0].model(IDS[:1]).logits[0, -1].double() / temperature
    scores[scores.argsort(descending=True)[top_k or len(scores) :]] = -torch.inf
    drawn = generator.generate(IDS[:1].expand(2000, -1), None, 1, temperature, top_k)[:, -1]
    shares, chances = drawn.bincount(minlength=len(scores)) / len(drawn), scores.softmax(0)
    assert (shares - chances).abs().max() < 0.04 and not shares[chances == 0].any()


def test_bad_arguments(generator):
    with pytest.raises(torch.jit.Error, match="cannot be negative"):
        generator.generate(IDS, temperature=-1.0)
    with pytest.raises(torch.jit.Error, match="at least one token"):
        generator.generate(IDS[:, :0])
    with pytest.raises(torch.jit.Error, match="shape of the prompt"):
        generator.generate(IDS, torch.ones(2, 3))


def test_calibration_has_prompts_and_single_steps(parts, tmp_path):
    pretrained, core, _ = parts
    batches = inputs.read(pretrained, tiny.save_data(tmp_path)["input_ids"], [], 2)
    calls = list(generation.calls_for(pretrained, core, batches)["forward"])
    lengths = [(call["tokens"].size(1), call["cache"][1].size(2)) for call in calls]
    first, second = (batch["input_ids"].size(1) for batch in batches)
    assert lengths == [(first, 0), (1, first), (second, 0), (1, second)]


@pytest.mark.parametrize("family", [tiny.t5, tiny.whisper])
def test_the_encoders_method_holds_only_the_decoders_keys_and_values(family, tmp_path):
    tiny.save(family, tmp_path)
    core = decoders.trace_decoder(hf.load(str(tmp_path)))
    layers = [op.path for op in explain(core).ops if op.method == "begin" and op.kind == "aten::linear"]
    assert {path.rpartition(".")[2][0] for path in layers if "decoder" in path} == {"k", "v"}


def test_a_decoder_that_counts_padding_as_positions_is_refused(parts, monkeypatch):
    monkeypatch.setattr(decoders, "parameters_of", lambda model: ["input_ids"])
    with pytest.raises(ModelError, match="differ from those of one pass"):
        decoders.trace_decoder(parts[0])


@pytest.mark.parametrize("setting, value", [("num_beams", 4), ("bad_words_ids", [[8], [9, 10]])])
def test_a_setting_that_generate_does_not_follow_is_named(parts, monkeypatch, setting, value):
    pretrained, core, _ = parts
    monkeypatch.setattr(pretrained.model.generation_config, setting, value)
    with pytest.warns(JitquantWarning, match=f"asks for {setting}"):
        generation.generator_for(pretrained, core)


@pytest.mark.parametrize(
    "setting, value",
    [
        *(("no_repeat_ngram_size", size) for size in (1, 2, 3)),
        ("min_length", 12),
        ("min_new_tokens", 6),
        ("bad_words_ids", None),
    ],
)
def test_bans_in_the_generation_config_give_the_tokens_of_transformers(parts, monkeypatch, setting, value):
    pretrained, core, plain = parts
    free = plain.generate(IDS, max_new_tokens=20, end_tokens=[])
    config = pretrained.model.generation_config
    monkeypatch.setattr(config, setting, value or [[int(free[0, 6])], [int(free[1, 7])]])
    ends = free[:, 7].tolist() if setting.startswith("min") else [2]
    ruled = generation.generator_for(pretrained, core)

    actual = ruled.generate(IDS, max_new_tokens=20, end_tokens=ends)
    expected = pretrained.model.generate(IDS, max_new_tokens=20, eos_token_id=ends)
    assert actual.tolist() == expected.tolist() != plain.generate(IDS, None, 20, end_tokens=ends).tolist()

    masks = torch.tensor([[1] * 6, [0, 0, 0, 0, 0, 1]])
    padded = ruled.generate(IDS, masks, 20, end_tokens=[])
    assert torch.equal(padded[1, 5:], ruled.generate(IDS[1:, 5:], None, 20, end_tokens=[])[0])
