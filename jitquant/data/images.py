"""Turns photographs into tensors."""

import contextlib
import importlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..passes.errors import CalibrationError, ConfigError
from ..runtime.extras import require

# The package to install for each format that Pillow leaves to a plugin.
_PLUGINS = {
    ".heic": "pillow-heif",
    ".heif": "pillow-heif",
    ".hif": "pillow-heif",
    ".jxl": "pillow-jxl-plugin",
}
SUFFIXES = frozenset(_PLUGINS).union(
    ".jpg .jpeg .jpe .jfif .mpo .jp2 .j2k .png .apng .bmp .webp .avif .tif .tiff .tga .qoi .gif".split(),
    ".ppm .pgm .pbm .pnm".split(),
)

_MAX_SIDE = 16384
_MAX_PIXELS = 1 << 26
# Up to this many times a crop's pixels, the whole image is resized, which rounds exactly as torchvision does.
_MAX_WASTE = 16
# The largest aspect ratio that is kept. An image of a long line of text has about half of it.
_MAX_ASPECT = 100

Size = int | tuple[int, int]


@dataclass(frozen=True, kw_only=True)
class ImageFormat:
    """How a model expects its images: float32, channels first, as ``(pixel / 255 - mean) / std``.

    ``resize`` is the length of the shorter side, or a height and a width. ``crop`` then cuts a square,
    or a height and a width, from the centre. ``channels`` is ``rgb``, ``bgr`` or ``gray``.
    """

    resize: Size | None = None
    crop: Size | None = None
    mean: Sequence[float] = (0.0,)
    std: Sequence[float] = (1.0,)
    channels: str = "rgb"

    def __post_init__(self) -> None:
        if self.channels not in ("rgb", "bgr", "gray"):
            raise ConfigError(f"channels must be rgb, bgr or gray, not {self.channels!r}.")
        count = 1 if self.channels == "gray" else 3
        for name, values in (("mean", self.mean), ("std", self.std)):
            if np.shape(values) not in ((1,), (count,)) or not np.isfinite(values).all():
                raise ConfigError(f"{name} needs one number, or one for each {self.channels} channel.")
        if min(self.std) <= 0:
            raise ConfigError("std must be positive.")
        for name, size in (("resize", self.resize), ("crop", self.crop)):
            if size is not None and not all(1 <= side <= _MAX_SIDE for side in _sides(size)):
                raise ConfigError(f"{name} must be between 1 and {_MAX_SIDE} pixels, not {size}.")

    @classmethod
    def imagenet(cls) -> "ImageFormat":
        """What most models that were trained on ImageNet expect."""
        return cls(resize=256, crop=224, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))


def read_image(path: Path, form: ImageFormat) -> torch.Tensor:
    """A batch of one image."""
    image = _resized_and_cropped(path, _decoded(path, "L" if form.channels == "gray" else "RGB"), form)
    pixels = torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1)
    if form.channels == "bgr":
        pixels = pixels.flip(0)
    mean, std = (torch.tensor(list(v), dtype=torch.float32).view(-1, 1, 1) for v in (form.mean, form.std))
    return ((pixels.contiguous() / 255 - mean) / std)[None]


def decode_image(path: Path, mode: str = "RGB") -> Any:
    """A Pillow image for a model's own processor. A very elongated image is cropped to its middle.

    A processor scales the shorter side up before it crops, which would take gigabytes for such an image.
    """
    image = _decoded(path, mode)
    left, top = (max(0, side - _MAX_ASPECT * min(image.size)) // 2 for side in image.size)
    return image.crop((left, top, image.width - left, image.height - top)) if left or top else image


def _decoded(path: Path, mode: str) -> Any:
    """An upright Pillow image, with 8 bits to a channel."""
    pillow, operations = require("PIL.Image", "data"), require("PIL.ImageOps", "data")
    if remedy := missing_plugin(path.suffix.lower()):
        raise CalibrationError(f"{path} cannot be read as an image. {remedy}")
    try:
        # Decoding ignores a PNG's checksums, and verifying uses the image up.
        with pillow.open(path) as stored:
            stored.verify()
        # Given a path, Pillow maps a plain TIFF into memory, and scrambles one that is stored on its side.
        with path.open("rb") as file, pillow.open(file) as stored:
            stored.load()
            # Viewers ignore unreadable EXIF too. A malformed tag raises only after the image is turned.
            with contextlib.suppress(Exception):
                operations.exif_transpose(stored, in_place=True)
            return _in_8_bits(pillow, stored).convert(mode)
    except Exception as error:
        # Each of Pillow's decoders fails with types of its own.
        raise CalibrationError(f"{path} cannot be read as an image ({error}). Remove it.") from error


def missing_plugin(suffix: str) -> str | None:
    """Load the plugin that Pillow needs for such files. If that is not installed, say how to get it."""
    if suffix not in _PLUGINS:
        return None
    known = require("PIL.Image", "data").registered_extensions
    if suffix not in known():
        for name in ("pi_heif", "pillow_heif"):
            with contextlib.suppress(ImportError):
                importlib.import_module(name).register_heif_opener()
        with contextlib.suppress(ImportError):
            importlib.import_module("pillow_jxl")
    return None if suffix in known() else f"To read {suffix} files, run `pip install {_PLUGINS[suffix]}`."


def _in_8_bits(pillow: Any, image: Any) -> Any:
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PPM", "PNG")):
        # These span 16 bits, which Pillow would clip instead of scaling them.
        return pillow.fromarray((np.array(image) >> 8).astype(np.uint8))
    if image.mode in ("I", "F"):
        raise ValueError("its 32-bit pixels have no fixed range")
    return image.convert("RGBA") if image.mode == "P" else image


def _resized_and_cropped(path: Path, image: Any, form: ImageFormat) -> Any:
    height, width = _resized_sides(image, form.resize)
    rows, columns = (height, width) if form.crop is None else _sides(form.crop)
    if rows > height or columns > width:
        raise CalibrationError(
            f"{path} is {height}x{width}, too small to crop to {rows}x{columns}. Resize it to at least that."
        )
    if form.resize and max(rows, columns) > _MAX_SIDE and rows * columns > _MAX_PIXELS:
        raise CalibrationError(
            f"{path} is {image.height}x{image.width}, so thin that resizing makes it {height}x{width}. "
            "Remove it, or crop the images too."
        )
    top, left = round((height - rows) / 2), round((width - columns) / 2)
    box = left, top, left + columns, top + rows
    bilinear = require("PIL.Image", "data").Resampling.BILINEAR
    if height * width <= _MAX_WASTE * rows * columns:
        return image.resize((width, height), bilinear).crop(box)
    sides = zip(box, image.size * 2, (width, height) * 2, strict=True)
    source_box = [edge * stored / resized for edge, stored, resized in sides]
    return image.resize((columns, rows), bilinear, source_box)


def _resized_sides(image: Any, size: Size | None) -> tuple[int, int]:
    if not isinstance(size, int):
        return size or (image.height, image.width)
    shorter = min(image.size)
    return image.height * size // shorter, image.width * size // shorter


def _sides(size: Size) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else size
