"""The methods of a generator, around a float core."""

import io

import pytest
import tiny_pretrained as tiny
import torch
import transformers
from float_generators import generator_with, traced
from support import reload, sqnr
from torch.jit import mobile

from jitquant import ModelError, explain
from jitquant.hf import decoders, generation, inputs


@pytest.fixture(scope="module")
def parts():
    pretrained, core = traced(tiny.gpt2)
    return pretrained, core, generator_with(tiny.gpt2)[1]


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


def test_a_sequence_stops_at_its_end_token(generator):
    free = generator.generate(IDS, end_tokens=[])
    assert free.shape == (2, 6 + 32) and free[0, 6] != free[1, 6]
    assert generator.generate(IDS, end_tokens=free[:, 6].tolist()).shape == (2, 7)
    one_ends = generator.generate(IDS, max_new_tokens=2, end_tokens=[int(free[0, 6])])
    assert one_ends[:, 6:].tolist() == [[int(free[0, 6]), 0], free[1, 6:8].tolist()]
    assert torch.equal(generator.generate(IDS, max_new_tokens=0), IDS)


@pytest.mark.parametrize("temperature, top_k", [(2.0, 0), (0.7, 3), (1.0, 1), (1e-30, 999)])
def test_sampling_follows_the_models_probabilities(parts, generator, temperature, top_k):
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
    with pytest.raises(torch.jit.Error, match="one or more sequences"):
        generator(IDS[:0])
    with pytest.raises(torch.jit.Error, match="between 0 and 1"):
        generator.generate(IDS, top_p=90.0)
    with pytest.raises(torch.jit.Error, match="no beam search"):
        generator.generate(IDS, num_beams=2)


def test_calibration_has_prompts_and_single_steps(parts, tmp_path):
    pretrained, core, _ = parts
    batches = inputs.read(pretrained, tiny.save_data(tmp_path)["input_ids"], [], 2)
    calls = list(generation.DecoderCalls(pretrained, core, batches))
    lengths = [(call["tokens"].size(1), call["cache"][1].size(2)) for call in calls]
    first, second = (batch["input_ids"].size(1) for batch in batches)
    assert lengths == [(first, 0), (1, first), (second, 0), (1, second)]


@pytest.mark.parametrize("family", [tiny.t5, tiny.whisper])
def test_the_encoders_method_holds_only_the_decoders_keys_and_values(family):
    _, core = traced(family)
    layers = [op.path for op in explain(core).ops if op.method == "begin" and op.kind == "aten::linear"]
    assert {path.rpartition(".")[2][0] for path in layers if "decoder" in path} == {"k", "v"}


def test_a_decoder_that_counts_padding_as_positions_is_refused(parts, monkeypatch):
    monkeypatch.setattr(decoders, "parameters_of", lambda model: ["input_ids"])
    with pytest.raises(ModelError, match="differ from those of one pass"):
        decoders.trace_decoder(parts[0])


def words(*shape):
    return torch.randint(8, tiny.VOCABULARY, shape, generator=torch.Generator().manual_seed(0))


def test_padding_uses_up_no_positions(generator):
    padded = torch.nn.functional.pad(IDS, (20, 50))
    new = generator.generate(padded, padded > 0, 43, end_tokens=[])[:, 76:]
    assert torch.equal(new, generator.generate(IDS, None, 43, end_tokens=[])[:, 6:]) and new.size(1) == 43


def test_passing_the_last_position_is_an_error(generator):
    logits, cache = generator.prompt(words(1, 48))
    for call in (
        lambda: generator.step(logits.argmax(1), cache),
        lambda: generator.generate(IDS, None, 44, end_tokens=[]),
        *(lambda f=f: f(words(1, 49)) for f in (generator, generator.prompt, generator.generate)),
    ):
        with pytest.raises(torch.jit.Error, match="has 48 positions"):
            call()


def test_a_sequence_that_has_ended_leaves_the_others_their_positions(generator):
    ids = words(2, 46)
    ids[1, :40] = 0
    end = int(generator.generate(ids[:1], None, 1)[0, -1])
    alone = generator.generate(ids[1:, 40:], None, 8, end_tokens=[end])[0, 6:]
    assert len(alone) > 3 and torch.equal(generator.generate(ids, None, 8, end_tokens=[end])[1, 46:], alone)


def test_an_encoders_input_of_the_wrong_length_is_an_error():
    whisper, bart = generator_with(tiny.whisper)[1], generator_with(tiny.bart)[1]
    for frames in (99, 101, 250):
        with pytest.raises(torch.jit.Error, match=f"hears 100 frames.* given {frames}"):
            whisper.generate(torch.zeros(1, 16, frames))
    with pytest.raises(torch.jit.Error, match="has 1024 positions, and it was given 1025"):
        bart.generate(words(1, 1025))


@pytest.mark.parametrize("beams", [1, 2])
def test_nan_gives_no_tokens(beams):
    with pytest.raises(torch.jit.Error, match="hold NaN"):
        generator_with(tiny.whisper, num_beams=beams)[1].generate(torch.full((1, 16, 100), torch.nan))


def decoder(name, **options):
    def family():
        sizes = tiny.TOKENS | tiny.LAYERS | tiny.LIVELY | {"num_hidden_layers": 2, "num_key_value_heads": 2}
        config = transformers.AutoConfig.for_model(name, **sizes | options)
        return transformers.AutoModelForCausalLM.from_config(config), tiny.tokenizer()

    return family


def rotary(name, kind, positions=16, **parameters):
    rope = {"rope_type": kind, "rope_theta": 100.0, **parameters}
    short = {"original_max_position_embeddings": 16} if name == "phi3" else {}
    return decoder(name, max_position_embeddings=positions, rope_parameters=rope, **short)


