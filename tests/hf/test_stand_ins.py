"""With every layer in float, a stand-in gives what its model gives in transformers."""

import copy
import json
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tiny_pretrained as tiny
import torch
import transformers
from stand_ins import in_float, same, with_files

import jitquant
from jitquant import ConfigError, ModelError

pytestmark = [
    pytest.mark.usefixtures("kernel_library"),
    pytest.mark.filterwarnings("ignore::UserWarning:transformers"),
]
TEXTS = tiny.sentences(3, seed=5)


@pytest.mark.parametrize(
    "family, target, task, given",
    [
        (tiny.classifier, "auto", "text-classification", TEXTS),
        (tiny.classifier, "turbo", "text-classification", [{"text": "the cat", "text_pair": "a dog ran"}]),
        (tiny.tagger, "turbo", "token-classification", TEXTS),
        (tiny.bare_encoder, "auto", "feature-extraction", TEXTS[:1]),
        (tiny.vit, "turbo", "image-classification", tiny.pictures(2)),
        (tiny.wav2vec2, "auto", "audio-classification", tiny.waves(2)),
        (tiny.llama, "auto", "text-generation", TEXTS),
        (tiny.chatting, "turbo", "text-generation", [[{"role": "user", "content": "the cat sat"}]]),
        (tiny.timed_whisper, "turbo", "automatic-speech-recognition", tiny.waves(2)),
    ],
    ids=lambda value: getattr(value, "__name__", value if isinstance(value, str) else ""),
)
def test_pipelines(family, target, task, given):
    model, stand_in = in_float(family, target)
    parts = {name: getattr(stand_in, name) for name in ("tokenizer", "image_processor", "feature_extractor")}
    options = {"max_new_tokens": 8} if model.can_generate() else {}
    options |= {"return_timestamps": True} if family is tiny.timed_whisper else {}

    def answers(pipeline):
        torch.manual_seed(1)
        return pipeline(copy.deepcopy(given), batch_size=2, **options)

    expected = answers(transformers.pipeline(task, model, **parts))
    assert expected[0] and isinstance(stand_in, type(model))
    assert same(expected, answers(transformers.pipeline(task, stand_in, **parts)))
    assert same(expected, answers(stand_in.pipeline()))


def test_outputs_and_omitted_inputs_are_those_of_the_original():
    model, stand_in = in_float(tiny.answerer)
    batch = stand_in.tokenizer(
        ["the cat", "a dog"], ["sat on a mat", "ran"], padding=True, return_tensors="pt"
    )
    for arguments in ((batch.input_ids, batch.attention_mask, batch.token_type_ids), (batch.input_ids,)):
        expected, actual = model(*arguments), stand_in(*arguments)
        assert type(actual) is type(expected) and same(dict(expected), dict(actual))
    assert same(model(**batch, return_dict=False), stand_in(**batch, return_dict=False))


def test_hidden_states_that_the_config_asks_for():
    model, stand_in = in_float(tiny.bare_encoder)
    ids = torch.tensor([[8, 9, 10]])
    assert same(model(ids).hidden_states, stand_in(ids, output_hidden_states=True).hidden_states)


GENERATIONS = {
    "greedy": {},
    "beams": {"num_beams": 4, "num_return_sequences": 2},
    "sampling": {"do_sample": True, "temperature": 1.5, "top_k": 8},
    "no cache": {"use_cache": False},
}


@pytest.mark.parametrize(
    "family, target",
    [(tiny.llama, "auto"), (tiny.chatting, "turbo"), (tiny.t5, "turbo"), (tiny.windowed, "auto")],
)
def test_generate(family, target):
    model, stand_in = in_float(family, target)
    side = "right" if model.config.is_encoder_decoder else "left"
    batch = stand_in.tokenizer(TEXTS, padding=True, padding_side=side, return_tensors="pt")
    alone = {name: x[:1] for name, x in batch.items()}
    for name, options in GENERATIONS.items():
        options = options | {"max_new_tokens": 10, "return_dict_in_generate": True, "output_logits": True}
        expected, actual = (
            (torch.manual_seed(2), m.generate(**batch, **options))[1] for m in (model, stand_in)
        )
        assert actual.sequences.tolist() == expected.sequences.tolist(), name
        assert same(expected.logits, actual.logits), name
    assert same(*(m.generate(**alone, num_beams=3, max_new_tokens=6) for m in (model, stand_in)))


