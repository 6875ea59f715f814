"""Checks in ONNX Runtime on the CPU. The graph as written must match closely; an optimizer may round otherwise."""

import warnings
from collections.abc import Callable
from pathlib import Path

import onnx
import onnxruntime
import torch
from torch import Tensor

from fxquant.errors import ExportError, summary
from fxquant.export.job import ExportJob, Run
from fxquant.export.refusals import refusal
from fxquant.formats import PairLimit
from fxquant.nn import QuantLayer


def verify_in(job: ExportJob, runtime: str, start: Callable[[], Run], closely: bool) -> None:
    try:
        run = start()
    except Exception as error:
        raise refusal(job.model, f"{runtime} cannot load the file: {summary(error)}") from error
    job.verify(run, runtime, closely=closely)


def verify_as_written(job: ExportJob, path: Path) -> None:
    verify_in(job, "ONNX Runtime", lambda: load(path, fuses=False), closely=True)


def verify_optimized(job: ExportJob, path: Path) -> None:
    try:
        verify_in(job, "ONNX Runtime", lambda: load(path, fuses=True), closely=True)  # which usually settles both
    except ExportError:
        verify_as_written(job, path)
        verify_in(job, "ONNX Runtime", lambda: load(path, fuses=True), closely=False)


def verify_for_another_target(job: ExportJob, path: Path) -> None:
    target = job.model.meta["target"]
    if target.layers_own_quantizers or not any(map(_may_saturate, job.model.modules())):
        verify_optimized(job, path)
        return
    verify_as_written(job, path)
    warnings.warn(
        f"the file is right for the target '{target.name}', but ONNX Runtime's integer kernels can saturate on it "
        "on a CPU without VNNI. Run it there with ORT_DISABLE_ALL, or give the kernels pair_limit=128",
        stacklevel=4,
    )


def _may_saturate(layer: torch.nn.Module) -> bool:
    if not isinstance(layer, QuantLayer) or layer.geometry.is_depthwise or layer.geometry.is_transposed:
        return False
    quantizer = layer.weight_quantizer
    return layer.precision.is_integer and not quantizer.pair_limit and PairLimit(128, 2).binds(quantizer.grid)


def load(path: Path, fuses: bool) -> Run:
    onnx.checker.check_model(path)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    if not fuses:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return as_function(onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"]))


def as_function(session: onnxruntime.InferenceSession) -> Run:
    def run(tensors: list[Tensor]) -> list[Tensor]:
        feed = {port.name: x.numpy() for port, x in zip(session.get_inputs(), tensors, strict=True)}
        return [torch.as_tensor(y) for y in session.run(None, feed)]

    return run
