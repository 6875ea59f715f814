"""Checks on Qualcomm's HTP, which onnxruntime-qnn emulates on x86."""

import functools
import importlib.util
from collections.abc import Mapping
from pathlib import Path

import torch.nn.functional as F
from torch import Tensor, nn

from fxquant.errors import ExportError
from fxquant.export.decompositions.resizing import resize
from fxquant.export.isolation import Session, worker
from fxquant.export.job import ExportJob, Run, in_float32
from fxquant.export.lowering import IntegerLayer
from fxquant.export.onnx.decompositions import OnnxForms
from fxquant.export.onnx.qdq import DirectWeights
from fxquant.export.refusals import whole_reason
from fxquant.graph.calls import Call
from fxquant.graph.trees import tensors_in, with_tensors
from fxquant.nn import quantizers_off

_MANY_VALUES = 64


class HtpPrimitives(DirectWeights):
    """An op stays on integers only with a quantizer right behind it."""

    widest_clipping_grid = 16

    def compute(self, x: Tensor, layer: IntegerLayer) -> Tensor:
        bias = layer.bias if layer.bias_scale is None else self.dequantize(layer.bias, layer.bias_scale)
        result = self.apply(x, layer, bias)
        return layer.output_grid(result) if layer.output_grid else result


class HtpForms(OnnxForms):
    def __init__(self) -> None:
        super().__init__()
        self.table[F.interpolate] = functools.partial(resize, shrinks_bicubically=True)


def verify(job: ExportJob, path: Path) -> None:
    if importlib.util.find_spec("onnxruntime_qnn") is None:
        raise ExportError(
            "checking a file for 'qnn' needs: pip install \"fxquant[qnn]\". verify=False writes it unchecked"
        )
    sessions: dict[tuple[int, ...], Run] = {}

    def run(tensors: list[Tensor]) -> list[Tensor]:
        """The HTP compiles a graph for one set of sizes."""
        pairs = zip(tensors, job.interface.free, strict=True)
        sizes = {label: x.shape[axis] for x, dims in pairs for axis, label in dims.items()}
        if (key := tuple(sizes.values())) not in sessions:
            try:
                sessions[key] = load(path, sizes)
            except ExportError as error:
                raise type(error)(f"it does not load with every node on the HTP: {whole_reason(error)}") from error
        call = in_float32(with_tensors(job.interface.example, tensors))
        return _if_near(job.model, call, sessions[key](tensors))

    job.verify(lambda: run, "QNN")


def _if_near(student: nn.Module, call: Call, found: list[Tensor]) -> list[Tensor]:
    """The student's outputs, if those `found` are no farther from them than the HTP's arithmetic explains.

    Its kernels miss a few codes in a hundred by one, which adds about as much noise as quantizing does.
    """
    expected = tensors_in(call.dry_run(student))
    with quantizers_off(student):
        exact = tensors_in(call.dry_run(student))
    for index, (want, got, unrounded) in enumerate(zip(expected, found, exact, strict=True)):
        error, noise, size = (float((want.double() - y).norm()) for y in (got.reshape(want.shape), unrounded, 0))
        if not error <= max((2 if want.numel() >= _MANY_VALUES else 4) * noise, size / 100):
            raise ExportError(f"output {index} is off by {error:.3g} in {size:.3g}, more than rounding accounts for")
    return expected


def load(path: Path, sizes: Mapping[str, int] | None = None) -> Run:
    return Session(worker.load_in_qnn, path, sizes or {}).on_tensors
