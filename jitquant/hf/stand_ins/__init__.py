"""Makes a result look like the model that it came from, so that the model's own library can drive it.

``stored`` reads the result's files. A stand-in is of a subclass of the model's class, with no layers:
``base`` has what all share, and ``encoder``, ``generator`` and ``sentence`` each have a ``forward`` that
calls the result. A generator's ``loops`` run on its ``decoding``, or on transformers' ``caches``. Those
modules import the libraries, so they are imported only when they are needed.
"""

from typing import Any

from ...passes.errors import ConfigError
from ..loading import library_errors
from .stored import Stored

LIBRARIES = TRANSFORMERS, SENTENCE_TRANSFORMERS = "transformers", "sentence-transformers"


def build(stored: Stored, library: str | None) -> Any:
    stored.check()
    with library_errors(stored.name), stored.unpacked() as folder:
        kind = stored.sentence_kind(folder)
        if kind and library == TRANSFORMERS:
            raise ConfigError(
                f"{stored.name} holds all the modules of a {kind}, so it cannot stand in for the encoder "
                "alone. For that, load the encoder with transformers, and give it to quantize_pretrained."
            )
        if kind or library == SENTENCE_TRANSFORMERS or (library is None and stored.is_reranker):
            from . import sentence

            return sentence.build(stored, folder, kind)
        from . import encoder, generator

        return (generator if stored.generates else encoder).build(stored, folder)
