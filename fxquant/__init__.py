"""Turn a float PyTorch model into a small, fast, accurate quantized one.

`workflow.py` has `quantize`, and `exporting.py` the functions that write files. docs/architecture.md maps the rest.
Each public name is imported on its first use. A new name goes into the imports, `_NAMES_BY_MODULE` and `__all__`.
"""

import importlib
import importlib.util
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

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

if TYPE_CHECKING:
    from fxquant import algorithms, formats, nn, passes, patterns, targets
    from fxquant.blockwise import blocks
    from fxquant.choosing import TargetComparison, TargetRow, compare_targets
    from fxquant.cutting import cut
    from fxquant.export import FreeDim, Runtime
    from fxquant.exporting import (
        export_executorch,
        export_file,
        export_litert,
        export_onnx,
        export_package,
        export_pretrained,
        export_program,
        export_torchscript,
    )
    from fxquant.finetuning import finetune, param_groups
    from fxquant.formats import Scheme, decode_float8, quant_max
    from fxquant.graph import Leaf, opaque_modules
    from fxquant.graph.preprocessing import Preprocessing
    from fxquant.looking import diff, draw
    from fxquant.nn import quantizers_off
    from fxquant.patterns import refusals
    from fxquant.reporting import Report, report
    from fxquant.running.observing import observe
    from fxquant.running.streams import Streams
    from fxquant.runtimes.litert_micro.write import arena_bytes
    from fxquant.runtimes.metadata import read_metadata
    from fxquant.saving import load, save
    from fxquant.search import choose_precisions
    from fxquant.targets import FixedRange, Kernel, Target
    from fxquant.tracing import capture
    from fxquant.workflow import distill, find_groups, fold_batchnorm, quantize, recipe

_NAMES_BY_MODULE = {
    "blockwise": ("blocks",),
    "choosing": ("TargetComparison", "TargetRow", "compare_targets"),
    "cutting": ("cut",),
    "export": ("FreeDim", "Runtime"),
    "exporting": (
        "export_executorch",
        "export_file",
        "export_litert",
        "export_onnx",
        "export_package",
        "export_pretrained",
        "export_program",
        "export_torchscript",
    ),
    "finetuning": ("finetune", "param_groups"),
    "formats": ("Scheme", "decode_float8", "quant_max"),
    "graph": ("Leaf", "opaque_modules"),
    "graph.preprocessing": ("Preprocessing",),
    "looking": ("diff", "draw"),
    "nn": ("quantizers_off",),
    "patterns": ("refusals",),
    "reporting": ("Report", "report"),
    "running.observing": ("observe",),
    "runtimes.litert_micro.write": ("arena_bytes",),
    "runtimes.metadata": ("read_metadata",),
    "running.streams": ("Streams",),
    "saving": ("load", "save"),
    "search": ("choose_precisions",),
    "targets": ("FixedRange", "Kernel", "Target"),
    "tracing": ("capture",),
    "workflow": ("distill", "find_groups", "fold_batchnorm", "quantize", "recipe"),
}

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
    "Preprocessing",
    "QuantMaxError",
    "Report",
    "Runtime",
    "Scheme",
    "Streams",
    "Target",
    "TargetComparison",
    "TargetRow",
    "algorithms",
    "arena_bytes",
    "blocks",
    "capture",
    "choose_precisions",
    "compare_targets",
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
    "export_pretrained",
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
    "read_metadata",
    "recipe",
    "refusals",
    "report",
    "save",
    "targets",
]


def _imported(name: str) -> Any:
    for module, names in _NAMES_BY_MODULE.items():
        if name in names:
            globals()[name] = getattr(importlib.import_module(f"fxquant.{module}"), name)
            return globals()[name]
    if name.isidentifier() and not name.startswith("_") and importlib.util.find_spec(f"fxquant.{name}"):
        return importlib.import_module(f"fxquant.{name}")
    raise AttributeError(f"module 'fxquant' has no attribute {name!r}", name=name, obj=sys.modules[__name__])


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def _is_the_command() -> bool:
    """Whether this process was started as `fxquant` or as `python -m fxquant`."""
    program = sys.orig_argv[-len(sys.argv) :][:1]
    return [Path(word).stem for word in program] == ["fxquant"]


if not TYPE_CHECKING:  # A type checker that saw this function would accept every misspelt name.
    __getattr__ = _imported

if not _is_the_command():  # The command reads its options before it pays for torch.
    importlib.import_module("fxquant.formats")  # This registers `torch.ops.fxquant.quant_max`.
