"""The data that the suites run on, and how much work they do."""

import random
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from typing import Generic, TypeVar

import photographs
from PIL import Image
from torch import Tensor

T = TypeVar("T")

# A passage has at least as many tokens as words, so a model that reads this many never sees padding.
PASSAGE_WORDS = 64
# This leaves out headings.
PARAGRAPH_WORDS = 9


@dataclass(frozen=True)
class Sizes:
    """A slow round runs batches, generates or loads. ``variants`` is the most results made of one model."""

    calibration_images: int
    test_images: int
    calibration_passages: int
    test_passages: int
    rounds: int
    slow_rounds: int
    variants: int


FULL = Sizes(64, 200, 16, 32, rounds=15, slow_rounds=5, variants=3)
SMOKE = Sizes(2, 2, 1, 1, rounds=2, slow_rounds=2, variants=1)


@dataclass(frozen=True)
class Split(Generic[T]):
    calibration: list[T]
    test: list[T]


@dataclass(frozen=True)
class Workload:
    image_folder: Path | None
    text_file: Path | None
    sizes: Sizes
    scratch: Path

    @property
    def description(self) -> str:
        images = self.image_folder.name if self.image_folder else "crops of scikit-image's photographs"
        return f"{images} and {self.text_file.name if self.text_file else 'the help topics of Python'}"

    def images(self) -> Split[Tensor]:
        counts = self.sizes.calibration_images, self.sizes.test_images
        if self.image_folder is None:
            parts = map(photographs.crops, (photographs.CALIBRATION, photographs.HELD_OUT), counts)
        else:
            suffixes = Image.registered_extensions()
            files = sorted(path for path in self.image_folder.rglob("*") if path.suffix.lower() in suffixes)
            parts = (map(Image.open, part) for part in _drawn(files, *counts, "images"))
        return Split(*(list(map(photographs.imagenet_input, part)) for part in parts))

    def _texts(self) -> list[str]:
        if self.text_file is None:
            return [paragraph for topic in topics.values() for paragraph in topic.split("\n\n")]
        return self.text_file.read_text("utf-8").splitlines()

    def paragraphs(self) -> Split[str]:
        """Texts at their own lengths, of which there are enough for two batches."""
        texts = {" ".join(words) for words in map(str.split, self._texts()) if len(words) >= PARAGRAPH_WORDS}
        counts = self.sizes.calibration_passages, 2 * self.sizes.test_passages
        return Split(*_drawn(sorted(texts), *counts, f"paragraphs of {PARAGRAPH_WORDS} words or more"))

    def passages(self) -> Split[str]:
        texts = self._texts()
        long = {first_words(text, PASSAGE_WORDS) for text in texts if len(text.split()) >= PASSAGE_WORDS}
        counts = self.sizes.calibration_passages, self.sizes.test_passages
        return Split(*_drawn(sorted(long), *counts, f"passages of {PASSAGE_WORDS} words or more"))


def first_words(text: str, count: int) -> str:
    return " ".join(text.split()[:count])


def speak(text: str, path: Path) -> Path:
    subprocess.run(["espeak-ng", "--stdin", "-w", path], input=text.encode(), check=True)
    return path


def _drawn(items: Sequence[T], calibration: int, test: int, noun: str) -> tuple[list[T], list[T]]:
    if len(items) < calibration + test:
        raise ValueError(f"The benchmark needs {calibration + test} {noun}, and there are {len(items)}.")
    drawn = random.Random(0).sample(items, calibration + test)
    return drawn[:calibration], drawn[calibration:]
