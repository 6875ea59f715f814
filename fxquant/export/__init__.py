"""What all files share: the job, the one lowering to integers, the `Runtime` interface, and verification.

Read `runtime.py` first. `onnx/` holds what the readers of ONNX share, and `torch/` holds torch's own files. Each other
runtime is a folder of `fxquant.runtimes`. The names below are those that a runtime of your own needs.
"""

from fxquant.export.checking import Draft, Outcome
from fxquant.export.interface import FreeDim
from fxquant.export.job import ExportJob
from fxquant.export.lowering import FixedGrid, IntegerLayer, Primitives
from fxquant.export.runtime import Runtime

__all__ = ["Draft", "ExportJob", "FixedGrid", "FreeDim", "IntegerLayer", "Outcome", "Primitives", "Runtime"]
