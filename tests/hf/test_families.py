"""Each family of Hugging Face model, tiny and random, from the command line to stock torch."""

import json
import os
import zipfile

import onnxruntime
import pytest
import tiny_pretrained as tiny
import tokenizers
import torch
import transformers
from sentence_transformers import SentenceTransformer
from support import sqnr
from torch.jit import mobile

import jitquant
from jitquant import cli
from jitquant.passes import torchscript
from jitquant.runtime.archives import extra_files
from jitquant.testing import layer_text

pytestmark = pytest.mark.usefixtures("kernel_library")


def quantize(family, folder, *options, output="m.pt"):
    """Repair is off, as it would hide a loss."""
    model, processor = tiny.save(family, folder / "model")
    data = tiny.save_data(folder)[model.main_input_name]
    command = ["quantize", folder / "model", "--hf", "--calibration", data, "-o", folder / output, *options]
    assert cli.main([*map(str, command), "--no-cost-model", "--no-repair"]) == 0
    return model, processor, folder / output


def other_inputs(model, processor):
    """Batches of other sizes and lengths than calibration had."""
    for count in (1, 5):
        if model.main_input_name == "input_ids":
            texts = tiny.sentences(count, seed=count, longest=30)
            yield processor(texts, padding=True, return_tensors="pt")
        elif model.main_input_name == "pixel_values":
            yield processor(tiny.pictures(count, seed=1), return_tensors="pt")
        else:
            yield processor(
                tiny.waves(count, 1, 3000 * count + 4000), sampling_rate=16000, return_tensors="pt"
            )


@pytest.mark.parametrize(
    "family, target, floor",
    [
        (tiny.classifier, "auto", 27),
        (tiny.classifier, "turbo", 25),
        (tiny.vit, "auto", 29),
        (tiny.wav2vec2, "turbo", 26),
    ],
)
def test_encoders_with_their_heads(family, target, floor, tmp_path):
    model, processor, path = quantize(family, tmp_path, "--target", target)
    result = torchscript.load(path)
    assert jitquant.explain(result).weight_share > 0.5
    for batch in other_inputs(model, processor):
        assert sqnr({"logits": model(**batch).logits}, result(**batch)) > floor


def test_embeddings_are_pooled_and_padding_is_masked(tmp_path):
    model, processor, path = quantize(tiny.embedder, tmp_path, "--target", "turbo")
    result, texts = (
        torchscript.load(path),
        ["the cat sat", "a bird flew over the tree and a dog ran home slowly"],
    )
    together = result(**processor(texts, padding=True, return_tensors="pt"))["sentence_embedding"]
    for text, embedding in zip(texts, together, strict=True):
        ids = processor(text, return_tensors="pt").input_ids
        expected = torch.nn.functional.normalize(model(ids).last_hidden_state.mean(1))[0]
        assert sqnr(expected, embedding) > 28
        # The mask and the token types may be left out.
        assert sqnr(embedding, result(ids)["sentence_embedding"][0]) > 35


def test_the_file_is_all_that_a_server_needs(tmp_path):
    _, processor, path = quantize(tiny.classifier, tmp_path)
    files = {"tokenizer.json": "", "config.json": ""}
    jitquant.load(path, extra_files=files)
    stored = tokenizers.Tokenizer.from_str(files["tokenizer.json"].decode())
    assert stored.encode("the cat sat").ids == processor("the cat sat").input_ids
    assert len(json.loads(files["config.json"])["id2label"]) == 3
    with zipfile.ZipFile(path) as archive:
        assert not [
            name
            for name in archive.namelist()
            if "/extra/" in name and str(tmp_path).encode() in archive.read(name)
        ]


def test_onnx_and_mobile_files_have_the_names_and_the_tokenizer(tmp_path):
    for name in ("onnx", "mobile"):
        (tmp_path / name).mkdir()
    model, processor, path = quantize(tiny.classifier, tmp_path / "onnx", output="m.onnx")
    *_, batch = other_inputs(model, processor)
    expected = model(**batch).logits
    session = onnxruntime.InferenceSession(path)
    (logits,) = session.run(["logits"], {name: x.numpy() for name, x in batch.items()})
    assert sqnr(expected, torch.from_numpy(logits)) > 22
    assert "tokenizer.json" in session.get_modelmeta().custom_metadata_map

    *_, path = quantize(tiny.classifier, tmp_path / "mobile", "--target", "portable", output="m.ptl")
    lite = mobile._load_for_lite_interpreter(path)
    assert sqnr(expected, lite(batch.input_ids, batch.attention_mask)["logits"]) > 22
    assert "tokenizer.json" in extra_files(path)


