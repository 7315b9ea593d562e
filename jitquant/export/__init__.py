"""Writes a model for other runtimes than torch's own. Each file is run and checked before it is kept."""

from .mobile import MobileExport, export_mobile
from .onnx import OnnxExport, export_onnx

__all__ = ["MobileExport", "OnnxExport", "export_mobile", "export_onnx"]
