"""Turn a float PyTorch model into a small, fast, accurate quantized one."""

from fxquant import nn, passes, patterns
from fxquant.errors import CaptureError, ConfigError, DataError, Error, ExportError, GuardError, ModelError, PassError
from fxquant.export import export_onnx
from fxquant.graph import Leaf, opaque_modules
from fxquant.nn import quantizers_off
from fxquant.patterns import refusals
from fxquant.reporting import Report, report
from fxquant.targets import Target
from fxquant.tracing import capture
from fxquant.workflow import distill, find_groups, fold_batchnorm, quantize, recipe

__all__ = [
    "CaptureError",
    "ConfigError",
    "DataError",
    "Error",
    "ExportError",
    "GuardError",
    "Leaf",
    "ModelError",
    "PassError",
    "Report",
    "Target",
    "capture",
    "distill",
    "export_onnx",
    "find_groups",
    "fold_batchnorm",
    "nn",
    "opaque_modules",
    "passes",
    "patterns",
    "quantize",
    "quantizers_off",
    "recipe",
    "refusals",
    "report",
]
