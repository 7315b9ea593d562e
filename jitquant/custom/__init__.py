"""Modules that users quantize themselves, through an observed class and a quantized class."""

from .mappings import (
    CustomModules,
    register_observed_custom_module_mapping,
    register_quantized_custom_module_mapping,
)

__all__ = [
    "CustomModules",
    "register_observed_custom_module_mapping",
    "register_quantized_custom_module_mapping",
]