@pytest.mark.parametrize(
    "family, target",
    [(tiny.llama, "auto"), (tiny.chatting, "turbo"), (tiny.t5, "turbo"), (tiny.windowed, "auto")],
)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"do_sample": True, "top_k": 3},
        {"num_beams": 3, "num_return_sequences": 2},
        {"num_beams": 3, "early_stopping": True, "do_sample": True},
    ],
    ids=["greedy", "sampling", "beams", "sampled beams"],
)
def test_a_sequence_that_has_ended_is_computed_no_more(family, target, options, monkeypatch):
    model, stand_in = in_float(family, target)
    side = "right" if model.config.is_encoder_decoder else "left"
    batch = stand_in.tokenizer(tiny.sentences(6), padding=True, padding_side=side, return_tensors="pt")
    ends = model.generate(**batch, max_new_tokens=6, eos_token_id=[])[:2, -3:].unique().tolist()
    rows, step = [], stand_in._stepper.forward
    monkeypatch.setattr(stand_in._stepper, "forward", lambda *a: rows.append(len(a[0])) or step(*a))
    expected, actual = (
        (torch.manual_seed(2), m.generate(**batch, **options, max_new_tokens=20, eos_token_id=ends))[1]
        for m in (model, stand_in)
    )
    assert actual.tolist() == expected.tolist() and rows[-1] < rows[0]


def test_stop_strings_processors_streamers_and_prompt_lookup(capsys):
    model, stand_in = in_float(tiny.chatting, "turbo")
    tokenizer = copy.deepcopy(stand_in.tokenizer)
    # transformers finds each token's text by decoding it after this word.
    tokenizer.add_tokens("abcdef")
    ids = tokenizer("the cat sat on the cat sat on the", return_tensors="pt").input_ids
    plain = model.generate(ids, max_new_tokens=12)[0, ids.size(1) :].tolist()
    word = next(token for token in plain[2:] if token >= len(tiny.SPECIAL))
    for options in (
        {"stop_strings": tokenizer.decode(word), "tokenizer": tokenizer},
        {"logits_processor": [transformers.SuppressTokensLogitsProcessor(plain[:1])]},
    ):
        expected = model.generate(ids, max_new_tokens=12, **options)[0, ids.size(1) :].tolist()
        assert (
            plain
            != expected
            == stand_in.generate(ids, max_new_tokens=12, **options)[0, ids.size(1) :].tolist()
        )
    streamer = transformers.TextStreamer(tokenizer, skip_prompt=True)
    stand_in.generate(ids, max_new_tokens=12, streamer=streamer, prompt_lookup_num_tokens=3)
    assert capsys.readouterr().out.split() == tokenizer.convert_ids_to_tokens(plain)


@pytest.mark.parametrize("family, target", [(tiny.chatting, "turbo"), (tiny.windowed, "auto")])
def test_a_cache_is_kept_between_turns(family, target):
    model, stand_in = in_float(family, target)
    cache, options = (
        transformers.DynamicCache(config=stand_in.config),
        {"max_new_tokens": 6, "min_new_tokens": 6},
    )
    first = stand_in.generate(torch.tensor([[8, 9, 10, 11]]), cache=cache, **options)
    assert cache.get_seq_length() == 9
    read = []
    for kept, word in ((copy.deepcopy(cache), 12), (cache, 13)):
        turn = torch.cat([first, torch.tensor([[word, 14]])], 1)
        with stand_in.register_forward_hook(lambda *a: read.append(a[3].logits), with_kwargs=True):
            actual = stand_in.generate(turn, cache=kept, logits_to_keep=0, **options)
        assert actual.tolist() == model.generate(turn, **options).tolist()
        assert [logits.size(1) for logits in read[-6:]] == [3, 1, 1, 1, 1, 1]
    if family is tiny.windowed:
        with pytest.raises(ConfigError, match="sliding window"):
            cache.crop(-2)


def test_whisper_transcribes_long_recordings_with_timestamps():
    model, stand_in = in_float(tiny.timed_whisper, "turbo")
    waves = [np.concatenate(tiny.waves(count, seed=count)) for count in (4, 3)]
    options = {"truncation": False, "padding": "longest", "return_attention_mask": True}
    batch = stand_in.processor(waves, sampling_rate=16000, return_tensors="pt", **options)
    first = {name: x[:1] for name, x in batch.items()}
    fallback = {"temperature": (0.0, 0.5), "logprob_threshold": -1.0, "no_speech_threshold": 0.5}
    for given, own in (
        (batch, {}),
        (batch, {"num_beams": 4}),
        (first, fallback | {"condition_on_prev_tokens": True}),
    ):
        own = own | {"return_timestamps": True, "return_segments": True, "max_new_tokens": 8}
        expected, actual = (
            [
                [(float(s["start"]), float(s["end"]), s["tokens"].tolist()) for s in row]
                for row in found["segments"]
            ]
            for found in ((torch.manual_seed(3), m.generate(**given, **own))[1] for m in (model, stand_in))
        )
        assert actual == expected and len(expected[0]) > 2


