"""Traces a module that TorchScript cannot compile, and refuses a trace that would be wrong on other input.

``examples`` binds the user's samples, ``recording`` runs the tracer while ``peeks`` watches, ``checking``
holds the trace against the module on ``variations``, ``doubts`` settles what those leave open, ``limits``
finds the ranges that the module demands, and ``interface`` gives the trace the module's signature.
"""

from .entry_points import Arguments, EntryPoint
from .trace import compiled, trace

__all__ = ["Arguments", "EntryPoint", "compiled", "trace"]
