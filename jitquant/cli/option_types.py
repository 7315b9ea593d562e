"""Kinds of value that options take."""

import argparse
import math
from collections.abc import Callable


def positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def positive_number(text: str) -> float:
        if not 0 < (value := kind(text)) < math.inf:
            raise argparse.ArgumentTypeError(f"{text} is not a positive number")
        return value

    return positive_number


def number(text: str) -> float:
    if not math.isfinite(value := float(text)):
        raise ValueError(text)
    return value


def numbers(text: str) -> tuple[float, ...]:
    return tuple(map(number, names(text)))


def names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def size(text: str) -> int | tuple[int, int]:
    height, by, width = text.lower().partition("x")
    return (int(height), int(width)) if by else int(height)
