"""Quantization-aware training: ``simulate`` puts rounding in, and ``adopt`` makes a plan of it."""
