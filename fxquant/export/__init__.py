"""One lowering to integers, and the writers of files."""

from fxquant.export.executorch import export_executorch
from fxquant.export.interface import FreeDim
from fxquant.export.litert import export_litert
from fxquant.export.onnx import export_onnx
from fxquant.export.program import export_package, export_program
from fxquant.export.torchscript import export_torchscript

__all__ = [
    "FreeDim",
    "export_executorch",
    "export_litert",
    "export_onnx",
    "export_package",
    "export_program",
    "export_torchscript",
]