def test_an_embedding_of_the_first_token_goes_to_onnx(tmp_path):
    def first_token():
        tiny.save_pooling(tmp_path / "model", {"pooling_mode": "cls"}, "Normalize")
        return tiny.embedder()

    (tmp_path / "model").mkdir()
    model, processor, path = quantize(first_token, tmp_path, output="m.onnx")
    *_, batch = other_inputs(model, processor)
    (actual,) = onnxruntime.InferenceSession(path).run(None, {name: x.numpy() for name, x in batch.items()})
    expected = torch.nn.functional.normalize(model(**batch).last_hidden_state[:, 0])
    assert sqnr(expected, torch.from_numpy(actual)) > 28


@pytest.mark.parametrize("family", [tiny.llama, tiny.gpt2, tiny.t5, tiny.bart, tiny.whisper])
def test_in_float_a_generator_gives_the_tokens_of_transformers(family, tmp_path):
    jitquant.save_recipe([jitquant.Rule(None)], tmp_path / "float.json")
    model, processor, path = quantize(
        family, tmp_path, "--config", tmp_path / "float.json", "--max-samples", 1
    )
    result = torchscript.load(path)
    if family is tiny.gpt2:
        processor.pad_token = "<pad>"
    if family in (tiny.llama, tiny.gpt2):
        processor.padding_side = "left"
    for batch in other_inputs(model, processor):
        actual = result.generate(**batch, max_new_tokens=12)
        expected = model.generate(**batch, max_new_tokens=12, return_dict_in_generate=True).sequences
        assert actual.tolist() == expected.tolist()
    assert len(expected[:, -8:].unique()) > 3


def with_config(family, **changes):
    model, processor = family()
    model.config.update(changes)
    return type(model)(model.config), processor


# The wide weights of the tiny models make attention so sharp that it magnifies any quantization error.
def mild_t5():
    return with_config(tiny.t5, initializer_factor=1.0)


def mild_llama():
    return with_config(tiny.llama, initializer_range=0.08)


@pytest.mark.parametrize(
    "family, target, floor", [(tiny.llama, "turbo", 21), (mild_t5, "turbo", 34), (tiny.whisper, "auto", 25)]
)
def test_a_quantized_generator_keeps_its_logits(family, target, floor, tmp_path):
    model, processor, path = quantize(family, tmp_path, "--target", target)
    result = torchscript.load(path)
    assert jitquant.explain(result).weight_share > 0.5
    *_, batch = other_inputs(model, processor)
    if family is tiny.llama:
        keep = batch.attention_mask.bool()
    else:
        batch["decoder_input_ids"] = result.generate(**batch, max_new_tokens=20, end_tokens=[])
        keep = ...
    assert sqnr(model(**batch).logits[keep], result(**batch)["logits"][keep]) > floor


def logits_of_steps(result, tokens, prompt_length):
    """The logits at each position from the prompt's last on, with the later tokens fed one at a time."""
    logits, cache = result.prompt(tokens[:, :prompt_length])
    steps = [logits]
    for token in tokens[:, prompt_length:].unbind(1):
        logits, cache = result.step(token, cache)
        steps.append(logits)
    return torch.stack(steps, 1)


@pytest.mark.parametrize("target, bits, floor", [("auto", 8, 28), ("turbo", 4, 16)])
def test_error_does_not_build_up_over_many_steps(target, bits, floor, tmp_path):
    model, _, path = quantize(mild_llama, tmp_path, "--target", target, "--weight-bits", bits)
    result, tokens = torchscript.load(path), torch.randint(len(tiny.SPECIAL), tiny.VOCABULARY, (4, 103))
    assert ("4-bit" in layer_text(result)) == (bits == 4)
    expected, actual = model(tokens).logits[:, 3:], logits_of_steps(result, tokens, 4)
    early, late = (sqnr(expected[:, part], actual[:, part]) for part in (slice(25), slice(75, 100)))
    assert late > floor and late > early - 3


