"""Takes a Hugging Face model from its name to something that ``quantize`` can work on.

``pretrained`` loads it, ``inputs`` feeds it files, ``encoders`` and ``decoders`` trace it, and
``generator`` is the TorchScript that generates text around a traced decoder.
"""

from .pretrained import Pretrained, load

__all__ = ["Pretrained", "load"]
