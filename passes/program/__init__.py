"""A model as a ``Program``, the ways into and out of one, and the runner of passes."""

from .program import Program

__all__ = ["Program"]