@pytest.mark.parametrize("family, figure", [(tiny.embedder, "cosine"), (tiny.gpt2, "kl")])
def test_compare_inspect_and_bench_take_such_a_model(family, figure, tmp_path, capsys, monkeypatch):
    quantize(family, tmp_path)
    monkeypatch.chdir(tmp_path)

    def run(command):
        capsys.readouterr()
        assert cli.main(command.split()) == 0
        return capsys.readouterr().out

    report = json.loads(run("compare model m.pt --hf --inputs lines.txt --json"))
    assert report["layers"] and 18 < report["outputs"][0]["sqnr"] < 80
    assert abs(report["outputs"][0][figure] - (figure == "cosine")) < 0.05
    dry_run = json.loads(run("inspect model --hf --calibration lines.txt --no-cost-model --no-repair --json"))
    done = json.loads(run("inspect m.pt --json"))
    assert dry_run["dry_run"] and dry_run["summary"] == done["summary"]
    assert (
        len(run("inspect m.pt --all").splitlines()) > len(done["ops"]) > len(run("inspect m.pt").splitlines())
    )
    tiny.save(tiny.llama, tmp_path / "other")
    assert cli.main("compare other m.pt --hf --inputs lines.txt".split()) == 2
    assert "other is a llama one" in capsys.readouterr().err
    assert "1.00x" in run("bench m.pt --seconds 0.01")


def quantize_from_the_hub(name, folder, target, samples):
    try:
        transformers.AutoConfig.from_pretrained(name)
    except OSError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"the hub does not serve {name}: {error}")
    (folder / "lines.txt").write_text("\n".join(tiny.sentences(samples)))
    command = ["quantize", name, "--hf", "--calibration", folder / "lines.txt", "-o", folder / "m.pt"]
    assert cli.main([*map(str, command), "--target", target, "--no-repair"]) == 0
    return torchscript.load(folder / "m.pt")


def test_a_real_generator(tmp_path):
    name = "distilbert/distilgpt2"
    result = quantize_from_the_hub(name, tmp_path, "turbo", samples=2)
    assert (tmp_path / "m.pt").stat().st_size < 90e6
    model, tokenizer = (
        transformers.AutoModelForCausalLM.from_pretrained(name),
        transformers.AutoTokenizer.from_pretrained(name),
    )
    prompt = tokenizer("The history of the printing press begins", return_tensors="pt").input_ids
    tokens = result.generate(prompt, max_new_tokens=64, temperature=0.8, top_p=0.9, end_tokens=[])
    expected = model(tokens).logits[0, prompt.size(1) - 1 :].log_softmax(1)
    actual = logits_of_steps(result, tokens, prompt.size(1))[0].log_softmax(1)
    divergence = (expected.exp() * (expected - actual)).sum(1)
    assert len(divergence) == 65 and divergence.mean() < 0.005 and divergence.max() < 0.03


@pytest.mark.parametrize("target", ["auto", "turbo"])
def test_a_real_embedding_model(target, tmp_path):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    result = quantize_from_the_hub(name, tmp_path, target, samples=16)
    assert (tmp_path / "m.pt").stat().st_size < 26e6
    # The model reads 256 tokens, so it sees the second topic and not the third.
    topics = ["A compiler turns programs into faster ones. ", "Bake the bread for an hour. ", "It may snow. "]
    texts = ["Quantization trades precision for speed.", "".join(topic * 18 for topic in topics) * 2]
    expected = SentenceTransformer(name, device="cpu").encode(texts, convert_to_tensor=True)
    backend, processor = tiny.stored_tokenizers(extra_files(tmp_path / "m.pt"), tmp_path / "unpacked")
    together = result(**processor(texts, padding=True, truncation=True, return_tensors="pt"))
    alone = [result(torch.tensor([backend.encode(text).ids]))["sentence_embedding"] for text in texts]
    for actual in (together["sentence_embedding"], torch.cat(alone)):
        assert torch.cosine_similarity(expected, actual).min() > 0.995
