"""Takes a Hugging Face model from its name to something that ``quantize`` can work on.

``loading`` makes a ``Pretrained`` from ``checkpoints`` or ``copies``, with ``sentence_models`` for those of
sentence-transformers and ``tokenization`` for the tokenizer that is stored. ``inputs`` feeds it files, or its
``own_text``. ``encoders`` and ``decoders`` trace it, ``omitted`` fills in the inputs that a caller may leave
out, and ``generator`` is the TorchScript that generates text around a traced decoder. ``subject`` puts these
together. ``stand_ins`` makes a result look like its model again, ``api`` has the two functions that users
call, and ``answers`` runs a model's task for the command.
"""

from .loading import load
from .pretrained import Pretrained

__all__ = ["Pretrained", "load"]