def test_the_encoder_runs_once_for_a_source(monkeypatch):
    _, stand_in = in_float(tiny.timed_whisper, "turbo")
    batches, begin = [], stand_in.encoder._begin
    monkeypatch.setattr(stand_in.encoder, "_begin", lambda x, mask: batches.append(len(x)) or begin(x, mask))
    batch = stand_in.processor(tiny.waves(2), sampling_rate=16000, return_tensors="pt")
    found = stand_in.generate(
        **batch, num_beams=4, return_dict_in_generate=True, force_unique_generate_call=True
    )
    assert batches == [2] and len(found.sequences) == 2


IDS = torch.tensor([[8, 9, 10]])


def test_a_stand_in_assists_another():
    (model, stand_in), (_, assistant) = in_float(tiny.t5, "turbo"), in_float(tiny.bart)
    found = stand_in.generate(IDS, assistant_model=assistant, max_new_tokens=8)
    assert found.tolist() == model.generate(IDS, max_new_tokens=8).tolist()


def test_a_prompt_that_outgrows_the_short_rotary_frequencies():
    def phi():
        rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [3.0] * 4}
        lengths = {"max_position_embeddings": 64, "original_max_position_embeddings": 16}
        config = transformers.Phi3Config(
            **tiny.TOKENS, **tiny.LAYERS, **tiny.LIVELY, **lengths, rope_parameters=rope
        )
        return transformers.Phi3ForCausalLM(config), tiny.tokenizer()

    options = {
        "min_new_tokens": 18,
        "max_new_tokens": 18,
        "return_dict_in_generate": True,
        "output_logits": True,
    }
    assert same(*(model.generate(IDS, **options).logits for model in in_float(phi)))
    assert same(*(model.generate(IDS, min_new_tokens=40, max_new_tokens=40) for model in in_float(phi)))


def changed_states(model):
    encoded = model.get_encoder()(IDS)
    encoded.last_hidden_state = encoded.last_hidden_state + 1
    return model.generate(encoder_outputs=encoded)


REFUSED = [
    (tiny.classifier, lambda m: m(IDS, labels=torch.tensor([0])), "labels"),
    (tiny.classifier, lambda m: m(IDS, output_attentions=True), "output_attentions"),
    (tiny.classifier, lambda m: m(IDS, output_hidden_states=True), "output_hidden_states"),
    (tiny.classifier, lambda m: m(inputs_embeds=torch.ones(1, 3, 32)), "inputs_embeds"),
    (tiny.classifier, lambda m: m(IDS, position_ids=IDS), "position_ids"),
    (tiny.classifier, lambda m: m.pipeline("text-generation"), "serves text-classification"),
    (tiny.classifier, lambda m: m.half(), "float32 on the CPU"),
    (tiny.classifier, lambda m: m.to("meta"), "float32 on the CPU"),
    (tiny.classifier, lambda m: m.train(), "cannot be trained"),
    (tiny.classifier, lambda m: m.save_pretrained("folder"), "Call save"),
    (tiny.wav2vec2, lambda m: m(torch.ones(1, 4000), torch.arange(4000)[None] < 900), "attention_mask"),
    (tiny.llama, lambda m: m(IDS, position_ids=IDS), "numbers its positions"),
    (tiny.llama, lambda m: m(IDS, torch.ones(1, 5)), "shape is"),
    (tiny.llama, lambda m: m.generate(inputs_embeds=torch.ones(1, 3, 32)), "inputs_embeds"),
    (tiny.llama, lambda m: m.generate(IDS, output_hidden_states=True), "output_hidden_states"),
    (tiny.llama, lambda m: m.generate(IDS, cache_implementation="static"), "own cache"),
    (tiny.llama, lambda m: m(IDS, cache=transformers.StaticCache(m.config, 9)), "StaticCache"),
    (tiny.llama, lambda m: m(IDS, cache=in_float(tiny.llama)[0](IDS)[1]), "another model's"),
    (tiny.t5, lambda m: m.pipeline(), "Call its generate"),
    (tiny.t5, lambda m: m(IDS, labels=IDS), "labels"),
    (tiny.t5, lambda m: m(decoder_input_ids=IDS, encoder_outputs=(torch.ones(1, 3, 32),)), "its own"),
    (tiny.t5, changed_states, "as its encoder gave"),
    (tiny.timed_whisper, lambda m: m.pipeline()(tiny.waves(1)[0], return_timestamps="word"), "time words"),
    (
        tiny.timed_whisper,
        lambda m: m.generate(torch.ones(1, 16, 100), decoder_input_ids=IDS, decoder_attention_mask=IDS > 8),
        "one recording at a time",
    ),
]


