"""Modules that users quantize themselves, through an observed class and a quantized class."""

from .mappings import CustomModules

__all__ = ["CustomModules"]
