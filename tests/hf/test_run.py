"""``jitquant run`` prints what the float model answers, for each kind of model."""

import io
import json

import numpy as np
import pytest
import sentence_transformers as st
import soundfile
import tiny_pretrained as tiny
import torch
import transformers
from stand_ins import IN_FLOAT, in_float, same
from tiny_sentence_models import encoder, pooled

import jitquant
from jitquant import cli
from jitquant.hf import answers

pytestmark = pytest.mark.usefixtures("kernel_library")


@pytest.fixture
def run(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def command(stand_in, *arguments, code=0):
        stand_in.save("m.pt")
        capsys.readouterr()
        assert cli.main(["run", "m.pt", *arguments]) == code
        return capsys.readouterr()[code > 0]

    return command


def test_a_classifier_takes_texts_files_and_stdin(run, tmp_path, monkeypatch):
    model, stand_in = in_float(tiny.classifier)
    texts = ["the cat sat " * 30, "a dog ran", "a bird flew"]
    (tmp_path / "text.txt").write_text(texts[1], "utf-16")
    monkeypatch.setattr("sys.stdin", io.StringIO(texts[2]))
    expected = transformers.pipeline("text-classification", model, tokenizer=stand_in.tokenizer)(texts)
    lines = run(stand_in, texts[0], "text.txt", "-").splitlines()
    assert same(
        [[x["score"], x["label"]] for x in expected], [[float(a), b] for a, b in map(str.split, lines)]
    )
    with pytest.warns(jitquant.JitquantWarning, match="only 512 tokens"):
        answers.answer(stand_in, ["cat " * 600], answers.Request(None, False, False, None, None))
    assert "does not apply" in run(stand_in, "the cat", "--timestamps", code=2)
    assert "is empty" in run(stand_in, " ", code=2)


def test_the_answers_of_other_pipelines(run, tmp_path):
    tiny.pictures(1)[0].save(tmp_path / "a.png")
    for family, given, task, options in (
        (tiny.vit, "a.png", "image-classification", {}),
        (tiny.filler, "the [MASK] sat", "fill-mask", {}),
        (tiny.tagger, "the cat sat on a mat", "token-classification", {"aggregation_strategy": "simple"}),
    ):
        model, stand_in = in_float(family, "turbo")
        parts = {"tokenizer": stand_in.tokenizer, "image_processor": stand_in.image_processor}
        found = json.loads(run(stand_in, given, "--json"))
        assert found["task"] == task
        assert same([transformers.pipeline(task, model, **parts, **options)(given)], found["answers"])
    assert "no file b.png" in run(in_float(tiny.vit, "turbo")[1], "b.png", code=2)


def test_an_encoder_prints_a_line_for_each_token(run):
    model, stand_in = in_float(tiny.bare_encoder)
    states = model(**stand_in.tokenizer("the cat sat", return_tensors="pt")).last_hidden_state
    assert same(states[0], np.loadtxt(run(stand_in, "the cat sat").splitlines(), np.float32))


def test_an_answer_is_the_likeliest_span_of_the_context(run):
    (model, stand_in), words = in_float(tiny.answerer), "a dog ran over the log and flew home".split()
    outputs = model(**stand_in.tokenizer("the cat", " ".join(words), return_tensors="pt"))
    starts, ends = outputs.start_logits[0, 4:-1], outputs.end_logits[0, 4:-1]
    _, first, last = max((starts[i] + ends[j], i, j) for j in range(len(words)) for i in range(j + 1))
    assert run(stand_in, "the cat", " ".join(words)).split() == words[first : last + 1]
    assert "two inputs" in run(stand_in, "the cat", code=2)


def test_embeddings_and_ranks(run, tmp_path):
    model, texts = pooled(encoder(tmp_path / "a")), ["the cat", "a dog ran", "the sky"]
    lines = run(jitquant.quantize_pretrained(model, **IN_FLOAT), *texts).splitlines()
    assert same(model.encode(texts), np.loadtxt(lines, np.float32))
    options = {"cls": transformers.BertForSequenceClassification, "config": {"num_labels": 1}}
    model = st.CrossEncoder(
        modules=[encoder(tmp_path / "b", transformer_task="sequence-classification", **options)]
    )
    lines = run(jitquant.quantize_pretrained(model, **IN_FLOAT), "a mat", *texts).splitlines()
    assert [line.split("  ")[1] for line in lines] == [
        texts[x["corpus_id"]] for x in model.rank("a mat", texts)
    ]


@pytest.mark.parametrize(
    "family, flags, prompt",
    [
        (tiny.chatting, [], "<s> the cat </s> <s>"),
        (tiny.chatting, ["--no-chat-template"], "the cat"),
        (tiny.t5, [], "the cat"),
    ],
)
def test_a_generator_streams(family, flags, prompt, run, monkeypatch):
    model, stand_in = in_float(family, "turbo")
    ids = stand_in.tokenizer(prompt, return_tensors="pt").input_ids
    tokens = model.generate(ids, max_new_tokens=9)[0, 0 if family is tiny.t5 else ids.size(1) :]
    expected, arguments = stand_in.tokenizer.decode(tokens, skip_special_tokens=True), ["the cat", *flags]
    assert json.loads(run(stand_in, *arguments, "--max-new-tokens=9", "--json"))["answers"] == [
        {"text": expected}
    ]
    pieces = []
    monkeypatch.setattr(cli.run, "print_out", lambda text, end: pieces.append(text))
    assert run(stand_in, *arguments, "--max-new-tokens=9") == ""
    assert "".join(pieces) == expected + "\n" and len(list(filter(None, pieces))) > 2


def test_a_long_recording(run):
    model, stand_in = in_float(tiny.timed_whisper, "turbo")
    wave = np.concatenate(tiny.waves(3))
    soundfile.write("a.wav", wave, 16000, "FLOAT")
    parts = {"tokenizer": stand_in.tokenizer, "feature_extractor": stand_in.feature_extractor}
    with torch.no_grad():
        expected = transformers.pipeline("automatic-speech-recognition", model, **parts)(
            wave, return_timestamps=True, generate_kwargs={"num_beams": 1, "language": "de"}
        )
    assert run(stand_in, "a.wav", "--language", "de").strip() == expected["text"].strip() != ""
    lines = run(stand_in, "a.wav", "--language", "de", "--timestamps").splitlines()
    assert [float(line[1:8]) for line in lines] == [chunk["timestamp"][0] for chunk in expected["chunks"]]