@pytest.mark.parametrize("family, call, message", REFUSED, ids=[case[2] for case in REFUSED])
def test_what_the_result_cannot_do_is_refused(family, call, message):
    _, stand_in = in_float(family, "turbo" if family in (tiny.t5, tiny.timed_whisper) else "auto")
    with pytest.raises(ConfigError, match=message):
        call(stand_in)


def test_a_quantized_generator_from_several_threads():
    options = {"target": "turbo", "cost_model": False, "repair": False}
    model, tokenizer = tiny.llama()
    stand_in = jitquant.quantize_pretrained(model, tiny.sentences(2), processor=tokenizer, **options)
    prompts = [tokenizer(text, return_tensors="pt").input_ids for text in tiny.sentences(8, seed=1)]
    own = [stand_in.script_module.generate(ids, max_new_tokens=12).tolist() for ids in prompts]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda ids: stand_in.generate(ids, max_new_tokens=12).tolist(), prompts)) == own
    # The cache is float16 here and grows in place, so cropping, copying and reordering it are other paths.
    for ids, expected in zip(prompts[:3], own, strict=False):
        cache = transformers.DynamicCache()
        stand_in(ids[:, :-1], cache=cache)
        assert cache.layers[0].keys.dtype == torch.float16
        for kept in (copy.deepcopy(cache), cache):
            assert stand_in.generate(ids, max_new_tokens=12, cache=kept).tolist() == expected
        assert stand_in.generate(ids, max_new_tokens=12, prompt_lookup_num_tokens=2).tolist() == expected
        beams = [
            stand_in.generate(ids, max_new_tokens=6, num_beams=3, use_cache=use) for use in (True, False)
        ]
        assert beams[0].tolist() == beams[1].tolist()
    assert not list(stand_in.parameters()) and not list(stand_in.buffers())


def test_the_core_is_asked_for_fewer_logits_only_where_no_others_matter(monkeypatch):
    _, stand_in = in_float(tiny.t5, "turbo")
    asked, step = set(), stand_in._stepper.forward
    monkeypatch.setattr(stand_in._stepper, "forward", lambda *a: asked.add(a[4] and a[4].best) or step(*a))
    for options, best in (
        ({}, 1),
        ({"do_sample": True, "temperature": 0.5, "top_k": 5, "top_p": 0.9}, 5),
        ({"do_sample": True, "top_k": 0}, 0),
        ({"do_sample": True, "top_k": 5, "repetition_penalty": 1.2}, 0),
        ({"output_logits": True, "return_dict_in_generate": True}, 0),
        ({"num_beams": 2}, 0),
    ):
        asked.clear()
        stand_in.generate(IDS, max_new_tokens=3, **options)
        assert asked == {best}, options


def test_a_saved_file_needs_no_network_and_runs_no_code_of_its_configs(tmp_path, monkeypatch):
    def with_code(files):
        auto_map = dict.fromkeys(("AutoConfig", "AutoModelForSequenceClassification"), "custom.Custom")
        fields = {"auto_map": auto_map, "attn_implementation": "someone/kernel"}
        config = json.dumps(json.loads(files["config.json"]) | fields).encode()
        return files | {"config.json": config, "custom.py": f"open({str(tmp_path / 'ran')!r}, 'w')".encode()}

    (model, _), file = in_float(tiny.classifier), with_files(in_float(tiny.classifier)[1], with_code)
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("it used the network"))
    jitquant.load_pretrained(file).save(tmp_path / "m.pt")
    assert same(model(IDS).logits, jitquant.load_pretrained(tmp_path / "m.pt")(IDS).logits)
    assert not (tmp_path / "ran").exists()


def test_files_that_cannot_stand_in(tmp_path):
    with pytest.raises(ModelError, match="holds no tokenizer"):
        jitquant.load_pretrained(with_files(in_float(tiny.classifier)[1], lambda files: {}))
    for name in (str(tmp_path / "escaped"), f"../../../../../..{tmp_path}/escaped"):
        file = with_files(in_float(tiny.classifier)[1], {name: b"x"}.__or__)
        with pytest.raises(ModelError, match="leads out"):
            jitquant.load_pretrained(file)
    assert not (tmp_path / "escaped").exists()
    with pytest.raises(ConfigError, match="nor a text classifier"):
        jitquant.load_pretrained(
            with_files(in_float(tiny.wav2vec2)[1], dict), library="sentence-transformers"
        )
