"""Checks in ONNX Runtime on the CPU. The graph as written must match closely; an optimizer may round otherwise."""

import warnings
from pathlib import Path

import onnx
import onnxruntime
import torch
from torch import Tensor

from fxquant.errors import ExportError
from fxquant.export.isolation import Session, worker
from fxquant.export.job import ExportJob, Run
from fxquant.formats import PairLimit
from fxquant.nn import QuantLayer
from fxquant.targets import target_of


def verify_as_written(job: ExportJob, path: Path) -> None:
    job.verify(lambda: load(path, fuses=False), "ONNX Runtime", closely=True)


def verify_optimized(job: ExportJob, path: Path) -> None:
    try:
        job.verify(lambda: load(path, fuses=True), "ONNX Runtime", closely=True)  # which usually settles both
    except ExportError:
        verify_as_written(job, path)
        job.verify(lambda: load(path, fuses=True), "ONNX Runtime", closely=False)


def verify_for_another_target(job: ExportJob, path: Path) -> None:
    target = target_of(job.model)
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
    return Session(worker.load_in_onnxruntime, path, fuses).on_tensors


def as_function(session: onnxruntime.InferenceSession) -> Run:
    def run(tensors: list[Tensor]) -> list[Tensor]:
        feed = {port.name: x.numpy() for port, x in zip(session.get_inputs(), tensors, strict=True)}
        return [torch.as_tensor(y) for y in session.run(None, feed)]

    return run
