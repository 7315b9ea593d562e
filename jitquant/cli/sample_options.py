"""The options that say where samples come from."""

import argparse
import dataclasses
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.jit import ScriptModule

from .. import data
from ..passes.errors import CalibrationError, ConfigError
from ..runtime import shape_note
from .option_types import numbers, positive, size

Samples = Mapping[str, Sequence[Any]]

_MAX_RANDOM_ELEMENTS = 2**28


def configure(parser: argparse.ArgumentParser, flag: str, may_be_random: bool = False) -> None:
    group = parser.add_argument_group("samples")
    group.add_argument(
        flag, dest="samples", action="append", default=[], metavar="[METHOD=]PATH",
        help="typical inputs: a .npy, .npz, .pt or .safetensors file, a folder of those, or a folder of "
        "images; repeat it for other methods than forward",
    )  # fmt: skip
    if may_be_random:
        group.add_argument(
            "--shape", type=shape, action="append", metavar="N,N,...[:DTYPE]",
            help="use a random input instead, as in 1,3,224,224 or 1,128:int64; give one for each argument",
        )  # fmt: skip
    group.add_argument("--max-samples", type=positive(int), metavar="N", help="take N, evenly spaced")
    group.add_argument(
        "--layout", default="auto", choices=["auto", *data.LAYOUTS],
        help="what an array holds (default: the first of these that the model accepts)",
    )  # fmt: skip
    group = parser.add_argument_group("images", "Pixels become (value / 255 - mean) / std, channels first.")
    group.add_argument(
        "--imagenet", action="store_true", help="resize 256, crop 224, ImageNet's mean and std"
    )
    group.add_argument("--resize", type=size, metavar="N|HxW", help="the shorter side, or both sides")
    group.add_argument("--crop", type=size, metavar="N|HxW", help="then cut this from the centre")
    group.add_argument("--mean", type=numbers, metavar="R,G,B", help="or one number (default: 0)")
    group.add_argument("--std", type=numbers, metavar="R,G,B", help="or one number (default: 1)")
    group.add_argument("--channels", choices=("rgb", "bgr", "gray"), help="default: rgb")


def paths(options: argparse.Namespace) -> list[Path | None]:
    return [_split(entry)[1] for entry in options.samples]


def path_for_processor(options: argparse.Namespace) -> Path | None:
    """The one file or folder to give to a Hugging Face model's tokenizer or processor."""
    if _images(options) or options.layout != "auto":
        raise ConfigError("With --hf, the model's own processor prepares samples. Leave out those options.")
    if len(options.samples) > 1:
        raise ConfigError("With --hf, give one file or folder of samples.")
    path = Path(options.samples[0]) if options.samples else None
    if path is not None and not path.exists():
        raise CalibrationError(f"There is no file or folder of samples at {path}. Check the path.")
    return path


def read(options: argparse.Namespace, model: ScriptModule) -> Samples | None:
    found = {}
    for method, path in map(_split, options.samples):
        if method in found:
            raise CalibrationError(f"There are two sets of samples for {method}. Put them in one folder.")
        found[method] = data.read_samples(
            path,
            model,
            method=method,
            layout=options.layout,
            images=_images(options),
            limit=options.max_samples,
        )
    return found or None


def read_or_invent(options: argparse.Namespace, model: ScriptModule, archives: Sequence[Path]) -> Samples:
    """The user's samples, or else random ones of the shapes that were given or that an archive notes."""
    if options.samples and options.shape:
        raise CalibrationError("Give --inputs or --shape, not both.")
    if found := read(options, model):
        return found
    noted = filter(None, map(shape_note.read, archives))
    shapes = {"forward": [options.shape]} if options.shape else next(noted, {})
    if not shapes:
        raise CalibrationError("The model has to be run, so give it --inputs PATH or --shape N,N,...")
    generator = torch.Generator().manual_seed(0)
    return {
        method: [tuple(_random(axes, dtype, generator) for axes, dtype in sample) for sample in each]
        for method, each in shapes.items()
    }


def shape(text: str) -> tuple[list[int], str]:
    sizes, _, dtype = text.partition(":")
    axes = [int(axis) for axis in sizes.replace("x", ",").split(",")]
    if min(axes) < 1 or not isinstance(getattr(torch, dtype or "float32", None), torch.dtype):
        raise ValueError(text)
    return axes, dtype or "float32"


def _random(axes: list[int], dtype_name: str, generator: torch.Generator) -> torch.Tensor:
    if math.prod(axes) > _MAX_RANDOM_ELEMENTS:
        raise CalibrationError(f"A random input may have {_MAX_RANDOM_ELEMENTS} elements; {axes} has more.")
    dtype = getattr(torch, dtype_name)
    # Ones are valid as token ids and as a mask alike.
    return (torch.randn(axes, generator=generator) if dtype.is_floating_point else torch.ones(axes)).to(dtype)


def _split(entry: str) -> tuple[str, Path]:
    method, equals, path = entry.partition("=")
    is_named = equals and method.isidentifier() and not Path(entry).exists()
    return (method, Path(path).expanduser()) if is_named else ("forward", Path(entry))


def _images(options: argparse.Namespace) -> data.ImageFormat | None:
    fields = (field.name for field in dataclasses.fields(data.ImageFormat))
    given = {name: value for name in fields if (value := getattr(options, name)) is not None}
    if options.imagenet:
        return dataclasses.replace(data.ImageFormat.imagenet(), **given)
    return data.ImageFormat(**given) if given else None
