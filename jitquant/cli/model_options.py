"""The options that say which model a command works on, and that model with its samples."""

import argparse
import gc
from pathlib import Path

from .. import hf
from ..hf import inputs
from ..hf.subject import Subject, traced
from ..passes.errors import ConfigError
from ..runtime import archives, models
from . import sample_options

_PRETRAINED_SUFFIXES = (".json", ".safetensors", ".bin", ".txt", ".model", ".jinja")


def configure(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "Hugging Face",
        f"Samples are then text, images or audio, of which {inputs.SAMPLES} are taken by default, or "
        f"{inputs.SAMPLES_OF_A_GENERATOR} for a generator.",
    )
    group.add_argument("--hf", action="store_true", help="the model is a name on the hub, or its folder")
    group.add_argument("--revision", metavar="NAME", help="a branch, tag or commit on the hub")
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
    if options.revision:
        raise ConfigError("--revision picks a version of a model on the hub, so it needs --hf.")
    if not model.is_file() and ((model / "config.json").exists() or _is_like_a_hub_name(model)):
        raise ConfigError(f"There is no model file at {model}. If that is a Hugging Face model, add --hf.")
    archive = models.compiled(model)
    samples = sample_options.read(options, archive)
    return Subject(archive, samples, samples, archives.extra_files(model), model.stat().st_size)


def _is_like_a_hub_name(model: Path) -> bool:
    return len(model.parts) == 2 and not model.parent.exists() and model.suffix not in (".pt", ".pth", ".pt2")


def _pretrained(options: argparse.Namespace, name: str, may_generate: bool) -> Subject:
    path = sample_options.path_for_processor(options)
    pretrained = hf.load(name, options.revision)
    # Transformers has made very many objects, which Python's collector would search again and again.
    gc.freeze()
    return traced(pretrained, path, options.columns, options.max_samples, may_generate)
