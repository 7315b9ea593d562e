"""Exports a model to other runtimes. Each file is run and checked before it is written."""

from .executorch import ExecuTorchExport, export_executorch
from .mobile import MobileExport, export_mobile
from .onnx import OnnxExport, export_onnx
from .pt2 import Pt2Export, export_pt2
from .triton import TritonExport, export_triton

__all__ = [
    "ExecuTorchExport",
    "MobileExport",
    "OnnxExport",
    "Pt2Export",
    "TritonExport",
    "export_executorch",
    "export_mobile",
    "export_onnx",
    "export_pt2",
    "export_triton",
]
