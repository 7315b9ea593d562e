"""tools/check-deployment builds the examples and names them in RUN_MODEL and GENERATE."""

import json
import math
import os
import shutil
import subprocess

import pytest
import torch
import torch.nn.functional as F
from networks import cnn
from support import EVERY_LAYER, samples, script, sqnr
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers
from torch import nn
from turbo_ops.versions import save_for_version

import jitquant
from jitquant.passes import torchscript
from jitquant.passes.backend import turbo_library

RUN_MODEL = os.environ.get("RUN_MODEL")
GENERATE = os.environ.get("GENERATE")

pytestmark = pytest.mark.skipif(not (RUN_MODEL and GENERATE), reason="the C++ examples are not built")


def run_model(name, x, folder, *options):
    x.numpy().tofile(folder / "x.f32")
    command = [RUN_MODEL, *options, name, "x.f32", *map(str, x.shape)]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def serve(model, x, folder, *options):
    model.save(folder / "m.pt")
    return run_model("m.pt", x, folder, *options)


def scores_of(done):
    assert done.returncode == 0, done.stderr
    scores = torch.zeros(1, 5)
    for index, value in map(str.split, done.stdout.splitlines()):
        scores[0, int(index)] = float(value)
    return scores


@pytest.mark.parametrize("target", ["auto", "portable", "turbo"])
def test_a_result_runs_in_libtorch(target, tmp_path):
    model, inputs = cnn(), samples(1, 3, 8, 8)
    quantized = jitquant.quantize(model, inputs, target=target, cost_model=False)
    assert jitquant.explain(quantized).mac_share == 1
    options = []
    if target == "turbo":
        options = ["--library", shutil.copy(turbo_library.path(), tmp_path / "kernels.so")]

    scores = scores_of(serve(quantized, inputs[0], tmp_path, *options))
    assert sqnr(quantized(inputs[0]), scores) > 80
    assert sqnr(model(inputs[0]), scores) > 30


class Hybrid(nn.Module):
    """Its calls have all that AOTInductor passes in a special way: infinity, no view, free sizes and None."""

    def __init__(self):
        super().__init__()
        self.stem, self.body = nn.Conv2d(3, 8, 3, 2, 1), nn.Conv2d(8, 8, 3, padding=1)
        self.norm, self.gru, self.head = nn.LayerNorm(8), nn.GRU(8, 8, batch_first=True), nn.Linear(8, 5)

    def forward(self, image):
        tokens = self.norm(self.body(self.stem(image).clamp(max=1.0)).flatten(2).transpose(1, 2))
        batch, length, _ = tokens.shape
        heads = tokens.reshape(batch, length, 2, 4).transpose(1, 2)
        scores = (heads @ heads.transpose(2, 3)).masked_fill(torch.arange(length) % 3 == 1, -math.inf)
        mixed = (scores.softmax(-1) @ heads).transpose(1, 2).reshape(batch, length, 8)
        return self.head(self.gru(F.scaled_dot_product_attention(mixed, mixed, mixed))[0][:, -1])


@torch.no_grad()
def test_a_turbo_result_runs_as_an_aotinductor_package(tmp_path, monkeypatch):
    inputs = samples(2, 3, 8, 6, count=2)
    config = {"stem": "dynamic-per-sample"}
    result = jitquant.quantize(script(Hybrid()), inputs, target="turbo", config=config, **EVERY_LAYER)
    jitquant.export_pt2(result, tmp_path / "m.pt2", inputs)
    program = torch.export.load(tmp_path / "m.pt2")
    for op in (
        "per_sample_convolution",
        "convolution",
        "normalize",
        "eager_attention",
        "attention",
        "recurrent",
    ):
        assert f"jitquant_turbo.{op}." in str(program.graph)
    # The package then checks that each op gives the sizes and strides that its shape function promised.
    monkeypatch.setenv("AOTI_RUNTIME_CHECK_INPUTS", "1")
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "cache"))
    # Torch compiles for sizes of 2 or more, so its check of lower bounds would refuse a size of 1.
    options = {"aot_inductor.check_lowerbound": False, "aot_inductor.precompile_headers": False}
    options["cpp.cxx"] = ("g++",)
    package = torch._inductor.aoti_compile_and_package(
        program, package_path=str(tmp_path / "package.pt2"), inductor_configs=options
    )
    compiled = jitquant.load(package)
    cropped, transposed = torch.randn(2, 3, 9, 12)[..., :8], torch.randn(2, 8, 9, 3).permute(0, 3, 1, 2)
    for x in (inputs[0], torch.randn(1, 3, 1, 1), torch.randn(3, 3, 5, 14), cropped, transposed):
        assert torch.equal(compiled(x), result(x.contiguous()))

    x = torch.randn(1, 3, 7, 7)
    assert sqnr(result(x), scores_of(run_model(package, x, tmp_path, "--library", turbo_library.path()))) > 80
    done = run_model(package, x, tmp_path)
    assert done.returncode == 1 and "jitquant_turbo::" in done.stderr


def test_a_turbo_result_says_which_library_it_lacks(tmp_path):
    (x,) = samples(1, 3, 8, 8, count=1)
    result = jitquant.quantize(cnn(), [x], target="turbo", cost_model=False)
    assert "Unknown builtin op: jitquant_turbo::require_version" in serve(result, x, tmp_path).stderr
    save_for_version(result, tmp_path / "m.pt", 99)
    done = run_model("m.pt", x, tmp_path, "--library", turbo_library.path())
    assert done.returncode == 1 and "needs version 99 of" in done.stderr


