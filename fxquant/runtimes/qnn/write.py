"""Files for Qualcomm's HTP, through ONNX Runtime's QNN provider."""

import functools
from pathlib import Path

import onnx_ir as ir
import torch
import torch.nn.functional as F
from torch import Tensor

from fxquant.errors import ExportError
from fxquant.export import Draft, IntegerLayer, isolation
from fxquant.export.decompositions.resizing import resize
from fxquant.export.job import Run
from fxquant.export.onnx.decompositions import OnnxDecompositions
from fxquant.export.onnx.primitives import DirectWeights
from fxquant.export.onnx.reader import OnnxReader
from fxquant.export.onnx.writing import Dialect
from fxquant.export.own_noise import beyond_own_noise
from fxquant.export.refusals import whole_reason
from fxquant.runtimes.onnxruntime.check import problem_as_written
from fxquant.runtimes.qnn import run
from fxquant.runtimes.qnn.tunings import TUNINGS


class HtpPrimitives(DirectWeights):
    """An op stays on integers only with a quantizer right behind it."""

    widest_clipping_grid = 16

    def compute(self, x: Tensor, layer: IntegerLayer) -> Tensor:
        bias = layer.bias if layer.bias_scale is None else self.dequantize(layer.bias, layer.bias_scale)
        result = self.apply(x, layer, bias)
        return layer.output_grid(result) if layer.output_grid else result


class HtpDecompositions(OnnxDecompositions):
    def __init__(self) -> None:
        super().__init__()
        self.table[F.interpolate] = functools.partial(resize, shrinks_bicubically=True)
        self.table[torch.positive] = torch.clone


class _OnTheHtp:
    """The HTP compiles a graph for one set of sizes, so each set gets a session of its own."""

    def __init__(self, path: Path) -> None:
        self._path = Path(path).absolute()  # The file is loaded later, perhaps from another working directory.
        self._shapes = [value.shape or () for value in ir.load(path, "protobuf").graph.inputs]
        self._sessions: dict[tuple[int, ...], Run] = {}

    def __call__(self, tensors: list[Tensor]) -> list[Tensor]:
        sizes = {}
        for x, shape in zip(tensors, self._shapes, strict=True):
            for size, declared in zip(x.shape, shape, strict=True):
                if isinstance(declared, ir.SymbolicDim):
                    sizes[declared.value] = size
        key = tuple(sizes.values())
        if key not in self._sessions:
            try:
                self._sessions[key] = isolation.on_tensors(isolation.start(run.load, self._path, sizes))
            except ExportError as error:
                raise type(error)(f"it does not load with every node on the HTP: {whole_reason(error)}") from error
        return self._sessions[key](tensors)


class QNN(OnnxReader):
    package = "onnxruntime_qnn"
    extra = "qnn"
    runs_natively = False
    has_dynamic_batch = False
    declines_with = "EP_FAIL"
    dialect = Dialect(HtpPrimitives, HtpDecompositions, TUNINGS)

    def require_package(self) -> None:
        """Only the check needs it."""

    def load(self, path: Path) -> Run:
        return _OnTheHtp(path)

    def check(self, draft: Draft) -> str | None:
        if not self.is_installed:
            raise ExportError(
                f"checking a file for 'qnn' needs: {self.install_command}. verify=False writes it unchecked"
            )
        return problem_as_written(draft) or draft.find_problem(self.name, self.load, beyond_own_noise)


RUNTIME = QNN()
