"""Extra files, for the formats whose metadata holds only text."""

import base64
from collections.abc import Mapping

# The extra file of a .pt2 that holds its model's manifest.
MANIFEST = "jitquant_manifest.json"

_BINARY = ";base64"


def encode(files: Mapping[str, bytes]) -> dict[str, str]:
    """A file that is not UTF-8 text goes in Base64, under ``NAME;base64``."""
    texts = {}
    for name, content in files.items():
        # A reader in C would end the text at a zero byte.
        if b"\0" not in content and (text := content.decode(errors="ignore")).encode() == content:
            texts[name] = text
        else:
            texts[name + _BINARY] = base64.b64encode(content).decode()
    return texts


def decode(texts: Mapping[str, str]) -> dict[str, bytes]:
    return {
        name.removesuffix(_BINARY): base64.b64decode(text) if name.endswith(_BINARY) else text.encode()
        for name, text in texts.items()
    }
