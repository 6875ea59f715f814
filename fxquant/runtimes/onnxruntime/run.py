"""Loads a file in ONNX Runtime, on the CPU."""

from collections.abc import Callable
from typing import Any

_ONLY_FATAL_ERRORS = 4


def load(path: str, optimizes: bool, threads: int = 0) -> Callable[..., Any]:
    """With no `threads`, the runtime chooses."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = _ONLY_FATAL_ERRORS
    options.intra_op_num_threads = threads
    if not optimizes:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    names = [port.name for port in session.get_inputs()]
    return lambda arrays: session.run(None, dict(zip(names, arrays, strict=True)))
