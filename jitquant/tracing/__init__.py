"""Traces a module that TorchScript cannot compile, and refuses a trace that would be wrong on other input.

``examples`` binds the user's samples, ``recording`` runs the tracer while ``peeks`` watches, ``checking``
holds the trace against the module on ``variations``, and ``interface`` gives it the module's signature.
"""

from .entry import Entry
from .trace import compiled, trace

__all__ = ["Entry", "compiled", "trace"]
