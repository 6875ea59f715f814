"""Turn a float PyTorch model into a small, fast, accurate quantized one.

`workflow.py` has `quantize`, and `exporting.py` the functions that write files. docs/architecture.md maps the rest.
"""

from fxquant import algorithms, formats, nn, passes, patterns, targets
from fxquant.blockwise import blocks
from fxquant.cutting import cut
from fxquant.errors import (
    AccuracyError,
    AccuracyWarning,
    CaptureError,
    CheckpointError,
    ConfigError,
    DataError,
    Error,
    ExportError,
    GuardError,
    ModelError,
    PassError,
    QuantMaxError,
)
from fxquant.export import FreeDim, Runtime
from fxquant.exporting import (
    export_executorch,
    export_file,
    export_litert,
    export_onnx,
    export_package,
    export_program,
    export_torchscript,
)
from fxquant.finetuning import finetune, param_groups
from fxquant.formats import Scheme, decode_float8, quant_max
from fxquant.graph import Leaf, opaque_modules
from fxquant.looking import diff, draw
from fxquant.nn import quantizers_off
from fxquant.patterns import refusals
from fxquant.reporting import Report, report
from fxquant.running.observing import observe
from fxquant.saving import load, save
from fxquant.search import choose_precisions
from fxquant.targets import FixedRange, Kernel, Target
from fxquant.tracing import capture
from fxquant.workflow import distill, find_groups, fold_batchnorm, quantize, recipe

__all__ = [
    "AccuracyError",
    "AccuracyWarning",
    "CaptureError",
    "CheckpointError",
    "ConfigError",
    "DataError",
    "Error",
    "ExportError",
    "FixedRange",
    "FreeDim",
    "GuardError",
    "Kernel",
    "Leaf",
    "ModelError",
    "PassError",
    "QuantMaxError",
    "Report",
    "Runtime",
    "Scheme",
    "Target",
    "algorithms",
    "blocks",
    "capture",
    "choose_precisions",
    "cut",
    "decode_float8",
    "diff",
    "distill",
    "draw",
    "export_executorch",
    "export_file",
    "export_litert",
    "export_onnx",
    "export_package",
    "export_program",
    "export_torchscript",
    "find_groups",
    "finetune",
    "fold_batchnorm",
    "formats",
    "load",
    "nn",
    "observe",
    "opaque_modules",
    "param_groups",
    "passes",
    "patterns",
    "quant_max",
    "quantize",
    "quantizers_off",
    "recipe",
    "refusals",
    "report",
    "save",
    "targets",
]
