"""Quantization-aware training on a compiled model."""
