"""Real images that need no download: crops of the photographs that scikit-image installs."""

import itertools
import random
from collections.abc import Sequence
from importlib.resources import files

import numpy as np
import torch
from PIL import Image, ImageOps

# No photograph is in both sets.
CALIBRATION = ("astronaut.png", "coffee.png", "rocket.jpg", "camera.png")
HELD_OUT = ("chelsea.png", "motorcycle_left.png", "ihc.png", "coins.png")

SIDE = 224
MEAN, DEVIATION = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])


def crops(names: Sequence[str], count: int) -> list[Image.Image]:
    """Squares of random places and sizes, which are the same on each call."""
    draw, found = random.Random(0), []
    for name in itertools.islice(itertools.cycle(names), count):
        with Image.open(str(files("skimage") / "data" / name)) as photograph:
            side = int(min(photograph.size) * draw.uniform(0.6, 1))
            left, top = (draw.randint(0, length - side) for length in photograph.size)
            found.append(photograph.crop((left, top, left + side, top + side)))
    return found


def imagenet_input(image: Image.Image) -> torch.Tensor:
    """A batch of one image, as a model that was trained on ImageNet takes it."""
    pixels = torch.from_numpy(np.array(ImageOps.fit(image.convert("RGB"), (SIDE, SIDE)))) / 255
    return ((pixels - MEAN) / DEVIATION).permute(2, 0, 1)[None].contiguous()
