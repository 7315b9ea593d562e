"""Describes the version of torch that will load a quantized model."""

import re
from dataclasses import dataclass

from ..errors import ConfigError

Version = tuple[int, int]


@dataclass(frozen=True)
class Runtime:
    """The torch that loads a model. Without ``oldest_torch`` it is as new as the one that quantizes."""

    oldest_torch: Version | None = None
    quantized_dtypes: bool = True

    def has(self, version: Version) -> bool:
        return self.oldest_torch is None or self.oldest_torch >= version


THIS_TORCH = Runtime()


def parse_version(text: str) -> Version:
    """The major and minor number of a version such as "2.7" or "2.7.1+cpu"."""
    found = re.fullmatch(r"(\d{1,4})\.(\d{1,4})(\.\d\S*)?", text) if isinstance(text, str) else None
    if found is None:
        raise ConfigError(f'A version of torch is a string such as "2.7" or "2.7.1", not {text!r}.')
    return int(found[1]), int(found[2])


def show_version(version: Version) -> str:
    return "{}.{}".format(*version)
