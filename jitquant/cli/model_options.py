"""The options that say which model a command works on, and that model with its samples."""

import argparse
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch.jit import ScriptModule

from .. import hf
from ..hf import decoders, encoders, generation, inputs, single_pass, validation
from ..passes.errors import ConfigError
from ..runtime import archives
from . import sample_options

Samples = Mapping[str, Any]

_PRETRAINED_SUFFIXES = (".json", ".safetensors", ".bin", ".txt", ".model", ".jinja")


def _as_it_is(model: ScriptModule) -> ScriptModule:
    return model


@dataclass(frozen=True)
class Subject:
    """A float ``model`` and its ``samples``, with the ``files`` that go with its result.

    A generator's model is only its core. ``served`` makes the module that users call from a quantized
    one, ``core_of`` is its inverse, and ``served_samples`` are inputs for that module. ``check`` raises if
    that module, once it is saved and loaded, does not do what its core does.
    """

    model: ScriptModule
    samples: Samples | None
    served_samples: Samples | None
    files: dict[str, bytes]
    size_bytes: int
    served: Callable[[ScriptModule], ScriptModule] = _as_it_is
    core_of: Callable[[ScriptModule], ScriptModule] = _as_it_is
    check: Callable[[ScriptModule], None] | None = None


def configure(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "Hugging Face",
        f"Samples are then text, images or audio, of which {inputs.SAMPLES} are taken by default, or "
        f"{inputs.SAMPLES_OF_A_GENERATOR} for a generator.",
    )
    group.add_argument("--hf", action="store_true", help="the model is a name on the hub, or its folder")
    group.add_argument(
        "--column", dest="columns", action="append", default=[], metavar="NAME",
        help="the column of a CSV, TSV or JSONL file that holds the text; give two for pairs",
    )  # fmt: skip


def paths(options: argparse.Namespace, model: Path) -> list[Path | None]:
    """The files that a command reads its model and samples from. A result may go in a model's folder."""
    own = [model]
    if options.hf and model.is_dir():
        own = [file for file in model.rglob("*") if file.suffix in _PRETRAINED_SUFFIXES]
    return [*own, *sample_options.paths(options)]


def load(options: argparse.Namespace, model: Path, may_generate: bool = True) -> Subject:
    if options.hf:
        return _pretrained(options, model.as_posix(), may_generate)
    if options.columns:
        raise ConfigError("--column picks the text for a tokenizer, so it needs --hf.")
    if not model.is_file() and ((model / "config.json").exists() or _is_like_a_hub_name(model)):
        raise ConfigError(f"There is no model file at {model}. If that is a Hugging Face model, add --hf.")
    archive = archives.load(model)
    samples = sample_options.read(options, archive)
    return Subject(archive, samples, samples, archives.extra_files(model), model.stat().st_size)


def _is_like_a_hub_name(model: Path) -> bool:
    return len(model.parts) == 2 and not model.parent.exists() and model.suffix not in (".pt", ".pth")


def _pretrained(options: argparse.Namespace, name: str, may_generate: bool) -> Subject:
    path = sample_options.path_for_processor(options)
    pretrained = hf.load(name)
    if pretrained.generates and pretrained.model.config.is_encoder_decoder and not may_generate:
        raise ConfigError(f"An ONNX file holds one method, and {name} needs an encoder and a decoder.")
    batches = None if path is None else inputs.read(pretrained, path, options.columns, options.max_samples)
    samples = None if batches is None else {"forward": batches}
    files, size = pretrained.files, pretrained.weight_bytes
    if not pretrained.generates:
        return Subject(encoders.trace_encoder(pretrained, batches), samples, samples, files, size)
    if not may_generate:
        return Subject(single_pass.trace_single_pass(pretrained), samples, samples, files, size)
    core = decoders.trace_decoder(pretrained)
    calls = None if batches is None else validation.calibration_for(pretrained, core, batches)
    served = functools.partial(generation.generator_for, pretrained)
    core_of = functools.partial(generation.core_of, pretrained)
    check = functools.partial(
        validation.check_written, pretrained, batches or [inputs.example_batch(pretrained)]
    )
    return Subject(core, calls, samples, files, size, served, core_of, check)
