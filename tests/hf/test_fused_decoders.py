"""The kernels and passes that spare a decoding step its copies and calls change no token."""

import dataclasses
import functools

import pytest
import tiny_pretrained as tiny
import torch
import transformers
from float_generators import pretrained_with, traced
from support import sqnr

from jitquant import compiler
from jitquant.hf import generation
from jitquant.hf.subject import _DecoderOptions
from jitquant.passes.targets.turbo import turbo_target

pytestmark = pytest.mark.usefixtures("kernel_library")

IDS = torch.tensor([[8, 10, 13, 16, 9, 19], [0, 0, 25, 14, 22, 12]])
DECODER_PASSES = ("fuse_cached_attention", "fuse_decoder_layers", "shortlist_head")


def family_of(name, **settings):
    def family():
        sizes = tiny.TOKENS | tiny.LAYERS | tiny.LIVELY | {"num_hidden_layers": 3, "num_key_value_heads": 2}
        config = transformers.AutoConfig.for_model(name, **sizes | settings)
        return transformers.AutoModelForCausalLM.from_config(config), tiny.tokenizer()

    return family


WORDY = family_of("llama", vocab_size=4000, tie_word_embeddings=True)
WINDOWED = family_of("qwen2", use_sliding_window=True, sliding_window=5, max_window_layers=1)
NORMED_HEADS = family_of("qwen3", head_dim=8)
EXPERTS = family_of("mixtral", num_hidden_layers=1, num_local_experts=4)


@functools.cache
def core_of(family, target="turbo", is_fused=True):
    class Options(_DecoderOptions):
        def chosen_target(self):
            if is_fused:
                return super().chosen_target()
            whole = turbo_target()
            kept = [each for each in whole.after_lowering if each.__name__ not in DECODER_PASSES]
            return dataclasses.replace(whole, after_lowering=kept)

    return compiler.quantize(traced(family)[1], None, Options(target=target, cost_model=False)).module


def generator_of(family, target="turbo", is_fused=True, **settings):
    return generation.generator_for(pretrained_with(family, **settings), core_of(family, target, is_fused))


def called(call):
    with torch.autograd.profiler.profile() as profile:
        call()
    return [event.name.partition("::")[2] for event in profile.function_events]


@pytest.mark.parametrize(
    ("family", "op", "count"),
    [(WORDY, "decoder_layers", 1), (WINDOWED, "decoder_layers", 2), (NORMED_HEADS, "cached_attention", 3)],
)
def test_fused_layers_give_the_bits_of_separate_ones(family, op, count):
    fused, separate = generator_of(family), generator_of(family, is_fused=False)
    states = [generator.prompt(IDS.repeat(1, 3)) for generator in (fused, separate)]
    for tokens in (IDS[:, 2], IDS[:, 3:], IDS[:, 4]):
        states = [
            each.step(tokens, cache) for each, (_, cache) in zip((fused, separate), states, strict=True)
        ]
        torch.testing.assert_close(*states, rtol=0, atol=0)
    ops = called(lambda: fused.step(IDS[:, 2], states[0][1]))
    assert ops.count(op) == count and "append_in_place" not in ops


@pytest.mark.parametrize("family", [WORDY, NORMED_HEADS])
def test_nan_in_one_sequences_cache_stays_in_that_sequence(family):
    generator = generator_of(family)
    _, cache = generator.prompt(IDS)
    spoiled = [x.clone() for x in cache]
    spoiled[1][0, 0, 3, 0] = torch.nan
    logits, expected = (generator.step(IDS[:, 2], each)[0] for each in (spoiled, cache))
    assert logits[0].isnan().all() and sqnr(expected[1], logits[1]) > 25
    with pytest.raises((RuntimeError, ValueError, torch.jit.Error)):
        generator.step(IDS[:, 2], [cache[0], *(x[:, :1] for x in cache[1:])])


@pytest.mark.parametrize(
    ("settings", "options", "is_shortlisted"),
    [
        ({}, {}, True),
        ({}, {"temperature": 2.0, "top_k": 20}, True),
        ({}, {"temperature": 2.0}, False),
        ({}, {"repetition_penalty": 9.0}, True),
        ({}, {"repetition_penalty": 0.7}, False),
        ({"suppress_tokens": list(range(100, 4000)), "no_repeat_ngram_size": 1}, {}, True),
        ({"sequence_bias": [[[token], 3.0] for token in range(50)]}, {}, False),
    ],
)
def test_a_shortlist_changes_no_token(settings, options, is_shortlisted):
    def generated(generator):
        torch.manual_seed(0)
        return generator.generate(IDS[:1], max_new_tokens=30, **options)

    fused = generator_of(WORDY, **settings)
    assert torch.equal(generated(fused), generated(generator_of(WORDY, is_fused=False, **settings)))
    assert ("shortlisted_linear" in called(lambda: generated(fused))) == is_shortlisted


@pytest.mark.parametrize(("family", "target"), [(WINDOWED, "turbo"), (tiny.t5, "turbo"), (WINDOWED, "auto")])
def test_beams_in_place_give_the_tokens_of_copied_ones(family, target):
    pretrained, core = pretrained_with(family, num_beams=3), core_of(family, target)
    copying = generation.eager_generator(pretrained, core)
    copying.stepper.reorder = lambda grown, rows, _: copying.stepper.select(grown, rows)
    generator, batch = generation.generator_for(pretrained, core), torch.cat([IDS, IDS.flip(1) + 2])
    ends = generator.generate(batch, max_new_tokens=4, end_tokens=[])[0, -2:].tolist()
    for options in ({"end_tokens": []}, {"end_tokens": ends}):
        found = generator.generate(batch, max_new_tokens=12, **options)
        assert torch.equal(found, copying.generate(batch, max_new_tokens=12, num_beams=3, **options))


def test_a_head_is_stored_once_with_its_embedding():
    sizes = [len(core_of(WORDY, is_fused=is_fused).save_to_buffer()) for is_fused in (True, False)]
    assert sizes[0] < sizes[1] + 10_000


@pytest.mark.parametrize(("family", "target"), [(WINDOWED, "auto"), (tiny.t5, "portable")])
def test_generate_grows_the_cache_in_place_with_stock_ops(family, target):
    generator = generator_of(family, target)
    tokens = generator.generate(IDS, max_new_tokens=80, end_tokens=[])
    logits, cache = generator.prompt(IDS)
    for position in range(-80, 0):
        assert torch.equal(logits.argmax(1), tokens[:, position])
        logits, cache = generator.step(tokens[:, position], cache)
    with torch.autograd.profiler.profile() as profile:
        generator.generate(IDS, max_new_tokens=80, end_tokens=[])
    callers = (event.cpu_parent.name for event in profile.function_events if event.name == "aten::new_empty")
    # Each tensor of keys or values moves once at the start, and once when it is full.
    assert sum(not name.startswith("aten::") for name in callers) == 2 * (6 if family is WINDOWED else 2)


@pytest.mark.parametrize("target", ["turbo", "auto"])
def test_stacked_experts_are_quantized(target):
    generator, model = generator_of(EXPERTS, target), traced(EXPERTS)[0].model
    assert "_grouped_mm" in str(traced(EXPERTS)[1].graph) and "_grouped_mm" not in str(generator.core.graph)
    assert not any(x.numel() > 1500 for x in vars(generator.core).values() if isinstance(x, torch.Tensor))
    assert sqnr(model(IDS[:1]).logits, generator(IDS[:1])["logits"]) > 20
