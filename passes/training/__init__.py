"""Quantization-aware training: ``simulate`` inserts fake-quantizers, and ``adopt`` plans from them."""
