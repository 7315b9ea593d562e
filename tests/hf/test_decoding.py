"""What makes decoding fast: the cache on turbo, prompt lookup, chunks, and leaving out finished sequences."""

import functools
import tempfile
from pathlib import Path

import pytest
import tiny_pretrained as tiny
import torch
from float_generators import generator_with
from support import sqnr

import jitquant
from jitquant import cli
from jitquant.hf import generation
from jitquant.hf.prompt_lookup import _longest_match

pytestmark = pytest.mark.usefixtures("kernel_library")

IDS = torch.tensor([[8, 10, 13, 16, 9, 19], [20, 11, 25, 14, 22, 12]])
REPEATED = IDS[:1].repeat(1, 3)


@functools.cache
def on_turbo(family):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model, _ = tiny.save(family, folder / "model")
        command = [
            "quantize",
            folder / "model",
            "--hf",
            "--target",
            "turbo",
            "--no-cost-model",
            "-o",
            folder / "m.pt",
        ]
        assert cli.main(list(map(str, command))) == 0
        return model, jitquant.load(folder / "m.pt")


def input_shapes(call, op):
    """For each call of the op, shapes that end with those of its arguments."""
    with torch.autograd.profiler.profile(record_shapes=True) as profile:
        call()
    return [event.input_shapes for event in profile.function_events if event.name == op]


def passes(call):
    """The shape of the tokens in each pass of a decoder on turbo."""
    return [shapes[-4] for shapes in input_shapes(call, "jitquant_turbo::embedding")]


def test_the_cache_is_float16_grows_in_place_and_stays_valid():
    model, generator = on_turbo(tiny.llama)
    _, first = generator.prompt(IDS[:, :4])
    logits, second = generator.step(IDS[:, 4], first)
    assert [x.dtype for x in second[1:]] == [torch.float16] * 4
    assert [x.data_ptr() for x in second[1:]] == [x.data_ptr() for x in first[1:]]
    generator.step(IDS[:, 0], first)
    assert torch.equal(generator.step(IDS[:, 4], first)[0], logits)
    assert sqnr(model(IDS).logits[:, -1], generator.step(IDS[:, 5], second)[0]) > 20


def test_an_encoders_keys_and_values_are_float16_and_are_not_widened_in_a_step():
    _, generator = on_turbo(tiny.t5)
    logits, cache = generator.prompt(IDS)
    assert [x.dtype for x in cache if x.dim() == 4] == [torch.float16] * 4
    copied = input_shapes(lambda: generator.step(logits.argmax(1), cache), "aten::_to_copy")
    assert list(cache[-1].shape) not in [shapes[0] for shapes in copied]


@pytest.mark.parametrize("family", [tiny.llama, tiny.gpt2, tiny.t5])
@pytest.mark.parametrize("temperature", [0.0, 0.3])
def test_prompt_lookup_gives_the_tokens_of_plain_decoding(family, temperature):
    _, generator = on_turbo(family)

    def generated(ids, **options):
        torch.manual_seed(0)
        return generator.generate(ids, max_new_tokens=30, temperature=temperature, **options)

    for ids in (REPEATED, IDS[1:], REPEATED.flip(1)):
        for options in ({"end_tokens": []}, {"end_tokens": [13], "repetition_penalty": 1.0}):
            assert torch.equal(generated(ids, **options), generated(ids, prompt_lookup=False, **options))


def test_prompt_lookup_saves_passes_where_the_text_repeats_and_stops_where_it_does_not():
    _, generator = on_turbo(tiny.llama)
    generate = functools.partial(generator.generate, REPEATED, max_new_tokens=200, end_tokens=[])
    # A penalty below 1 makes the model repeat itself.
    assert len(passes(lambda: generate(repetition_penalty=0.01))) < 120
    assert len(passes(lambda: generate(repetition_penalty=0.01, prompt_lookup=False))) == 200
    torch.manual_seed(0)
    assert sum(length for _, length in passes(lambda: generate(temperature=100.0))[1:]) < 240


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ([1], (0, 0)),
        ([1, 2, 3], (0, 0)),
        ([1, 2, 9, 5, 2, 8, 1, 2], (2, 2)),
        ([4, 7, 4, 8, 4], (1, 3)),
        ([3] * 9, (4, 8)),
    ],
)
def test_the_latest_of_the_longest_matches_is_found(text, expected):
    assert _longest_match(torch.tensor(text), 4) == expected


def test_a_sequence_that_has_ended_is_read_no_more():
    _, generator = on_turbo(tiny.llama)
    free = generator.generate(IDS, max_new_tokens=3, end_tokens=[])
    generate = functools.partial(generator.generate, IDS, max_new_tokens=3, end_tokens=[int(free[0, 6])])
    assert passes(generate) == [[2, 6], [1, 1], [1, 1]]
    assert torch.equal(generate()[1], free[1])


def test_the_beams_of_a_prompt_that_has_ended_are_read_no_more():
    model, generator = generator_with(tiny.llama, num_beams=2, early_stopping=True)
    ends = model.generate(IDS[:1], max_new_tokens=2, num_return_sequences=2)[:, -2:].unique().tolist()
    generate = functools.partial(generator.generate, IDS, max_new_tokens=12, end_tokens=ends)
    shapes = input_shapes(generate, "aten::embedding")
    assert [shapes[index][-4][0] for index in (0, -1)] == [4, 2]
    assert torch.equal(generate(), model.generate(IDS, max_new_tokens=12, eos_token_id=ends))


def test_each_layer_reads_one_masked_position_bias():
    def family():
        model, tokenizer = tiny.t5()
        model.config.update({"num_layers": 3, "num_decoder_layers": 3})
        return type(model)(model.config), tokenizer

    wheres = [str(on_turbo(each)[1].core.graph).count("aten::where") for each in (tiny.t5, family)]
    assert wheres[0] == wheres[1] > 0


@pytest.mark.parametrize("family", [tiny.llama, tiny.gpt2])
def test_a_prompt_in_chunks_gives_the_logits_of_one_pass(family, monkeypatch):
    model, whole = generator_with(family)
    monkeypatch.setattr(generation, "_CHUNK", 4)
    _, chunked = generator_with(family)
    ids, mask = IDS.repeat(1, 2)[:, :11], torch.tensor([[1] * 11, [0] * 5 + [1] * 6])
    assert {shapes[-4][1] for shapes in input_shapes(lambda: chunked(ids), "aten::embedding")} == {4, 3}
    assert sqnr(model(ids).logits, chunked(ids)["logits"]) > 80
    assert sqnr(whole.prompt(ids, mask)[0], chunked.prompt(ids, mask)[0]) > 80


def test_a_call_can_set_the_repetition_penalty():
    model, generator = generator_with(tiny.llama)
    for options in ({}, {"repetition_penalty": 1.0}, {"repetition_penalty": 0.5}):
        expected = model.generate(IDS, max_new_tokens=12, **options)
        assert torch.equal(generator.generate(IDS, max_new_tokens=12, **options), expected)
    with pytest.raises(torch.jit.Error, match="repetition_penalty must be positive"):
        generator.generate(IDS, repetition_penalty=0.0)


def test_a_gradient_through_the_cache_raises():
    _, generator = on_turbo(tiny.llama)
    _, (mask, keys, *others) = generator.prompt(IDS)
    with torch.enable_grad():
        learned = keys.float().requires_grad_()
        loss = generator.step(IDS[:, 0], [mask, learned, *others])[0].sum() + learned.sum()
        with pytest.raises(RuntimeError, match="heaviside"):
            loss.backward()