def test_neither_the_examples_nor_the_kernel_library_links_python():
    for binary in (RUN_MODEL, GENERATE, turbo_library.path()):
        libraries = subprocess.run(["ldd", binary], capture_output=True, text=True, check=True).stdout
        names = [line.split()[0] for line in libraries.splitlines()]
        assert "libtorch_cpu.so" in names
        assert not [name for name in names if "python" in name]


PROMPT = (
    "<|im_start|>user\nIt's 2024, and we'll pay ½ of 1234.50 €!  \n\n\tNaïve\u00a0café, 日本語 ٣٤ 👩\u200d🔬 "
    "aaaaa  \u180e <tool><tool>s <|im_end|> <|im_ "
)


class Parrot(torch.nn.Module):
    """Prints what it is given, and continues a prompt with its first tokens."""

    @torch.jit.export
    def generate(
        self,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor | None = None,
        max_new_tokens: int | None = None,
        temperature: float = 0.0,
        top_k: int = 0,
        end_tokens: list[int] | None = None,
        top_p: float = 1.0,
        min_p: float = 0.0,
    ) -> torch.Tensor:
        ids: list[list[int]] = input_ids.tolist()
        print(ids)
        print(max_new_tokens, temperature, top_k, top_p, min_p)
        return torch.cat([input_ids, input_ids[:, :max_new_tokens]], 1)


def trained_tokenizer(*first_steps):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.decoder = decoders.ByteLevel()
    # Trained on text that is not split, it has merges that show any wrong split.
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    pieces = [PROMPT[start : start + 3] for start in range(len(PROMPT))]
    trainer = trainers.BpeTrainer(special_tokens=["<|im_start|>", "<|im_end|>"], show_progress=False)
    tokenizer.train_from_iterator(pieces, trainer)
    tokenizer.add_tokens(["<tool>", "<tool>s", AddedToken("s <|im", normalized=True)])
    words = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*first_steps, words]) if first_steps else words
    return tokenizer


def generate(description, folder, *arguments):
    torchscript.script(Parrot()).save(folder / "m.pt", _extra_files={"tokenizer.json": description})
    command = [GENERATE, folder / "m.pt", *arguments]
    return subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace")


@pytest.mark.parametrize("steps", [[], [pre_tokenizers.Digits(True)], [pre_tokenizers.Digits(False)]])
def test_generate_encodes_and_decodes_as_the_tokenizers_library_does(steps, tmp_path):
    tokenizer = trained_tokenizer(*steps)
    # The vocabulary has no Z.
    ids = tokenizer.encode(PROMPT + "Z").ids
    done = generate(tokenizer.to_str(), tmp_path, PROMPT + "Z", "1000")
    assert done.stdout == f"{[ids]}\n1000 0. 0 1. 0.\n{tokenizer.decode(ids)}\n", done.stderr


def test_generate_reads_merges_as_older_files_write_them(tmp_path):
    tokenizer = trained_tokenizer()
    description = json.loads(tokenizer.to_str())
    description["model"]["merges"] = [" ".join(pair) for pair in description["model"]["merges"]]
    done = generate(json.dumps(description), tmp_path, PROMPT)
    assert done.stdout.startswith(f"{[tokenizer.encode(PROMPT).ids]}\n"), done.stderr


def test_generate_passes_its_options_on(tmp_path):
    arguments = "<tool>user 1 --temperature 0.5 --top-k 7 --top-p 0.75 --min-p 0.25".split()
    done = generate(trained_tokenizer().to_str(), tmp_path, *arguments)
    assert done.stdout.splitlines()[1:] == ["1 0.5 7 0.75 0.25", "<tool>"], done.stderr


@pytest.mark.parametrize(
    ("change", "lack"),
    [
        ({"model": {"type": "WordPiece"}}, "the model WordPiece"),
        ({"model": {"merges": [], "byte_fallback": True}}, "the option byte_fallback"),
        ({"normalizer": {"type": "NFC"}}, "the normalizer NFC"),
        ({"pre_tokenizer": {"type": "Metaspace"}}, "the pre-tokenizer Metaspace"),
        ({"pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": True}}, "the option add_prefix_space"),
        ({"post_processor": {"type": "RobertaProcessing"}}, "the post-processor RobertaProcessing"),
        ({"decoder": None}, "the decoder none"),
        ({"added_tokens": [{"lstrip": True}]}, "the option lstrip"),
    ],
)
def test_generate_names_what_its_tokenizer_lacks(change, lack, tmp_path):
    done = generate(json.dumps(json.loads(trained_tokenizer().to_str()) | change), tmp_path, "a")
    assert done.returncode == 1 and f"does not implement {lack}" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [([""], "prompt is empty"), ([b"caf\xe9"], "not UTF-8"), (["a", "many"], "MAX_NEW_TOKENS must be")],
)
def test_generate_refuses_bad_arguments(arguments, message, tmp_path):
    done = generate(trained_tokenizer().to_str(), tmp_path, *arguments)
    assert done.returncode == 1 and message in done.stderr


def test_generate_refuses_an_archive_without_a_tokenizer(tmp_path):
    done = generate("", tmp_path, "a")
    assert done.returncode == 1 and "must hold a tokenizer.json" in done.stderr
