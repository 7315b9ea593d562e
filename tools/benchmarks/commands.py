"""The suites on what ``jitquant quantize --hf`` writes: its cost and accuracy, generating, and loading."""

import functools
import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import jitquant

from . import measures
from .processes import cost_of_command, cost_of_loading, in_fresh_process
from .tables import DEFAULT, FLOAT, TURBO, Rows
from .workload import PASSAGE_WORDS, Workload, first_words, speak

NEW_TOKENS, SPOKEN_WORDS = 32, 20
FOUR_BITS = f"{TURBO}, 4 bits"
OPTIONS = {DEFAULT: [], TURBO: ["--target", "turbo"], FOUR_BITS: ["--target", "turbo", "--weight-bits", "4"]}

Inputs = dict[str, Tensor]


@dataclass(frozen=True)
class Decoder:
    checkpoint: str
    variants: tuple[str, ...] = (DEFAULT, TURBO)

    kind, output = "AutoModelForCausalLM", "logits"

    @functools.cached_property
    def processor(self) -> Any:
        import transformers

        return transformers.AutoProcessor.from_pretrained(self.checkpoint)

    @functools.cached_property
    def original(self) -> Any:
        import transformers

        return getattr(transformers, self.kind).from_pretrained(self.checkpoint, dtype=torch.float32)

    def write_calibration(self, passages: list[str], folder: Path) -> Path:
        (path := folder / "passages.txt").write_text("\n".join(passages), "utf-8")
        return path

    def inputs(self, passage: str, folder: Path) -> Inputs:
        return dict(self.processor(passage, truncation=True, max_length=PASSAGE_WORDS, return_tensors="pt"))

    def expected(self, inputs: Inputs) -> Tensor:
        return self.original(**inputs).logits


class Embedder(Decoder):
    output = "sentence_embedding"

    @functools.cached_property
    def original(self) -> Any:
        from sentence_transformers import SentenceTransformer

        return SentenceTransformer(self.checkpoint, device="cpu").eval()

    def expected(self, inputs: Inputs) -> Tensor:
        return self.original(dict(inputs))[self.output]


class Translator(Decoder):
    kind, task = "AutoModelForSeq2SeqLM", "translate English to German: "

    def write_calibration(self, passages: list[str], folder: Path) -> Path:
        return super().write_calibration([self.task + passage for passage in passages], folder)

    def inputs(self, passage: str, folder: Path) -> Inputs:
        """The decoder is given the float model's translation."""
        source = super().inputs(self.task + first_words(passage, SPOKEN_WORDS), folder)
        return source | {"decoder_input_ids": self.original.generate(**source, max_new_tokens=NEW_TOKENS)}


class Whisper(Decoder):
    kind = "AutoModelForSpeechSeq2Seq"

    def write_calibration(self, passages: list[str], folder: Path) -> Path:
        for index, passage in enumerate(passages):
            speak(first_words(passage, SPOKEN_WORDS), folder / f"{index}.wav")
        return folder

    def inputs(self, passage: str, folder: Path) -> Inputs:
        """The decoder is given the words that were spoken."""
        import soundfile
        import soxr

        words, rate = first_words(passage, SPOKEN_WORDS), self.processor.feature_extractor.sampling_rate
        audio = soxr.resample(*soundfile.read(speak(words, folder / "spoken.wav")), rate)
        self.processor.tokenizer.set_prefix_tokens(language="english", task="transcribe")
        features = self.processor(audio, sampling_rate=rate, return_tensors="pt").input_features
        tokens = self.processor.tokenizer(words, return_tensors="pt").input_ids
        return {"input_features": features, "decoder_input_ids": tokens}


MODELS = {
    "MiniLM": Embedder("sentence-transformers/all-MiniLM-L6-v2"),
    "t5-small": Translator("google-t5/t5-small"),
    "whisper-tiny": Whisper("openai/whisper-tiny"),
    "SmolLM2-135M": Decoder("HuggingFaceTB/SmolLM2-135M-Instruct", (DEFAULT, TURBO, FOUR_BITS)),
}
GENERATORS = ("t5-small", "whisper-tiny", "SmolLM2-135M")
LARGEST = ("SmolLM2-135M",)


@functools.cache
def quantized(name: str, workload: Workload) -> dict[str, tuple[Path, dict[str, float]]]:
    """Each variant's file, and what it cost to make. The suites share them."""
    model, made = MODELS[name], {}
    (folder := workload.scratch / name).mkdir(exist_ok=True)
    calibration = model.write_calibration(workload.passages().calibration, folder)
    for variant in model.variants[-workload.sizes.variants :]:
        path = workload.scratch / f"{name}, {variant}.pt"
        command = ["quantize", model.checkpoint, "--hf", "--calibration", str(calibration), "-o", str(path)]
        made[variant] = path, in_fresh_process(cost_of_command, command + OPTIONS[variant])
    return made


def measure_command(name: str, workload: Workload) -> Rows:
    model = MODELS[name]
    tests = [model.inputs(passage, workload.scratch) for passage in workload.passages().test]
    expected = list(map(model.expected, tests))
    rows: Rows = {FLOAT: {"file_mb": round(sum(x.nbytes for x in model.original.parameters()) / 1e6, 1)}}
    for variant, (path, cost) in quantized(name, workload).items():
        result = jitquant.load(path)
        pairs = zip(expected, (result(**inputs)[model.output] for inputs in tests), strict=True)
        accuracy = measures.accuracy(pairs, are_logits=model.output == "logits")
        rows[variant] = {"file_mb": measures.megabytes([path]), **accuracy, **cost}
    return rows


def measure_generation(name: str, workload: Workload) -> Rows:
    model = MODELS[name]
    prompt = model.inputs(workload.passages().test[0], workload.scratch)
    prompt.pop("decoder_input_ids", None)
    request = {**prompt, "max_new_tokens": NEW_TOKENS}
    # No end token may cut a request short.
    calls = {FLOAT: functools.partial(model.original.generate, **request, min_new_tokens=NEW_TOKENS)}
    for variant, (path, _) in quantized(name, workload).items():
        calls[variant] = functools.partial(jitquant.load(path).generate, **request, end_tokens=[])
    timings = measures.timings(calls, workload.sizes.slow_rounds, calls=1)
    return {variant: {"ms": timing} for variant, timing in timings.items()}


def measure_loading(name: str, workload: Workload) -> Rows:
    paths = {variant: path for variant, (path, _) in quantized(name, workload).items()}
    rounds = [
        {variant: in_fresh_process(cost_of_loading, path) for variant, path in paths.items()}
        for _ in range(workload.sizes.slow_rounds)
    ]
    return {
        variant: {
            "ms": measures.timing_of([costs[variant]["seconds"] for costs in rounds]),
            "file_mb": measures.megabytes([path]),
            **{
                key: statistics.median(costs[variant][key] for costs in rounds)
                for key in ("peak_mb", "kept_mb")
            },
        }
        for variant, path in paths.items()
    }
