"""The forms of model and of calibration data that ``quantize_pretrained`` takes."""

import copy
import itertools
import json

import numpy as np
import pytest
import soxr
import tiny_pretrained as tiny
import torch
import transformers
from stand_ins import IN_FLOAT, same
from support import sqnr

import jitquant
from jitquant import CalibrationError, ConfigError, ModelError, cli, hf
from jitquant.hf import inputs


def loaded(family, folder):
    tiny.save(family, folder / "model")
    return hf.load(str(folder / "model"))


def test_it_gives_what_the_command_writes(tmp_path):
    model, tokenizer = tiny.save(tiny.classifier, tmp_path / "model")
    path, texts = tiny.save_data(tmp_path)["input_ids"], tiny.sentences(12)
    command = ["quantize", tmp_path / "model", "--hf", "--calibration", path, "-o", tmp_path / "a.pt"]
    assert cli.main([*map(str, command), "--no-cost-model"]) == 0
    jitquant.quantize_pretrained(tmp_path / "model", iter(texts), cost_model=False).save(tmp_path / "b.pt")
    batch = tokenizer(tiny.sentences(4, seed=1), padding=True, return_tensors="pt")
    first, second = (jitquant.load_pretrained(tmp_path / name) for name in ("a.pt", "b.pt"))
    assert torch.equal(first(**batch).logits, second(**batch).logits)
    assert 20 < sqnr(model(**batch).logits, second(**batch).logits) < 60
    assert jitquant.explain(second.script_module).weight_share > 0.5


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_loaded_model_is_not_changed(dtype, tmp_path):
    tiny.save(tiny.gpt2, tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, dtype=dtype, attn_implementation="eager"
    )
    tokenizer = tiny.tokenizer(pad_token=None)
    before = copy.deepcopy(model.train())
    transformers.logging.set_verbosity_warning()
    # In one case the tokenizer comes from the model's folder.
    own = {"processor": tokenizer} if dtype is torch.float32 else {}
    stand_in = jitquant.quantize_pretrained(model, tiny.sentences(2), **own)
    assert (
        transformers.logging.get_verbosity() == transformers.logging.WARNING and tokenizer.pad_token is None
    )
    assert all(module.training for module in model.modules()) and model.config._attn_implementation == "eager"
    assert model.config.to_dict() == before.config.to_dict()
    for now, then in zip(model.parameters(), before.parameters(), strict=True):
        assert now.requires_grad and now.dtype == dtype and torch.equal(now, then)
    ids = torch.tensor([[8, 9, 10]])
    assert sqnr(before.float().eval()(ids).logits, stand_in(ids).logits) > 20


def test_evaluate_is_given_a_stand_in():
    (model, tokenizer), scores = tiny.classifier(), []

    def evaluate(candidate):
        scores.append(candidate.pipeline()("the cat sat")[0]["score"])
        return scores[-1]

    options = {"processor": tokenizer, "evaluate": evaluate, "max_drop": 0.1, "cost_model": False}
    result = jitquant.quantize_pretrained(model, tiny.sentences(4), **options)
    assert len(set(scores)) > 1 and evaluate(result) >= scores[0] - 0.1


@pytest.mark.parametrize("family", [tiny.classifier, tiny.embedder])
def test_every_file_comes_from_the_revision(family, tmp_path, monkeypatch):
    """The hub's cache holds only that revision, and the hub is not asked."""
    repository, commit = tmp_path / "models--someone--tiny", "a" * 40
    snapshot = repository / "snapshots" / commit
    tiny.save(family, snapshot)
    if family is tiny.embedder:
        steps = json.loads((snapshot / "modules.json").read_text())[:2]
        (snapshot / "modules.json").write_text(
            json.dumps([s | {"name": str(i)} for i, s in enumerate(steps)])
        )
        (snapshot / "Pooling" / "config.json").write_text('{"embedding_dimension": 32}')
    (repository / "refs").mkdir()
    (repository / "refs" / "v2").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    found, expected = hf.load("someone/tiny", "v2"), hf.load(str(snapshot))
    assert found.files.keys() == expected.files.keys()
    assert same(expected.model.state_dict(), found.model.state_dict())
    with pytest.raises(ModelError):
        hf.load("someone/tiny")


def test_models_that_cannot_be_taken(tmp_path):
    model, tokenizer = tiny.save(tiny.classifier, tmp_path)

    class Own(transformers.BertModel):
        pass

    for given, options, message in (
        (model, {}, "Pass it as processor"),
        (tmp_path, {"revision": "v2"}, "name on the hub"),
        (Own(model.config), {"processor": tokenizer}, "not a model class"),
        (jitquant.quantize_pretrained(tmp_path, **IN_FLOAT), {}, "quantized already"),
    ):
        with pytest.raises((ConfigError, ModelError), match=message):
            jitquant.quantize_pretrained(given, **options)


def read(pretrained, source, columns=(), limit=None):
    return [dict(batch) for batch in inputs.read(pretrained, source, columns, limit)]


def test_texts_pairs_and_chats_are_read_as_from_a_file(tmp_path):
    def chat(text):
        return [{"role": "user", "content": text}, {"role": "assistant", "content": "sat on"}]

    rows = [{"a": text, "b": text[::-1], "chat": chat(text)} for text in tiny.sentences(8)]
    (file := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    classifier, decoder = loaded(tiny.classifier, tmp_path / "1"), loaded(tiny.chatting, tmp_path / "2")
    for pretrained, source, columns in (
        (classifier, np.array([row["a"] for row in rows]), ["a"]),
        (classifier, [[row["a"], row["b"]] for row in rows], ["a", "b"]),
        (decoder, [row["chat"] for row in rows], ["chat"]),
        (decoder, [[row["a"], "sat on"] for row in rows], ["chat"]),
    ):
        expected = read(pretrained, file, columns, 4)
        assert same(expected, read(pretrained, source, limit=4)) and same(
            expected, read(pretrained, rows, columns, 4)
        )
    assert len(read(decoder, itertools.cycle(["the cat", None, " "]), limit=9)) == 3
    for source, columns, message in (
        (rows, (), "keys a, b, chat is not a text"),
        (rows, ["c"], "no column 'c'"),
        (rows[0], (), "not a dict"),
        ([], (), "is empty"),
        ([" "], (), "is blank"),
    ):
        with pytest.raises(CalibrationError, match=message):
            read(classifier, source, columns)


def test_images_and_recordings_are_read_as_from_files(tmp_path):
    folders, vit, wav2vec2 = (
        tiny.save_data(tmp_path),
        loaded(tiny.vit, tmp_path / "1"),
        loaded(tiny.wav2vec2, tmp_path / "2"),
    )
    pictures, waves, expected = tiny.pictures(6), tiny.waves(6), read(vit, folders["pixel_values"])
    for source in (
        [x.convert("RGBA") for x in pictures],
        map(np.array, pictures),
        sorted(folders["pixel_values"].iterdir()),
    ):
        assert same(expected, read(vit, source))
    faster = [{"array": soxr.resample(wave, 16000, 48000), "sampling_rate": 48000} for wave in waves]
    for source in (waves, faster, sorted(map(str, folders["input_values"].iterdir()))):
        assert sqnr(read(wav2vec2, folders["input_values"]), read(wav2vec2, source)) > 35
    for pretrained, sample, message in (
        (vit, {"image": pictures[0]}, "not an image"),
        (wav2vec2, {"audio": waves[0]}, "not a recording"),
        (wav2vec2, np.ones(900, np.int16), "one channel of floats"),
    ):
        with pytest.raises(CalibrationError, match=message):
            read(pretrained, [sample])
