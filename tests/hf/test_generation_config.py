"""A result's generate against that of transformers, over generation configs."""

import random
import warnings

import pytest
import tiny_pretrained as tiny
import torch
import transformers
from float_generators import generator_with, pretrained_with

from jitquant import JitquantWarning, ModelError
from jitquant.hf import decoders, generation_config

WORDS = range(8, tiny.VOCABULARY)
# With several end tokens, sequences end often and at different lengths.
ENDS = [2, 12, 21]
PAIRS = [[a, b] for a in WORDS for b in WORDS]

GREEDY = {
    "sequence_bias": [[[9], 1.5], [[14, 15, 16], 9.0], *([pair, 3.0] for pair in PAIRS[::7])],
    "bad_words_ids": [[2], [13], *PAIRS[::3], *([*pair, pair[1]] for pair in PAIRS)],
    "repetition_penalty": 3.0,
    "encoder_repetition_penalty": 2.5,
    "no_repeat_ngram_size": 2,
    "encoder_no_repeat_ngram_size": 1,
    "min_length": 13,
    "min_new_tokens": 6,
    "forced_bos_token_id": 17,
    "forced_eos_token_id": 21,
    "exponential_decay_length_penalty": (1, 1.6),
    "suppress_tokens": list(WORDS[::2]),
    "begin_suppress_tokens": list(WORDS[1:]),
    "num_beams": 3,
}
BEAMS = {"length_penalty": 2.5, "early_stopping": True, "renormalize_logits": True}
SAMPLED = {"top_k": 4, "top_p": 0.7, "min_p": 0.2, "typical_p": 0.5, "epsilon_cutoff": 0.1, "eta_cutoff": 0.4}


def inputs_for(model, seed=0, is_padded=False):
    source = torch.Generator().manual_seed(seed)
    if model.main_input_name == "input_features":
        return {
            "input_features": torch.randn(8, 16, 100, generator=source)
            * torch.logspace(-1, 1, 8)[:, None, None]
        }
    ids = torch.randint(8, tiny.VOCABULARY, (8, 6), generator=source)
    if is_padded:
        ids[::2, :2] = 0
    ids = ids.flip(1) if model.config.is_encoder_decoder else ids
    return {"input_ids": ids, "attention_mask": (ids > 0).long()}


def agreed_tokens(model, generator, given, temperature=0.0, **options):
    """The tokens that both give from the same random numbers."""
    options = {"max_new_tokens": 12} | options
    sampling = {"do_sample": True, "temperature": temperature, "top_k": model.generation_config.top_k or 0}
    theirs = (sampling if temperature else {}) | {k: v for k, v in options.items() if v is not None}
    torch.manual_seed(1)
    expected = model.generate(**given, **theirs, return_dict_in_generate=True).sequences.tolist()
    torch.manual_seed(1)
    assert generator.generate(**given, **options, temperature=temperature).tolist() == expected
    return expected


def tokens_with(family, temperature=0.0, **settings):
    model, generator = generator_with(family, **{"eos_token_id": ENDS} | settings)
    return agreed_tokens(model, generator, inputs_for(model), temperature)


@pytest.fixture(scope="module")
def plain():
    return {temperature: tokens_with(tiny.bart, temperature) for temperature in (0.0, 1.5)}


@pytest.mark.parametrize("name", [*GREEDY, *SAMPLED])
def test_each_setting_changes_the_tokens_as_in_transformers(plain, name):
    temperature = 1.5 if name in SAMPLED else 0.0
    assert tokens_with(tiny.bart, temperature, **{name: (GREEDY | SAMPLED)[name]}) != plain[temperature]


@pytest.mark.parametrize(
    "name, value",
    [
        ("length_penalty", 0.0),
        ("early_stopping", True),
        ("early_stopping", "never"),
        ("renormalize_logits", True),
    ],
)
def test_each_setting_of_beams_changes_the_tokens_as_in_transformers(name, value):
    beams = {
        "num_beams": 3,
        "length_penalty": 2.0,
        "repetition_penalty": 1.5,
        "eos_token_id": [2, *WORDS[::2]],
    }
    assert tokens_with(tiny.gpt2, **beams | {name: value}) != tokens_with(tiny.gpt2, **beams)


FAMILIES = [tiny.llama, tiny.gpt2, tiny.t5, tiny.bart, tiny.whisper]


@pytest.mark.filterwarnings("ignore:Passing `encoder_")
@pytest.mark.parametrize("seed", range(20))
def test_random_configs_give_the_tokens_of_transformers(seed):
    draw, family = random.Random(seed), FAMILIES[seed % len(FAMILIES)]
    settings = {name: value for name, value in (GREEDY | BEAMS | SAMPLED).items() if draw.random() < 0.3}
    settings |= {
        "num_beams": draw.choice([1, 2, 4]),
        "eos_token_id": draw.choice([2, ENDS[::2]]) if family is not tiny.whisper else 2,
        "pad_token_id": draw.choice([0, 3]),
        # The decay would overflow from the least float, which that setting puts in place of a ban.
        "remove_invalid_values": draw.random() < 0.2 and "exponential_decay_length_penalty" not in settings,
    }
    for name in ("no_repeat_ngram_size", "encoder_no_repeat_ngram_size"):
        settings |= {name: draw.choice([2, 3])} if name in settings else {}
    model, generator = generator_with(family, **settings)
    for temperature in (0.0, 1.3):
        agreed_tokens(model, generator, inputs_for(model, seed, is_padded=True), temperature)


