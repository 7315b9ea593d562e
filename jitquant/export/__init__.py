"""Exports a model to other runtimes. Each file is run and checked before it is written."""

from .mobile import MobileExport, export_mobile
from .onnx import OnnxExport, export_onnx

__all__ = ["MobileExport", "OnnxExport", "export_mobile", "export_onnx"]
