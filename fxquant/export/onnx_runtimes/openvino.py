"""Checks in OpenVINO, where that is installed."""

import importlib.util
import os
from pathlib import Path
from unittest import mock

import torch

from fxquant.export.job import ExportJob, Run
from fxquant.export.onnx_runtimes.onnxruntime import verify_in


def verify(job: ExportJob, path: Path) -> None:
    if importlib.util.find_spec("openvino"):
        verify_in(job, "OpenVINO", lambda: load(path), closely=False)


def load(path: Path) -> Run:
    with mock.patch.dict(os.environ, CI="true"):  # or importing it would report to its makers
        import openvino

    compiled = openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return lambda tensors: [torch.tensor(y) for y in compiled([x.numpy() for x in tensors]).to_tuple()]
