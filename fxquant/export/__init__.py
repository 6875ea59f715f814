"""One lowering to integers, and the writers of files."""

from fxquant.export.interface import FreeDim
from fxquant.export.onnx.writing import export_onnx
from fxquant.export.torch.program import export_package, export_program
from fxquant.export.torch.torchscript import export_torchscript
from fxquant.runtimes.executorch.write import export_executorch
from fxquant.runtimes.litert.write import export_litert

__all__ = [
    "FreeDim",
    "export_executorch",
    "export_litert",
    "export_onnx",
    "export_package",
    "export_program",
    "export_torchscript",
]
