"""Traces a module that TorchScript cannot compile, and refuses a trace that would be wrong on other input.

``examples`` binds the user's samples. ``recording`` runs the tracer while ``value_reads`` logs data-dependent
reads. ``checking`` compares the trace with the module on ``variations``. ``guard_conditions`` and
``accepted_ranges`` find the run-time guards, and ``interface`` gives the trace the module's signature.
"""

from .entry_points import Arguments, EntryPoint
from .trace import compiled, trace

__all__ = ["Arguments", "EntryPoint", "compiled", "trace"]
