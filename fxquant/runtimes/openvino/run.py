"""Loads a file in OpenVINO, on the CPU."""

import os
from collections.abc import Callable
from typing import Any


def load(path: str) -> Callable[..., Any]:
    request = _request(path, threads=0)
    return lambda arrays: _run_checked(request, arrays)


def load_to_time(path: str, threads: int) -> Callable[..., Any]:
    """Inputs that have just run are run again by `infer`, as deployed. Waiting for another thread would add time."""
    request = _request(path, threads)
    checked: list[Any] = []

    def run(arrays: list[Any]) -> list[Any]:
        if checked and checked[0] is arrays:
            return list(request.infer(arrays, share_inputs=True).values())
        outputs = _run_checked(request, arrays)
        checked[:] = [arrays]
        return outputs

    return run


def _request(path: str, threads: int) -> Any:
    """With no `threads`, the runtime chooses."""
    os.environ["CI"] = "true"  # Importing OpenVINO would otherwise report to its makers.
    import openvino

    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads}
    return openvino.Core().compile_model(path, "CPU", settings).create_infer_request()


def _run_checked(request: Any, arrays: list[Any]) -> list[Any]:
    request.start_async(arrays)  # On a single thread, `infer` swallows every error.
    request.wait()
    return [tensor.data.copy() for tensor in request.output_tensors]