def test_arguments_override_the_config():
    model, generator = generator_with(tiny.gpt2, num_beams=4, top_k=3, top_p=0.5)
    given = inputs_for(model)
    for beams in (1, 2):
        agreed_tokens(model, generator, given, num_beams=beams)
    agreed_tokens(model, generator, given, 2.0, num_beams=1, top_k=0, top_p=0.9, min_p=0.3)


@pytest.mark.parametrize(
    "family, settings, length",
    [
        (tiny.gpt2, {"max_new_tokens": 40, "max_length": 9}, 46),
        (tiny.gpt2, {"max_length": 20}, 20),
        (tiny.whisper, {"max_length": 9}, 13),
        (tiny.whisper, {"max_length": 40}, 40),
    ],
)
def test_the_config_gives_the_default_length(family, settings, length):
    model, generator = generator_with(family, suppress_tokens=[2], **settings)
    assert len(agreed_tokens(model, generator, inputs_for(model), max_new_tokens=None)[0]) == length


def test_a_prompt_that_fills_the_configs_length_is_an_error():
    model, generator = generator_with(tiny.gpt2, max_length=6)
    with pytest.raises(torch.jit.Error, match="fills the max_length of 6"):
        generator.generate(**inputs_for(model))


def test_a_configs_length_past_the_last_position_is_an_error():
    model, generator = generator_with(tiny.gpt2, max_length=60, eos_token_id=None)
    with pytest.raises(torch.jit.Error, match="has 48 positions"):
        generator.generate(**inputs_for(model))


@pytest.mark.parametrize("pad_token", [0, 2])
def test_with_no_mask_the_pad_token_is_padding_unless_it_is_an_end_token(pad_token):
    model, generator = generator_with(tiny.llama, pad_token_id=pad_token)
    ids = inputs_for(model, is_padded=True)["input_ids"]
    agreed_tokens(model, generator, {"input_ids": ids.masked_fill(ids == 0, pad_token)})


def test_padding_is_in_no_ngram():
    _, generator = generator_with(tiny.gpt2, no_repeat_ngram_size=1, eos_token_id=None)
    ids, mask = torch.tensor([[20, 11, 25, 12], [8, 9, 10, 11]]), torch.tensor([[0, 0, 0, 1], [1] * 4])
    assert torch.equal(generator.generate(ids, mask, 20)[0, 3:], generator.generate(ids[:1, 3:], None, 20)[0])


@pytest.mark.parametrize("family", [tiny.t5, tiny.bart, tiny.whisper])
@pytest.mark.parametrize("prefix", [[20, 21], [0, 20], [1, 20]])
def test_a_users_decoder_prefix_gets_the_start_token(family, prefix):
    model, generator = generator_with(family)
    agreed_tokens(model, generator, inputs_for(model) | {"decoder_input_ids": torch.tensor([prefix] * 8)})


TASKS = {"task_to_id": {"transcribe": 6, "translate": 7}}


@pytest.mark.parametrize(
    "settings, opening",
    [
        ({"language": "German"}, [1, 5, 6, 27]),
        ({"language": "de", "task": "translate"}, [1, 5, 7, 27]),
        ({"language": "<|en|>", "forced_decoder_ids": [[1, 5], [2, 7]]}, [1, 4, 6, 27]),
        ({"forced_decoder_ids": [[1, 5], [2, 7], [3, 27]]}, [1, 5, 7, 27]),
        ({"forced_decoder_ids": [[1, 27]], "is_multilingual": False}, [1, 27]),
        ({"task": "translate"}, [1, None, 7, 27]),
        ({"forced_decoder_ids": [[1, None], [2, 7]]}, [1, None, 7, 27]),
        ({"forced_decoder_ids": None}, [1, None, 27]),
    ],
)
def test_whisper_has_the_decoder_prefix_of_transformers(settings, opening):
    model, generator = generator_with(tiny.whisper, **TASKS, **settings)
    rows = agreed_tokens(model, generator, inputs_for(model), max_new_tokens=3)
    expected = {tuple(token or language for token in opening) for language in (4, 5)}
    assert {tuple(row[: len(opening)]) for row in rows} == expected


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"language": "klingon"}, "language 'klingon'"),
        ({"task": "sing"}, "task 'sing'"),
        ({"forced_decoder_ids": [[1, 5], [3, 7]]}, "leave out a position"),
    ],
)
def test_an_invalid_decoder_prefix_is_refused_before_tracing(settings, message):
    with pytest.raises(ModelError, match=message):
        decoders.trace_decoder(pretrained_with(tiny.whisper, **settings))


@pytest.mark.parametrize(
    "name, value",
    [
        ("guidance_scale", 3.0),
        ("watermarking_config", transformers.WatermarkingConfig()),
        ("stop_strings", ["."]),
        ("num_return_sequences", 2),
        ("return_timestamps", True),
        ("logprob_threshold", 0.0),
        ("a_setting_of_next_year", 1),
        ("do_sample", True),
    ],
)
def test_any_other_setting_is_named_before_tracing(name, value):
    with warnings.catch_warnings(), pytest.raises(JitquantWarning, match=f"asks for {name},"):
        warnings.simplefilter("error", JitquantWarning)
        decoders.trace_decoder(pretrained_with(tiny.gpt2, **{name: value}))


def test_settings_that_are_followed_or_do_nothing_are_not_named():
    idle = {"num_return_sequences": 1, "guidance_scale": 1.0, "token_healing": False, "use_cache": False}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        generation_config.check(pretrained_with(tiny.whisper, **GREEDY, **BEAMS, **SAMPLED, **idle))
    assert not caught
