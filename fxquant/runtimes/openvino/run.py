"""Loads a file in OpenVINO, on the CPU."""

import os
from collections.abc import Callable
from typing import Any


def load(path: str, threads: int = 0) -> Callable[..., Any]:
    """With no `threads`, the runtime chooses."""
    os.environ["CI"] = "true"  # Importing OpenVINO would otherwise report to its makers.
    import openvino

    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads}
    compiled = openvino.Core().compile_model(path, "CPU", settings)
    request = compiled.create_infer_request()

    def run(arrays: list[Any]) -> list[Any]:
        request.start_async(arrays)  # On a single thread, `infer` swallows every error.
        request.wait()
        return [tensor.data.copy() for tensor in request.output_tensors]

    return run