LONG = {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "original_max_position_embeddings": 16}
FAR_REACHING = {
    "rope": rotary("llama", "default"),
    "yarn": rotary("llama", "yarn", factor=4.0, original_max_position_embeddings=16),
    "dynamic": rotary("llama", "dynamic", factor=4.0),
    "longrope": rotary("phi3", "longrope", 64, **LONG),
    "longrope with old keys": rotary("llama", "longrope", 64, **LONG),
    "window": decoder("mistral", sliding_window=9),
    "window in some layers": decoder(
        "gemma3_text", head_dim=8, sliding_window=4, layer_types=["sliding_attention", "full_attention"]
    ),
}


@pytest.mark.parametrize("kind", ["dynamic", "longrope", "longrope with old keys"])
def test_the_longest_sequence_sets_the_rotary_frequencies_after_it_has_ended(kind):
    model, generator = generator_with(FAR_REACHING[kind], eos_token_id=None)
    ids = words(4, 20)
    ids[1:, :14] = 0
    end = int(model.generate(ids, max_new_tokens=1)[0, -1])
    expected = model.generate(ids, max_new_tokens=12, eos_token_id=end)
    assert generator.generate(ids, None, 12, end_tokens=[end]).tolist() == expected.tolist()


@pytest.mark.parametrize("kind", FAR_REACHING)
def test_long_sequences_have_the_tokens_of_transformers(kind):
    model, generator = generator_with(FAR_REACHING[kind], eos_token_id=None)
    for length in (24, 5, 16, 13):
        ids = words(3, length)
        ids[1, :3] = 0
        assert sqnr(model(ids[:1, :4]).logits, generator(ids[:1, :4])["logits"]) > 80
        assert sqnr(model(ids[:1]).logits, generator(ids[:1])["logits"]) > 80
        expected = model.generate(ids, max_new_tokens=12, output_logits=True, return_dict_in_generate=True)
        assert generator.generate(ids, None, 12).tolist() == expected.sequences.tolist()
        logits, cache = generator.prompt(ids)
        for token, wanted in zip(expected.sequences.T[length:], expected.logits, strict=True):
            assert sqnr(wanted, logits) > 70
            logits, cache = generator.step(token, cache)


@pytest.mark.parametrize("kind, lengths", [("window", [8] * 4), ("window in some layers", [3, 3, 21, 21])])
def test_the_cache_keeps_only_what_a_window_shows(kind, lengths):
    generator = generator_with(FAR_REACHING[kind])[1]
    _, cache = generator.step(IDS[:, 0], generator.prompt(words(2, 20))[1])
    assert [x.size(2) for x in cache[1:]] == lengths


class Masks(torch.utils._python_dispatch.TorchDispatchMode):
    """Notes whether each query of an attention sees a key."""

    def __init__(self):
        super().__init__()
        self.all_see = []

    def __torch_dispatch__(self, op, types, args, kwargs=None):
        if "scaled_dot_product" in op.name():
            self.all_see.append(bool(kwargs["attn_mask"].isfinite().any(-1).all()))
        return op(*args, **kwargs or {})


@pytest.mark.parametrize("family", [tiny.llama, tiny.bart])
def test_no_attention_row_is_fully_masked_as_old_torch_gives_nan_otherwise(family):
    generator, mask = generator_with(family)[1], torch.tensor([[0, 0, 1, 1, 1, 1], [0] * 6])
    with Masks() as masks:
        generator(IDS, mask)
    assert masks.all_see and all(masks.all_see)


EVERYTHING = {
    "num_beams": 3,
    "sequence_bias": [[[9, 10], 2.0]],
    "bad_words_ids": [[11]],
    "repetition_penalty": 1.2,
    "no_repeat_ngram_size": 2,
    "encoder_no_repeat_ngram_size": 3,
    "min_new_tokens": 3,
    "forced_eos_token_id": 2,
    "exponential_decay_length_penalty": (4, 1.2),
    "remove_invalid_values": True,
    "typical_p": 0.9,
    "eta_cutoff": 0.01,
    "top_p": 0.9,
    "min_p": 0.01,
}


def calls_of(generate, source):
    torch.manual_seed(0)
    return [generate(source, None, 8, temperature).tolist() for temperature in (0.0, 1.5)]


@pytest.mark.parametrize("settings", [{}, EVERYTHING], ids=["plain", "everything"])
@pytest.mark.parametrize("family", [tiny.llama, tiny.t5, tiny.whisper])
def test_the_default_dtype_and_the_lite_interpreter_change_no_token(family, settings):
    generator = generator_with(family, **settings)[1]
    source = torch.randn(2, 16, 100) if family is tiny.whisper else IDS
    expected = calls_of(generator.generate, source)
    lite = mobile._load_for_lite_interpreter(io.BytesIO(generator._save_to_buffer_for_lite_interpreter()))
    assert calls_of(lambda *args: lite.run_method("generate", *args), source) == expected
    torch.set_default_dtype(torch.float64)
    try:
        assert calls_of(reload(generator).generate, source) == expected
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_result_holds_the_core_once_and_only_the_code_that_its_model_needs():
    plain, beams = (generator_with(tiny.gpt2, **settings)[1] for settings in ({}, EVERYTHING))
    assert [name for name, _ in beams.named_children()] == ["core"]
    assert plain.generate.code.count(").forward(") == 1 and beams.generate.code.count(").forward(") == 2
    assert "unfold" in beams.generate.code and "unfold" not in plain.generate.code
