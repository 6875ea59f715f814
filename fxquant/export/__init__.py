"""One lowering to integers, and the writers of files."""

from fxquant.export.onnx import export_onnx

__all__ = ["export_onnx"]
