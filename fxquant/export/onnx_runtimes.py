"""Runs a written ONNX file, in the runtime that it is for, against the student."""

import importlib.util
import os
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from unittest import mock

import onnx
import onnxruntime
import torch
from torch import Tensor

from fxquant.errors import ExportError, summary
from fxquant.export.job import ExportJob, Run
from fxquant.export.refusals import refusal
from fxquant.formats import PairLimit
from fxquant.nn import QuantLayer
from fxquant.targets import ONNXRUNTIME, OPENVINO


def verify_file(job: ExportJob, path: Path) -> None:
    """The graph as written must match closely. A runtime's own optimizer may round otherwise, but do no more."""

    def verify(runtime: str, start: Callable[[], Run], closely: bool) -> None:
        try:
            run = start()
        except Exception as error:
            raise refusal(job.model, f"{runtime} cannot load the file: {summary(error)}") from error
        job.verify(run, runtime, closely=closely)

    optimized, as_written = (partial(_in_onnx_runtime, path, fuses) for fuses in (True, False))
    target = job.model.meta.get("target", ONNXRUNTIME)
    if target.name == OPENVINO.name:
        verify("ONNX Runtime", as_written, closely=True)
        if importlib.util.find_spec("openvino"):
            verify("OpenVINO", partial(_in_openvino, path), closely=False)
        return
    if (
        target.name != ONNXRUNTIME.name
        and any(map(_may_saturate, job.model.modules()))
        and not target.layers_own_quantizers
    ):
        verify("ONNX Runtime", as_written, closely=True)
        warnings.warn(
            f"the file is right for the target '{target.name}', but ONNX Runtime's integer kernels can saturate on it "
            "on a CPU without VNNI. Run it there with ORT_DISABLE_ALL, or give the kernels pair_limit=128",
            stacklevel=3,
        )
        return
    try:
        verify("ONNX Runtime", optimized, closely=True)  # which usually settles both
    except ExportError:
        verify("ONNX Runtime", as_written, closely=True)
        verify("ONNX Runtime", optimized, closely=False)


def _may_saturate(layer: torch.nn.Module) -> bool:
    if not isinstance(layer, QuantLayer) or layer.geometry.is_depthwise or layer.geometry.is_transposed:
        return False
    quantizer = layer.weight_quantizer
    return layer.precision.is_integer and not quantizer.pair_limit and PairLimit(128, 2).binds(quantizer.grid)


def _in_onnx_runtime(path: Path, fuses: bool) -> Run:
    onnx.checker.check_model(path)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    if not fuses:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])

    def run(tensors: list[Tensor]) -> list[Tensor]:
        feed = {port.name: x.numpy() for port, x in zip(session.get_inputs(), tensors, strict=True)}
        return [torch.as_tensor(y) for y in session.run(None, feed)]

    return run


def _in_openvino(path: Path) -> Run:
    with mock.patch.dict(os.environ, CI="true"):  # or importing it would report to its makers
        import openvino

    compiled = openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return lambda tensors: [torch.tensor(y) for y in compiled([x.numpy() for x in tensors]).to_tuple()]
