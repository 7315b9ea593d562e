"""Exports a model to other runtimes. Each file is run and checked before it is written."""

from .mobile import MobileExport, export_mobile
from .onnx import OnnxExport, export_onnx
from .pt2 import Pt2Export, export_pt2

__all__ = ["MobileExport", "OnnxExport", "Pt2Export", "export_mobile", "export_onnx", "export_pt2"]
